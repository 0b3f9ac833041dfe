#include "python/results.h"

#include <cmath>

namespace kbit::python {
namespace {

/// Detokenized text may end inside a UTF-8 character, which is then replaced.
nb::object to_text(const std::string& text) {
  return nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace");
}

nb::list to_texts(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(to_text(text));
  return list;
}

void add_metrics(nb::dict& fields, const Metrics& metrics) {
  for (const auto& [name, value] : metrics) fields[to_text(name)] = value;
}

void add_hub_url(nb::dict& fields, const std::string& url) {
  if (!url.empty()) fields["hub_url"] = url;
}

nb::dict estimate_to_dict(const Estimate& estimate) {
  nb::dict fields;
  fields["value"] = estimate.value;
  fields["low"] = estimate.low;
  fields["high"] = estimate.high;
  fields["rows"] = estimate.rows;
  return fields;
}

/// Returns the figures by name, as objects of `kbit.Figure`.
nb::dict to_figures(const std::vector<Figure>& figures) {
  const nb::module_ types = nb::module_::import_("kbit.results");
  nb::dict by_name;
  for (const Figure& figure : figures) {
    nb::dict fields = estimate_to_dict(figure);
    if (figure.difference) {
      nb::dict change = estimate_to_dict(*figure.difference);
      change["verdict"] = figure.difference->verdict;
      fields["difference"] = types.attr("Difference")(**change);
    }
    by_name[figure.name.c_str()] = types.attr("Figure")(**fields);
  }
  return by_name;
}

nb::dict score_to_dict(const RowScore& side, const RowEvaluation& whole) {
  const auto fraction = [](std::int64_t part, std::int64_t all) {
    return all > 0 ? std::optional(static_cast<double>(part) / static_cast<double>(all))
                   : std::nullopt;
  };
  const AnswerScore& score = side.score;
  nb::dict fields;
  fields["rows"] = whole.rows;
  fields["tokens"] = whole.tokens;
  fields["loss"] = side.loss;
  fields["perplexity"] = whole.model.labels.empty() ? std::exp(side.loss) : std::nan("");
  fields["mean_token_accuracy"] = side.accuracy;
  fields["prompts"] = to_texts(whole.prompts);
  fields["references"] = to_texts(whole.references);
  fields["answers"] = to_texts(side.answers);
  fields["exact_match"] = fraction(score.exact_matches, score.answers);
  fields["tool_call_rate"] = fraction(score.calls_made, score.calls_expected);
  fields["tool_call_match"] = fraction(score.calls_right, score.calls_expected);
  fields["needless_tool_calls"] = score.needless_calls;
  fields["metrics"] = to_figures(side.figures);
  if (!side.f1) return fields;
  fields["f1"] = *side.f1;
  fields["confusion"] = side.confusion;
  return fields;
}

}  // namespace

nb::dict to_dict(const ModelInfo& result) {
  nb::dict fields;
  fields["family"] = result.family;
  fields["parameters"] = result.parameters;
  fields["quant"] = result.quant;
  fields["double_quant"] = result.double_quant;
  fields["encoder"] = result.encoder;
  fields["dtype"] = result.dtype;
  fields["compute_dtype"] = result.compute_dtype;
  fields["device"] = result.device;
  fields["isa"] = result.isa;
  fields["threads"] = result.threads;
  fields["tensor_parallel_size"] = result.tensor_parallel_size;
  fields["adapter"] = result.adapter;
  fields["memory_bytes"] = result.memory_bytes;
  fields["context"] = result.context;
  fields["vocab_size"] = result.vocab_size;
  fields["load_seconds"] = result.load_seconds;
  fields["labels"] = nb::tuple(to_texts(result.labels));
  fields["problem_type"] = result.problem_type;
  return fields;
}

nb::dict to_dict(const Generation& result) {
  nb::dict fields;
  fields["text"] = result.text;
  fields["prompt_ids"] = result.prompt_ids;
  fields["ids"] = result.ids;
  fields["finish_reason"] = result.finish_reason;
  fields["prefill_seconds"] = result.prefill_seconds;
  fields["decode_seconds"] = result.decode_seconds;
  fields["reasoning"] = result.reasoning;
  fields["content"] = result.content;
  fields["draft_tokens"] = result.draft_tokens;
  fields["accepted_tokens"] = result.accepted_tokens;
  return fields;
}

nb::dict to_dict(const Classification& result) {
  nb::dict fields;
  fields["label"] = result.label;
  fields["probabilities"] = result.probabilities;
  fields["logits"] = result.logits;
  return fields;
}

nb::dict to_dict(const Evaluation& result) {
  nb::dict fields;
  fields["windows"] = result.windows;
  fields["tokens"] = result.tokens;
  fields["loss"] = result.loss;
  fields["perplexity"] = result.perplexity;
  if (result.against) {
    fields["kl"] = result.against->kl;
    fields["top1_agreement"] = result.against->top1_agreement;
    fields["against_perplexity"] = result.against->perplexity;
  }
  return fields;
}

nb::dict to_dict(const RowEvaluation& result) {
  nb::dict fields = score_to_dict(result, result);
  if (result.base) fields["base"] = score_to_dict(*result.base, result);
  return fields;
}

nb::dict to_dict(const LogEntry& result) {
  nb::dict fields;
  fields["step"] = result.step;
  fields["epoch"] = result.epoch;
  add_metrics(fields, result.values());
  if (result.eval_loss) fields["samples"] = to_texts(result.samples);
  return fields;
}

nb::dict to_dict(const TrainResult& result) {
  nb::dict fields;
  fields["steps"] = result.steps;
  fields["skipped_steps"] = result.skipped_steps;
  fields["adapter_step"] = result.adapter_step;
  fields["loss"] = result.loss;
  fields["eval_loss"] = result.eval_loss;
  fields["tokens_per_second"] = result.tokens_per_second;
  fields["seconds"] = result.seconds;
  fields["stopped_early"] = result.stopped_early;
  fields["task_metrics"] = to_figures(result.task_metrics);
  fields["base_task_metrics"] = to_figures(result.base_task_metrics);
  fields["history"] = to_list(result.history);
  nb::dict metrics;
  add_metrics(metrics, result.metrics);
  fields["metrics"] = metrics;
  add_hub_url(fields, result.hub_url);
  return fields;
}

nb::dict to_dict(const QuantizeResult& result) {
  nb::dict fields;
  fields["bytes"] = result.bytes;
  fields["seconds"] = result.seconds;
  fields["kept"] = result.kept;
  add_hub_url(fields, result.hub_url);
  if (result.calibration) {
    fields["kl"] = result.calibration->kl;
    fields["plain_kl"] = result.calibration->plain_kl;
  }
  return fields;
}

nb::dict to_dict(const MergeResult& result) {
  nb::dict fields;
  fields["bytes"] = result.bytes;
  fields["drift"] = result.drift;
  fields["dtype"] = result.dtype;
  add_hub_url(fields, result.hub_url);
  fields["seconds"] = result.seconds;
  fields["kept"] = result.kept;
  fields["noise"] = result.noise;
  return fields;
}

nb::dict to_dict(const ExportResult& result) {
  nb::dict fields;
  fields["bytes"] = result.bytes;
  fields["drift"] = result.drift;
  fields["type"] = result.type;
  fields["modelfile"] = result.modelfile;
  add_hub_url(fields, result.hub_url);
  fields["kept"] = result.kept;
  fields["noise"] = result.noise;
  fields["seconds"] = result.seconds;
  return fields;
}

}  // namespace kbit::python
