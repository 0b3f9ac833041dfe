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

void evaluate_on_rows(options::EvalArguments& arguments, const Parser& parser) {
  RowEvalOptions& rows = arguments.rows;
  // One option serves both kinds of output file.
  rows.overwrite = arguments.text.overwrite;
  for (const options::Option& option : options::perplexity_group(arguments.text).rows) {
    if (option.name != "overwrite" || rows.save_answers.empty())
      parser.note_unused(option.name, "with --data");
  }
  parser.note_unused("max-model-len", "with --data");
  if (!rows.generate && rows.metric.empty() && rows.save_answers.empty())
    parser.note_unused(options::metric_group(rows), "without --generate or --metric");
  std::vector<std::string> models = arguments.other_models;
  models.insert(models.begin(), arguments.model);
  // A table of several models has no place for their bases.
  rows.scores_base = arguments.json || models.size() == 1;
  print_row_evaluations(models, compare_on_rows(models, rows), rows, arguments.json);
}

void evaluate_model(options::EvalArguments& arguments, const Parser& parser) {
  EvalOptions& text = arguments.text;
  RowEvalOptions& rows = arguments.rows;
  const std::string& path = text.text_file;
  join_ranks(rows);
  ignore_speculation(parser, rows, "here");
  if (!rows.data_paths().empty()) {
    if (!path.empty()) throw options::contradiction("--text", "--data");
    return evaluate_on_rows(arguments, parser);
  }
  if (rows.held_out) throw UsageError("--held-out needs the run's data", "give --data FILE");
  if (path.empty())
    throw UsageError("there is nothing to score", "give --text FILE or --data FILE");
  for (const char* name : {"generate", "metric", "save-answers"}) {
    if (const options::Given* given = parser.given(name); given && given->text != "false")
      throw UsageError(fmt::format("--{} needs rows to answer", name), "give --data FILE");
  }
  if (!arguments.other_models.empty()) {
    throw UsageError("several models are compared only on --data",
                     "give rows, or compare two models on a text with --against");
  }
  parser.note_unused(options::metric_group(rows), "with --text");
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
  return make_command("eval", "Score a model on a text, or compare models on rows", evaluate_model,
                      {"HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --max-windows 40",
                       "./my-model --quant fp4 --text book.txt --against ./my-model",
                       "./my-adapter --data rows.jsonl --held-out --generate",
                       "./run-1 ./run-2 tuned.gguf --data test.jsonl --metric exact_match"});
}

}  // namespace kbit::cli
