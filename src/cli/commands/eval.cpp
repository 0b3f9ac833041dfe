#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "cli/commands/commands.h"
#include "cli/commands/loading.h"
#include "cli/commands/row_evaluation.h"
#include "cli/output.h"
#include "kbit/ranks.h"

namespace kbit::cli {
namespace {

void evaluate_model(options::EvalArguments& arguments, const Parser& parser) {
  EvalOptions& text = arguments.text;
  RowEvalOptions& rows = arguments.rows;
  const std::string& path = text.text_file;
  join_ranks(rows);
  ignore_speculation(parser, rows, "here");
  if (!rows.generate) {
    parser.note_unused("max-answers", "without --generate");
    parser.note_unused("max-tokens", "without --generate");
  }
  if (!rows.data_paths().empty()) {
    if (!path.empty()) throw options::contradiction("--text", "--data");
    parser.note_unused(options::perplexity_group(text), "with --data");
    parser.note_unused("max-model-len", "with --data");
    return print_row_evaluation(evaluate_rows(arguments.model, rows), arguments.json);
  }
  if (rows.held_out) throw UsageError("--held-out needs the run's data", "give --data FILE");
  if (path.empty())
    throw UsageError("there is nothing to score", "give --text FILE or --data FILE");
  if (rows.generate) throw UsageError("--generate needs rows to answer", "give --data FILE");
  parser.note_unused(options::data_group(rows), "with --text");
  parser.note_unused(options::chat_template_group(rows), "here");
  if (text.save_logits.empty()) parser.note_unused("overwrite", "without --save-logits");

  const std::string content = read_file(path);
  utf8::require_valid(content, path);
  Model model = load_model(arguments.model, rows);
  const Evaluation result = model.evaluate(content, text);

  std::string lines =
      fmt::format("perplexity {:.4f}, loss {:.5f}, over {} in {}\n", result.perplexity, result.loss,
                  counted(result.tokens, "token"), counted(result.windows, "window"));
  Json report{
      {"tokens", result.tokens},
      {"loss", result.loss},
      {"perplexity", result.perplexity},
      {"windows", result.windows},
  };
  if (const auto& other = result.against) {
    report["kl"] = other->kl;
    report["top1_agreement"] = other->top1_agreement;
    report["against"] = {{"model", text.against}, {"perplexity", other->perplexity}};
    lines +=
        fmt::format("against perplexity {:.4f}: {:+.2f}%, KL {:.5f}, top-1 agreement {:.1f}%\n",
                    other->perplexity, 100 * (result.perplexity / other->perplexity - 1), other->kl,
                    100 * other->top1_agreement);
  }
  report["model"] = describe_as_json(model.info());
  arguments.json ? print_json(report) : print(lines);
}

}  // namespace

Command eval_command() {
  return make_command("eval", "Measure a model's loss and perplexity on a text or on rows",
                      evaluate_model,
                      {"HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --max-windows 40",
                       "./my-model --quant fp4 --text book.txt --against ./my-model",
                       "./my-adapter --data rows.jsonl --held-out --generate"});
}

}  // namespace kbit::cli
