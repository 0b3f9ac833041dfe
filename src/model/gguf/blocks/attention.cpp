#include "nn/blocks/attention.h"

#include <array>
#include <cmath>
#include <vector>

#include <fmt/format.h>

#include "base/error.h"
#include "model/gguf/blocks/blocks.h"

namespace kbit {
namespace {

constexpr auto kAttentionGgufNames = std::to_array<GgufName>({
    {AttentionSpec::kNorm, "blk.{}.attn_norm.weight"},
    {AttentionSpec::kQuery, "blk.{}.attn_q.weight"},
    {AttentionSpec::kKey, "blk.{}.attn_k.weight"},
    {AttentionSpec::kValue, "blk.{}.attn_v.weight"},
    {AttentionSpec::kGate, "blk.{}.attn_gate.weight"},
    {AttentionSpec::kQueryNorm, "blk.{}.attn_q_norm.weight"},
    {AttentionSpec::kKeyNorm, "blk.{}.attn_k_norm.weight"},
    {AttentionSpec::kSinks, "blk.{}.attn_sinks.weight"},
    {AttentionSpec::kOutput, "blk.{}.attn_output.weight"},
    {AttentionSpec::kOutputNorm, "blk.{}.post_attention_norm.weight"},
});
constexpr std::array kFusedQkvGgufName{GgufName{AttentionSpec::kQuery, "blk.{}.attn_qkv.weight"}};

/// The ratio of the model's attention scale to the one that llama.cpp applies.
float gguf_query_factor(const AttentionSpec& attention, const GgufLayer& layer) {
  const GgufArchitecture& architecture = layer.architecture;
  if (architecture.multipliers == GgufArchitecture::Multipliers::all) return 1;
  int width = architecture.has_unscaled_scores ? 1 : attention.shape.head_dim;
  if (std::ssize(layer.decoder.layers) == architecture.layers_scaled_by_width)
    width = layer.decoder.hidden_size / attention.shape.heads;
  const auto factor = static_cast<float>(attention.scale * std::sqrt(width));
  return std::fabs(factor - 1) < 1e-6F ? 1 : factor;
}

/// Folds that ratio into the last weight that the queries pass through.
void fold_attention_scale(const AttentionSpec& attention, GgufLayer& layer) {
  const float factor = gguf_query_factor(attention, layer);
  if (attention.qk_norm == QkNorm::weightless) {
    layer.add_constant("blk.{}.attn_q_norm.weight", std::vector(attention.shape.head_dim, factor));
    layer.add_constant("blk.{}.attn_k_norm.weight", std::vector(attention.shape.head_dim, 1.0F));
    return;
  }
  const bool has_norm = attention.qk_norm != QkNorm::none;
  KBIT_CHECK(has_norm || attention.gate != OutputGate::in_query);
  GgufTensor& tensor = layer.tensor(has_norm ? AttentionSpec::kQueryNorm : AttentionSpec::kQuery);
  tensor.factor = factor;
  tensor.scaled_rows = attention.shape.query_width();
}

/// Layers without RoPE are reordered too, so that an adapter fits a base from llama.cpp's
/// converter.
void match_rope_style(const AttentionSpec& attention, GgufLayer& layer) {
  const std::vector<RopeSpec>& ropes = layer.decoder.ropes;
  const int head_dim = attention.shape.head_dim;
  const RopeSpec rope = ropes.empty() ? RopeSpec{head_dim} : ropes[attention.rope.value_or(0)];
  if (rope.style == layer.architecture.rope_style) return;
  KBIT_CHECK(rope.style == RopeStyle::neox && layer.find(AttentionSpec::kQueryNorm) == nullptr);
  for (const ModuleName name : {AttentionSpec::kQuery, AttentionSpec::kKey}) {
    GgufTensor& tensor = layer.tensor(name);
    KBIT_CHECK(!tensor.is_fused);
    tensor.select_rows(interleaved_pairs(tensor.spec.rows / head_dim, head_dim, {0, rope.dims}));
  }
}

}  // namespace

GgufRole map_to_gguf(const AttentionSpec& attention, GgufLayer& layer) {
  const GgufArchitecture& architecture = layer.architecture;
  const AttentionShape& shape = attention.shape;
  architecture.require(
      architecture.allows_any_head_dim || shape.query_width() == layer.decoder.hidden_size,
      "a head_dim other than hidden_size / num_attention_heads");
  architecture.require(architecture.allows_output_bias || !attention.output_bias,
                       "biases on the attention's output");
  architecture.require(
      !attention.alibi || std::ssize(layer.decoder.layers) == architecture.layers_with_alibi,
      fmt::format("ALiBi in other than {} layers", architecture.layers_with_alibi));

  layer.name(kAttentionGgufNames);
  if (layer.tensor(AttentionSpec::kQuery).is_fused) layer.name(kFusedQkvGgufName);
  fold_attention_scale(attention, layer);
  match_rope_style(attention, layer);
  layer.shape.attention = {.heads = shape.heads,
                           .kv_heads = shape.kv_heads,
                           .key_length = shape.head_dim,
                           .value_length = shape.head_dim,
                           .scale = attention.scale,
                           .softcap = attention.softcap,
                           .window = attention.window,
                           .rope = attention.rope,
                           .kv_source = attention.kv_source};
  return GgufRole::token_mixer;
}

}  // namespace kbit
