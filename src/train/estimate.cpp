#include "train/estimate.h"

#include <algorithm>

#include "backend/rates.h"

namespace kbit::train {
namespace {

/// Seconds for a token's forward pass. Its backward pass takes about as long again.
struct TokenCosts {
  double layers = 0;
  /// The head, and the layers that only trained tokens pass through.
  double outputs = 0;
  /// The time for each earlier token of the sequence.
  double attention = 0;
};

TokenCosts measure_costs(const LoadPlan& model, const AdapterPlan& adapter, Backend& backend) {
  // The cost of norms, activations, and quantizing and saving activations, in float multiply-adds
  // for each input and output of a matrix.
  constexpr double kElementwiseCost = 40;
  const auto is_matrix = [](const ModulePlan& m) { return m.spec.kind == ModuleKind::linear; };
  const ModulePlan& head = model.modules.back();
  const double layer_rate =
      measure_matmul_rate(backend, std::ranges::find_if(model.modules, is_matrix)->format);
  // On a GPU, adapters and attention run on the tensor cores too, though less efficiently, and the
  // elementwise costs are included in the measured matmul rate.
  const bool is_gpu = backend.capabilities().needs_large_batches;
  const double float_rate = is_gpu ? layer_rate / 4 : measure_lora_rate(backend);

  TokenCosts costs{.outputs = static_cast<double>(head.spec.rows * head.spec.cols) /
                              measure_matmul_rate(backend, head.format)};
  const auto total_for =
      [&, last = model.spec.last_state_writer()](const ModuleSpec& module) -> double& {
    return module.id.layer <= last ? costs.layers : costs.outputs;
  };
  for (const ModulePlan& module : model.modules) {
    if (!is_matrix(module) || &module == &head) continue;
    const auto rows = static_cast<double>(module.spec.rows);
    const auto cols = static_cast<double>(module.spec.cols);
    total_for(module.spec) +=
        module.spec.active_fraction() *
        (rows * cols / layer_rate + kElementwiseCost * (rows + cols) / float_rate);
  }
  for (const AdapterTensor& tensor : adapter.tensors) {
    if (tensor.site.spec.kind != ModuleKind::linear) continue;
    // The backward pass takes two matmuls for a trained matrix, so 1.5 on average per pass.
    total_for(tensor.site.spec) +=
        1.5 * tensor.site.spec.active_fraction() * static_cast<double>(tensor.size()) / float_rate;
  }
  for (const LayerSpec& layer : model.spec.layers) {
    const BlockCost cost = layer.cost(model.spec);
    // Attention takes two matmuls forward and five backward, so 1.75 times its forward work per
    // pass.
    costs.attention += 1.75 * static_cast<double>(cost.work_per_context_token) / float_rate;
    // A scan's backward pass repeats the forward one, and then takes twice as much again.
    costs.layers += 2 * static_cast<double>(cost.work_per_token) / float_rate;
  }
  return costs;
}

double forward_seconds(const Dataset& data, const TokenCosts& costs, double layer_passes) {
  double seconds = 0;
  for (const Example& example : data.examples) {
    const auto length = static_cast<double>(example.ids.size());
    seconds += layer_passes * length * (costs.layers + costs.attention * length / 2) +
               costs.outputs * static_cast<double>(example.trained_tokens());
  }
  return seconds;
}

}  // namespace

double estimate_seconds(const TrainingPlan& plan, const LoadPlan& model, const AdapterPlan& adapter,
                        const MicroBatchLimits& limits, Backend& backend) {
  const TokenCosts costs = measure_costs(model, adapter, backend);
  const std::int64_t steps = plan.batches.steps();
  const double checkpointed =
      limits.checkpointed_layers / static_cast<double>(model.spec.layers.size());
  return 2 * forward_seconds(plan.data.train, costs, 1 + checkpointed / 2) *
             plan.batches.epoch_after(steps) +
         forward_seconds(plan.data.held_out, costs, 1) *
             static_cast<double>(plan.intervals.evaluations());
}

}  // namespace kbit::train
