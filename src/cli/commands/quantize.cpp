#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/loading.h"
#include "cli/output.h"
#include "cli/train_options.h"
#include "kbit/checkpoint.h"

namespace kbit::cli {

void quantize_command(Parser& parser) {
  std::string folder;
  QuantizeOptions options;
  parser.section(
      "Output",
      {
          {"output-dir", text("DIR", folder), "The folder to write", {"-o"}},
          {"max-shard-size", byte_size(options.max_shard_size),
           fmt::format("Most weights in one file ({})", format_bytes(options.max_shard_size))},
          {"overwrite", toggle(options.overwrite), "Replace the checkpoint in that folder"},
      });
  const Options for_calibration = add_calibration_options(parser, options);
  Loading loading(parser, Loading::Scope::weights);
  parser.example("HuggingFaceTB/SmolLM2-1.7B-Instruct -o smollm2-nf4");
  parser.example("./my-model -o my-model-nf4 --calibration-data chats.jsonl");
  parser.example("./my-model -o my-model-int8 --quant int8 --skip-modules down_proj");
  if (!parser.parse()) return;
  if (folder.empty()) throw UsageError("there is nowhere to write", "give -o DIR");
  if (loading.leaves_work_to_first_rank()) return;
  if (options.calibration_data.empty()) note_uncalibrated(parser, for_calibration);

  static_cast<LoadOptions&>(options) = loading.options();
  const QuantizeResult result = quantize(loading.name(), folder, options);

  Json report{{"bytes", result.bytes},
              {"seconds", result.seconds},
              {"kept", result.kept ? Json(*result.kept) : Json()}};
  std::string lines = fmt::format("wrote {} to {} in {:.2f} s\n", format_bytes(result.bytes),
                                  printable(folder), result.seconds);
  if (const std::optional<CalibrationReport>& score = result.calibration) {
    report["calibration"] = {{"tokens", score->tokens},
                             {"held_out_tokens", score->held_out_tokens},
                             {"kl", score->kl},
                             {"plain_kl", score->plain_kl}};
    lines += fmt::format(
        "KL from the unquantized model on {} held-out tokens: {:.4f}, against {:.4f} with the "
        "plain encoder\n",
        score->held_out_tokens, score->kl, score->plain_kl);
  }
  parser.json() ? print_json(report) : print(lines);
}

}  // namespace kbit::cli
