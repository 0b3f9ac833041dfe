// The options of generating, evaluating and benchmarking.
#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json.h"
#include "base/strings.h"
#include "options/groups.h"
#include "options/values.h"

namespace kbit::options {

Group generation_group(GenerateOptions& o) {
  // vLLM's -1 and transformers' 0 both mean no limit.
  const auto top_k = [](const Given& given) { return std::max(0, read_int(given, -1)); };
  const auto penalty = [](const Given& given) {
    const auto parsed = to_number<float>(given.text);
    if (!parsed || !std::isfinite(*parsed) || *parsed <= 0) throw given.invalid("a number above 0");
    return *parsed;
  };
  Group group{"Generation"};
  group.add(
      "max-tokens", integer(o.max_tokens, 1), "Max tokens to generate",
      {.aliases = {"max-new-tokens"}, .default_text = "the model's, or until the context is full"});
  group.add("min-tokens", integer(o.min_tokens, 0),
            "Min tokens to generate before EOS or a stop string may end the output",
            {.aliases = {"min-new-tokens"}, .default_text = "the model's, or 0"});
  group.add("temperature", number(o.temperature), "The sampling temperature; 0 is greedy decoding",
            {.default_text = "the model's, or greedy"});
  group.add("top-p", number(o.top_p, 0, 1),
            "Sample from the likeliest tokens whose probabilities add up to X",
            {.default_text = "the model's, or 1"});
  group.add("top-k", field(Type::integer, "N", o.top_k, top_k),
            "Sample from the N likeliest tokens; 0 keeps all",
            {.default_text = "the model's, or 0"});
  group.add("min-p", number(o.min_p, 0, 1),
            "Drop tokens that are less than X times as likely as the likeliest",
            {.default_text = "the model's, or 0"});
  group.add("repetition-penalty", field(Type::number, "X", o.repetition_penalty, penalty),
            "Above 1, penalize tokens that have already appeared",
            {.default_text = "the model's, or 1"});
  group.add("seed", seed(o.seed), "The random seed for sampling",
            {.default_text = "a new one each time"});
  group.add("stop", texts("TEXT", o.stop), "Stop strings: the output ends before the first of them",
            {.default_text = "the model's"});
  group.add("ignore-eos", flag(o.ignore_eos), "Keep generating after the model's EOS token");
  const auto inline_or_from_file = [](const Given& given) -> std::string {
    if (given.text.empty() || trim(given.text).starts_with('{')) return given.text;
    std::string json = read_file(given.text);
    // This refuses an empty file, and names the file in a syntax error.
    if (!parse_json(json, given.text).is_object())
      throw error("{} holds no JSON object", given.text).cure("give a JSON Schema");
    return json;
  };
  group.add("response-format",
            field(Type::json, "FILE|JSON", o.response_format, inline_or_from_file),
            "Constrain the output to a JSON Schema, given alone or as OpenAI's response_format");
  group.add("structured-outputs", json_object(o.structured_outputs),
            R"(Constrain the output as vLLM does: {"choice": [TEXT, ...]}, {"regex": PATTERN} or )"
            R"({"json": SCHEMA})");
  group.add("do-sample", misnamed("set --temperature, which is 0 for greedy decoding", Type::flag));
  return group;
}

Group perplexity_group(EvalOptions& o) {
  Group group{"Perplexity of a text"};
  group.add("text", path("FILE", o.text_file), "The UTF-8 text to score",
            {.python_parameter = true});
  group.add("context", integer(o.context, 2), "Tokens in each window of the text");
  group.add("max-windows", integer(o.max_windows, 0), "Score only the first N windows",
            {.default_text = "all"});
  group.add("save-logits", path("FILE", o.save_logits),
            "Write input_ids and logits to this safetensors file");
  group.add("overwrite", flag(o.overwrite),
            "Replace the file of --save-logits or --save-answers if it exists");
  group.add(
      "against", path("MODEL", o.against),
      "A model to measure the KL divergence from. It is loaded as stored, and computed in float32");
  return group;
}

Group row_evaluation_group(RowEvalOptions& o) {
  Group group{"Evaluation on data"};
  group.add(
      "held-out", flag(o.held_out),
      "Score only the rows that the adapter's run held out, read with that run's data options");
  group.add("generate", flag(o.generate),
            "Also generate an answer to each row's prompt, and compare it with the data");
  group.add("save-answers", path("FILE", o.save_answers),
            "Write the answers and their scores as JSON Lines, with the misses marked");
  group.add("overwrite", flag(o.overwrite), "Replace the file of --save-answers if it exists");
  return group;
}

Group benchmark_group(BenchOptions& o) {
  Group group{"Benchmark"};
  group.add("prompt-tokens", integer(o.prompt_tokens, 0), "Tokens to prefill; 0 skips prefill");
  group.add("max-tokens", integer(o.max_tokens, 0), "Tokens to decode; 0 skips decode",
            {.aliases = {"max-new-tokens"}});
  group.add("batch", integer(o.batch, 1), "The batch size in sequences");
  group.add("depth", integer(o.depth, 0), "Tokens in each sequence's KV cache when decode starts");
  group.add("repetitions", integer(o.repetitions, 1), "Timed runs of each phase");
  group.add("profile", flag(o.profile), "Also report the time of each operation");
  return group;
}

}  // namespace kbit::options
