#include "nn/block_spec.h"

#include <algorithm>

#include "base/error.h"
#include "nn/spec.h"

namespace kbit {

void ModuleList::norm(ModuleName name, std::int64_t size) {
  modules.push_back({{name, layer}, ModuleKind::norm, 1, size, decoder.norm.layer_norm});
}

void ModuleList::output_norm(ModuleName name) {
  if (decoder.norm.on_outputs) norm(name, decoder.hidden_size);
}

ModuleSpec& ModuleList::replicated(ModuleName name, std::int64_t outputs, std::int64_t inputs,
                                   bool has_bias) {
  modules.push_back({{name, layer}, ModuleKind::linear, outputs, inputs, has_bias});
  return modules.back();
}

std::span<ModuleSpec> ModuleList::column_parallel(std::initializer_list<Projection> group,
                                                  bool has_bias) {
  int index = 0;
  for (const auto& [name, outputs] : group) {
    ModuleSpec& module = replicated(name, outputs.size, decoder.hidden_size, has_bias);
    module.sharding = {Sharding::Kind::column_parallel, outputs};
    module.group_index = index++;
    module.group_size = static_cast<int>(group.size());
    KBIT_CHECK(module.id.sibling(-module.group_index).name == group.begin()->name);
  }
  return std::span(modules).last(group.size());
}

void ModuleList::row_parallel(ModuleName name, const Partition& inputs, bool has_bias) {
  ModuleSpec& module = replicated(name, decoder.hidden_size, inputs.size, has_bias);
  module.sharding = {Sharding::Kind::row_parallel, inputs};
}

void BlockCost::operator+=(const BlockCost& next) {
  widest = std::max(widest, next.widest);
  saved += next.saved;
  backward_peak = std::max(backward_peak, next.backward_peak);
  projections += next.projections;
  projection_outputs += next.projection_outputs;
  unfused_inputs += next.unfused_inputs;
  work_per_context_token += next.work_per_context_token;
}

}  // namespace kbit
