#include "model/families/rotary_config.h"

#include <algorithm>
#include <cmath>

namespace kbit {
namespace {

int rotated_dims(const Config& rope, const Config& config, int head_dim, bool may_be_partial) {
  const std::string key = "partial_rotary_factor";
  const Config& place = rope.has(key) ? rope : config;
  const float share = place.positive(key, 1);
  if (share != 1 && !may_be_partial) throw place.unsupported(key, "1");
  // A share such as 0.35 is a little less as a float.
  const auto dims = static_cast<int>(head_dim * std::min(share, 2.0F) + 1e-3);
  if (dims % 2 == 0 && dims > 0 && dims <= head_dim) return dims;
  if (share == 1) throw config.bad_value("head_dim", "an even size of head");
  throw place.bad_value(
      key, fmt::format("a share that is an even number of a head's {} values", head_dim));
}

std::vector<float> read_factors(const Config& rope, const std::string& key, int pairs) {
  auto factors = rope.get<std::vector<float>>(key).value_or(std::vector<float>());
  if (std::ssize(factors) != pairs || std::ranges::min(factors) <= 0) {
    throw rope.bad_value(key, fmt::format("a list of {} numbers above zero", pairs));
  }
  return factors;
}

float yarn_magnitude(const Config& rope, float factor) {
  const auto growth = [&](double rate) {
    return factor <= 1 ? 1 : 1 + 0.1 * rate * std::log(factor);
  };
  const float rate = rope.get<float>("mscale").value_or(0);
  const float divisor_rate = rope.get<float>("mscale_all_dim").value_or(0);
  return static_cast<float>(rate != 0 && divisor_rate != 0 ? growth(rate) / growth(divisor_rate)
                                                           : growth(1));
}

}  // namespace

RotarySpec read_rotary(const Config& config, const DecoderSpec& spec, const RotaryRules& rules) {
  const Config current = config.section("rope_parameters");
  Config old = config.section("rope_scaling");
  if (old.keys().empty()) return read_rotary(current, config, spec, rules);
  // The older key wins, as in transformers. People add it by hand, and mean the base to stay.
  if (current.has("rope_theta") && !config.has("rope_theta"))
    old = old.with_defaults(fmt::format(R"({{"rope_theta": {}}})", current.positive("rope_theta")));
  return read_rotary(old, config, spec, rules);
}

RotarySpec read_rotary(const Config& rope, const Config& config, const DecoderSpec& spec,
                       const RotaryRules& rules) {
  RotarySpec rotary{
      .dims = rotated_dims(rope, config, spec.layers[0].attention.shape.head_dim, rules.partial),
      .theta = rope.positive("rope_theta", config.positive("rope_theta", 10000))};
  for (const char* key : {"mrope_section", "short_mscale", "long_mscale"})
    rope.require(key, "null");
  const std::string type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.get<std::string>(type_key).value_or("default");
  const std::string original_key = "original_max_position_embeddings";
  const int original = config.size(original_key, rope.size(original_key, spec.max_positions));
  const float stretch = static_cast<float>(spec.max_positions) / static_cast<float>(original);

  if (type == "linear") {
    rotary.scaling = LinearScaling{rope.positive("factor")};
  } else if (type == "llama3") {
    rotary.scaling = BandScaling{rope.positive("factor"), rope.positive("low_freq_factor"),
                                 rope.positive("high_freq_factor"), original};
  } else if (type == "longrope" || type == "su" || (type == "yarn" && rules.yarn_is_long_rope)) {
    rotary.scaling = LongRopeScaling{read_factors(rope, "short_factor", rotary.dims / 2),
                                     read_factors(rope, "long_factor", rotary.dims / 2), original};
    const double factor = std::max(1.0F, rope.positive("factor", stretch));
    const double magnitude = std::sqrt(1 + std::log(factor) / std::log(std::max(2, original)));
    rotary.magnitude = rope.positive("attention_factor", static_cast<float>(magnitude));
  } else if (type == "yarn") {
    const float factor = rope.positive("factor", stretch);
    rotary.scaling =
        YarnScaling{factor, rope.positive("beta_slow", 1), rope.positive("beta_fast", 32), original,
                    rope.get<bool>("truncate").value_or(true)};
    rotary.magnitude = rope.positive("attention_factor", yarn_magnitude(rope, factor));
  } else if (type != "default") {
    throw rope.unsupported(type_key, "default, linear, llama3, yarn or longrope");
  }
  return rotary;
}

void use_rotary(DecoderSpec& spec, RotarySpec rotary) {
  if (const auto* yarn = std::get_if<YarnScaling>(&rotary.scaling)) {
    // People switch YaRN on by adding it to a config that still has the original context.
    const double reach = std::min<double>(yarn->original_context * yarn->factor, 1 << 24);
    spec.max_positions = std::max(spec.max_positions, static_cast<int>(reach));
  }
  spec.rotaries = {std::move(rotary)};
  for (LayerSpec& layer : spec.layers) layer.attention.rotary = 0;
}

}  // namespace kbit
