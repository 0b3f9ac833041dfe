#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/commands/loading.h"
#include "cli/output.h"
#include "kbit/checkpoint.h"

namespace kbit::cli {
namespace {

void quantize_model(options::ConvertArguments<QuantizeOptions>& arguments, const Parser& parser) {
  const std::string& folder = arguments.output;
  if (folder.empty()) throw UsageError("there is nowhere to write", "give -o DIR");
  if (leaves_work_to_first_rank(parser)) return;
  if (arguments.options.calibration_data.empty()) note_uncalibrated(parser);
  const QuantizeResult result = quantize(arguments.model, folder, arguments.options);

  Json report{{"bytes", result.bytes},
              {"seconds", result.seconds},
              {"kept", result.kept ? Json(*result.kept) : Json()},
              {"hub_url", hub_url_as_json(result.hub_url)}};
  std::string lines = fmt::format("wrote {} to {} in {:.2f} s\n", format_bytes(result.bytes),
                                  printable(folder), result.seconds);
  if (const std::optional<CalibrationReport>& score = result.calibration) {
    report["calibration"] = {{"tokens", score->tokens},
                             {"held_out_tokens", score->held_out_tokens},
                             {"kl", score->kl},
                             {"plain_kl", score->plain_kl}};
    lines += fmt::format(
        "KL from the unquantized model on {} held-out tokens: {:.4f}, against {:.4f} with "
        "round-to-nearest\n",
        score->held_out_tokens, score->kl, score->plain_kl);
  }
  arguments.json ? print_json(report) : print(lines + describe_push(result.hub_url));
}

}  // namespace

Command quantize_command() {
  return make_command("quantize", "Write a model as a quantized checkpoint", quantize_model,
                      {"HuggingFaceTB/SmolLM2-1.7B-Instruct -o smollm2-nf4",
                       "./my-model -o my-model-nf4 --calibration-data chats.jsonl",
                       "./my-model -o my-model-for-vllm --quant w4a16",
                       "./my-model -o my-model-int8 --quant int8 --skip-modules down_proj"});
}

}  // namespace kbit::cli
