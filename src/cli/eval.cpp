#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/utf8.h"
#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/output.h"

namespace kbit::cli {

void eval_command(Parser& parser) {
  std::string path;
  EvalOptions options;
  parser.section(
      "Evaluation",
      {
          {"text", text("FILE", path), "The text to score, in UTF-8"},
          {"context", integer(options.context, 2),
           fmt::format("Tokens in a window ({})", options.context)},
          {"max-windows", integer(options.max_windows, 0), "Score only the first N windows"},
          {"save-logits", text("FILE", options.save_logits),
           "Write input_ids and logits as safetensors"},
          {"overwrite", toggle(options.overwrite), "Replace that file if it exists"},
          {"against", planned(Arity::one)},
          {"data", planned(Arity::several)},
          {"generate", planned(Arity::toggle, "false")},
      });
  Loading loading(parser);
  parser.example("HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --max-windows 40");
  if (!parser.parse()) return;
  if (path.empty()) throw UsageError("there is nothing to score", "give --text FILE");

  const std::string content = read_file(path);
  utf8::require_valid(content, path);
  Model model = loading.load_model();
  const Evaluation result = model.evaluate(content, options);

  if (!parser.json()) {
    return print(fmt::format("perplexity {:.4f}, loss {:.5f}, over {} in {}\n", result.perplexity,
                             result.loss, counted(result.tokens, "token"),
                             counted(result.windows, "window")));
  }
  print_json({
      {"tokens", result.tokens},
      {"loss", result.loss},
      {"perplexity", result.perplexity},
      {"windows", result.windows},
      {"model", describe_as_json(model.info())},
  });
}

}  // namespace kbit::cli
