// RoPE's settings in a GGUF file, as transformers' `rope_parameters`.
#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include <fmt/format.h>

#include "model/gguf/config_reader.h"
#include "nn/rope.h"

namespace kbit {
namespace {

Json json_of_floats(const std::vector<float>& values) {
  Json list = Json::array();
  for (const float value : values) list.push_back(shortest_double(value));
  return list;
}

Json long_rope_json(const std::vector<float>& short_factors, const std::vector<float>& long_factors,
                    int original, int context, double magnitude) {
  return {{"rope_type", "longrope"},
          {"short_factor", json_of_floats(short_factors)},
          {"long_factor", json_of_floats(long_factors)},
          {"original_max_position_embeddings", original},
          {"factor", std::max(1.0, static_cast<double>(context) / std::max(1, original))},
          {"attention_factor", magnitude}};
}

/// Finds the settings of Llama 3's scaling that give `divisors`, if its bands are the usual ones.
std::optional<Json> llama3_json(const std::vector<float>& divisors, const RopeSpec& plain,
                                const std::vector<int>& originals) {
  const std::vector<float> frequencies = rope_frequencies(plain);
  const float factor = divisors.back();
  for (const int original : originals) {
    RopeSpec scaled = plain;
    scaled.scaling = Llama3Scaling{factor, 1, 4, original};
    const std::vector<float> slowed = rope_frequencies(scaled);
    bool matches = true;
    for (size_t i = 0; i < slowed.size(); ++i)
      matches = matches && std::fabs(slowed[i] * divisors[i] / frequencies[i] - 1) < 1e-5F;
    if (!matches) continue;
    return Json{{"rope_type", "llama3"},
                {"factor", shortest_double(factor)},
                {"low_freq_factor", 1.0},
                {"high_freq_factor", 4.0},
                {"original_max_position_embeddings", original}};
  }
  return std::nullopt;
}

/// Recognizes divisors that are all equal, or all equal up to those that stop their pairs.
std::optional<Json> uniform_divisors_json(const std::vector<float>& divisors) {
  const auto is_stopped = [](float divisor) { return divisor > 1e29F; };
  const auto pairs = std::ranges::count(divisors, divisors.front());
  if (!std::all_of(divisors.begin() + pairs, divisors.end(), is_stopped)) return std::nullopt;
  const double factor = shortest_double(divisors.front());
  if (pairs < std::ssize(divisors)) {
    return Json{{"rope_type", "proportional"},
                {"partial_rotary_factor",
                 static_cast<double>(pairs) / static_cast<double>(divisors.size())},
                {"factor", factor}};
  }
  return factor == 1 ? Json{{"rope_type", "default"}}
                     : Json{{"rope_type", "linear"}, {"factor", factor}};
}

/// A file keeps only the divisor of each frequency, whichever scaling they came from. Where none of
/// the known ones gives them, LongRoPE with two equal lists does.
Json divided_rope_json(GgufConfigReader& file, const std::vector<float>& divisors,
                       const RopeSpec& plain, int original, double magnitude) {
  std::vector<int> originals{original};
  if (!file.has("rope.scaling.original_context_length")) {
    for (int length = 1 << 20; length >= 16; length /= 2) originals.push_back(length);
  }
  if (magnitude == 1) {
    if (std::optional<Json> known = uniform_divisors_json(divisors)) return *known;
    if (std::optional<Json> known = llama3_json(divisors, plain, originals)) return *known;
  }
  return long_rope_json(divisors, divisors, original, file.context, magnitude);
}

Json yarn_json(GgufConfigReader& file, double factor, int original, double magnitude) {
  Json rope{{"rope_type", "yarn"},
            {"factor", factor},
            {"original_max_position_embeddings", original},
            {"beta_fast", file.nonzero("rope.scaling.yarn_beta_fast", 32)},
            {"beta_slow", file.nonzero("rope.scaling.yarn_beta_slow", 1)},
            {"truncate", file.find<bool>("rope.scaling.yarn_truncate").value_or(true)}};
  const std::string_view blend = "rope.scaling.yarn_ext_factor";
  if (file.number(blend, 1) != 1) throw file.unsupported(blend, "is not 1");
  const std::string_view own = "rope.scaling.yarn_attn_factor";
  if (magnitude != 1 || file.has(own)) {
    // llama.cpp multiplies YaRN's default attention factor by the file's.
    const double usual = 1 + 0.1 * std::log(std::max(1.0, factor));
    const double product = file.number(own, usual) * magnitude;
    rope["attention_factor"] = std::fabs(product - 1) < 1e-6 ? 1 : product;
  }
  return rope;
}

}  // namespace

Json GgufConfigReader::rope(int dims) {
  constexpr int kMostDims = 4096;
  if (dims < 2 || dims % 2 != 0 || dims > kMostDims)
    throw unsupported("rope.dimension_count", fmt::format("is {}", dims));
  const double theta = number("rope.freq_base", 10000);
  const std::string_view type = find<std::string_view>("rope.scaling.type").value_or("linear");
  if (type != "none" && type != "linear" && type != "yarn" && type != "longrope")
    throw unsupported("rope.scaling.type", fmt::format("is '{:.80}'", type));
  const double stated = nonzero("rope.scaling.factor", nonzero("rope.scale_linear", 1));
  const double factor = type == "none" ? 1 : stated;
  const double magnitude = number("rope.scaling.attn_factor", 1);
  const int original = size("rope.scaling.original_context_length", context);

  const auto divisors_in = [&](std::string_view tensor) {
    std::vector<float> divisors = values(tensor);
    if (divisors.empty()) divisors.assign(dims / 2, 1);
    if (std::ssize(divisors) != dims / 2) {
      throw unsupported("rope.dimension_count",
                        fmt::format("is {} and {} has {} values", dims, tensor, divisors.size()));
    }
    for (float& divisor : divisors)
      divisor = static_cast<float>(std::clamp(divisor * factor, -1e30, 1e30));
    return divisors;
  };
  const bool has_divisors = reader_.find("rope_freqs.weight") != nullptr;
  const bool is_long = reader_.find("rope_factors_long.weight") != nullptr && !has_divisors;
  Json parameters;
  if (type == "yarn") {
    if (has_divisors || is_long)
      throw unsupported("rope.scaling.type", "is yarn beside a tensor of RoPE's factors");
    parameters = yarn_json(*this, factor, original, magnitude);
  } else if (is_long) {
    parameters =
        long_rope_json(divisors_in("rope_factors_short.weight"),
                       divisors_in("rope_factors_long.weight"), original, context, magnitude);
  } else {
    parameters = divided_rope_json(*this, divisors_in("rope_freqs.weight"),
                                   {dims, static_cast<float>(theta)}, original, magnitude);
  }
  parameters["rope_theta"] = theta;
  return parameters;
}

}  // namespace kbit
