#include "train/eval/held_out.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "train/checkpoint/training_output.h"

namespace kbit {
namespace {

/// Returns the `--max-length` of a run without a data record, if its last checkpoint still exists.
std::optional<int> length_in_checkpoint(const Repository& adapter) {
  const std::optional<fs::path> log = adapter.find(train::kTrainerStateFile);
  if (!log) return {};
  const Json step = read_json_object(*log, SIZE_MAX).value("global_step", Json());
  if (!step.is_number_integer()) return {};
  const fs::path checkpoint = log->parent_path() / train::checkpoint_name(step);
  if (train::checkpoint_fault(checkpoint)) return {};
  for (const auto& [name, value] : train::RunState::read(checkpoint).settings) {
    if (name == "max_length") return to_number<int>(value);
  }
  return {};
}

void use_stored_rows(const Repository& adapter, const RowOptions& given,
                     train::DataOptions& sources) {
  const std::optional<fs::path> rows = adapter.find(train::kOldHeldOutFile);
  if (!rows) {
    throw error("{} has no record of held-out rows ({})", adapter.name(), train::kDataRecordFile)
        .cure(
            "leave out --held-out to score every row; if its run has a checkpoint of kbit's, "
            "resuming that writes the record");
  }
  log::warning(
      "{} is from an earlier kbit, which kept the held-out rows in {}; they are scored in place "
      "of --data. Remove that file before you publish the folder",
      adapter.name(), train::kOldHeldOutFile);
  sources.files = {*rows};
  sources.compat = train::CompatVersion::v1;
  sources.datasets.clear();
  static_cast<ColumnOptions&>(sources) = {};
  sources.data_encoding = "";
  if (given.max_length == 0)
    sources.max_length = length_in_checkpoint(adapter).value_or(sources.max_length);
}

}  // namespace

void check_held_out_file(const OpenedModel& opened, const TrainOptions& options,
                         const train::TrainingData& data) {
  if (options.save_held_out.empty()) return;
  const fs::path file = fs::absolute(options.save_held_out);
  const auto refusal = [&](std::string_view reason) {
    return error("--save-held-out {} {}", options.save_held_out, reason);
  };
  for (const std::vector<std::string>& paths : {options.data_paths(), options.eval_data}) {
    for (const std::string& path : paths) {
      // If the file were in a data folder, the next run would train on it.
      if (lies_within(file, path) || lies_within(file.parent_path(), path))
        throw refusal("is, or would become, part of the data").cure("choose another place");
    }
  }
  if (!fs::exists(file)) return;
  if (!fs::is_regular_file(file)) throw refusal("is not a regular file").cure("name a file");
  // A resumed run finds the identical file that it wrote before.
  if (fs::file_size(file) == data.held_out_rows.size() &&
      read_file(file, data.held_out_rows.size()) == data.held_out_rows) {
    return;
  }
  const std::string adapter = opened.adapter ? opened.adapter->name() : "";
  for (const std::string& input :
       {opened.repository.name(), adapter, options.chat_template, options.quantization_config}) {
    std::error_code not_a_path;
    if (fs::exists(input, not_a_path) &&
        (lies_within(file, input) || fs::equivalent(file.parent_path(), input))) {
      throw refusal("is a file of the model").cure("choose another");
    }
  }
  if (!options.overwrite) throw refusal("exists").cure("choose another, or add --overwrite");
}

void save_held_out_rows(const OpenedModel& opened, const TrainOptions& options,
                        const train::TrainingData& data) {
  if (options.save_held_out.empty()) return;
  OutputFile output(options.save_held_out, /*overwrite=*/true, training_inputs(opened, options));
  write_file(output.path(), data.held_out_rows);
  output.commit();
}

void narrow_to_held_out(OpenedModel& opened, const RowOptions& given, train::DataOptions& sources) {
  if (!opened.adapter) {
    throw error("--held-out needs an adapter, whose run held the rows out")
        .cure("give the adapter as the model, or with --adapter");
  }
  const std::optional<fs::path> file = opened.adapter->find(train::kDataRecordFile);
  if (!file) return use_stored_rows(*opened.adapter, given, sources);
  const train::DataRecord record = train::DataRecord::read(*file);
  if (record.split.by == train::Split::By::nothing) {
    throw error("the run of {} held out no rows", opened.adapter->name())
        .cure("leave out --held-out, and give --data rows that it was not trained on");
  }
  record.require_private_options(given);
  static_cast<RowFormat&>(sources) = record.as_defaults_for(given);
  sources.max_length = resolve_max_length(opened, sources);
  sources.compat = record.compat;
  sources.only_held_out = record.split;
  // With a folder, `--eval-fraction` took its rows from the training split.
  sources.is_only_scored = record.split.by == train::Split::By::files;
  if (record.allow_special_tokens) opened.options.allow_special_tokens = true;
}

}  // namespace kbit
