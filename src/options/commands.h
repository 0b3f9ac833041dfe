// The arguments and the option table of each command of the `kbit` program.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/batch_inference.h"
#include "kbit/plot.h"
#include "options/setting.h"
#include "options/tables.h"

namespace kbit::options {

/// The arguments that commands have in common.
struct Arguments {
  std::string model;
  bool json = false;
};

struct RunArguments : Arguments {
  std::optional<std::string> prompt;
  std::optional<std::string> system;
  std::optional<std::string> response;
  std::optional<bool> raw;
  GenerateOptions generation;
  LoadOptions load;
  /// The data and the output of batch inference.
  BatchInferenceOptions batch;
};

struct EvalArguments : Arguments {
  std::vector<std::string> other_models;
  EvalOptions text;
  /// This also holds the loading options for `text`.
  RowEvalOptions rows;
};

struct InspectArguments : Arguments {
  bool all = false;
  LoadOptions load;
};

/// The arguments of quantize, merge and export.
template <class Options>
struct ConvertArguments : Arguments {
  std::string output;
  Options options;
};

inline constexpr std::string_view kConfigFormats = "auto|kbit|trl|axolotl|llama-factory";

struct TrainArguments : Arguments {
  std::string config_format = "auto";
  bool dry_run = false;
  int preview = 2;
  TrainOptions options;
};

struct PlotArguments : Arguments {
  std::vector<std::string> runs;
  PlotOptions options;
};

struct ServeArguments : Arguments {
  ServeOptions options;
};

struct TokenizeArguments : Arguments {
  enum class Input { prompt, text, messages };
  Setting<Input> input;
  bool special_tokens = true;
  LoadOptions load;
};

struct BenchArguments : Arguments {
  /// The defaults of `--batch` and `--prompt-tokens` under `--train`.
  static constexpr int kTrainingBatch = 4;
  static constexpr int kTrainingTokens = 256;

  BenchOptions options;
  bool train = false;
  /// This also holds the loading options without `train`.
  TrainOptions training;
};

struct CompletionArguments : Arguments {
  std::string shell;
};

/// This is the table of a command without options of its own.
Table command_table(Arguments& a);
Table command_table(RunArguments& a);
Table command_table(EvalArguments& a);
Table command_table(InspectArguments& a);
Table command_table(ConvertArguments<QuantizeOptions>& a);
Table command_table(ConvertArguments<MergeOptions>& a);
Table command_table(ConvertArguments<ExportOptions>& a);
Table command_table(TrainArguments& a);
Table command_table(PlotArguments& a);
Table command_table(ServeArguments& a);
Table command_table(TokenizeArguments& a);
Table command_table(BenchArguments& a);
Table command_table(CompletionArguments& a);

/// Returns the options that `run` takes only for batch inference.
Group batch_inference_group(BatchInferenceOptions& o);

/// Returns the groups of training options that `bench --train` takes.
Table training_benchmark_table(TrainOptions& o);

}  // namespace kbit::options
