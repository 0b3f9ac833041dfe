#include "nn/blocks/per_layer_embedding.h"

#include <array>

#include "model/gguf/blocks/blocks.h"

namespace kbit {
namespace {

constexpr auto kPerLayerGgufNames = std::to_array<GgufName>({
    {PerLayerEmbeddingSpec::kTable, "per_layer_token_embd.weight"},
    {PerLayerEmbeddingSpec::kProjection, "per_layer_model_proj.weight"},
    {PerLayerEmbeddingSpec::kNorm, "per_layer_proj_norm.weight"},
    {PerLayerInputSpec::kGate, "blk.{}.inp_gate.weight"},
    {PerLayerInputSpec::kOutput, "blk.{}.proj.weight"},
    {PerLayerInputSpec::kOutputNorm, "blk.{}.post_norm.weight"},
});

}  // namespace

GgufRole map_to_gguf(const PerLayerEmbeddingSpec& embedding, GgufLayer& layer) {
  layer.name(kPerLayerGgufNames);
  layer.keys.add_size("embedding_length_per_layer_input", embedding.width);
  // No token reads the rows past the vocabulary.
  layer.tensor(PerLayerEmbeddingSpec::kTable).spec.rows = layer.decoder.vocab_size;
  for (const ModuleName name : {PerLayerEmbeddingSpec::kTable, PerLayerEmbeddingSpec::kProjection})
    layer.tensor(name).takes_lora = false;
  return GgufRole::other;
}

GgufRole map_to_gguf(const PerLayerInputSpec& input, GgufLayer& layer) {
  layer.architecture.require(input.activation == Activation::gelu,
                             "another activation than its own");
  layer.name(kPerLayerGgufNames);
  return GgufRole::other;
}

}  // namespace kbit
