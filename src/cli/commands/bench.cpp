#include <algorithm>

#include <nlohmann/json.hpp>

#include "cli/commands/commands.h"
#include "cli/commands/loading.h"
#include "cli/output.h"
#include "kbit/ranks.h"

namespace kbit::cli {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::string rate_with_range(const std::vector<double>& rates) {
  const auto [least, most] = std::ranges::minmax(rates);
  return fmt::format("{:.1f} tokens/s ({:.1f} to {:.1f})", median(rates), least, most);
}

/// Builds the result both as text and as JSON.
struct BenchReport {
  std::string lines;
  Json json;

  void add_rates(const std::string& phase, const std::vector<double>& rates) {
    json[phase + "_tokens_per_second"] = median(rates);
    json[phase + "_samples"] = rates;
    lines += fmt::format("{:9}{}", phase == "train" ? "training: " : phase + ":",
                         rate_with_range(rates));
  }

  void add_operations(const std::string& phase, double operations, double limit) {
    json[phase + "_operations_per_second"] = operations;
    lines += fmt::format("; {:.0f} GOP/s", operations / 1e9);
    if (limit == 0) return;
    json["dot_operations_per_second"] = limit;
    json["dot_rate_share"] = operations / limit;
    lines += fmt::format(", {:.0f}% of peak int8 throughput", 100 * operations / limit);
  }

  void add_bytes(double bytes, double limit) {
    json["decode_bytes_per_second"] = bytes;
    json["memory_bytes_per_second"] = limit;
    json["memory_bandwidth_share"] = bytes / limit;
    lines +=
        fmt::format("; {:.1f} GB/s, {:.0f}% of memory bandwidth", bytes / 1e9, 100 * bytes / limit);
  }

  void end_phase(const std::string& phase, const std::vector<OperationShare>& profile) {
    lines += '\n';
    for (const auto& [name, fraction] : profile) {
      json[phase + "_profile"][name] = fraction;
      lines += fmt::format("  {:5.1f}%  {}\n", 100 * fraction, name);
    }
  }

  void show(const ModelInfo& model, bool as_json) {
    json["model"] = describe_as_json(model);
    as_json ? print_json(json) : print(lines);
  }
};

void print_training_speed(const TrainingSpeed& speed, const TrainOptions& options, bool as_json) {
  BenchReport report{.json = {{"prompt_tokens", options.max_length},
                              {"batch", options.per_device_train_batch_size},
                              {"memory", describe_as_json(speed.memory)}}};
  report.add_rates("train", speed.tokens_per_second);
  report.add_operations("train", median(speed.tokens_per_second) * speed.operations_per_token,
                        speed.dot_operations_per_second);
  report.end_phase("train", speed.profile);
  report.show(speed.model, as_json);
}

void bench_train_steps(options::BenchArguments& arguments, const Parser& parser) {
  const BenchOptions& bench = arguments.options;
  TrainOptions& training = arguments.training;
  if (bench.prompt_tokens == 0)
    throw UsageError("there is nothing to time", "raise --prompt-tokens");
  parser.note_unused(options::engine_group(training), "with --train");
  ignore_speculation(parser, training, "with --train");
  parser.note_unused("max-tokens", "with --train");
  parser.note_unused("depth", "with --train");
  training.per_device_train_batch_size =
      parser.given("batch") != nullptr ? bench.batch : options::BenchArguments::kTrainingBatch;
  training.max_length = parser.given("prompt-tokens") != nullptr
                            ? bench.prompt_tokens
                            : options::BenchArguments::kTrainingTokens;
  print_training_speed(bench_training(arguments.model, training, bench.repetitions, bench.profile),
                       training, arguments.json);
}

void bench_model(options::BenchArguments& arguments, const Parser& parser) {
  TrainOptions& training = arguments.training;
  join_ranks(training, arguments.train ? training.data_parallel_size : 1);
  parser.note_unused(options::chat_template_group(training), "here");
  if (arguments.train) return bench_train_steps(arguments, parser);
  for (const options::Group& group : options::training_benchmark_table(training))
    parser.note_unused(group, "without --train");
  ignore_speculation(parser, training, "here: bench never uses speculative decoding");
  const BenchOptions& options = arguments.options;
  if (options.prompt_tokens == 0 && options.max_tokens == 0) {
    throw UsageError("there is nothing to time", "raise --prompt-tokens or --max-tokens above 0");
  }

  Model model = load_model(arguments.model, training);
  const BenchResult result = model.bench(options);

  BenchReport report{.json = {{"prompt_tokens", options.prompt_tokens},
                              {"max_tokens", options.max_tokens},
                              {"batch", options.batch},
                              {"depth", options.depth}}};
  if (const auto& rates = result.prefill_tokens_per_second; !rates.empty()) {
    report.add_rates("prefill", rates);
    report.add_operations("prefill", median(rates) * result.operations_per_token,
                          result.dot_operations_per_second);
    report.end_phase("prefill", result.prefill_profile);
  }
  if (const auto& rates = result.decode_tokens_per_second; !rates.empty()) {
    report.add_rates("decode", rates);
    report.add_bytes(median(rates) / options.batch * result.bytes_per_step,
                     result.memory_bytes_per_second);
    report.end_phase("decode", result.decode_profile);
  }
  report.show(model.info(), arguments.json);
}

}  // namespace

Command bench_command() {
  return make_command("bench", "Time prefill and decode, or training", bench_model,
                      {"HuggingFaceTB/SmolLM2-135M-Instruct",
                       "./folder-with-config --load-format dummy --batch 16"});
}

}  // namespace kbit::cli
