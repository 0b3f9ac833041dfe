#include "train/optim/optimizer_config.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "options/optimizer_names.h"

namespace kbit::train {
namespace {

/// A hyperparameter and its name in `optim_args`. Valid values are in [0, limit).
struct OptimizerArgument {
  std::string_view name;
  double OptimizerConfig::* field;
  double default_value = 0;
  double limit = HUGE_VAL;
};

std::vector<OptimizerArgument> arguments_of(std::string_view family) {
  using R = OptimizerConfig;
  const OptimizerArgument beta1{"beta1", &R::beta1, 0.9, 1};
  const OptimizerArgument beta2{"beta2", &R::beta2, 0.999, 1};
  const OptimizerArgument epsilon{"eps", &R::epsilon, 1e-8};
  if (family == "adamw") return {beta1, beta2, epsilon};
  if (family == "lion") return {beta1, beta2};
  if (family == "rmsprop") return {{"alpha", &R::alpha, 0.99, 1}, epsilon};
  if (family == "adagrad") return {{"lr_decay", &R::lr_decay}, {"eps", &R::epsilon, 1e-10}};
  if (family == "sgd") return {{"momentum", &R::momentum, 0, 1}};
  return {beta1,
          beta2,
          {"beta3", &R::beta3, 0.9999, 1},
          {"alpha", &R::alpha, 5},
          epsilon,
          {"t_alpha", &R::t_alpha},
          {"t_beta3", &R::t_beta3}};
}

std::string optimizer_family(const std::string& name) {
  const std::vector<std::string> names(options::kOptimizerNames.begin(),
                                       options::kOptimizerNames.end());
  if (std::ranges::find(names, name) == names.end()) {
    const std::optional<std::string> suggestion = nearest(name, names);
    throw error("kbit has no optimizer named '{}'", name)
        .cure("{}--optim takes {}", suggestion ? fmt::format("did you mean {}? ", *suggestion) : "",
              fmt::join(names, ", "));
  }
  const size_t start = name.starts_with("paged_") ? name.find('_') + 1 : 0;
  return name.substr(start, name.find('_', start) - start);
}

double in_range(std::string_view name, double value, double limit = HUGE_VAL) {
  if (value >= 0 && value < limit) return value;
  throw error("{} is {}", name, value)
      .cure("set it to 0 or more{}", limit == HUGE_VAL ? "" : fmt::format(", and below {}", limit));
}

void apply_adam_options(const OptimizerOptions& options, OptimizerConfig& config) {
  const std::vector<OptimizerArgument> arguments = arguments_of(config.family);
  const bool takes_any = arguments.front().name == "beta1";
  const auto apply = [&](std::string_view option, std::string_view name,
                         const std::optional<double>& value) {
    if (!value) return;
    const auto found = std::ranges::find(arguments, name, &OptimizerArgument::name);
    if (takes_any && found != arguments.end()) {
      config.*found->field = in_range(option, *value, found->limit);
    } else {
      log::info("note: {} has no effect on {}", option, options.optim);
    }
  };
  apply(spell_options("--adam-beta1"), "beta1", options.adam_beta1);
  apply(spell_options("--adam-beta2"), "beta2", options.adam_beta2);
  apply(spell_options("--adam-epsilon"), "eps", options.adam_epsilon);
}

void apply_optim_arg(std::string_view pair, OptimizerConfig& config) {
  const size_t equals = std::min(pair.find('='), pair.size());
  const std::string_view name = trim(pair.substr(0, equals));
  const std::vector<OptimizerArgument> arguments = arguments_of(config.family);
  const auto found = std::ranges::find(arguments, name, &OptimizerArgument::name);
  if (found == arguments.end()) {
    std::vector<std::string_view> names(arguments.size());
    std::ranges::transform(arguments, names.begin(), &OptimizerArgument::name);
    throw error("--optim-args has '{}', which {} does not take here", name, config.family)
        .cure("use only {}", fmt::join(names, ", "));
  }
  const auto value = to_number<double>(trim(pair.substr(std::min(equals + 1, pair.size()))));
  if (!value) throw error("--optim-args has '{}'", pair).cure("write {}=NUMBER", name);
  config.*found->field = in_range(format_message("{} in --optim-args", name), *value, found->limit);
}

MovingAverage averaging(double beta) {
  return {static_cast<float>(beta), static_cast<float>(1 - beta)};
}

/// AdEMAMix warms up the half-life of its slow EMA linearly, starting from that of its fast EMA.
double warmed_beta3(const OptimizerConfig& config, double count) {
  if (count >= config.t_beta3) return config.beta3;
  const double fraction = count / config.t_beta3;
  const double memory = (1 - fraction) / std::log(config.beta1) + fraction / std::log(config.beta3);
  return std::min(config.beta3, std::exp(1 / memory));
}

}  // namespace

OptimizerConfig::OptimizerConfig(const OptimizerOptions& options, double default_rate)
    : family(optimizer_family(options.optim)),
      is_eight_bit(options.optim.ends_with("8bit")),
      is_paged(options.optim.starts_with("paged_")),
      // Lion moves every parameter by the full learning rate, so its default is lower.
      learning_rate(in_range(
          spell_options("--learning-rate"),
          options.learning_rate.value_or(family == "lion" ? default_rate / 4 : default_rate))),
      loraplus_lr_ratio(in_range(spell_options("--loraplus-lr-ratio"), options.loraplus_lr_ratio)),
      weight_decay(in_range(spell_options("--weight-decay"), options.weight_decay)),
      max_grad_norm(in_range(spell_options("--max-grad-norm"), options.max_grad_norm)) {
  for (const OptimizerArgument& argument : arguments_of(family)) {
    this->*argument.field = argument.default_value;
  }
  apply_adam_options(options, *this);
  for (std::string_view rest = trim(options.optim_args); !rest.empty();) {
    const size_t comma = std::min(rest.find(','), rest.size());
    apply_optim_arg(rest.substr(0, comma), *this);
    rest = trim(rest.substr(std::min(comma + 1, rest.size())));
  }

  if (family == "lion") rule = UpdateRule::lion;
  if (family == "ademamix") rule = UpdateRule::ademamix;
  if (family == "rmsprop" || family == "adagrad") rule = UpdateRule::rmsprop;
  if (family == "sgd") rule = momentum > 0 ? UpdateRule::momentum : UpdateRule::sgd;
  // A new adapter's first gradients are zero for half of its tensors. The kernels take the epsilon
  // as a float, in which a tiny one is 0.
  if (static_cast<float>(epsilon) == 0 && family != "lion" && family != "sgd") {
    throw error("an epsilon of {} would make {} divide by zero", epsilon, options.optim)
        .cure("raise it, for example to 1e-8");
  }
}

OptimizerStep OptimizerConfig::step(std::int64_t count, double rate, bool decays) const {
  const auto t = static_cast<double>(count);
  const double decay = decays ? weight_decay : 0;
  OptimizerStep step{.rule = rule,
                     .learning_rate = static_cast<float>(rate / (1 + (t - 1) * lr_decay)),
                     .epsilon = static_cast<float>(epsilon)};
  if (family == "sgd" || rule == UpdateRule::rmsprop) {
    step.l2 = static_cast<float>(decay);
    step.first = {static_cast<float>(momentum), 1};
    step.second = family == "adagrad" ? MovingAverage{1, 1} : averaging(alpha);
    return step;
  }
  step.decay_factor = static_cast<float>(1 - rate * decay);
  step.first = averaging(beta1);
  step.second = averaging(beta2);
  step.slow = averaging(warmed_beta3(*this, t));
  step.correction1 = static_cast<float>(1 - std::pow(beta1, t));
  step.correction2 = static_cast<float>(std::sqrt(1 - std::pow(beta2, t)));
  step.alpha = static_cast<float>(t < t_alpha ? alpha * t / t_alpha : alpha);
  return step;
}

bool OptimizerConfig::has_eight_bit_state(std::int64_t size, bool is_table) const {
  constexpr std::int64_t kMinSize = 4096;
  return is_eight_bit && size >= kMinSize && !is_table;
}

std::uint64_t OptimizerConfig::state_bytes(std::int64_t size, bool is_table) const {
  return divide_up(size, kStateBlock) * state_row_bytes(rule, has_eight_bit_state(size, is_table));
}

std::string OptimizerConfig::describe() const {
  std::string text = is_eight_bit ? family + " with 8-bit state" : family;
  for (const OptimizerArgument& argument : arguments_of(family)) {
    text += fmt::format(", {}={}", argument.name, this->*argument.field);
  }
  return text;
}

}  // namespace kbit::train
