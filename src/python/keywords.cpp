#include "python/keywords.h"

#include <algorithm>
#include <span>

#include <fmt/core.h>

#include "base/byte_size.h"
#include "base/strings.h"

namespace kbit::python {
namespace {

void read_row_reading(Keywords& keywords, RowFormat& o) {
  keywords.read("prompt_field", o.prompt_field);
  keywords.read("completion_field", o.completion_field);
  keywords.read("dataset_text_field", o.dataset_text_field);
  keywords.read("sample_by", o.sample_by);
  keywords.read("data_encoding", o.data_encoding);
  keywords.read("dataset_config", o.dataset_config);
  keywords.read("dataset_train_split", o.dataset_train_split);
  keywords.read("dataset_test_split", o.dataset_test_split);
  keywords.read("max_bad_fraction", o.max_bad_fraction);
  keywords.read("max_length", o.max_length);
}

void read_rows(Keywords& keywords, RowOptions& o) {
  read_row_reading(keywords, o);
  keywords.read("assistant_only_loss", o.assistant_only_loss);
  keywords.read("completion_only_loss", o.completion_only_loss);
  keywords.read("eos_token", o.eos_token);
}

void read_calibration(Keywords& keywords, CalibrationOptions& o) {
  keywords.read("calibration_data", o.calibration_data);
  const size_t first = keywords.known().size();
  keywords.read("calibration_tokens", o.calibration_tokens);
  read_row_reading(keywords, o);
  for (const std::string& name : std::span(keywords.known()).subspan(first)) {
    if (o.calibration_data.empty() && keywords.has(name))
      throw Error(name + " has no effect without calibration_data", "give both, or neither");
  }
}

}  // namespace

nb::object Keywords::take(const char* name) {
  known_.emplace_back(name);
  return given_.contains(name) ? nb::object(given_[name]) : nb::none();
}

bool Keywords::has(const std::string& name) const {
  return given_.contains(name.c_str()) && !given_[name.c_str()].is_none();
}

bool Keywords::convert(nb::handle value, std::vector<std::string>& target) {
  if (!nb::isinstance<nb::str>(value)) return nb::try_cast(value, target);
  return nb::try_cast(value, target.emplace_back());
}

KeywordError Keywords::wrong(const char* name, nb::handle value, std::string_view expected) {
  return KeywordError(fmt::format("{} takes {}, not {}", name, expected, nb::repr(value).c_str()));
}

void Keywords::read_size(const char* name, std::uint64_t& target) {
  const nb::object value = take(name);
  if (value.is_none()) return;
  const std::optional<std::uint64_t> bytes = parse_byte_size(nb::str(value).c_str());
  if (!bytes) throw wrong(name, value, kByteSizeExamples);
  target = *bytes;
}

void Keywords::finish() const {
  for (const nb::handle key : given_.keys()) {
    const std::string name = nb::str(key).c_str();
    if (std::ranges::count(known_, name) > 0) continue;
    const std::optional<std::string> guess = nearest(name, known_);
    throw KeywordError(fmt::format("unknown keyword '{}'", name),
                       guess ? fmt::format("did you mean {}?", *guess)
                             : "the classes in kbit.options list the keywords");
  }
}

void read_options(Keywords& keywords, LoadOptions& o) {
  keywords.read("quant", o.quant);
  keywords.read("load_in_4bit", o.load_in_4bit);
  keywords.read("double_quant", o.double_quant);
  keywords.read("quant_block_size", o.quant_block_size);
  keywords.read("quant_search", o.quant_search);
  keywords.read("int8_threshold", o.int8_threshold);
  keywords.read("skip_modules", o.skip_modules);
  keywords.read("quantize_head", o.quantize_head);
  keywords.read("keep_in_fp32", o.keep_in_fp32);
  keywords.read("quantization_config", o.quantization_config);
  keywords.read("dtype", o.dtype);
  keywords.read("compute_dtype", o.compute_dtype);
  keywords.read("load_format", o.load_format);
  keywords.read("device", o.device);
  keywords.read("threads", o.threads);
  keywords.read("tensor_parallel_size", o.tensor_parallel_size);
  keywords.read("distributed_timeout_seconds", o.distributed_timeout_seconds);
  keywords.read_size("max_memory", o.max_memory);
  keywords.read("max_model_len", o.max_model_len);
  keywords.read("max_num_batched_tokens", o.max_num_batched_tokens);
  keywords.read("max_num_seqs", o.max_num_seqs);
  keywords.read("speculative", o.speculative);
  keywords.read("kv_cache_dtype", o.kv_cache_dtype);
  keywords.read("adapter", o.adapter);
  keywords.read("revision", o.revision);
  keywords.read("chat_template", o.chat_template);
  keywords.read("chat_template_kwargs", o.chat_template_kwargs);
  keywords.read("allow_special_tokens", o.allow_special_tokens);
}

void read_options(Keywords& keywords, GenerateOptions& o) {
  keywords.read("max_tokens", o.max_tokens);
  keywords.read("temperature", o.temperature);
  keywords.read("top_p", o.top_p);
  keywords.read("top_k", o.top_k);
  keywords.read("min_p", o.min_p);
  keywords.read("repetition_penalty", o.repetition_penalty);
  keywords.read("seed", o.seed);
  keywords.read("stop", o.stop);
  keywords.read("ignore_eos", o.ignore_eos);
}

void read_options(Keywords& keywords, EvalOptions& o) {
  keywords.read("context", o.context);
  keywords.read("max_windows", o.max_windows);
  keywords.read("save_logits", o.save_logits);
  keywords.read("overwrite", o.overwrite);
  keywords.read("against", o.against);
}

void read_options(Keywords& keywords, RowEvalOptions& o) {
  read_rows(keywords, o);
  keywords.read("held_out", o.held_out);
  keywords.read("generate", o.generate);
  keywords.read("max_answers", o.max_answers);
  keywords.read("max_tokens", o.max_tokens);
}

void read_options(Keywords& keywords, TrainOptions& o) {
  read_rows(keywords, o);
  keywords.read("overwrite", o.overwrite);
  keywords.read("resume_from_checkpoint", o.resume_from_checkpoint);
  keywords.read("eval_data", o.eval_data);
  keywords.read("eval_fraction", o.eval_fraction);
  keywords.read("data_seed", o.data_seed);
  keywords.read("save_held_out", o.save_held_out);
  keywords.read("sample_answers", o.sample_answers);
  keywords.read("load_best_model_at_end", o.load_best_model_at_end);
  keywords.read("lora_r", o.lora_r);
  keywords.read("lora_alpha", o.lora_alpha);
  keywords.read("lora_dropout", o.lora_dropout);
  keywords.read("lora_target_modules", o.lora_target_modules);
  keywords.read("lora_modules_to_save", o.lora_modules_to_save);
  keywords.read("lora_rank_pattern", o.lora_rank_pattern);
  keywords.read("lora_alpha_pattern", o.lora_alpha_pattern);
  keywords.read("use_rslora", o.use_rslora);
  keywords.read("use_dora", o.use_dora);
  keywords.read("train_untrained_tokens", o.train_untrained_tokens);
  keywords.read("per_device_train_batch_size", o.per_device_train_batch_size);
  keywords.read("gradient_accumulation_steps", o.gradient_accumulation_steps);
  keywords.read("packing", o.packing);
  keywords.read("shuffle", o.shuffle);
  keywords.read("shuffle_dataset", o.shuffle_dataset);
  keywords.read("seed", o.seed);
  keywords.read("optim", o.optim);
  keywords.read("optim_args", o.optim_args);
  keywords.read("learning_rate", o.learning_rate);
  keywords.read("weight_decay", o.weight_decay);
  keywords.read("adam_beta1", o.adam_beta1);
  keywords.read("adam_beta2", o.adam_beta2);
  keywords.read("adam_epsilon", o.adam_epsilon);
  keywords.read("max_grad_norm", o.max_grad_norm);
  keywords.read("num_train_epochs", o.num_train_epochs);
  keywords.read("max_steps", o.max_steps);
  keywords.read("lr_scheduler_type", o.lr_scheduler_type);
  keywords.read("lr_scheduler_kwargs", o.lr_scheduler_kwargs);
  keywords.read("warmup_steps", o.warmup_steps);
  keywords.read("warmup_ratio", o.warmup_ratio);
  keywords.read("gradient_checkpointing", o.gradient_checkpointing);
  keywords.read("data_parallel_size", o.data_parallel_size);
  keywords.read("logging_strategy", o.logging.strategy);
  keywords.read("logging_steps", o.logging.steps);
  keywords.read("eval_strategy", o.eval.strategy);
  keywords.read("eval_steps", o.eval.steps);
  keywords.read("save_strategy", o.save.strategy);
  keywords.read("save_steps", o.save.steps);
  keywords.read("logging_first_step", o.logging_first_step);
  keywords.read("save_total_limit", o.save_total_limit);
  keywords.read("report_to", o.report_to);
}

void read_options(Keywords& keywords, QuantizeOptions& o) {
  read_calibration(keywords, o);
  keywords.read_size("max_shard_size", o.max_shard_size);
  keywords.read("overwrite", o.overwrite);
}

void read_options(Keywords& keywords, MergeOptions& o) {
  keywords.read("into", o.into);
  keywords.read("output_dtype", o.output_dtype);
  keywords.read("requantize", o.requantize);
  keywords.read_size("max_shard_size", o.max_shard_size);
  keywords.read("overwrite", o.overwrite);
}

void read_options(Keywords& keywords, ExportOptions& o) {
  read_calibration(keywords, o);
  keywords.read("type", o.type);
  keywords.read("into", o.into);
  keywords.read("adapter_only", o.adapter_only);
  keywords.read("overwrite", o.overwrite);
}

}  // namespace kbit::python
