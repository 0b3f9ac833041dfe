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

/// Returns the entries as objects of `kbit.Logprob`.
nb::list to_logprobs(const std::vector<Generation::Logprob>& entries, const nb::object& type) {
  nb::list list;
  for (const Generation::Logprob& entry : entries) {
    list.append(type(entry.id, to_text(entry.bytes), entry.logprob,
                     nb::bytes(entry.bytes.data(), entry.bytes.size()),
                     to_logprobs(entry.top_logprobs, type)));
  }
  return list;
}

nb::list notes_to_list(const std::vector<RowNote>& notes) {
  nb::list list;
  for (const RowNote& note : notes) {
    nb::dict fields;
    fields["row"] = note.row;
    fields["reason"] = to_text(note.reason);
    fields["file"] = to_text(note.file);
    list.append(fields);
  }
  return list;
}

nb::dict lengths_to_dict(const TrainingPreview::Lengths& lengths) {
  nb::dict fields;
  fields["min"] = lengths.least;
  fields["median"] = lengths.median;
  fields["p95"] = lengths.p95;
  fields["max"] = lengths.most;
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
  fields["gpu_layers"] = result.gpu_layers;
  fields["n_cpu_moe"] = result.n_cpu_moe;
  fields["offloaded_bytes"] = result.offloaded_bytes;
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
  const nb::module_ types = nb::module_::import_("kbit.results");
  nb::list calls;
  for (const Generation::ToolCall& call : result.tool_calls) {
    const nb::object arguments =
        nb::module_::import_("json").attr("loads")(to_text(call.arguments));
    calls.append(types.attr("ToolCall")(call.name, arguments));
  }
  fields["tool_calls"] = calls;
  fields["logprobs"] = to_logprobs(result.logprobs, types.attr("Logprob"));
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

nb::dict to_dict(const TrainingPreview& result) {
  nb::dict fields;
  fields["rows"] = result.rows;
  fields["held_out_rows"] = result.held_out_rows;
  fields["tokens"] = result.tokens;
  fields["trained_tokens"] = result.trained_tokens;
  fields["steps"] = result.steps;
  fields["estimated_seconds"] = result.estimated_seconds;
  fields["memory_bytes"] = result.memory.total;
  fields["fits"] = result.memory.fits();
  fields["lengths"] = lengths_to_dict(result.lengths);
  fields["trained_lengths"] = lengths_to_dict(result.trained_lengths);
  fields["dropped"] = notes_to_list(result.dropped);
  fields["truncated"] = notes_to_list(result.truncated);
  fields["held_out_dropped"] = notes_to_list(result.held_out_dropped);
  nb::list examples;
  for (const TrainingPreview::Example& example : result.examples) {
    nb::dict shown;
    shown["ids"] = example.ids;
    shown["labels"] = example.labels;
    shown["text"] = to_text(example.text);
    if (!example.label.empty()) shown["label"] = to_text(example.label);
    examples.append(shown);
  }
  fields["examples"] = examples;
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
