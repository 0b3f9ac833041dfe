#include "model/loading/placement.h"

#include <algorithm>
#include <vector>

#include "model/loading/sharding.h"

namespace kbit {
namespace {

bool belongs_on_host(const ModuleSpec& module, int layers, const Placement& placement) {
  // MLA's up projection is read as a small matrix for each head.
  if (module.id.layer < 0 || module.is_router || module.is_sensitive || module.absorbed_key_dim > 0)
    return false;
  return module.id.layer >= layers - placement.cpu_layers ||
         (module.experts > 0 && module.id.layer < placement.cpu_moe_layers);
}

}  // namespace

void place(LoadPlan& plan, const Placement& placement) {
  plan.placement = placement;
  plan.modules.front().spec.stays_on_host = placement.is_split();
  const auto layers = static_cast<int>(plan.spec.layers.size());
  bool is_offloaded = false;
  for (ModulePlan& module : plan.modules) {
    if (module.spec.kind != ModuleKind::linear) continue;
    // A group is one matmul, so its other members follow the first.
    if (module.spec.group_index == 0)
      is_offloaded = belongs_on_host(module.spec, layers, placement);
    module.format.is_offloaded = is_offloaded;
  }
}

std::uint64_t offloaded_bytes(const LoadPlan& plan, const ModulePlan& module,
                              const Backend& backend) {
  if (!module.format.is_offloaded) return 0;
  std::uint64_t bytes = 0;
  for (const Slice& slice : slices_of(plan, module)) bytes += backend.offloaded_bytes(slice.format);
  return bytes;
}

std::uint64_t offloaded_bytes(const LoadPlan& plan, const Backend& backend) {
  std::uint64_t bytes = 0;
  for (const ModulePlan& module : plan.modules) bytes += offloaded_bytes(plan, module, backend);
  return bytes;
}

std::uint64_t streaming_bytes(const LoadPlan& plan, const Backend& backend) {
  std::uint64_t most = 0;
  std::vector<MatrixFormat> group;
  for (const ModulePlan& module : plan.modules) {
    if (!module.format.is_offloaded || module.spec.id.expert > 0) continue;
    if (module.spec.group_index == 0) group.clear();
    for (const Slice& slice : slices_of(plan, module)) group.push_back(slice.format);
    most = std::max(most, backend.streaming_bytes(group, module.spec.experts));
  }
  return most;
}

}  // namespace kbit
