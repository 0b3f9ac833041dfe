// The options that say which rows are read, and how they become examples.
#include "base/strings.h"
#include "options/groups.h"
#include "options/values.h"

namespace kbit::options {
namespace {

/// Adds the options for reading files, which training and calibration have in common.
void add_reading_options(Group& group, RowFormat& o) {
  group.add("prompt-field", text("NAME", o.prompt_field), "The column that holds the prompts",
            {.default_text = "detected"});
  group.add("completion-field", text("NAME", o.completion_field),
            "The column that holds the completions", {.default_text = "detected"});
  group.add("dataset-text-field", text("NAME", o.dataset_text_field),
            "The column that holds plain text", {.default_text = "detected"});
  group.add("sample-by", one_of("line|paragraph", o.sample_by),
            "What counts as a row of a text file", {.default_text = "line"});
  group.add("data-encoding", text("NAME", o.data_encoding),
            "The encoding of files without a byte-order mark", {.default_text = "UTF-8"});
  group.add("dataset-config", text("NAME", o.dataset_config), "The configuration of a hub dataset");
  group.add("dataset-train-split", text("WORD", o.dataset_train_split),
            "The split to train on; in a folder, a word in its files' names",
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
  group.add("data", data_files(o.data),
            "JSON Lines, JSON, CSV, TSV or text files, gzipped or not; a folder; or - for standard "
            "input. With the Python package's data extra, also Parquet, Arrow and hub datasets",
            {.aliases = {"dataset-name"}, .python_parameter = true});
  group.add("max-length", field(Type::integer, "N", o.max_length, max_length),
            "Truncate rows to N tokens; none allows the model's whole context",
            {.aliases = {"max-seq-length"}, .default_text = "2048", .if_null = "none"});
  group.add("assistant-only-loss", flag(o.assistant_only_loss),
            "In chats, compute the loss only on the assistant's tokens");
  group.add("completion-only-loss", flag(o.completion_only_loss),
            "In rows with a prompt, compute the loss only on the completion");
  group.add("eos-token", text("TOKEN", o.eos_token), "The EOS token that ends each row",
            {.default_text = "the tokenizer's"});
  add_reading_options(group, o);
  return group;
}

Group held_out_group(TrainOptions& o) {
  const auto metric = [](const Given& given) { read_choice(given, "eval_loss|loss"); };
  Group group{"Held-out rows"};
  group.add("eval-data", data_files(o.eval_data), "Rows to evaluate on, and not to train on",
            {.resume = Resume::by_effect});
  group.add("eval-fraction", number(o.eval_fraction, 0, 1),
            "Hold out about this fraction of --data, chosen by a hash of each row's prompt",
            {.resume = Resume::by_effect});
  group.add("data-seed", seed(o.data_seed),
            "The random seed for the split of --eval-fraction, and for nothing else",
            {.resume = Resume::by_effect});
  group.add("save-held-out", path("FILE", o.save_held_out),
            "Write the held-out rows to this JSON Lines file");
  group.add("sample-answers", integer(o.sample_answers, 0),
            "Held-out prompts to answer at each evaluation");
  group.add("load-best-model-at-end", flag(o.load_best_model_at_end),
            "End with the adapter that had the lowest held-out loss");
  group.add("metric-for-best-model", {.store = metric});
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
