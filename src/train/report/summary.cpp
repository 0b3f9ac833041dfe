#include "train/report/summary.h"

#include <algorithm>
#include <map>
#include <numeric>

#include <fmt/format.h>

#include "base/log.h"
#include "base/strings.h"
#include "base/styled_log.h"
#include "base/table.h"
#include "options/groups.h"
#include "train/report/methods.h"

namespace kbit {
namespace {

/// Whether any option for a new adapter differs from its default.
bool has_lora_options(TrainOptions given) {
  TrainOptions defaults;
  const auto value_of = [](const options::Option& option) { return option.value.show(); };
  return !std::ranges::equal(options::lora_group(given).rows, options::lora_group(defaults).rows,
                             {}, value_of, value_of);
}

void warn_of_zero_learning_rate(const TrainOptions& options, const train::TrainingPlan& plan) {
  const std::int64_t steps = plan.batches.steps();
  if (options.warmup_steps != 0 && options.warmup_ratio != 0)
    log::info("note: --warmup-ratio has no effect beside --warmup-steps");
  if (options.learning_rate == 0) {
    log::warning("--learning-rate is 0, so the adapter will learn nothing");
  } else if (plan.schedule.warmup_steps() >= steps) {
    log::warning(
        "the warm-up takes the whole run, so the learning rate never reaches --learning-rate; "
        "shorten it, or train for longer");
  }
}

/// Formats a count with three digits: "950", "61.2k", "135M".
std::string short_count(std::int64_t count) {
  if (count < 10'000) return std::to_string(count);
  const auto value = static_cast<double>(count);
  if (value < 999.5e3) return fmt::format("{:.3g}k", value / 1e3);
  return value < 999.5e6 ? fmt::format("{:.3g}M", value / 1e6)
                         : fmt::format("{:.3g}B", value / 1e9);
}

std::string model_summary(const ModelInfo& info) {
  const std::string quant = info.quant == "none" ? "" : info.quant + " from ";
  return fmt::format("{}, {} parameters, {}{}", info.family, short_count(info.parameters), quant,
                     info.dtype);
}

std::string adapter_summary(const AdapterPlan& adapter) {
  const LoraConfig& lora = adapter.config;
  const std::vector<std::int64_t> sizes = adapter.parameter_sizes();
  return fmt::format("{} of rank {} and alpha {}, {} parameters", lora.use_dora ? "DoRA" : "LoRA",
                     lora.r, lora.alpha, short_count(std::reduce(sizes.begin(), sizes.end())));
}

std::string data_summary(const train::TrainingData& data) {
  const train::Dataset& rows = data.train;
  const int size = train::group_size(rows.kind);
  const char* const noun = size == 2                              ? "pair"
                           : rows.kind == train::RowKind::prompts ? "prompt"
                                                                  : "example";
  std::string text = fmt::format("{}, {} tokens", counted(std::ssize(rows.examples) / size, noun),
                                 short_count(rows.tokens()));
  if (rows.trained_tokens() > 0 && rows.kind != train::RowKind::scored_pairs)
    text += fmt::format(" ({} trained)", short_count(rows.trained_tokens()));
  if (!data.held_out.examples.empty())
    text += fmt::format("; {} held out", std::ssize(data.held_out.examples) / size);
  return text;
}

/// Returns the number of examples of each class, with the held-out ones.
std::vector<std::int64_t> examples_by_class(const train::TrainingData& data) {
  std::vector<std::int64_t> counts(data.classes.size());
  for (const train::Dataset* part : {&data.train, &data.held_out}) {
    for (const int label : part->labels) ++counts.at(label);
  }
  return counts;
}

std::string classes_summary(const train::TrainingData& data) {
  constexpr size_t kMaxClassesShown = 100;
  const std::vector<std::int64_t> counts = examples_by_class(data);
  std::string text;
  for (size_t i = 0; i < counts.size(); ++i) {
    if (i == kMaxClassesShown) return fmt::format("{} and {} more", text, counts.size() - i);
    text += fmt::format("{}{} ({})", i > 0 ? ", " : "", printable(data.classes[i]), counts[i]);
  }
  return text;
}

void warn_of_mistyped_labels(const train::TrainingData& data) {
  const std::vector<std::int64_t> counts = examples_by_class(data);
  std::map<std::string, std::string> spellings;
  std::vector<std::string> rare;
  for (size_t i = 0; i < counts.size(); ++i) {
    const std::string& name = data.classes[i];
    if (const auto [first, is_new] = spellings.emplace(ascii_lower(name), name); !is_new) {
      log::warning(
          "the classes '{}' and '{}' differ only in case; if they are one, correct the labels",
          first->second, name);
    }
    if (counts[i] == 1) rare.push_back(name);
  }
  if (!rare.empty())
    log::warning("these classes have only one row, so they may be typos: {}", first_few(rare));
}

std::string steps_summary(const TrainOptions& options, const train::TrainingPlan& plan) {
  const double epochs = plan.batches.epoch_after(plan.batches.steps());
  return fmt::format(
      "{} with a batch size of {}{}, {:.{}g} epoch{}", plan.batches.steps(),
      std::int64_t{options.per_device_train_batch_size} * options.gradient_accumulation_steps,
      options.packing ? " (packed)" : "", epochs, epochs < 100 ? 3 : 9, epochs == 1 ? "" : "s");
}

std::string optimizer_summary(const TrainOptions& options, const train::TrainingPlan& plan) {
  const std::int64_t warmup = plan.schedule.warmup_steps();
  return fmt::format("{}, learning rate {:g}, {}{}", options.optim, plan.schedule.peak(),
                     options.lr_scheduler_type,
                     warmup > 0 ? ", " + counted(warmup, "warm-up step") : "");
}

std::string device_summary(const ModelInfo& info) {
  std::string text = info.device + (info.isa.empty() ? "" : " (" + info.isa + ")");
  text += ", " + counted(info.threads, "thread");
  if (info.compute_dtype != "auto") text += ", computing in " + info.compute_dtype;
  if (info.offloaded_bytes != 0) text += "; " + describe_placement(info);
  if (info.tensor_parallel_size * info.data_parallel_size == 1) return text;
  return text + fmt::format("; {} for each model, times {} that divide each batch",
                            counted(info.tensor_parallel_size, "rank"), info.data_parallel_size);
}

/// A log file gets the whole memory plan.
std::string memory_summary(const TrainingMemory& memory, const ModelInfo& info) {
  const char* const scope =
      info.tensor_parallel_size * info.data_parallel_size > 1 ? "for each rank, " : "";
  if (!log::on_terminal()) return scope + train::describe(memory);
  std::string text = fmt::format("{}{} of {} ({})", scope, format_bytes(memory.total),
                                 format_bytes(memory.budget.value), memory.budget.reason);
  if (memory.recomputed_layers == 0) return text;
  return text + fmt::format("; activation checkpointing in {}, micro-batches of up to {} tokens",
                            counted(memory.recomputed_layers, "layer"), memory.pass_tokens);
}

}  // namespace

void log_plan(const OpenedModel& opened, const TrainOptions& options, const ResourcePlan& resources,
              const train::ModelText& text, const train::TrainingPlan& plan,
              std::string_view method) {
  log_warnings(resources.model);
  if (!opened.adapter_plan) {
    for (const std::string& warning : resources.adapter.warnings) log::warning("{}", warning);
  }
  if (opened.adapter && has_lora_options(options)) {
    log::warning("the options for a new adapter have no effect: {} keeps its own settings",
                 opened.adapter->name());
  }
  warn_of_zero_learning_rate(options, plan);
  const bool has_classes = plan.data.train.kind == train::RowKind::classes;
  if (has_classes) warn_of_mistyped_labels(plan.data);

  const Terminal terminal = log::terminal();
  const bool is_plain = terminal.columns == 0;
  TextTable table("l", is_plain ? 0 : 2);
  const auto add = [&](const std::string& label, const std::string& value) {
    table.add_row({{is_plain ? label + ":" : label, Style::dim}, value});
  };
  const ModelInfo info = opened.describe(resources.model, {});
  add("model", model_summary(info));
  add("adapter",
      (opened.adapter ? opened.adapter->name() + ": " : "") + adapter_summary(resources.adapter));
  for (const AdapterTensor& tensor : resources.adapter.tensors) {
    std::vector<std::string> names;
    names.reserve(tensor.tokens.size());
    for (const TokenId id : tensor.tokens) names.emplace_back(text.tokenizer->spelling(id));
    if (names.empty()) continue;
    add("tokens", fmt::format("also training the rows of {} in {}, which the base has not learned",
                              first_few(names), tensor.site.path));
  }
  add("data", data_summary(plan.data));
  if (has_classes) add("classes", classes_summary(plan.data));
  add("steps", steps_summary(options, plan));
  add("optimizer", optimizer_summary(options, plan));
  add("device", device_summary(info));
  add("memory", memory_summary(resources.memory, info));

  const std::string title =
      fmt::format("Fine-tuning {} with {}", printable(opened.repository.name()),
                  train::method_report(method).title);
  log::styled(terminal.paint(title, Style::bold) + (is_plain ? "\n" : "\n\n") +
              table.render(terminal));
}

}  // namespace kbit
