#include "kbit/train.h"

#include <cmath>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "base/figure_table.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/time_span.h"
#include "cli/commands/commands.h"
#include "cli/commands/next_commands.h"
#include "cli/output.h"
#include "kbit/ranks.h"

namespace kbit::cli {
namespace {

Json rows_as_json(const std::vector<RowNote>& notes) {
  Json list = Json::array();
  for (const auto& [file, row, reason] : notes)
    list.push_back({{"row", row}, {"reason", reason}, {"file", file}});
  return list;
}

Json lengths_as_json(const TrainingPreview::Lengths& lengths) {
  return {{"min", lengths.least},
          {"median", lengths.median},
          {"p95", lengths.p95},
          {"max", lengths.most}};
}

Json preview_as_json(const TrainingPreview& preview) {
  Json report{
      {"rows", preview.rows},
      {"dropped", rows_as_json(preview.dropped)},
      {"truncated", rows_as_json(preview.truncated)},
      {"held_out",
       {{"rows", preview.held_out_rows}, {"dropped", rows_as_json(preview.held_out_dropped)}}},
      {"tokens", preview.tokens},
      {"trained_tokens", preview.trained_tokens},
      {"lengths", lengths_as_json(preview.lengths)},
      {"trained_lengths", lengths_as_json(preview.trained_lengths)},
      {"steps", preview.steps},
      {"estimated_seconds", preview.estimated_seconds},
      {"memory_bytes", preview.memory.total},
      {"memory", describe_as_json(preview.memory)},
      {"examples", Json::array()}};
  for (const TrainingPreview::Example& example : preview.examples) {
    report["examples"].push_back(
        {{"ids", example.ids}, {"labels", example.labels}, {"text", example.text}});
    if (!example.label.empty()) report["examples"].back()["label"] = example.label;
  }
  return report;
}

std::string lengths_as_text(const TrainingPreview::Lengths& lengths) {
  return fmt::format("{} to {} per example, median {}, p95 {}", lengths.least, lengths.most,
                     lengths.median, lengths.p95);
}

std::string preview_as_text(const TrainingPreview& preview) {
  std::string lines;
  for (size_t i = 0; i < preview.examples.size(); ++i) {
    const TrainingPreview::Example& example = preview.examples[i];
    const bool has_break = example.text.ends_with('\n');
    lines +=
        fmt::format("── example {}{}: {}{}\n{}{}\n", i + 1,
                    example.label.empty() ? "" : fmt::format(" ({})", printable(example.label)),
                    counted(std::ssize(example.ids), "token"),
                    preview.trained_tokens > 0 ? ", the trained ones in ⟦ ⟧" : "",
                    printable_lines(example.text), has_break ? "" : "\n");
  }
  const auto add = [&](std::string_view name, const std::string& text) {
    lines += fmt::format("{:<9}{}\n", name, text);
  };
  const TrainingMemory& memory = preview.memory;
  add("rows",
      fmt::format("{}, of which {} dropped and {} truncated; {} more held out", preview.rows,
                  preview.dropped.size(), preview.truncated.size(), preview.held_out_rows));
  add("tokens", fmt::format("{}: {}", preview.tokens, lengths_as_text(preview.lengths)));
  add("trained",
      fmt::format("{}: {}", preview.trained_tokens, lengths_as_text(preview.trained_lengths)));
  add("memory", fmt::format("{}, which {} {} ({})", format_bytes(memory.total),
                            memory.total <= memory.budget.value ? "fits in" : "does not fit in",
                            format_bytes(memory.budget.value), memory.budget.reason));
  if (memory.host.total != 0) add("host", describe_briefly(memory.host));
  const double seconds = preview.estimated_seconds;
  add("time",
      fmt::format("{} for {}", std::isnan(seconds) ? "unknown" : "about " + time_span(seconds),
                  counted(preview.steps, "step")));
  return lines;
}

void print_training(const TrainResult& result, const TrainOptions& options, bool as_json) {
  if (as_json) {
    return print_json({{"steps", result.steps},
                       {"adapter_step", result.adapter_step},
                       {"loss", result.loss},
                       {"eval_loss", result.eval_loss ? Json(*result.eval_loss) : Json()},
                       {"tokens_per_second", result.tokens_per_second},
                       {"skipped_steps", result.skipped_steps},
                       {"seconds", result.seconds},
                       {"metrics", describe_as_json(result.metrics)},
                       {"stopped_early", result.stopped_early},
                       {"task_metrics", describe_as_json(result.task_metrics)},
                       {"base_task_metrics", describe_as_json(result.base_task_metrics)},
                       {"hub_url", hub_url_as_json(result.hub_url)},
                       {"memory", describe_as_json(result.memory)}});
  }
  const Terminal terminal = Terminal::of(STDOUT_FILENO);
  if (!result.task_metrics.empty()) {
    const std::vector<ModelFigures> models{{"base", result.base_task_metrics},
                                           {"adapter", result.task_metrics}};
    print(figure_table(models, terminal) + "\n");
  }
  const std::string written = fmt::format(
      "wrote the adapter{} to {}",
      result.adapter_step != result.steps ? fmt::format(" of step {}", result.adapter_step) : "",
      printable(options.output_dir));
  std::string figures = counted(result.steps, "step");
  if (result.skipped_steps > 0) figures += fmt::format(" ({} skipped)", result.skipped_steps);
  // A terminal has just shown the losses in a table.
  if (!log::on_terminal() || terminal.columns == 0 || !log::enabled(LogLevel::info)) {
    figures += fmt::format(", loss {:.4f}", result.loss);
    if (result.eval_loss) figures += fmt::format(", held-out loss {:.4f}", *result.eval_loss);
  }
  figures += result.tokens_per_second > 0
                 ? fmt::format(", {:.0f} tokens/s", result.tokens_per_second)
                 : ", no step was left";
  print(fmt::format("{}: {}, {}\n{}{}{}", terminal.paint(written, Style::bold), figures,
                    time_span(result.seconds), describe_push(result.hub_url),
                    terminal.columns > 0 ? "\n" : "", next_commands(options, result, terminal)));
}

void train_model(options::TrainArguments& arguments, const Parser& parser) {
  TrainOptions& training = arguments.options;
  const bool is_dry_run = arguments.dry_run;
  if (!is_dry_run) join_ranks(training, training.data_parallel_size);
  if (training.data_paths().empty())
    throw UsageError("there is nothing to train on", "give --data FILE");
  if (training.output_dir.empty() && !is_dry_run)
    throw UsageError("there is nowhere to write", "give -o DIR");
  parser.note_unused(options::engine_group(training), "in training");
  parser.note_unused(options::speculation_group(training), "in training");
  if (training.metric.empty()) {
    for (const char* name : {"max-answers", "max-tokens"})
      parser.note_unused(name, "without --metric");
  }
  if (!is_dry_run) parser.note_unused("preview", "without --dry-run");
  if (is_dry_run) parser.note_unused("save-held-out", "with --dry-run");
  if (training.eval_fraction == 0 && training.max_samples == 0 && training.datasets.empty())
    parser.note_unused("data-seed", "without --eval-fraction");

  if (is_dry_run) {
    const TrainingPreview preview = preview_training(arguments.model, training, arguments.preview);
    return arguments.json ? print_json(preview_as_json(preview)) : print(preview_as_text(preview));
  }
  training.command = parser.command_line({"overwrite", "resume-from-checkpoint", "json", "quiet",
                                          "save-held-out", "logging-dir", "run-name", "project",
                                          "push-to-hub", "hub-model-id", "hub-private-repo"});
  print_training(train_adapter(arguments.model, training), training, arguments.json);
}

}  // namespace

Command train_command() {
  return make_command("train", "Fine-tune a model with a LoRA adapter", train_model,
                      {"HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl -o adapter",
                       "./my-model --data rows.jsonl --dry-run --preview 5",
                       "--config sft.yaml --resume-from-checkpoint"});
}

}  // namespace kbit::cli
