#include "model/generation_config.h"

#include <cmath>
#include <random>

namespace kbit {

GenerationConfig::GenerationConfig(const Config& model, const std::optional<Config>& generation) {
  const auto add_end_ids = [&](const Config& config) {
    const auto ids = config.get<std::vector<int>>("eos_token_id").value_or(std::vector<int>());
    end_ids_.insert(end_ids_.end(), ids.begin(), ids.end());
  };
  add_end_ids(model);
  if (!generation) return;
  add_end_ids(*generation);
  do_sample_ = generation->get<bool>("do_sample").value_or(false);
  defaults_ = {.repetition_penalty = generation->get<float>("repetition_penalty").value_or(1),
               .temperature = generation->get<float>("temperature").value_or(1),
               .top_k = generation->get<int>("top_k").value_or(0),
               .top_p = generation->get<float>("top_p").value_or(1),
               .min_p = generation->get<float>("min_p").value_or(0)};
}

Sampling GenerationConfig::sampling(const GenerateOptions& options) const {
  const bool samples = do_sample_ || options.top_k || options.top_p || options.min_p;
  std::random_device entropy;
  const Sampling chosen{
      .repetition_penalty = options.repetition_penalty.value_or(defaults_.repetition_penalty),
      .temperature = options.temperature.value_or(samples ? defaults_.temperature : 0),
      .top_k = options.top_k.value_or(defaults_.top_k),
      .top_p = options.top_p.value_or(defaults_.top_p),
      .min_p = options.min_p.value_or(defaults_.min_p),
      .seed = options.seed.value_or(std::uint64_t{entropy()} << 32 | entropy())};

  const auto require = [](bool valid, std::string_view option, double value,
                          std::string_view range) {
    if (!valid || !std::isfinite(value)) {
      throw error("{} is {:g}", option, value).cure("set it to {}", range);
    }
  };
  require(chosen.repetition_penalty > 0, "--repetition-penalty", chosen.repetition_penalty,
          "more than 0, or 1 for none");
  require(chosen.temperature >= 0, "--temperature", chosen.temperature, "0 (greedy) or more");
  require(chosen.top_k >= -1, "--top-k", chosen.top_k, "1 or more, or 0 for no limit");
  require(chosen.top_p >= 0 && chosen.top_p <= 1, "--top-p", chosen.top_p, "between 0 and 1");
  require(chosen.min_p >= 0 && chosen.min_p <= 1, "--min-p", chosen.min_p, "between 0 and 1");
  return chosen;
}

}  // namespace kbit
