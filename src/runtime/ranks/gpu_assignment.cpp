#include "runtime/ranks/gpu_assignment.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <set>
#include <string>

#include "backend/cuda/modules.h"
#include "base/error.h"
#include "runtime/ranks/commands.h"

namespace kbit::ranks {
namespace {

/// The hashed identities of the GPUs that this process sees, in the order of their indices.
std::vector<std::uint64_t> visible_gpu_hashes() {
  std::vector<std::uint64_t> hashes;
  try {
    for (const cuda::GpuId& gpu : cuda::list_gpus())
      hashes.push_back(std::hash<std::string>()(gpu.identity));
  } catch (const Error&) {
    // The rank reports the same failure when it opens its GPU.
  }
  return hashes;
}

}  // namespace

std::vector<int> assign_gpus(Transport& ranks) {
  ranks.send(Message().put(Command::list_gpus), 1, ranks.size());
  std::set<std::uint64_t> taken;
  std::vector<int> indices;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const std::vector<std::uint64_t> visible =
        rank == 0 ? visible_gpu_hashes() : ranks.receive(rank).take<std::vector<std::uint64_t>>();
    const auto own =
        std::ranges::find_if(visible, [&](std::uint64_t gpu) { return !taken.contains(gpu); });
    if (own != visible.end()) taken.insert(*own);
    indices.push_back(static_cast<int>(own - visible.begin()));
  }
  return indices;
}

void handle_list_gpus(Transport& ranks) {
  ranks.send(Message().put(visible_gpu_hashes()), 0);
}

}  // namespace kbit::ranks
