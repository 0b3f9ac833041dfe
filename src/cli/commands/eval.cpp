#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "cli/commands/commands.h"
#include "cli/commands/row_evaluation.h"
#include "cli/loading.h"
#include "cli/output.h"
#include "cli/train_options.h"

namespace kbit::cli {

void eval_command(Parser& parser) {
  std::string path;
  EvalOptions options;
  const Options for_text{
      {"text", text("FILE", path), "The text to score, in UTF-8"},
      {"context", integer(options.context, 2),
       fmt::format("Tokens in a window ({})", options.context)},
      {"max-windows", integer(options.max_windows, 0), "Score only the first N windows"},
      {"save-logits", text("FILE", options.save_logits),
       "Write input_ids and logits as safetensors"},
      {"overwrite", toggle(options.overwrite), "Replace that file if it exists"},
      {"against", text("MODEL", options.against),
       "Compare with this model, loaded as it is stored and computed in float32"},
  };
  RowEvalOptions rows;
  const Options for_answers{
      {"max-answers", integer(rows.max_answers, 1), "Generate only the first N (100)"},
      {"max-tokens", integer(rows.max_tokens, 1), "For each (twice the length of the data's)"},
  };
  Options for_rows = row_options(rows);
  for_rows.insert(for_rows.begin() + 1,
                  {"held-out", toggle(rows.held_out),
                   "Only the rows that the adapter's run held out, read with that run's options"});
  parser.section("A text", for_text);
  parser.section("Rows, as training sees them", for_rows);
  parser.section("Answers", {{"generate", toggle(rows.generate),
                              "Answer the rows' prompts too, and compare with the data"}});
  parser.section("With --generate", for_answers);
  Loading loading(parser);
  parser.example("HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --max-windows 40");
  parser.example("./my-model --quant fp4 --text book.txt --against ./my-model");
  parser.example("./my-adapter --data rows.jsonl --held-out --generate");
  if (!parser.parse()) return;
  loading.join_ranks();
  if (!rows.generate) parser.note_unused(for_answers, "without --generate");
  if (!rows.data.empty()) {
    if (!path.empty()) throw contradiction("--text", "--data");
    parser.note_unused(for_text, "with --data");
    parser.note_unused("max-model-len", "with --data");
    static_cast<LoadOptions&>(rows) = loading.options();
    return print_row_evaluation(evaluate_rows(loading.name(), rows), parser.json());
  }
  if (rows.held_out) throw UsageError("--held-out needs the run's data", "give --data FILE");
  if (path.empty())
    throw UsageError("there is nothing to score", "give --text FILE or --data FILE");
  if (rows.generate) throw UsageError("--generate needs rows to answer", "give --data FILE");
  parser.note_unused(for_rows, "with --text");
  parser.note_unused(kChatOptions, "here");
  if (options.save_logits.empty()) parser.note_unused("overwrite", "without --save-logits");

  options.text_file = path;
  const std::string content = read_file(path);
  utf8::require_valid(content, path);
  Model model = loading.load_model();
  const Evaluation result = model.evaluate(content, options);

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
    report["against"] = {{"model", options.against}, {"perplexity", other->perplexity}};
    lines += fmt::format(
        "against perplexity {:.4f}: {:+.2f}%, KL {:.5f}, the same first choice for {:.1f}% of "
        "tokens\n",
        other->perplexity, 100 * (result.perplexity / other->perplexity - 1), other->kl,
        100 * other->top1_agreement);
  }
  report["model"] = describe_as_json(model.info());
  parser.json() ? print_json(report) : print(lines);
}

}  // namespace kbit::cli
