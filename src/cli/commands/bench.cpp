#include <algorithm>
#include <iterator>

#include <nlohmann/json.hpp>

#include "cli/commands/commands.h"
#include "cli/loading.h"
#include "cli/output.h"
#include "cli/train_options.h"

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

/// The result, as lines and as JSON.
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
    lines += fmt::format(", {:.0f}% of the cores' dot rate", 100 * operations / limit);
  }

  void add_bytes(double bytes, double limit) {
    json["decode_bytes_per_second"] = bytes;
    json["memory_bytes_per_second"] = limit;
    json["memory_bandwidth_share"] = bytes / limit;
    lines += fmt::format("; {:.1f} GB/s, {:.0f}% of the memory's bandwidth", bytes / 1e9,
                         100 * bytes / limit);
  }

  void end_phase(const std::string& phase, const std::vector<OperationShare>& profile) {
    lines += '\n';
    for (const auto& [name, share] : profile) {
      json[phase + "_profile"][name] = share;
      lines += fmt::format("  {:5.1f}%  {}\n", 100 * share, name);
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

}  // namespace

void bench_command(Parser& parser) {
  BenchOptions options;
  std::optional<int> prompt_tokens;
  std::optional<int> batch;
  bool trains = false;
  parser.section("Work",
                 {
                     {"prompt-tokens", integer(prompt_tokens, 0),
                      fmt::format("Tokens to prefill; 0 skips it ({})", options.prompt_tokens)},
                     {"max-tokens", integer(options.max_tokens, 0),
                      fmt::format("Tokens to decode; 0 skips it ({})", options.max_tokens)},
                     {"batch", integer(batch, 1),
                      fmt::format("Sequences that run together ({})", options.batch)},
                     {"depth", integer(options.depth, 0),
                      fmt::format("Tokens in the cache when decoding starts ({})", options.depth)},
                     {"repetitions", integer(options.repetitions, 1),
                      fmt::format("Times to measure each phase ({})", options.repetitions)},
                     {"profile", toggle(options.profile), "Also give the time by operation"},
                     {"train", toggle(trains),
                      "Time training steps instead, on --batch rows (4) of --prompt-tokens (256)"},
                 });
  TrainOptions training;
  Options for_training = adapter_options(training);
  std::ranges::move(optimizer_options(training), std::back_inserter(for_training));
  std::ranges::move(training_memory_options(training), std::back_inserter(for_training));
  parser.section("With --train", for_training);
  Loading loading(parser);
  parser.example("HuggingFaceTB/SmolLM2-135M-Instruct");
  parser.example("./folder-with-config --load-format dummy --batch 16");
  if (!parser.parse()) return;
  loading.join_ranks(trains ? training.data_parallel_size : 1);
  parser.note_unused(kChatOptions, "here");
  if (trains) {
    if (prompt_tokens == 0) throw UsageError("there is nothing to time", "raise --prompt-tokens");
    parser.note_unused(kEngineOptions, "with --train");
    parser.note_unused(std::array<std::string_view, 2>{"max-tokens", "depth"}, "with --train");
    static_cast<LoadOptions&>(training) = loading.options();
    training.per_device_train_batch_size = batch.value_or(4);
    training.max_length = prompt_tokens.value_or(256);
    return print_training_speed(
        bench_training(loading.name(), training, options.repetitions, options.profile), training,
        parser.json());
  }
  parser.note_unused(for_training, "without --train");
  parser.note_unused(std::array<std::string_view, 1>{"speculative"}, "here: bench never guesses");
  options.prompt_tokens = prompt_tokens.value_or(options.prompt_tokens);
  options.batch = batch.value_or(options.batch);
  if (options.prompt_tokens == 0 && options.max_tokens == 0) {
    throw UsageError("there is nothing to time", "raise --prompt-tokens or --max-tokens above 0");
  }

  Model model = loading.load_model();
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
  report.show(model.info(), parser.json());
}

}  // namespace kbit::cli
