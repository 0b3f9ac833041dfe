#include "nn/blocks/mlp.h"

#include <array>

#include "model/gguf/blocks/blocks.h"

namespace kbit {
namespace {

constexpr auto kMlpGgufNames = std::to_array<GgufName>({
    {MlpSpec::kNorm, "blk.{}.ffn_norm.weight"},
    {MlpSpec::kGate, "blk.{}.ffn_gate.weight"},
    {MlpSpec::kUp, "blk.{}.ffn_up.weight"},
    {MlpSpec::kDown, "blk.{}.ffn_down.weight"},
    {MlpSpec::kOutputNorm, "blk.{}.post_ffw_norm.weight"},
});
constexpr std::array kFusedGateUpGgufName{GgufName{MlpSpec::kGate, "blk.{}.ffn_up.weight"}};

}  // namespace

GgufRole map_to_gguf(const MlpSpec& mlp, GgufLayer& layer) {
  const GgufArchitecture& architecture = layer.architecture;
  architecture.require(mlp.activation == architecture.activation,
                       "another activation than its own");
  architecture.require(architecture.allows_output_bias || !mlp.bias, "biases on the MLP");
  layer.name(kMlpGgufNames);
  const GgufTensor* gate = layer.find(MlpSpec::kGate);
  if (gate != nullptr && gate->is_fused) layer.name(kFusedGateUpGgufName);
  layer.shape.mlp_width = mlp.width;
  return GgufRole::mlp;
}

}  // namespace kbit
