#include "options/commands.h"

#include <set>
#include <string_view>

#include "options/values.h"

namespace kbit::options {
namespace {

/// Puts MODEL before a command's groups, and the general options after them.
Table model_command(Arguments& a, const Table& own, const Table& more = {}) {
  Table table(1);
  table.front().add("model", path("MODEL", a.model),
                    "A Hugging Face id, a folder that holds a checkpoint or an adapter, or a GGUF "
                    "model: FILE.gguf or ID:Q4_K_M",
                    {.aliases = {"model-name-or-path"}, .required = true, .positional = true});
  for (const Table& groups : {own, more, command_table(a)}) append(table, groups);
  return table;
}

Group output_folder_group(std::string& target) {
  Group group{"Output"};
  group.add("output-dir", path("DIR", target), "The folder to write the checkpoint to",
            {.aliases = {"-o"}, .required = true});
  return group;
}

}  // namespace

Table command_table(Arguments& a) {
  const auto read_by_parser = [](const Given&) {};
  Group group{"General"};
  group.add("json", flag(a.json), "Print the result as one JSON object");
  group.add("config", {Type::path, "FILE", read_by_parser},
            "Read options from a YAML or JSON file; the command line overrides it");
  group.add("quiet", {Type::flag, "", read_by_parser}, "Log only warnings and errors",
            {.aliases = {"-q"}});
  group.add("help", no_effect(Type::flag), "Show the command's help", {.aliases = {"-h"}});
  return {group};
}

Group batch_inference_group(BatchInferenceOptions& o) {
  // The prompt's group has the first two, and the others shape only training examples.
  const std::set<std::string_view> left_out{"system",
                                            "raw",
                                            "max-length",
                                            "excess-length-strategy",
                                            "assistant-only-loss",
                                            "completion-only-loss",
                                            "eos-token"};
  Group group = data_group(o);
  group.title = "Batch inference";
  std::erase_if(group.rows, [&](const Option& option) { return left_out.contains(option.name); });
  group.add(
      "output-file", path("FILE.jsonl", o.output_file),
      "The file to write the rows of --data to, with their answers. The same command resumes it",
      {.aliases = {"-o"}});
  group.add("overwrite", flag(o.overwrite), "Start again if the output file exists");
  return group;
}

Table command_table(RunArguments& a) {
  Group prompt{"Prompt"};
  prompt.add("prompt", text("PROMPT", a.prompt), "The prompt; text from a pipe is appended to it",
             {.default_text = "an interactive chat", .positional = true});
  prompt.add("system", text("TEXT", a.system), "The system message");
  prompt.add("response", text("TEXT", a.response),
             "The assistant's answer to the prompt, for a reward model or a classifier to score");
  prompt.add("raw", flag(a.raw), "Continue the prompt as it is, without the chat template",
             {.default_text = "on for models fine-tuned on plain text"});
  return model_command(a, {prompt, generation_group(a.generation), batch_inference_group(a.batch)},
                       table_of(a.load));
}

Table command_table(EvalArguments& a) {
  Table own(1);
  own.front().add("other-models", texts("OTHER", a.other_models),
                  "More models, adapters or GGUF files, to compare with MODEL on --data",
                  {.positional = true});
  append(own, table_of(a.text));
  append(own, table_of(a.rows));
  return model_command(a, own, table_of(static_cast<LoadOptions&>(a.rows)));
}

Table command_table(InspectArguments& a) {
  Group report{"Report"};
  report.add("all", flag(a.all), "Show a row for every module, without folding identical layers");
  // This row hides the loading option of the same name, to give it an alias.
  report.add("max-model-len", integer(a.load.max_model_len, 1),
             "The context length to estimate memory for, also called --context",
             {.aliases = {"context"}, .default_text = "the model's own"});
  return model_command(a, {report}, table_of(a.load));
}

Table command_table(ConvertArguments<QuantizeOptions>& a) {
  return model_command(a, {output_folder_group(a.output)}, table_of(a.options, Stage::weights));
}

Table command_table(ConvertArguments<MergeOptions>& a) {
  return model_command(a, {output_folder_group(a.output)}, table_of(a.options, Stage::weights));
}

Table command_table(ConvertArguments<ExportOptions>& a) {
  Group output{"Output"};
  output.add("output-file", path("FILE.gguf", a.output),
             "The GGUF file to write; FILE.Modelfile, for Ollama, goes beside it",
             {.aliases = {"-o"}, .required = true});
  return model_command(a, {output}, table_of(a.options, Stage::weights));
}

Table command_table(TrainArguments& a) {
  Group dry_run{"Dry run"};
  dry_run.add("dry-run", flag(a.dry_run),
              "Show the data, memory and time that the run would take, and train nothing");
  dry_run.add("preview", integer(a.preview, 0),
              "Examples that --dry-run shows, with their trained tokens marked");
  Table own = table_of(a.options);
  own.insert(own.begin() + 1, dry_run);
  Group config{"Config files of other tools"};
  config.add("config-format", one_of(kConfigFormats, a.config_format, "NAME"),
             "Whose keys and defaults the --config file has: {}", {.needs = "config"});
  own.push_back(config);
  return model_command(a, own);
}

Table command_table(PlotArguments& a) {
  Table table{{}, {"Output"}};
  table[0].add(
      "runs", texts("RUN", a.runs),
      "A run's output folder, a checkpoint or a trainer_state.json, which may be Trainer's",
      {.required = true, .positional = true});
  table[1].add("output-file", path("FILE.svg", a.options.output_file), "The plot to write",
               {.aliases = {"-o"}});
  table[1].add("overwrite", flag(a.options.overwrite), "Replace the plot if it exists");
  append(table, command_table(static_cast<Arguments&>(a)));
  return table;
}

Table command_table(ServeArguments& a) {
  ServeOptions& o = a.options;
  return model_command(a,
                       {network_group(o), served_adapter_group(o), output_parser_group(o),
                        pooling_group(o.pooling), kv_cache_group(o), other_vllm_group()},
                       table_of(o));
}

Table command_table(TokenizeArguments& a) {
  using Input = TokenizeArguments::Input;
  const auto input = [&a](Input kind, Type type, const char* placeholder) {
    return Value{type, placeholder, [&a, kind](const Given& given) { a.input.set(kind, given); }};
  };
  Group inputs{"Input"};
  inputs.add("prompt", input(Input::prompt, Type::text, "TEXT"),
             "A text to tokenize, without the chat template");
  inputs.add("text", input(Input::text, Type::path, "FILE"),
             "A file to tokenize, without the chat template");
  inputs.add("messages", input(Input::messages, Type::path, "FILE"),
             "A chat to render with the chat template and tokenize: a JSON object with messages, "
             "and optionally tools, add_generation_prompt, continue_final_message and "
             "chat_template_kwargs");
  inputs.add("special-tokens", flag(a.special_tokens),
             "Add the BOS and EOS tokens that the tokenizer puts around a text");
  return model_command(a, {inputs}, table_of(a.load, Stage::tokenizer));
}

Table training_benchmark_table(TrainOptions& o) {
  Table table{lora_group(o), optimizer_group(o), training_memory_group(o)};
  for (Group& group : table) group.title += ", with --train";
  return table;
}

Table command_table(BenchArguments& a) {
  Table own{benchmark_group(a.options)};
  own.front().add("train", flag(a.train),
                  fmt::format("Time training steps on --batch rows of --prompt-tokens tokens, "
                              "which are then {} and {} unless given",
                              BenchArguments::kTrainingBatch, BenchArguments::kTrainingTokens));
  append(own, training_benchmark_table(a.training));
  return model_command(a, own, table_of(static_cast<LoadOptions&>(a.training)));
}

Table command_table(CompletionArguments& a) {
  Table table = command_table(static_cast<Arguments&>(a));
  table.front().add("shell", one_of("bash|zsh|fish", a.shell, "SHELL"),
                    "The shell to complete in: {}", {.required = true, .positional = true});
  return table;
}

}  // namespace kbit::options
