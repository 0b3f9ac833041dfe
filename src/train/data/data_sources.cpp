#include "train/data/data_sources.h"

#include <utility>

#include "base/error.h"
#include "train/data/row_selection.h"
#include "train/data/row_shaper.h"

namespace kbit::train {
namespace {

/// Each repetition is a copy in memory.
constexpr double kMaxDatasetWeight = 1000;

void check_column_choice(const ColumnOptions& options, const DataOptions& run) {
  if (!options.prompt_field.empty() && !options.prompt_template.empty())
    throw error("--prompt-field and --prompt-template are both given").cure("give one of them");
  if (!options.completion_field.empty() && !options.completion_template.empty()) {
    throw error("--completion-field and --completion-template are both given")
        .cure("give one of them");
  }
  const bool has_prompt = !prompt_column(options).empty();
  const bool has_completion = !completion_column(options).empty();
  // A run on pairs may have recorded a prompt alone.
  const bool needs_completion =
      run.kind == RowKind::answers && !run.accepts_prompts && !run.only_held_out;
  const bool needs_prompt =
      run.kind == RowKind::answers || run.kind == RowKind::labelled_completions;
  if (has_prompt ? needs_completion && !has_completion : has_completion && needs_prompt) {
    throw error("only one of --prompt-field and --completion-field is given, or of their templates")
        .cure("give both");
  }
  if (has_completion && group_size(run.kind) == 2) {
    throw error("a pair has two completions, so --completion-field and its template do not apply")
        .cure(R"(name them with --rename-columns '{{"NAME": "chosen", "OTHER": "rejected"}}')");
  }
  if (!options.prompt_field.empty() && options.prompt_field == options.completion_field) {
    throw error("--prompt-field and --completion-field are the same column")
        .cure("give --dataset-text-field for a single one");
  }
  const std::string& text_field = options.dataset_text_field;
  if (has_prompt && !text_field.empty() && text_field != "text") {
    throw error(
        "--prompt-field and --dataset-text-field are both given, or a template and the latter")
        .cure("give one of them");
  }
  if (!options.response_template.empty() &&
      (has_prompt || group_size(run.kind) == 2 || run.kind == RowKind::classes)) {
    throw error("--response-template splits one column of text, but {}",
                has_prompt ? "another option names the prompt" : "this method has no use for that")
        .cure("leave it out");
  }
}

void check_source(const DatasetSource& source, const DataOptions& run) {
  check_column_choice(source, run);
  if (source.raw && !source.system.empty()) {
    throw error("--raw and --system are both given, but plain text has no system message")
        .cure("write that text into --prompt-template");
  }
  if (source.max_samples < 0)
    throw error("--max-samples is {}", source.max_samples).cure("give 1 or more");
  if (!(source.weight > 0 && source.weight <= kMaxDatasetWeight)) {
    throw error("weight is {}", source.weight)
        .cure("give a number above 0, and at most {}", kMaxDatasetWeight);
  }
  // Parsing the slice and the templates checks them.
  resolve_slice(source.split.substr(split_name(source.split).size()), 0);
  const RowShaper shaper(source);
}

}  // namespace

void check_data_options(const DataOptions& options) {
  if (options.files.empty() && options.datasets.empty())
    throw error("there is no data").cure("give a file with --data");
  if (options.max_length < 2) {
    throw error("--max-length is {}", options.max_length).cure("give 2 or more");
  }
  if (options.excess_length_strategy != "truncate" && options.excess_length_strategy != "drop") {
    throw error("--excess-length-strategy is '{}'", options.excess_length_strategy)
        .cure("use truncate or drop");
  }
  if (!(options.eval_fraction >= 0 && options.eval_fraction < 1)) {
    throw error("--eval-fraction is {}", options.eval_fraction).cure("give a fraction below 1");
  }
  if (const double fraction = options.max_bad_fraction.value_or(0);
      !(fraction >= 0 && fraction <= 1)) {
    throw error("--max-bad-fraction is {}", fraction).cure("give a fraction from 0 to 1");
  }
  if (!options.sample_by.empty() && options.sample_by != "line" &&
      options.sample_by != "paragraph") {
    throw error("--sample-by is '{}'", options.sample_by).cure("use line or paragraph");
  }
  if (options.eval_fraction > 0 && !options.eval_files.empty()) {
    throw error("--eval-data and --eval-fraction are both given").cure("give one of them");
  }
  if (options.max_samples < 0)
    throw error("--max-samples is {}", options.max_samples).cure("give 1 or more");
  const DatasetSource usual = usual_source(options);
  check_source(usual, options);
  for (const DatasetSource& entry : options.datasets) {
    try {
      check_source(with_defaults(entry, usual), options);
    } catch (const Error& failure) {
      throw Error(fmt::format("the data set {}: {}", entry.path, failure.cause()), failure.cure());
    }
  }
}

DatasetSource usual_source(const DataOptions& options) {
  DatasetSource source;
  static_cast<ColumnOptions&>(source) = options;
  source.split = options.dataset_train_split;
  source.name = options.dataset_config;
  return source;
}

DatasetSource with_defaults(DatasetSource entry, const DatasetSource& usual) {
  const auto inherit = [&](std::initializer_list<std::string DatasetSource::*> members) {
    for (const auto member : members) {
      if ((entry.*member).empty()) entry.*member = usual.*member;
    }
  };
  if (!selects_columns(entry)) {
    inherit({&DatasetSource::prompt_field, &DatasetSource::completion_field,
             &DatasetSource::dataset_text_field, &DatasetSource::prompt_template,
             &DatasetSource::completion_template, &DatasetSource::response_template});
  }
  inherit({&DatasetSource::rename_columns, &DatasetSource::rename_message_keys,
           &DatasetSource::rename_roles, &DatasetSource::split, &DatasetSource::name});
  // An entry that chooses between plain text and a system message overrides the run in both.
  if (!entry.raw && entry.system.empty()) {
    entry.raw = usual.raw;
    entry.system = usual.system;
  }
  return entry;
}

bool selects_columns(const ColumnOptions& options) {
  return !prompt_column(options).empty() || !completion_column(options).empty() ||
         !options.dataset_text_field.empty() || !options.response_template.empty();
}

std::string split_name(const std::string& split) {
  return split.substr(0, split.find('['));
}

}  // namespace kbit::train
