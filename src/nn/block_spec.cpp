#include "nn/block_spec.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "nn/spec.h"

namespace kbit {

void ModuleList::norm(ModuleName name, std::int64_t size) {
  if (decoder.norm.is_absent(name)) return;
  modules.push_back({{name, layer}, ModuleKind::norm, 1, size, decoder.norm.layer_norm});
}

void ModuleList::output_norm(ModuleName name) {
  if (decoder.norm.on_outputs) norm(name, decoder.hidden_size);
}

void ModuleList::sharded_norm(ModuleName name, const Partition& channels, int groups) {
  KBIT_CHECK(!decoder.norm.layer_norm);
  modules.push_back({{name, layer}, ModuleKind::norm, 1, channels.size});
  modules.back().sharding = {Sharding::Kind::column_parallel, {channels}};
  modules.back().norm_groups = groups;
}

ModuleSpec& ModuleList::raw(ModuleName name, std::int64_t size) {
  modules.push_back({{name, layer}, ModuleKind::raw, 1, size});
  return modules.back();
}

ModuleSpec& ModuleList::sharded_raw(ModuleName name, const Partition& values) {
  ModuleSpec& module = raw(name, values.size);
  module.sharding = {Sharding::Kind::column_parallel, {values}};
  return module;
}

void ModuleList::convolution(ModuleName name, std::vector<Partition> channels, int taps,
                             bool has_bias) {
  const Sharding sharding{Sharding::Kind::column_parallel, std::move(channels)};
  modules.push_back(
      {{name, layer}, ModuleKind::convolution, sharding.size(), taps, has_bias, sharding});
}

ModuleSpec& ModuleList::replicated(ModuleName name, std::int64_t outputs, std::int64_t inputs,
                                   bool has_bias) {
  modules.push_back({{name, layer}, ModuleKind::linear, outputs, inputs, has_bias});
  return modules.back();
}

std::span<ModuleSpec> ModuleList::replicated_group(std::initializer_list<Projection> group,
                                                   bool has_bias, std::int64_t inputs) {
  int index = 0;
  for (const auto& [name, outputs] : group) {
    ModuleSpec& module =
        replicated(name, outputs.size, inputs != 0 ? inputs : decoder.hidden_size, has_bias);
    module.group_index = index++;
    module.group_size = static_cast<int>(group.size());
    KBIT_CHECK(module.id.sibling(-module.group_index).name == group.begin()->name);
  }
  return std::span(modules).last(group.size());
}

std::span<ModuleSpec> ModuleList::column_parallel(std::initializer_list<Projection> group,
                                                  bool has_bias, std::int64_t inputs) {
  const std::span<ModuleSpec> added = replicated_group(group, has_bias, inputs);
  for (ModuleSpec& module : added) {
    const Partition& outputs = std::data(group)[module.group_index].outputs;
    module.sharding = {Sharding::Kind::column_parallel, {outputs}};
  }
  return added;
}

ModuleSpec& ModuleList::fused_projection(ModuleName name, std::vector<Partition> outputs,
                                         bool has_bias) {
  Sharding sharding{Sharding::Kind::column_parallel, std::move(outputs)};
  ModuleSpec& module = replicated(name, sharding.size(), decoder.hidden_size, has_bias);
  module.sharding = std::move(sharding);
  return module;
}

ModuleSpec& ModuleList::row_parallel(ModuleName name, const Partition& inputs, bool has_bias,
                                     std::int64_t outputs) {
  ModuleSpec& module =
      replicated(name, outputs != 0 ? outputs : decoder.hidden_size, inputs.size, has_bias);
  module.sharding = {Sharding::Kind::row_parallel, {inputs}};
  return module;
}

void BlockCost::operator+=(const BlockCost& next) {
  widest = std::max(widest, next.widest);
  saved += next.saved;
  backward_peak = std::max(backward_peak, next.backward_peak);
  gpu_workspace = std::max(gpu_workspace, next.gpu_workspace);
  shared_prefix_workspace = std::max(shared_prefix_workspace, next.shared_prefix_workspace);
  thread_workspace = std::max(thread_workspace, next.thread_workspace);
  side_values += next.side_values;
  projections += next.projections;
  projection_outputs += next.projection_outputs;
  unfused_inputs += next.unfused_inputs;
  work_per_token += next.work_per_token;
  work_per_context_token += next.work_per_context_token;
}

}  // namespace kbit
