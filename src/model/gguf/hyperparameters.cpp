#include "model/gguf/hyperparameters.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include <fmt/format.h>

#include "nn/rope.h"

namespace kbit {
namespace {

void require_gguf_layers(const GgufLayout& layout) {
  const GgufArchitecture& architecture = layout.architecture;
  const auto any_layer = [&](auto test) { return std::ranges::any_of(layout.layers, test); };
  architecture.require(std::ssize(layout.layers) <= kMaxGgufLayers,
                       fmt::format("more than {} layers", kMaxGgufLayers));
  architecture.require(
      any_layer([](const GgufLayerShape& layer) { return layer.attention.has_value(); }),
      "no attention layer");
  architecture.require(!architecture.is_hybrid || any_layer(&GgufLayerShape::is_recurrent),
                       "only attention layers");
  architecture.require(!architecture.has_windows() || layout.window() != 0,
                       "no sliding-window layer");

  using Experts = GgufArchitecture::Experts;
  const bool has_experts = any_layer(&GgufLayerShape::has_experts);
  architecture.require(has_experts || architecture.experts == Experts::all_or_none, "no experts");
  bool needs_experts = has_experts && architecture.experts != Experts::after_dense_layers;
  for (const GgufLayerShape& layer : layout.layers) {
    architecture.require(layer.has_experts || layer.mlp_width == 0 || !needs_experts,
                         "dense layers among those with experts");
    needs_experts |= layer.has_experts;
  }
}

/// Adds a list of `sizes`, one for each layer, or only `usual` where that is enough.
void add_layer_sizes(GgufLayout& layout, std::string_view key, int usual,
                     const std::vector<std::int32_t>& sizes) {
  if (layout.architecture.lists_layer_sizes &&
      std::ranges::count(sizes, usual) < std::ssize(sizes)) {
    layout.keys.add(key, sizes);
  } else {
    layout.keys.add_size(key, usual);
  }
}

void add_gguf_sizes(GgufLayout& layout) {
  const DecoderSpec& spec = layout.spec;
  const GgufHeads& heads = layout.main_heads();
  GgufKeys& keys = layout.keys;
  std::vector<std::int32_t> widths;
  std::vector<std::int32_t> kv_heads;
  for (const GgufLayerShape& layer : layout.layers) {
    widths.push_back(layer.mlp_width);
    kv_heads.push_back(layer.attention ? layer.attention->kv_heads : 0);
  }
  keys.add_size("embedding_length", spec.hidden_size);
  keys.add_size("block_count", std::ssize(spec.layers));
  add_layer_sizes(layout, "feed_forward_length", widths.front(), widths);
  keys.add_size("attention.head_count", heads.heads);
  add_layer_sizes(layout, "attention.head_count_kv", heads.kv_heads, kv_heads);
  keys.add_size("attention.key_length", heads.key_length);
  keys.add_size("attention.value_length", heads.value_length);
  keys.add(
      spec.norm.layer_norm ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon",
      spec.norm.epsilon);
  if (layout.architecture.experts == GgufArchitecture::Experts::after_dense_layers) {
    keys.add_size("leading_dense_block_count",
                  std::ranges::count(layout.layers, false, &GgufLayerShape::has_experts));
  }
}

void add_gguf_multipliers(GgufLayout& layout) {
  using enum GgufArchitecture::Multipliers;
  const DecoderSpec& spec = layout.spec;
  const auto multipliers = layout.architecture.multipliers;
  layout.architecture.require((spec.residual_scale == 1 || multipliers == all) &&
                                  (spec.head.scale == 1 || multipliers != none),
                              "multipliers on its blocks' outputs or its logits");
  if (multipliers == logits) layout.keys.add("logit_scale", spec.head.scale);
  if (multipliers != all) return;
  layout.keys.add("embedding_scale", spec.embedding_scale);
  layout.keys.add("attention.scale", layout.main_heads().scale);
  layout.keys.add("residual_scale", spec.residual_scale);
  // These architectures divide by it.
  layout.keys.add("logit_scale", 1 / spec.head.scale);
}

/// What each frequency is divided by. A frequency of zero gets a divisor that all but stops it.
std::vector<float> rope_divisors_of(const RopeSpec& rope) {
  const std::vector<float> slowed = rope_frequencies(rope);
  std::vector<float> divisors = rope_frequencies({rope.dims, rope.theta});
  for (size_t i = 0; i < divisors.size(); ++i)
    divisors[i] = slowed[i] != 0 ? divisors[i] / slowed[i] : 1e30F;
  return divisors;
}

void add_rope_tensors(GgufLayout& layout, const RopeSpec& rope) {
  using enum GgufArchitecture::RopeDivisors;
  const GgufArchitecture& architecture = layout.architecture;
  const bool is_llama3 = std::holds_alternative<Llama3Scaling>(rope.scaling);
  const bool has_divisors = is_llama3 || std::holds_alternative<ProportionalScaling>(rope.scaling);
  architecture.require(!has_divisors || architecture.rope_divisors != none,
                       is_llama3 ? "llama3 RoPE scaling" : "proportional RoPE");
  std::vector<GgufTensor> tensors;
  if (const auto* scaling = std::get_if<LongRopeScaling>(&rope.scaling)) {
    architecture.require(architecture.has_long_rope, "longrope RoPE scaling");
    tensors = {GgufTensor::constant("rope_factors_long.weight", scaling->long_factors),
               GgufTensor::constant("rope_factors_short.weight", scaling->short_factors)};
  } else if (architecture.rope_divisors == required ? layout.main_heads().window == 0
                                                    : has_divisors) {
    tensors = {GgufTensor::constant(
        "rope_freqs.weight",
        has_divisors ? rope_divisors_of(rope) : std::vector<float>(rope.dims / 2, 1))};
  }
  layout.tensors.insert(layout.tensors.begin(), tensors.begin(), tensors.end());
}

void add_sliding_rope(GgufLayout& layout, const RopeSpec& full) {
  using enum GgufArchitecture::SlidingRope;
  const GgufArchitecture& architecture = layout.architecture;
  const RopeSpec& sliding = layout.spec.ropes.back();
  architecture.require(architecture.sliding_rope == same
                           ? sliding == full
                           : std::holds_alternative<std::monostate>(sliding.scaling),
                       "RoPE scaling in sliding-window layers");
  if (architecture.sliding_rope != own_base) {
    architecture.require(sliding.theta == full.theta,
                         "another rope_theta in sliding-window layers");
    return;
  }
  layout.keys.add("rope.freq_base_swa", sliding.theta);
  // Ollama reads the same value under this key.
  layout.keys.add("rope.local.freq_base", sliding.theta);
  if (sliding.dims != full.dims) layout.keys.add_size("rope.dimension_count_swa", sliding.dims);
}

void add_rope_scaling(GgufLayout& layout, const RopeSpec& rope) {
  const GgufArchitecture& architecture = layout.architecture;
  GgufKeys& keys = layout.keys;
  float magnitude = rope.magnitude;
  if (const auto* linear = std::get_if<LinearScaling>(&rope.scaling)) {
    keys.add("rope.scaling.type", "linear");
    keys.add("rope.scaling.factor", linear->factor);
  } else if (const auto* yarn = std::get_if<YarnScaling>(&rope.scaling)) {
    architecture.require(yarn->slow_rotations == 1 && yarn->fast_rotations == 32 &&
                             (yarn->truncated || architecture.expects_untruncated_yarn),
                         "YaRN with its own beta_fast, beta_slow or truncate");
    keys.add("rope.scaling.type", "yarn");
    keys.add("rope.scaling.factor", yarn->factor);
    keys.add_size("rope.scaling.original_context_length", yarn->original_context);
    if (!yarn->truncated) keys.add("rope.scaling.yarn_truncate", false);
    // llama.cpp applies YaRN's default attention factor itself.
    magnitude /= 1 + 0.1F * std::log(std::max(1.0F, yarn->factor));
  } else if (const auto* long_rope = std::get_if<LongRopeScaling>(&rope.scaling)) {
    keys.add("rope.scaling.type", "longrope");
    keys.add_size("rope.scaling.original_context_length", long_rope->original_context);
  }
  if (std::fabs(magnitude - 1) > 1e-6F) {
    // llama.cpp would apply the factor in the sliding-window layers too.
    architecture.require(architecture.sliding_rope != GgufArchitecture::SlidingRope::own_base,
                         "its own attention_factor beside sliding-window layers");
    keys.add("rope.scaling.attn_factor", magnitude);
  }
  if (rope.query_growth == 0) return;
  architecture.require(architecture.has_query_scaling, "llama_4_scaling_beta");
  keys.add("attention.temperature_scale", rope.query_growth);
  keys.add_size("rope.scaling.original_context_length", rope.query_period);
}

/// The first of the model's RoPE variants is that of its full-attention layers, and the last is
/// that of its sliding-window layers.
void add_gguf_rope(GgufLayout& layout) {
  if (layout.spec.ropes.empty()) return;
  const GgufArchitecture& architecture = layout.architecture;
  for (int i = 0; i < std::ssize(layout.layers); ++i) {
    const GgufLayerShape& layer = layout.layers[i];
    const bool is_nope =
        (architecture.nope_period != 0 && (i + 1) % architecture.nope_period == 0) ||
        (architecture.has_nope_full_layers && layer.window() == 0);
    architecture.require(!layer.attention || layer.attention->rope.has_value() != is_nope,
                         "its own pattern of NoPE layers");
  }
  const RopeSpec& rope = layout.spec.ropes.front();
  add_rope_tensors(layout, rope);
  layout.keys.add_size("rope.dimension_count", rope.dims);
  layout.keys.add("rope.freq_base", rope.theta);
  add_sliding_rope(layout, rope);
  add_rope_scaling(layout, rope);
}

void add_gguf_windows(GgufLayout& layout) {
  const GgufArchitecture& architecture = layout.architecture;
  if (!architecture.has_windows()) return;
  for (const GgufLayerShape& layer : layout.layers) {
    if (layer.window() != 0) layout.keys.add_size("attention.sliding_window", layer.window());
  }
  // Older readers know only the usual pattern.
  const std::vector<bool> slides = layout.sliding_layers();
  if (architecture.lists_windows || !all_but_every_nth(slides, architecture.window_period))
    layout.keys.add("attention.sliding_window_pattern", slides);
}

void add_gguf_softcaps(GgufLayout& layout) {
  // This softcap is so high that it changes nothing.
  constexpr float kNoSoftcap = 1e4;
  for (const auto& [key, softcap] :
       {std::pair{"attn_logit_softcapping", layout.main_heads().softcap},
        std::pair{"final_logit_softcapping", layout.spec.head.softcap}}) {
    if (softcap != 0 || layout.architecture.always_softcaps)
      layout.keys.add(key, softcap != 0 ? softcap : kNoSoftcap);
  }
}

}  // namespace

void add_hyperparameters(GgufLayout& layout, const GgufKeys& block_keys) {
  require_gguf_layers(layout);
  add_gguf_sizes(layout);
  add_gguf_multipliers(layout);
  layout.keys.add(block_keys);
  add_gguf_rope(layout);
  add_gguf_windows(layout);
  add_gguf_softcaps(layout);
}

}  // namespace kbit
