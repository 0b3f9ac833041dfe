#include "runtime/placement_search.h"

#include <algorithm>
#include <ranges>

#include "model/loading/placement.h"
#include "nn/spec.h"
#include "runtime/ranks/worker_group.h"

namespace kbit {
namespace {

bool has_routed_experts(const DecoderSpec& spec) {
  return std::ranges::any_of(modules_of(spec), [](const ModuleSpec& m) { return m.experts > 0; });
}

}  // namespace

Placement requested_placement(const PlacementOptions& options, const DecoderSpec& spec) {
  if (options.cpu_moe && options.n_cpu_moe)
    throw error("--cpu-moe and --n-cpu-moe are both given").cure("leave one of them out");
  const auto layers = static_cast<int>(spec.layers.size());
  const int moe_layers =
      options.cpu_moe ? layers : std::clamp(options.n_cpu_moe.value_or(0), 0, layers);
  return {.cpu_layers = options.gpu_layers < 0 ? 0 : std::max(0, layers - options.gpu_layers),
          .cpu_moe_layers = moe_layers != 0 && has_routed_experts(spec) ? moe_layers : 0};
}

std::vector<Placement> allowed_placements(const PlacementOptions& options,
                                          const DecoderSpec& spec) {
  Placement next = requested_placement(options, spec);
  std::vector<Placement> all{next};
  if (options.gpu_layers >= 0) return all;
  const auto layers = static_cast<int>(spec.layers.size());
  if (!options.n_cpu_moe && has_routed_experts(spec)) {
    while (next.cpu_moe_layers < layers) all.push_back({0, ++next.cpu_moe_layers});
  }
  while (next.cpu_layers < layers) all.push_back({++next.cpu_layers, next.cpu_moe_layers});
  return all;
}

std::vector<Placement> allowed_placements(const OpenedModel& model) {
  if (model.backend->capabilities().host_memory) return {Placement()};
  const bool has_ranks = ranks::count_ranks(model.options, model.data_parallel_size) > 1;
  if (has_ranks && model.placement.is_split()) {
    throw error("--gpu-layers, --cpu-moe and --n-cpu-moe need a single rank")
        .cure("leave them out, or leave out --tensor-parallel-size and --data-parallel-size");
  }
  if (has_ranks || model.loaded != nullptr) return {model.placement};
  return allowed_placements(model.options, model.architecture.spec);
}

size_t first_fitting(size_t count, const std::function<bool(size_t)>& fits) {
  if (!fits(count - 1)) return count;
  const auto numbers = std::views::iota(size_t{0}, count - 1);
  return std::ranges::partition_point(numbers, std::not_fn(fits)) - numbers.begin();
}

Choice<std::uint64_t> with_headroom(Choice<std::uint64_t> budget) {
  budget.value -= budget.value / 16;
  return budget;
}

MemoryPlan plan_inference(const OpenedModel& model, const LoadPlan& plan,
                          const LoadOptions& options) {
  MemoryPlan memory = plan_memory(plan, *model.backend, options, model.budget());
  memory.estimate.host = plan_host_memory(plan, *model.backend, options, model.host_budget());
  return memory;
}

void place_for_inference(OpenedModel& model) {
  const std::vector<Placement> allowed = allowed_placements(model);
  model.placement = allowed.front();
  if (allowed.size() == 1) return;
  const LoadOptions& options = model.options;
  const Choice<std::uint64_t> budget = model.budget();
  LoadPlan plan = model.plan();
  const auto fits = [&](size_t index, int context, const Choice<std::uint64_t>& room) {
    place(plan, allowed[index]);
    const MemoryPlan memory = plan_memory(plan, *model.backend, options, room);
    return memory.estimate.fitting_context >= std::min(context, memory.estimate.context) &&
           memory.cache_room >= options.kv_cache_memory_bytes;
  };
  if (fits(0, std::max(1, options.max_model_len), budget)) return;

  // Without --max-model-len, a longer context than this is not worth more weights on the host.
  constexpr int kUsualContext = 8192;
  const std::vector<int> contexts = options.max_model_len != 0
                                        ? std::vector{options.max_model_len}
                                        : std::vector{kUsualContext, 2048, 512, 1};
  model.placement = allowed.back();
  for (const int context : contexts) {
    for (const Choice<std::uint64_t>& room : {with_headroom(budget), budget}) {
      const size_t index =
          first_fitting(allowed.size(), [&](size_t i) { return fits(i, context, room); });
      if (index == allowed.size()) continue;
      place(plan, model.placement = allowed[index]);
      if (plan_host_memory(plan, *model.backend, options, model.host_budget()).fits()) return;
    }
  }
}

}  // namespace kbit
