#include "nn/blocks/mla.h"

#include <array>
#include <cmath>
#include <variant>

#include "model/gguf/blocks/blocks.h"

namespace kbit {
namespace {

constexpr auto kMlaGgufNames = std::to_array<GgufName>({
    {MlaSpec::kNorm, "blk.{}.attn_norm.weight"},
    {MlaSpec::kQuery, "blk.{}.attn_q.weight"},
    {MlaSpec::kQueryDown, "blk.{}.attn_q_a.weight"},
    {MlaSpec::kQueryNorm, "blk.{}.attn_q_a_norm.weight"},
    {MlaSpec::kQueryUp, "blk.{}.attn_q_b.weight"},
    {MlaSpec::kKvDown, "blk.{}.attn_kv_a_mqa.weight"},
    {MlaSpec::kKvNorm, "blk.{}.attn_kv_a_norm.weight"},
    {MlaSpec::kKvUp, "blk.{}.attn_k_b.weight"},
    {MlaSpec::kOutput, "blk.{}.attn_output.weight"},
});

/// llama.cpp gives all norms one epsilon. Multiplying a norm's input by c divides its epsilon by
/// c², so the rows that make the latent carry the difference.
void fold_latent_epsilon(ModuleName down, ModuleName norm, GgufLayer& layer) {
  const NormSpec& norms = layer.decoder.norm;
  GgufTensor& tensor = layer.tensor(down);
  tensor.factor = std::sqrt(norms.epsilon / norms.epsilon_of(norm));
  tensor.scaled_rows = layer.tensor(norm).spec.cols;
  if (tensor.factor != 1) layer.keys.add(kFoldedEpsilonKey, norms.epsilon_of(norm));
}

/// The ratio of the model's attention scale to llama.cpp's, which includes the square of RoPE's
/// magnitude. With linear scaling it includes that of YaRN's default magnitude.
float mla_query_factor(const MlaSpec& mla, const RopeSpec& rope) {
  double magnitude = rope.magnitude;
  if (const auto* linear = std::get_if<LinearScaling>(&rope.scaling))
    magnitude *= 1 + 0.1 * std::log(linear->factor);
  const auto factor =
      static_cast<float>(mla.scale * std::sqrt(mla.query_dim()) / (magnitude * magnitude));
  return std::fabs(factor - 1) < 1e-6F ? 1 : factor;
}

/// llama.cpp absorbs the up projection, and so takes a matrix for each head's keys, transposed, and
/// one for its values.
void split_kv_up(const MlaSpec& mla, GgufLayer& layer) {
  const int head_rows = mla.nope_dim + mla.value_dim;
  GgufTensor& keys = layer.tensor(MlaSpec::kKvUp);
  GgufTensor& values = layer.split_off(keys, "blk.{}.attn_v_b.weight");
  values.select_rows(run_of_each_group(mla.heads, head_rows, {mla.nope_dim, mla.value_dim}));
  values.reshaped = {mla.heads, mla.value_dim, mla.kv_rank};
  keys.select_rows(run_of_each_group(mla.heads, head_rows, {0, mla.nope_dim}));
  keys.transposed_rows = mla.nope_dim;
}

}  // namespace

GgufRole map_to_gguf(const MlaSpec& mla, GgufLayer& layer) {
  layer.architecture.require(!mla.bias, "attention_bias turned on");
  layer.name(kMlaGgufNames);
  // llama.cpp multiplies by these without looking for a LoRA.
  for (const ModuleName name : {MlaSpec::kQuery, MlaSpec::kQueryDown, MlaSpec::kQueryUp,
                                MlaSpec::kKvDown, MlaSpec::kKvUp}) {
    if (GgufTensor* tensor = layer.find(name)) tensor->takes_lora = false;
  }
  if (mla.query_rank != 0) fold_latent_epsilon(MlaSpec::kQueryDown, MlaSpec::kQueryNorm, layer);
  fold_latent_epsilon(MlaSpec::kKvDown, MlaSpec::kKvNorm, layer);
  split_kv_up(mla, layer);

  const RopeSpec& rope = layer.decoder.ropes[mla.rope];
  GgufTensor& query = layer.tensor(mla.query_rank != 0 ? MlaSpec::kQueryUp : MlaSpec::kQuery);
  query.factor = mla_query_factor(mla, rope);
  query.scaled_rows = query.spec.rows;
  if (rope.style == RopeStyle::neox) {
    query.select_rows(interleaved_pairs(mla.heads, mla.query_dim(), {mla.nope_dim, mla.rope_dim}));
    layer.tensor(MlaSpec::kKvDown)
        .select_rows(interleaved_pairs(1, mla.kv_rank + mla.rope_dim, {mla.kv_rank, mla.rope_dim}));
  }

  layer.keys.add_size("attention.q_lora_rank", mla.query_rank);
  layer.keys.add_size("attention.kv_lora_rank", mla.kv_rank);
  layer.keys.add_size("attention.key_length_mla", mla.query_dim());
  layer.keys.add_size("attention.value_length_mla", mla.value_dim);
  layer.shape.attention = {.heads = mla.heads,
                           .kv_heads = 1,
                           .key_length = mla.kv_rank + mla.rope_dim,
                           .value_length = mla.kv_rank,
                           .rope = mla.rope};
  return GgufRole::token_mixer;
}

}  // namespace kbit
