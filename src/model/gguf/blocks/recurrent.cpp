// Gated DeltaNet, Mamba-2 and the short convolution. llama.cpp calls the first two SSMs.
#include <array>
#include <cmath>
#include <numeric>

#include "model/gguf/blocks/blocks.h"
#include "nn/blocks/gated_delta_net.h"
#include "nn/blocks/mamba2.h"
#include "nn/blocks/short_conv.h"

namespace kbit {
namespace {

constexpr auto kDeltaNetGgufNames = std::to_array<GgufName>({
    {GatedDeltaNetSpec::kNorm, "blk.{}.attn_norm.weight"},
    {GatedDeltaNetSpec::kQkv, "blk.{}.attn_qkv.weight"},
    {GatedDeltaNetSpec::kOutputGate, "blk.{}.attn_gate.weight"},
    {GatedDeltaNetSpec::kBeta, "blk.{}.ssm_beta.weight"},
    {GatedDeltaNetSpec::kStep, "blk.{}.ssm_alpha.weight"},
    {GatedDeltaNetSpec::kConv, "blk.{}.ssm_conv1d.weight"},
    {GatedDeltaNetSpec::kLogRate, "blk.{}.ssm_a"},
    {GatedDeltaNetSpec::kStepBias, "blk.{}.ssm_dt.bias"},
    {GatedDeltaNetSpec::kHeadNorm, "blk.{}.ssm_norm.weight"},
    {GatedDeltaNetSpec::kOutput, "blk.{}.ssm_out.weight"},
});
constexpr std::array kBetaAlphaGgufName{GgufName{GatedDeltaNetSpec::kBeta, "blk.{}.ssm_ba.weight"}};

constexpr auto kMamba2GgufNames = std::to_array<GgufName>({
    {Mamba2Spec::kNorm, "blk.{}.attn_norm.weight"},
    {Mamba2Spec::kInput, "blk.{}.ssm_in.weight"},
    {Mamba2Spec::kConv, "blk.{}.ssm_conv1d.weight"},
    {Mamba2Spec::kLogRate, "blk.{}.ssm_a"},
    {Mamba2Spec::kStepBias, "blk.{}.ssm_dt.bias"},
    {Mamba2Spec::kSkip, "blk.{}.ssm_d"},
    {Mamba2Spec::kGatedNorm, "blk.{}.ssm_norm.weight"},
    {Mamba2Spec::kOutput, "blk.{}.ssm_out.weight"},
});

constexpr auto kShortConvGgufNames = std::to_array<GgufName>({
    {ShortConvSpec::kNorm, "blk.{}.attn_norm.weight"},
    {ShortConvSpec::kInput, "blk.{}.shortconv.in_proj.weight"},
    {ShortConvSpec::kConv, "blk.{}.shortconv.conv.weight"},
    {ShortConvSpec::kOutput, "blk.{}.shortconv.out_proj.weight"},
    {ShortConvSpec::kOutputNorm, "blk.{}.post_attention_norm.weight"},
});

GgufRole as_recurrent_layer(int taps, GgufLayer& layer) {
  layer.architecture.require(taps > 1, "a convolution of width 1");
  layer.shape.is_recurrent = true;
  return GgufRole::token_mixer;
}

void add_ssm_keys(const ScanShape& shape, int taps, GgufKeys& keys) {
  keys.add_size("ssm.conv_kernel", taps);
  keys.add_size("ssm.inner_size", shape.value_width());
  keys.add_size("ssm.state_size", shape.key_dim);
  keys.add_size("ssm.time_step_rank", shape.heads);
  keys.add_size("ssm.group_count", shape.key_heads);
}

void append_order(GgufOrder& order, const GgufOrder& more, std::int64_t offset = 0) {
  for (const std::int64_t index : more) order.push_back(offset + index);
}

/// Sorts the rows of a matrix that has q, k, v and z for each key head into all q, all k and all v,
/// and moves z to a tensor of its own.
void separate_qkvz(const ScanShape& shape, GgufLayer& layer) {
  const std::int64_t keys = shape.key_dim;
  const std::int64_t values = shape.value_width() / shape.key_heads;
  const auto of_each_head = [&](Range run) {
    return run_of_each_group(shape.key_heads, 2 * (keys + values), run);
  };
  GgufTensor& qkv = layer.tensor(GatedDeltaNetSpec::kQkv);
  layer.split_off(qkv, "blk.{}.attn_gate.weight")
      .select_rows(of_each_head({2 * keys + values, values}));
  GgufOrder rows;
  for (const Range run : {Range{0, keys}, Range{keys, keys}, Range{2 * keys, values}})
    append_order(rows, of_each_head(run));
  qkv.select_rows(rows);
}

/// In llama.cpp's Qwen3.5, value head h reads key head h % key_heads. So the first value head of
/// each key head comes first, then the second of each, and so on.
void tile_value_heads(const ScanShape& shape, GgufLayer& layer) {
  const int repeats = shape.heads / shape.key_heads;
  if (repeats == 1) return;
  const auto tiled = [&](std::int64_t size) {
    GgufOrder order;
    for (int i = 0; i < repeats; ++i)
      append_order(order, run_of_each_group(shape.key_heads, repeats * size, {i * size, size}));
    return order;
  };
  const GgufOrder heads = tiled(1);
  const GgufOrder values = tiled(shape.value_dim);
  GgufOrder qkv(2 * shape.key_width());
  std::iota(qkv.begin(), qkv.end(), 0);
  append_order(qkv, values, 2 * shape.key_width());

  using Spec = GatedDeltaNetSpec;
  for (const ModuleName name : {Spec::kQkv, Spec::kConv}) layer.tensor(name).select_rows(qkv);
  for (const ModuleName name : {Spec::kBeta, Spec::kStep}) layer.tensor(name).select_rows(heads);
  for (const ModuleName name : {Spec::kLogRate, Spec::kStepBias})
    layer.tensor(name).column_order = heads;
  layer.tensor(Spec::kOutputGate).select_rows(values);
  layer.tensor(Spec::kOutput).column_order = values;
}

}  // namespace

GgufRole map_to_gguf(const GatedDeltaNetSpec& delta_net, GgufLayer& layer) {
  const ScanShape& shape = delta_net.shape;
  layer.architecture.require(shape.key_dim == shape.value_dim,
                             "a linear_value_head_dim other than its linear_key_head_dim");
  // llama.cpp also uses this epsilon to normalize the queries and keys, where the model has 1e-6.
  layer.architecture.require(layer.decoder.norm.epsilon == 1e-6F,
                             "an rms_norm_eps other than 1e-6");
  layer.name(kDeltaNetGgufNames);
  layer.tensor(GatedDeltaNetSpec::kLogRate).negated_exp = true;
  if (delta_net.interleaved) {
    layer.name(kBetaAlphaGgufName);
    separate_qkvz(shape, layer);
  } else {
    tile_value_heads(shape, layer);
  }
  add_ssm_keys(shape, delta_net.taps, layer.keys);
  return as_recurrent_layer(delta_net.taps, layer);
}

GgufRole map_to_gguf(const Mamba2Spec& mamba, GgufLayer& layer) {
  const GgufArchitecture& architecture = layer.architecture;
  const ScanShape& shape = mamba.shape;
  architecture.require(!mamba.projection_bias, "biases on Mamba's projections");
  architecture.require(mamba.min_step <= 0 && std::isinf(mamba.max_step), "a time_step_limit");
  layer.name(kMamba2GgufNames);
  layer.tensor(Mamba2Spec::kGatedNorm).reshaped = {shape.key_heads,
                                                   shape.value_width() / shape.key_heads};
  for (const ModuleName name : {Mamba2Spec::kLogRate, Mamba2Spec::kSkip})
    layer.tensor(name).reshaped = {shape.heads, 1};
  layer.tensor(Mamba2Spec::kLogRate).negated_exp = true;
  // llama.cpp needs the bias, which is zero if the model has none.
  layer.tensor(Mamba2Spec::kConv).spec.has_bias = true;
  add_ssm_keys(shape, mamba.taps, layer.keys);
  return as_recurrent_layer(mamba.taps, layer);
}

GgufRole map_to_gguf(const ShortConvSpec& conv, GgufLayer& layer) {
  layer.architecture.require(!conv.bias, "conv_bias turned on");
  layer.name(kShortConvGgufNames);
  layer.keys.add_size("shortconv.l_cache", conv.taps);
  return as_recurrent_layer(conv.taps, layer);
}

}  // namespace kbit
