#include "options/tables.h"

#include <utility>

#include "options/values.h"

namespace kbit::options {
namespace {

Table with_loading(Table table, LoadOptions& o, Stage stage) {
  append(table, table_of(o, stage));
  return table;
}

template <class Options>
Table default_table() {
  static Options defaults;
  return table_of(defaults);
}

}  // namespace

void append(Table& table, const Table& more) {
  table.insert(table.end(), more.begin(), more.end());
}

Table table_of(LoadOptions& o, Stage stage) {
  Table table;
  const auto add = [&](Stage needed, Group group) {
    for (Option& option : group.rows) {
      if (stage >= needed || option.value.support != Support::supported) continue;
      option.value = no_effect(option.value.type);
      option.help.clear();
    }
    table.push_back(std::move(group));
  };
  add(Stage::weights, quantization_group(o));
  add(Stage::weights, precision_group(o));
  add(Stage::weights, device_group(o));
  add(Stage::running, placement_group(o));
  add(Stage::running, tensor_parallel_group(o));
  add(Stage::running, engine_group(o));
  add(Stage::running, speculation_group(o));
  add(Stage::tokenizer, source_group(o));
  add(Stage::tokenizer, chat_template_group(o));
  return table;
}

Table table_of(GenerateOptions& o) {
  Group group = generation_group(o);
  group.add("tool-choice", text("NAME", o.tool_choice),
            "Whether a chat must call a tool: auto, required or a tool's name",
            {.default_text = "auto"});
  group.add("logprobs", flag(o.logprobs), "Return the log-probability of each generated token");
  group.add("top-logprobs", integer(o.top_logprobs, 0),
            "Also return the log-probabilities of the N likeliest tokens at each step");
  // Only `kbit run` has this option, and Python users try it too.
  group.add("system", misnamed("start the messages with one whose role is system"));
  return {group};
}

Table table_of(EvalOptions& o) {
  return {perplexity_group(o)};
}

Table table_of(EmbedOptions& o) {
  return {embed_group(o)};
}

Table table_of(RowEvalOptions& o) {
  return {data_group(o), row_evaluation_group(o), metric_group(o)};
}

Table comparison_table(RowEvalOptions& o) {
  return with_loading(table_of(o), o, Stage::running);
}

Table table_of(TrainOptions& o) {
  // Checkpoints record their settings in this order.
  return with_loading(
      {data_group(o), held_out_group(o), training_output_group(o), method_group(o),
       rollout_group(o), policy_gradient_group(o), lora_group(o), embedding_group(o),
       batch_group(o), optimizer_group(o), lr_schedule_group(o), training_memory_group(o),
       reward_group(o), metric_group(o), tracking_group(o), push_group(o), other_trl_group(o)},
      o, Stage::running);
}

Table table_of(QuantizeOptions& o, Stage stage) {
  return with_loading({quantize_group(o), calibration_group(o), push_group(o)}, o, stage);
}

Table table_of(MergeOptions& o, Stage stage) {
  return with_loading({merge_group(o), push_group(o)}, o, stage);
}

Table table_of(ExportOptions& o, Stage stage) {
  return with_loading({export_group(o), calibration_group(o), push_group(o)}, o, stage);
}

const std::vector<NamedTable>& python_tables() {
  static RowEvalOptions compared;
  // Never destroyed, since other threads may still log while the process exits.
  static const auto& tables = *new std::vector<NamedTable>{
      {"LoadOptions", default_table<LoadOptions>()},
      {"GenerateOptions", default_table<GenerateOptions>()},
      {"PerplexityOptions", default_table<EvalOptions>()},
      {"EmbedOptions", default_table<EmbedOptions>()},
      {"EvaluateOptions", default_table<RowEvalOptions>()},
      {"CompareOptions", comparison_table(compared)},
      {"TrainOptions", default_table<TrainOptions>()},
      {"QuantizeOptions", default_table<QuantizeOptions>()},
      {"MergeOptions", default_table<MergeOptions>()},
      {"ExportOptions", default_table<ExportOptions>()},
  };
  return tables;
}

}  // namespace kbit::options
