// `kbit merge` and `kbit export`.
#include "kbit/merge.h"

#include <filesystem>

#include <nlohmann/json.hpp>

#include "base/os/shell.h"
#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/loading.h"
#include "cli/output.h"
#include "cli/train_options.h"

namespace kbit::cli {
namespace {

Option into_option(std::string& target) {
  return {"into", one_of("BASE", "dequantized|original", target),
          "Add the adapter to the dequantized base that it was trained on, or to the original "
          "from before quantizing (dequantized)"};
}

template <class Result>
std::string describe_written(const Result& result, std::string_view type, std::string_view path) {
  std::string line = fmt::format("wrote {} of {} to {} in {:.2f} s", format_bytes(result.bytes),
                                 type, printable(path), result.seconds);
  if (result.kept) line += fmt::format("; kept {:.0f}% of the fine-tune", 100 * *result.kept);
  if (result.noise) line += fmt::format(", with {:.2g}% of added noise", 100 * *result.noise);
  return line + "\n";
}

Json or_null(std::optional<double> figure) {
  return figure ? Json(*figure) : Json();
}

}  // namespace

void merge_command(Parser& parser) {
  std::string folder;
  MergeOptions options;
  const auto dtype = [&](const Given& given) { options.output_dtype = read_dtype(given); };
  parser.section(
      "Output",
      {
          {"output-dir", text("DIR", folder), "The folder to write", {"-o"}},
          into_option(options.into),
          {"output-dtype",
           {Arity::one, "TYPE", dtype},
           "float32, bfloat16 or float16; auto is the checkpoint's, or float32 if that would "
           "round much of the update away (auto)"},
          {"requantize", toggle(options.requantize), "Quantize the result as the base was"},
          {"max-shard-size", byte_size(options.max_shard_size),
           fmt::format("Most weights in one file ({})", format_bytes(options.max_shard_size))},
          {"overwrite", toggle(options.overwrite), "Replace the checkpoint in that folder"},
      });
  Loading loading(parser, Loading::Scope::weights);
  parser.example("./my-adapter -o merged");
  parser.example("./my-model-nf4 -o dequantized --output-dtype bfloat16");
  if (!parser.parse()) return;
  if (folder.empty()) throw UsageError("there is nowhere to write", "give -o DIR");
  if (loading.leaves_work_to_first_rank()) return;
  parser.note_unused("allow-special-tokens", "here");
  parser.note_unused("max-memory", "here");
  if (!options.requantize) parser.note_unused("compute-dtype", "here");

  static_cast<LoadOptions&>(options) = loading.options();
  const MergeResult result = merge(loading.name(), folder, options);

  if (parser.json()) {
    return print_json({{"kept", or_null(result.kept)},
                       {"noise", or_null(result.noise)},
                       {"drift", result.drift},
                       {"bytes", result.bytes},
                       {"dtype", result.dtype},
                       {"seconds", result.seconds}});
  }
  print(describe_written(result, options.requantize ? "quantized weights" : result.dtype, folder));
}

void export_command(Parser& parser) {
  std::string file;
  ExportOptions options;
  int context = 0;
  parser.section(
      "Output",
      {
          {"output-file",
           text("FILE.gguf", file),
           "Also writes FILE.Modelfile, for Ollama",
           {"-o"}},
          {"type",
           one_of("TYPE", "f32|f16|bf16|q8_0|q6_k|q5_k_m|q4_k_m|q4_0", options.type),
           "f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m or q4_0 (q8_0; f16 for an adapter alone)",
           {"outtype"}},
          into_option(options.into),
          {"adapter-only", toggle(options.adapter_only), "Write the adapter alone, as a GGUF LoRA"},
          {"max-model-len", integer(context, 1),
           "The context length to declare (the longest in which llama.cpp is exact)"},
          {"overwrite", toggle(options.overwrite), "Replace the two files"},
      });
  const Options for_calibration = add_calibration_options(parser, options);
  Loading loading(parser, Loading::Scope::weights);
  parser.example("./my-adapter -o tuned.gguf");
  parser.example("HuggingFaceTB/SmolLM2-1.7B-Instruct -o smollm2.gguf --type q4_k_m");
  if (!parser.parse()) return;
  if (file.empty()) throw UsageError("there is nowhere to write", "give -o FILE.gguf");
  if (loading.leaves_work_to_first_rank()) return;
  parser.note_unused("compute-dtype", "here");
  if (options.calibration_data.empty()) note_uncalibrated(parser, for_calibration);

  static_cast<LoadOptions&>(options) = loading.options();
  options.max_model_len = context;
  const ExportResult result = export_gguf(loading.name(), file, options);

  if (parser.json()) {
    return print_json({{"bytes", result.bytes},
                       {"kept", or_null(result.kept)},
                       {"noise", or_null(result.noise)},
                       {"drift", result.drift},
                       {"type", result.type},
                       {"modelfile", result.modelfile},
                       {"seconds", result.seconds}});
  }
  print(describe_written(result, result.type, file));
  if (options.adapter_only) {
    const std::string base = std::filesystem::path(file).replace_extension(".base.gguf");
    return print(fmt::format(
        "for llama.cpp: llama-server -m {} --lora {}\nfor Ollama: export without --adapter-only\n",
        printable(shell_quoted(base)), printable(shell_quoted(file))));
  }
  print(fmt::format("for Ollama: ollama create NAME -f {}\n",
                    printable(shell_quoted(result.modelfile))));
}

}  // namespace kbit::cli
