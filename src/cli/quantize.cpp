#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/output.h"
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
          {"calibration-data", planned(Arity::one)},
      });
  Loading loading(parser, Loading::Scope::weights);
  parser.example("HuggingFaceTB/SmolLM2-1.7B-Instruct -o smollm2-nf4");
  parser.example("./my-model -o my-model-int8 --quant int8 --skip-modules down_proj");
  if (!parser.parse()) return;
  if (folder.empty()) throw UsageError("there is nowhere to write", "give -o DIR");
  parser.note_unused("allow-special-tokens", "here");

  static_cast<LoadOptions&>(options) = loading.options();
  const QuantizeResult result = quantize(loading.name(), folder, options);

  if (parser.json()) return print_json({{"bytes", result.bytes}, {"seconds", result.seconds}});
  print(fmt::format("wrote {} to {} in {:.2f} s\n", format_bytes(result.bytes), printable(folder),
                    result.seconds));
}

}  // namespace kbit::cli
