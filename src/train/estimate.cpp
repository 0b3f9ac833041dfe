#include "train/estimate.h"

#include <algorithm>

#include "backend/rates.h"
#include "model/loading/placement.h"

namespace kbit::train {

PassCosts::PassCosts(const LoadPlan& model, const AdapterPlan& adapter,
                     const MicroBatchLimits& limits, Backend& backend)
    : checkpointed(limits.checkpointed_layers / static_cast<double>(model.spec.layers.size())) {
  // The cost of norms, activations, and quantizing and saving activations, in float multiply-adds
  // for each input and output of a matrix.
  constexpr double kElementwiseCost = 40;
  const auto is_matrix = [](const ModulePlan& m) { return m.spec.kind == ModuleKind::linear; };
  const ModulePlan& head = model.modules.back();
  MatrixFormat usual = std::ranges::find_if(model.modules, is_matrix)->format;
  usual.is_offloaded = false;
  const double layer_rate = measure_matmul_rate(backend, usual);
  // On a GPU, adapters and attention run on the tensor cores too, though less efficiently, and the
  // elementwise costs are included in the measured matmul rate.
  const bool is_gpu = backend.capabilities().needs_large_batches;
  const double float_rate = is_gpu ? layer_rate / 4 : measure_lora_rate(backend);

  outputs = static_cast<double>(head.spec.rows * head.spec.cols) /
            measure_matmul_rate(backend, head.format);
  const auto total_for =
      [&, last = model.spec.last_state_writer()](const ModuleSpec& module) -> double& {
    return module.id.layer <= last ? layers : outputs;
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
    attention += 1.75 * static_cast<double>(cost.work_per_context_token) / float_rate;
    // A scan's backward pass repeats the forward one, and then takes twice as much again.
    layers += 2 * static_cast<double>(cost.work_per_token) / float_rate;
  }
  // Each pass streams the offloaded weights while it computes, here at the rate of PCIe 4.0 x16.
  constexpr double kUploadRate = 20e9;
  layers = std::max(layers, static_cast<double>(offloaded_bytes(model, backend)) / kUploadRate /
                                std::max(1, limits.tokens));
}

double PassCosts::forward_seconds(const Dataset& data, double layer_passes) const {
  const size_t size = group_size(data.kind);
  double seconds = 0;
  for (size_t i = 0; i < data.examples.size(); ++i) {
    const Example& example = data.examples[i];
    const auto length = static_cast<double>(example.ids.size());
    const int shared = i % size == 0 ? 0 : example.shareable_tokens(data.examples[i - i % size]);
    seconds += layer_passes * ((length - shared) * layers + attention * length * length / 2) +
               outputs * static_cast<double>(example.trained_tokens());
  }
  return seconds;
}

}  // namespace kbit::train
