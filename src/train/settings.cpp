#include "train/settings.h"

#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/message.h"
#include "model/digest.h"
#include "options/resume.h"

namespace kbit {
namespace {

template <class Number>
ByPattern<Number> read_patterns(std::string_view option, const std::string& text) {
  if (text.empty()) return {};
  const auto malformed = [&] {
    return error("{} is {}", option, text)
        .cure(R"(give a JSON object of {}numbers above 0, such as {{"q_proj": 8}})",
              std::is_integral_v<Number> ? "whole " : "");
  };
  const Json object = parse_json(text, option);
  if (!object.is_object()) throw malformed();
  ByPattern<Number> patterns;
  for (const auto& [pattern, value] : object.items()) {
    const bool fits = std::is_integral_v<Number> ? value.is_number_integer() : value.is_number();
    if (!fits || value <= 0 || value > std::numeric_limits<int>::max()) throw malformed();
    patterns.emplace_back(pattern, value.template get<Number>());
  }
  return patterns;
}

}  // namespace

LoraSettings lora_settings(const TrainOptions& options) {
  LoraSettings settings{.r = options.lora_r,
                        .alpha = static_cast<float>(options.lora_alpha),
                        .dropout = static_cast<float>(options.lora_dropout),
                        .modules_to_save = options.lora_modules_to_save,
                        .use_rslora = options.use_rslora,
                        .use_dora = options.use_dora,
                        .rank_pattern = read_patterns<int>(spell_options("--lora-rank-pattern"),
                                                           options.lora_rank_pattern),
                        .alpha_pattern = read_patterns<float>(spell_options("--lora-alpha-pattern"),
                                                              options.lora_alpha_pattern)};
  if (!options.lora_target_modules.empty()) settings.target_modules = options.lora_target_modules;
  settings.target_parameters = options.lora_target_parameters;
  return settings;
}

train::LrScheduleOptions schedule_options(const TrainOptions& options, double learning_rate) {
  return {learning_rate, options.lr_scheduler_type, options.lr_scheduler_kwargs,
          options.warmup_steps, options.warmup_ratio};
}

TrainOptions options_in_force(const OpenedModel& opened, const TrainOptions& given,
                              const train::RunState& state) {
  TrainOptions options = train::with_method_defaults(given, opened.architecture.spec.max_positions);
  // A run that has begun goes on, even if its data holds preference pairs.
  if (options.method.empty() && !state.settings.empty()) options.method = "sft";
  if (state.compat != train::CompatVersion::v1) return options;
  options.data_seed = options.seed;
  if (options.max_length == kWholeRows) options.max_length = 0;
  const train::Settings::value_type in_order{"shuffle", "false"};
  if (options.shuffle_dataset) options.shuffle = std::ranges::count(state.settings, in_order) == 0;
  return options;
}

train::Settings settings_in_force(const OpenedModel& opened, const ResourcePlan& plan,
                                  const TrainOptions& options, const train::Method& method,
                                  const train::OptimizerConfig& optimizer_config,
                                  const train::TrainingData& data) {
  train::Settings settings;
  const auto add = [&](const char* name, const auto& value) {
    settings.emplace_back(name, fmt::format("{}", value));
  };

  const ModelInfo info = opened.describe(plan.model, {});
  add("model", fmt::format("{} {:016x}", info.family, model_digest(plan.model)));
  add("quant", info.quant);
  if (info.double_quant) add("double_quant", true);
  if (info.encoder != name_of(QuantMethod::plain)) add("encoder", info.encoder);
  add("dtype", info.dtype);
  add("compute_dtype", info.compute_dtype);
  add("data", fmt::format("{} tokens {:016x}", data.train.tokens(), data.digest));
  if (data.held_out.rows > 0)
    add("held_out", fmt::format("{} tokens {:016x}", data.held_out.tokens(), data.held_out_digest));
  add("max_length", resolve_max_length(opened, options));
  const LoraConfig& lora = plan.adapter.config;
  add("lora_r", lora.r);
  add("lora_alpha", lora.alpha);
  add("lora_dropout", lora.dropout);

  TrainOptions resolved = options;
  resolved.lora_target_modules = lora_settings(options).target_modules;
  resolved.optim = optimizer_config.describe();
  resolved.learning_rate = optimizer_config.learning_rate;
  if (options.warmup_steps == 0) resolved.warmup_steps = options.warmup_ratio;
  // Checkpoints leave out what every SFT run has.
  if (options.method.empty() || options.method == "sft") {
    resolved.method.clear();
    resolved.loss_type.clear();
  }
  if (options.disable_dropout != true || lora.dropout == 0) resolved.disable_dropout.reset();
  if (opened.adapter_plan && method.needs_reference())
    add("reference", opened.adapter_plan->digest());
  if (opened.adapter) {
    const std::string config = lora.to_json().dump();
    add("adapter", fmt::format("{:016x}", mixed_with(0, std::as_bytes(std::span(config)))));
  }
  for (const auto& setting : options::recorded_options(resolved, !opened.adapter))
    settings.push_back(setting);
  method.add_settings(settings);
  return settings;
}

}  // namespace kbit
