#include "dist/cores.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <string>
#include <utility>

#include <fmt/core.h>
#include <sched.h>

#include "base/files.h"
#include "base/strings.h"

namespace kbit {
namespace {

int numa_node_of(const fs::path& cpu) {
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(cpu, absent)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("node")) return to_number<int>(name.substr(4)).value_or(0);
  }
  return 0;
}

template <class T>
std::span<const T> even_slice(std::span<const T> all, size_t index, size_t count) {
  const size_t first = all.size() * index / count;
  return all.subspan(first, std::max<size_t>(1, all.size() * (index + 1) / count - first));
}

}  // namespace

std::vector<Core> allowed_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  std::map<std::pair<int, int>, Core> found;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const fs::path folder = fmt::format("/sys/devices/system/cpu/cpu{}", cpu);
    int first_sibling = cpu;
    std::ifstream(folder / "topology/thread_siblings_list") >> first_sibling;
    const int node = numa_node_of(folder);
    Core& core = found[{node, first_sibling}];
    core.numa_node = node;
    core.cpus.push_back(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(found.size());
  for (auto& [place, core] : found) cores.push_back(std::move(core));
  return cores;
}

std::span<const Core> cores_for_rank(std::span<const Core> cores, int index, int count) {
  if (cores.empty()) return cores;
  std::vector<std::span<const Core>> nodes;
  for (auto at = cores.begin(); at != cores.end(); at += std::ssize(nodes.back()))
    nodes.emplace_back(at, std::ranges::upper_bound(cores, at->numa_node, {}, &Core::numa_node));
  if (count % nodes.size() == 0) {
    const size_t each = count / nodes.size();
    return even_slice(nodes[index / each], index % each, each);
  }
  if (nodes.size() % count != 0) return even_slice(cores, index, count);
  const size_t each = nodes.size() / count;
  return {nodes[index * each].begin(), nodes[(index + 1) * each - 1].end()};
}

void set_affinity(std::span<const Core> cores) {
  cpu_set_t wanted;
  CPU_ZERO(&wanted);
  for (const Core& core : cores) {
    for (const int cpu : core.cpus) CPU_SET(cpu, &wanted);
  }
  // A failure is harmless: the ranks still run no more threads than there are cores.
  sched_setaffinity(0, sizeof wanted, &wanted);
}

}  // namespace kbit
