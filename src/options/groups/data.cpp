// The options that say which rows are read, and how they become examples.
#include <memory>
#include <optional>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/strings.h"
#include "options/groups.h"
#include "options/methods.h"
#include "options/reader.h"
#include "options/values.h"

namespace kbit::options {
namespace {

/// Adds the options that the run and each entry of `datasets` have in common.
void add_column_options(Group& group, ColumnOptions& o) {
  group.add("prompt-field", text("NAME", o.prompt_field), "The column that holds the prompts",
            {.default_text = "detected"});
  group.add("completion-field", text("NAME", o.completion_field),
            "The column that holds the completions", {.default_text = "detected"});
  group.add("dataset-text-field", text("NAME", o.dataset_text_field),
            "The column that holds plain text", {.default_text = "detected"});
  group.add("prompt-template", text("TEXT", o.prompt_template),
            "A Jinja template that makes the prompt from a row's columns", {.is_private = true});
  group.add("completion-template", text("TEXT", o.completion_template),
            "A Jinja template that makes the completion from a row's columns",
            {.is_private = true});
  group.add("response-template", text("TEXT", o.response_template),
            "In plain text, the marker that the completion follows");
  group.add("system", text("TEXT", o.system), "The system message for rows without one",
            {.is_private = true});
  group.add("raw", flag(o.raw), "Keep prompts and completions as plain text, and make no chats");
  group.add("rename-columns", json_object(o.rename_columns),
            "Maps the data's column names to those that kbit reads");
  group.add("rename-message-keys", json_object(o.rename_message_keys),
            "Maps the keys of the data's messages to role and content");
  group.add("rename-roles", json_object(o.rename_roles),
            "Maps the data's roles to system, user, assistant and tool");
}

/// Reads one entry of `datasets`, with the parsers and the names of the option table.
DatasetSource read_dataset_entry(const Json& entry, const Given& origin) {
  DatasetSource source;
  Group group;
  group.add("path", path("FILE", source.path));
  group.add("split", text("WORD", source.split), {}, {.aliases = {"dataset-train-split"}});
  group.add("name", text("NAME", source.name), {}, {.aliases = {"dataset-config"}});
  group.add("max-samples", integer(source.max_samples, 1));
  group.add("weight", number(source.weight));
  add_column_options(group, source);
  Reader reader({group});
  if (!entry.is_object() && !entry.is_string()) throw origin.invalid("mappings with a path");
  const Json keys = entry.is_string() ? Json{{"path", entry}} : entry;
  for (const auto& [key, value] : keys.items()) {
    const std::optional<Reader::Match> match = reader.find("--" + key);
    if (!match) {
      std::vector<std::string> known;
      for (const Option* option : reader.rows()) known.push_back(option->keywords().front());
      const std::optional<std::string> meant = nearest(key, known);
      throw UnknownOption(fmt::format("an entry of {} has the unknown key {}", origin.name, key),
                          meant ? fmt::format("did you mean {}?", *meant)
                                : fmt::format("its keys are {}", fmt::join(known, ", ")));
    }
    if (value.is_null()) continue;
    reader.assign(*match,
                  {fmt::format("{} in an entry of {}", key, origin.name),
                   value.is_string() ? value.get<std::string>() : value.dump(), origin.source});
  }
  reader.store();
  if (source.path.empty())
    throw UsageError(fmt::format("an entry of {} has no path", origin.name), "give it one");
  return source;
}

/// Takes JSON objects, JSON lists of them, or paths.
Value dataset_list(std::vector<DatasetSource>& target) {
  const auto store = [&target](const Given& given) {
    const std::string_view item = trim(given.text);
    const bool is_json = item.starts_with('{') || item.starts_with('[');
    const Json entries = is_json ? parse_json(item, given.name) : Json(given.text);
    for (const Json& entry : entries.is_array() ? entries : Json::array({entries}))
      target.push_back(read_dataset_entry(entry, given));
  };
  return {Type::datasets, "JSON...", store};
}

/// Makes `value` also note in `source` where it was given.
Value noting_source(Value value, const std::shared_ptr<Source>& source) {
  value.store = [inner = std::move(value.store), source](const Given& given) {
    inner(given);
    *source = given.source;
  };
  return value;
}

/// Adds the options for reading files, which training and calibration have in common.
void add_reading_options(Group& group, RowFormat& o) {
  add_column_options(group, o);
  group.add("sample-by", one_of("line|paragraph", o.sample_by),
            "What counts as a row of a text file", {.default_text = "line"});
  group.add("data-encoding", text("NAME", o.data_encoding),
            "The encoding of files without a byte-order mark", {.default_text = "UTF-8"});
  group.add("dataset-config", text("NAME", o.dataset_config), "The configuration of a hub dataset");
  group.add("dataset-train-split", text("WORD", o.dataset_train_split),
            "The split to train on; in a folder, a word in its files' names. It may end in a "
            "slice such as [:20%]",
            {.default_text = "train"});
  group.add("dataset-test-split", text("WORD", o.dataset_test_split),
            "The split to evaluate on; in a folder, a word in its files' names",
            {.default_text = "validation, or else test"});
  group.add("max-bad-fraction", number(o.max_bad_fraction, 0, 1),
            "Stop if more than this fraction of the rows is unusable",
            {.default_text = "0.01, or 4 rows if that is more"});
}

}  // namespace

Group data_group(RowOptions& o) {
  const auto max_length = [](const Given& given) {
    return ascii_lower(given.text) == "none" ? kWholeRows : read_int(given, 2);
  };
  // Checkpoints record a digest of the tokens and labels that these options produce.
  Group group{"Data", Resume::by_effect};
  const auto data_source = std::make_shared<Source>();
  const auto list_source = std::make_shared<Source>();
  group.add("data", noting_source(data_files(o.data), data_source),
            "JSON Lines, JSON, CSV, TSV or text files, gzipped or not; a folder; or - for standard "
            "input. With the Python package's data extra, also Parquet, Arrow and hub datasets",
            {.aliases = {"dataset-name"}, .python_parameter = true});
  group.add("datasets", noting_source(dataset_list(o.datasets), list_source),
            "Data sets with options of their own: each a mapping with a path, and perhaps split, "
            "name, max_samples, weight and column options",
            {.is_private = true});
  // The two options name the data together, so the command line's overrides both in a config file.
  group.finish = [&o, data_source, list_source] {
    if (o.data.empty() || o.datasets.empty() || *data_source == *list_source) return;
    *data_source == Source::config_file ? o.data.clear() : o.datasets.clear();
  };
  group.add("max-samples", integer(o.max_samples, 0), "Read a seeded sample of N rows",
            {.default_text = "all"});
  group.add("max-length", field(Type::integer, "N", o.max_length, max_length),
            "Truncate rows to N tokens; none allows the model's whole context",
            {.aliases = {"max-seq-length"}, .default_text = "2048", .if_null = "none"});
  group.add("dataset-exact-deduplication", flag(o.dataset_exact_deduplication),
            "Leave out each row that equals an earlier one in all of its columns");
  group.add("excess-length-strategy", one_of("truncate|drop", o.excess_length_strategy),
            "What happens to a row that is longer than --max-length");
  group.add("assistant-only-loss", flag(o.assistant_only_loss),
            "In chats, compute the loss only on the assistant's tokens", {.methods = "sft"});
  group.add("completion-only-loss", flag(o.completion_only_loss),
            "In rows with a prompt, compute the loss only on the completion", {.methods = "sft"});
  group.add("eos-token", text("TOKEN", o.eos_token), "The EOS token that ends each row",
            {.default_text = "the tokenizer's"});
  add_reading_options(group, o);
  return group;
}

Group held_out_group(TrainOptions& o) {
  const auto best = std::make_shared<std::optional<Given>>();
  const auto metric = [best](const Given& given) {
    read_choice(given, "eval_loss|loss|eval_reward|reward");
    *best = given;
  };
  Group group{"Held-out rows"};
  group.add("eval-data", data_files(o.eval_data), "Rows to evaluate on, and not to train on",
            {.resume = Resume::by_effect});
  group.add("eval-fraction", number(o.eval_fraction, 0, 1),
            "Hold out about this fraction of --data, chosen by a hash of each row's prompt",
            {.resume = Resume::by_effect});
  group.add("data-seed", seed(o.data_seed),
            "The random seed for --eval-fraction and for samples of the rows",
            {.resume = Resume::by_effect});
  group.add("save-held-out", path("FILE", o.save_held_out),
            "Write the held-out rows to this JSON Lines file");
  group.add("early-stopping-patience", integer(o.early_stopping_patience, 0),
            "Stop after N evaluations without a new best, and end with the best adapter",
            {.default_text = "never"});
  group.add("sample-answers", integer(o.sample_answers, 0),
            "Held-out prompts to answer at each evaluation");
  group.add("load-best-model-at-end", flag(o.load_best_model_at_end),
            "End with the adapter that had the lowest held-out loss, or for grpo and rloo the "
            "highest reward");
  group.add("metric-for-best-model", {.store = metric});
  group.finish = [best, &o] {
    if (const std::optional<Given>& given = *best)
      check_best_metric(*given, ascii_lower(given->text).ends_with("reward"), o);
  };
  return group;
}

Group calibration_group(CalibrationOptions& o) {
  Group group{"Calibration"};
  group.add("calibration-data", data_files(o.calibration_data),
            "Plain text or any training data. GPTQ rounds the weights so that the model's outputs "
            "change least on such text");
  group.add("calibration-tokens", integer(o.calibration_tokens, 1),
            "Tokens to sample from --calibration-data");
  group.add("max-length", integer(o.max_length, 2),
            "Cut calibration texts into windows of N tokens",
            {.aliases = {"max-seq-length"}, .default_text = "512"});
  add_reading_options(group, o);
  for (Option& option : group.rows) option.traits.needs = "calibration-data";
  return group;
}

}  // namespace kbit::options
