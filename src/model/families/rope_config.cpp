#include "model/families/rope_config.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "nn/blocks/attention.h"

namespace kbit {
namespace {

constexpr const char* kRotaryFractionKey = "partial_rotary_factor";

/// The size of the heads in the first attention block. A model without one uses no RoPE table, so
/// any valid size serves it.
int first_head_dim(const DecoderSpec& spec) {
  for (const LayerSpec& layer : spec.layers) {
    if (const auto* attention = layer.find<AttentionSpec>()) return attention->shape.head_dim;
  }
  return 128;
}

int rope_dims(const Config& rope_config, const Config& config, int head_dim, bool may_be_partial) {
  const std::string key = kRotaryFractionKey;
  const Config& place = rope_config.has(key) ? rope_config : config;
  const float fraction = place.positive(key, 1);
  if (fraction != 1 && !may_be_partial) throw place.unsupported(key, "1");
  // The small addend makes up for fractions such as 0.35, which are slightly less as a float.
  const auto dims = static_cast<int>(head_dim * std::min(fraction, 2.0F) + 1e-3);
  if (dims % 2 == 0 && dims > 0 && dims <= head_dim) return dims;
  if (fraction == 1) throw config.bad_value("head_dim", "an even size of head");
  throw place.bad_value(
      key, fmt::format("a fraction that is an even number of a head's {} values", head_dim));
}

ProportionalScaling read_proportional(const Config& rope_config, const Config& config,
                                      int head_dim) {
  const Config& place = rope_config.has(kRotaryFractionKey) ? rope_config : config;
  const float fraction = place.positive(kRotaryFractionKey, 1);
  if (fraction > 1) throw place.bad_value(kRotaryFractionKey, "a fraction of at most 1");
  if (head_dim % 2 != 0) throw config.bad_value("head_dim", "an even size of head");
  return {static_cast<int>(head_dim * fraction + 1e-3) / 2, rope_config.positive("factor", 1)};
}

std::vector<float> read_factors(const Config& rope_config, const std::string& key, int pairs) {
  auto factors = rope_config.list<float>(key);
  if (std::ssize(factors) != pairs || std::ranges::min(factors) <= 0) {
    throw rope_config.bad_value(key, fmt::format("a list of {} numbers above zero", pairs));
  }
  return factors;
}

float yarn_magnitude(const Config& rope_config, float factor) {
  const auto growth = [&](double rate) {
    return factor <= 1 ? 1 : 1 + 0.1 * rate * std::log(factor);
  };
  const float rate = rope_config.get<float>("mscale").value_or(0);
  const float divisor_rate = rope_config.get<float>("mscale_all_dim").value_or(0);
  return static_cast<float>(rate != 0 && divisor_rate != 0 ? growth(rate) / growth(divisor_rate)
                                                           : growth(1));
}

}  // namespace

RopeSpec read_rope(const Config& config, const DecoderSpec& spec, const RopeRules& rules) {
  const Config current = config.section("rope_parameters");
  Config old = config.section("rope_scaling");
  if (old.keys().empty()) return read_rope(current, config, spec, rules);
  // `rope_scaling` wins, as in transformers. Users add it by hand, and expect `rope_theta` to stay.
  if (current.has("rope_theta") && !config.has("rope_theta"))
    old = old.with_defaults(fmt::format(R"({{"rope_theta": {}}})", current.positive("rope_theta")));
  return read_rope(old, config, spec, rules);
}

RopeSpec read_rope(const Config& rope_config, const Config& config, const DecoderSpec& spec,
                   const RopeRules& rules) {
  const std::string type_key = rope_config.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope_config.get<std::string>(type_key).value_or("default");
  const int head_dim = rules.head_dim != 0 ? rules.head_dim : first_head_dim(spec);
  RopeSpec rope{.dims = type == "proportional"
                            ? head_dim
                            : rope_dims(rope_config, config, head_dim, rules.partial),
                .theta = rope_config.positive("rope_theta", config.positive("rope_theta", 10000))};
  // M-RoPE's keys are ignored: a text token's three positions are equal, which gives plain RoPE.
  for (const char* key : {"short_mscale", "long_mscale"}) rope_config.require(key, "null");
  const std::string original_key = "original_max_position_embeddings";
  const int original =
      config.size(original_key, rope_config.size(original_key, spec.max_positions));
  const float stretch = static_cast<float>(spec.max_positions) / static_cast<float>(original);
  if (rules.scales_queries) {
    const auto growth = rope_config.get<float>("llama_4_scaling_beta");
    if (!growth) throw rope_config.bad_value("llama_4_scaling_beta", "a number");
    rope.query_growth = *growth;
    rope.query_period = rope_config.size(original_key);
  }

  if (type == "linear") {
    rope.scaling = LinearScaling{rope_config.positive("factor")};
  } else if (type == "llama3") {
    rope.scaling =
        Llama3Scaling{rope_config.positive("factor"), rope_config.positive("low_freq_factor"),
                      rope_config.positive("high_freq_factor"), original};
  } else if (type == "longrope" || type == "su" || (type == "yarn" && rules.yarn_is_long_rope)) {
    rope.scaling =
        LongRopeScaling{read_factors(rope_config, "short_factor", rope.dims / 2),
                        read_factors(rope_config, "long_factor", rope.dims / 2), original};
    const double factor = std::max(1.0F, rope_config.positive("factor", stretch));
    const double magnitude = std::sqrt(1 + std::log(factor) / std::log(std::max(2, original)));
    rope.magnitude = rope_config.positive("attention_factor", static_cast<float>(magnitude));
  } else if (type == "yarn") {
    const float factor = rope_config.positive("factor", stretch);
    rope.scaling = YarnScaling{factor, rope_config.positive("beta_slow", 1),
                               rope_config.positive("beta_fast", 32), original,
                               rope_config.get<bool>("truncate").value_or(true)};
    rope.magnitude = rope_config.positive("attention_factor", yarn_magnitude(rope_config, factor));
  } else if (type == "proportional") {
    rope.scaling = read_proportional(rope_config, config, head_dim);
  } else if (type != "default" && type != "mrope") {
    throw rope_config.unsupported(type_key,
                                  "default, linear, llama3, yarn, longrope or proportional");
  }
  return rope;
}

Config rope_parameters_by_layer_type(const Config& config) {
  Config by_type = config.section("rope_parameters");
  for (const std::string& key : by_type.keys()) {
    if (by_type.has(key) && key != "sliding_attention" && key != "full_attention")
      throw config.bad_value("rope_parameters", "an object with an entry for each layer type");
  }
  return by_type;
}

void use_rope(DecoderSpec& spec, RopeSpec rope) {
  if (const auto* yarn = std::get_if<YarnScaling>(&rope.scaling)) {
    // People switch YaRN on by adding it to a config that still has the original context.
    const double reach = std::min<double>(yarn->original_context * yarn->factor, 1 << 24);
    spec.max_positions = std::max(spec.max_positions, static_cast<int>(reach));
  }
  spec.ropes = {std::move(rope)};
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>()) attention.rope = 0;
}

void use_ropes(DecoderSpec& spec, RopeSpec full, RopeSpec sliding) {
  use_rope(spec, std::move(full));
  spec.ropes.push_back(std::move(sliding));
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.rope = attention.window != 0 ? 1 : 0;
}

void use_rope_by_layer_type(DecoderSpec& spec, const Config& sliding, const Config& full,
                            const Config& config) {
  RopeRules sliding_rules;
  RopeRules full_rules;
  for (const AttentionSpec& attention : spec.blocks<AttentionSpec>())
    (attention.window != 0 ? sliding_rules : full_rules).head_dim = attention.shape.head_dim;
  use_ropes(spec, read_rope(full, config, spec, full_rules),
            read_rope(sliding, config, spec, sliding_rules));
}

}  // namespace kbit
