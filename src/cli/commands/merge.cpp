// `kbit merge` and `kbit export`.
#include "kbit/merge.h"

#include <nlohmann/json.hpp>

#include "base/os/shell.h"
#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/commands/loading.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

template <class Result>
std::string describe_written(const Result& result, std::string_view type, std::string_view path) {
  std::string line = fmt::format("wrote {} of {} to {} in {:.2f} s", format_bytes(result.bytes),
                                 type, printable(path), result.seconds);
  if (result.kept) line += fmt::format("; kept {:.0f}% of the fine-tune", 100 * *result.kept);
  if (result.noise) line += fmt::format(", with {:.2g}% of added noise", 100 * *result.noise);
  return line + "\n" + describe_push(result.hub_url);
}

Json or_null(std::optional<double> figure) {
  return figure ? Json(*figure) : Json();
}

void merge_model(options::ConvertArguments<MergeOptions>& arguments, const Parser& parser) {
  const std::string& folder = arguments.output;
  const MergeOptions& options = arguments.options;
  if (folder.empty()) throw UsageError("there is nowhere to write", "give -o DIR");
  if (leaves_work_to_first_rank(parser)) return;
  parser.note_unused("allow-special-tokens", "here");
  parser.note_unused("max-memory", "here");
  if (!options.requantize) parser.note_unused("compute-dtype", "here");

  const MergeResult result = merge(arguments.model, folder, options);

  if (arguments.json) {
    return print_json({{"kept", or_null(result.kept)},
                       {"noise", or_null(result.noise)},
                       {"drift", result.drift},
                       {"bytes", result.bytes},
                       {"dtype", result.dtype},
                       {"hub_url", hub_url_as_json(result.hub_url)},
                       {"seconds", result.seconds}});
  }
  print(describe_written(result, options.requantize ? "quantized weights" : result.dtype, folder));
}

void export_model(options::ConvertArguments<ExportOptions>& arguments, const Parser& parser) {
  const std::string& file = arguments.output;
  const ExportOptions& options = arguments.options;
  if (file.empty()) throw UsageError("there is nowhere to write", "give -o FILE.gguf");
  if (leaves_work_to_first_rank(parser)) return;
  parser.note_unused("compute-dtype", "here");
  if (options.calibration_data.empty()) note_uncalibrated(parser);

  const ExportResult result = export_gguf(arguments.model, file, options);

  if (arguments.json) {
    return print_json({{"bytes", result.bytes},
                       {"kept", or_null(result.kept)},
                       {"noise", or_null(result.noise)},
                       {"drift", result.drift},
                       {"type", result.type},
                       {"hub_url", hub_url_as_json(result.hub_url)},
                       {"modelfile", result.modelfile},
                       {"seconds", result.seconds}});
  }
  print(describe_written(result, result.type, file));
  if (options.adapter_only) {
    return print(fmt::format(
        "for llama.cpp: llama-server -m {} --lora {}\nfor Ollama: export without --adapter-only\n",
        printable(shell_quoted(result.base)), printable(shell_quoted(file))));
  }
  print(fmt::format("for Ollama: ollama create NAME -f {}\n",
                    printable(shell_quoted(result.modelfile))));
}

}  // namespace

Command merge_command() {
  return make_command(
      "merge", "Write base plus adapter as one checkpoint", merge_model,
      {"./my-adapter -o merged", "./my-model-nf4 -o dequantized --output-dtype bfloat16"});
}

Command export_command() {
  return make_command("export", "Write a model or a fine-tune as GGUF, for llama.cpp and Ollama",
                      export_model,
                      {"./my-adapter -o tuned.gguf",
                       "HuggingFaceTB/SmolLM2-1.7B-Instruct -o smollm2.gguf --type q4_k_m"});
}

}  // namespace kbit::cli
