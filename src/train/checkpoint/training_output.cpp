#include "train/checkpoint/training_output.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/log.h"
#include "kbit/stored_run.h"
#include "train/checkpoint/run_state.h"
#include "train/data/data_record.h"
#include "train/report/model_card.h"
#include "train/report/plot.h"

namespace kbit {
namespace {

constexpr const char* kNextRun = "next-run";
/// A placeholder file that reserves disk space for the log and the model card.
constexpr const char* kPlaceholderFile = "spare-room";

/// Whether `folder` has the held-out rows that an earlier kbit wrote. A file of that name beside a
/// data record is the user's.
bool has_old_held_out_rows(const fs::path& folder) {
  return fs::exists(folder / kAdapterConfigFile) && !fs::exists(folder / train::kDataRecordFile) &&
         fs::exists(folder / train::kTrainerStateFile) &&
         fs::exists(folder / train::kOldHeldOutFile);
}

bool is_checkpoint_of(const fs::path& checkpoint, const fs::path& folder) {
  std::error_code absent;
  return fs::equivalent(checkpoint / "..", folder, absent);
}

/// Returns the files that kbit adds to a trained adapter, besides those that any adapter has.
std::set<std::string> report_files(const fs::path& folder) {
  std::set<std::string> names{train::kPlotFile, train::kTrainerStateFile, train::kDataRecordFile};
  if (has_old_held_out_rows(folder)) names.insert(train::kOldHeldOutFile);
  // A card that was edited is the user's. An earlier kbit's has no checksum, but may quote the
  // data.
  const fs::path card = folder / "README.md";
  if (fs::is_regular_file(card) &&
      (names.contains(train::kOldHeldOutFile) || train::is_unedited_card(read_file(card))))
    names.insert("README.md");
  return names;
}

/// Whether the entry belongs to an unfinished run in `next-run`.
bool is_part_of_run(const fs::directory_entry& entry) {
  const std::string name = entry.path().filename();
  return name.starts_with("checkpoint-") || name.starts_with(train::kTrainerStateFile);
}

/// Returns the folder whose checkpoints a run resumes from.
fs::path folder_to_resume(const fs::path& folder, bool overwrite) {
  const fs::path next = folder / kNextRun;
  // A run that was replacing an earlier one must not resume from the earlier run's checkpoints.
  const bool has_next = !train::checkpoint_names(next).empty() || (overwrite && fs::exists(next));
  return has_next ? next : folder;
}

/// Makes `to` a copy of the checkpoint `from` out of hard links, if the file system has them.
bool link_checkpoint(const fs::path& from, const fs::path& to) {
  std::error_code failure;
  fs::copy(from, to, fs::copy_options::recursive | fs::copy_options::create_hard_links, failure);
  if (failure) fs::remove_all(to);
  return !failure;
}

CurableError refusal_of(const fs::path& folder, std::string_view reason) {
  return error("the output folder {} {}", folder.string(), reason);
}

fs::path usable_folder(const OpenedModel& opened, const TrainOptions& options) {
  if (options.save_total_limit.value_or(0) < 0)
    throw error("--save-total-limit is {}", *options.save_total_limit).cure("set it to 0 or more");
  fs::path folder = options.output_dir;
  if (folder.empty()) throw error("there is nowhere to write").cure("give an output folder");
  if (fs::exists(folder) && !fs::is_directory(folder)) {
    throw refusal_of(folder, "exists and is not a folder").cure("choose another");
  }
  if (fs::exists(folder / "config.json")) {
    throw refusal_of(folder, "holds a model (config.json)").cure("choose another for the adapter");
  }
  if (opened.adapter && lies_within(opened.adapter->name(), folder)) {
    throw refusal_of(folder, "holds the adapter to start from")
        .cure(
            "choose another; to go on with that run, repeat its command with "
            "--resume-from-checkpoint");
  }
  train::require_own_checkpoints(folder);
  const fs::path next = folder / kNextRun;
  if (fs::exists(next) &&
      (!fs::is_directory(next) || !std::all_of(fs::directory_iterator(next), {}, is_part_of_run))) {
    throw refusal_of(folder, "holds something named next-run, where kbit keeps an unfinished run")
        .cure("move it away, or choose another output folder");
  }
  return folder;
}

}  // namespace

bool lies_within(const fs::path& path, const fs::path& folder) {
  if (!fs::exists(path) || !fs::exists(folder)) return false;
  const fs::path inner = fs::canonical(path);
  const fs::path outer = fs::canonical(folder);
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

bool predates_trl_defaults(const std::string& place, bool overwrite) {
  std::vector<fs::path> checkpoints{folder_to_resume(place, overwrite)};
  for (const auto& [step, checkpoint] : train::checkpoints_in(checkpoints.front()))
    checkpoints.push_back(checkpoint);
  for (const fs::path& checkpoint : checkpoints) {
    const fs::path file = checkpoint / train::kRunStateFile;
    try {
      return train::read_compat_version(read_json_object(file), file) < train::CompatVersion::v4;
    } catch (const Error&) {
      // All checkpoints of a run have one version, and resuming reports those that are damaged.
    }
  }
  return false;
}

Inputs training_inputs(const OpenedModel& opened, const TrainOptions& options) {
  Inputs inputs = opened.inputs(options.data_paths());
  inputs.insert(inputs.end(), options.eval_data.begin(), options.eval_data.end());
  inputs.emplace_back(options.teacher_model_name_or_path);
  // The files of a teacher and of reward models are inputs too.
  std::vector<std::string> models = options.reward_funcs;
  models.insert(models.end(),
                {options.reward_model_name_or_path, options.teacher_model_name_or_path});
  for (const std::string& model : models) {
    std::error_code not_a_folder;
    for (const fs::directory_entry& file : fs::directory_iterator(model, not_a_folder))
      inputs.push_back(file.path());
  }
  return inputs;
}

std::optional<fs::path> check_training_output(const OpenedModel& opened,
                                              const TrainOptions& options) {
  const fs::path folder = usable_folder(opened, options);
  const fs::path next = folder / kNextRun;
  std::optional<fs::path> found;
  if (const std::optional<std::string>& named = options.resume_from_checkpoint) {
    found = train::find_checkpoint(
        folder_to_resume(named->empty() ? folder : fs::path(*named), options.overwrite));
    if (!found && !named->empty()) {
      throw error("there is no checkpoint in {}", *named)
          .cure("give --resume-from-checkpoint a run's folder, or a checkpoint-N inside it");
    }
  }
  const bool continues =
      found && (is_checkpoint_of(*found, folder) || is_checkpoint_of(*found, next));
  if (continues) train::require_known_versions(*found / "..");
  if (!continues && !options.overwrite && !train::holds_no_results(folder)) {
    if (!options.resume_from_checkpoint) {
      throw refusal_of(folder, "exists and is not empty")
          .cure("choose another, or add --overwrite or --resume-from-checkpoint");
    }
    throw refusal_of(folder, found ? "is not empty, and the checkpoint is another folder's"
                                   : "is not empty, but has no checkpoint to resume from")
        .cure("choose another, or add --overwrite");
  }
  if (options.resume_from_checkpoint && !found)
    log::warning("{} has no checkpoint yet, so training starts from the beginning",
                 folder.string());
  return found;
}

TrainingOutput::TrainingOutput(const OpenedModel& opened, const TrainOptions& options)
    : folder_(usable_folder(opened, options)),
      output_(folder_, /*overwrite=*/true, training_inputs(opened, options), report_files(folder_)),
      resumed_(check_training_output(opened, options)),
      logs_events_(train::writes_events(options)),
      entry_bytes_(options.method.empty() || options.method == "sft" ? 256 : 2048) {
  const bool holds_a_run = fs::exists(folder_ / kAdapterConfigFile) ||
                           !train::checkpoint_names(folder_).empty() ||
                           fs::exists(folder_ / kNextRun);
  const bool continues_it = resumed_ && is_checkpoint_of(*resumed_, folder_);
  run_folder_ = holds_a_run && !continues_it ? folder_ / kNextRun : folder_;
}

TrainingOutput::~TrainingOutput() {
  std::error_code not_empty;
  if (checkpoints_ && run_folder_ != folder_) fs::remove(run_folder_, not_empty);
}

void TrainingOutput::reserve(const Writing& write, std::int64_t log_entries) {
  constexpr std::int64_t kMaxLogBytes = 25'600'000;
  try {
    write(output_.path());
    write_file(output_.path() / kPlaceholderFile,
               std::string(32'768 + std::min(entry_bytes_ * log_entries, kMaxLogBytes), ' '));
  } catch (const Error& failure) {
    throw error("the adapter could not be saved in {}, so training has not begun: {}",
                folder_.string(), failure.cause())
        .cure("{}", failure.cure());
  }
}

const train::Checkpoints& TrainingOutput::start(int checkpoint_limit) {
  checkpoints_.emplace(run_folder_, checkpoint_limit);
  if (!resumed_ || !is_checkpoint_of(*resumed_, run_folder_)) checkpoints_->remove_all();
  // A run that logs events first rewrites those of all its earlier steps.
  if (logs_events_ || !resumed_) earlier_events_ = train::EventFile::all_in(folder_);
  if (run_folder_ == folder_) {
    for (const fs::path& file : std::exchange(earlier_events_, {})) fs::remove(file);
  }
  return *checkpoints_;
}

void TrainingOutput::publish(const Writing& write) {
  fs::remove(output_.path() / kPlaceholderFile);
  write(output_.path());
  std::set<std::string> replaced{train::kTrainerStateFile};
  std::vector<std::string> unlinked;
  if (run_folder_ != folder_) {
    replaced.merge(train::checkpoint_names(folder_));
    for (const std::string& name : train::checkpoint_names(run_folder_)) {
      if (!link_checkpoint(run_folder_ / name, output_.path() / name)) unlinked.push_back(name);
    }
    if (unlinked.empty()) replaced.insert(kNextRun);
  }
  output_.commit(replaced);
  // Without hard links, checkpoints are moved afterwards. That needs no disk space, and after a
  // crash they are still in `next-run`, where a resumed run finds them.
  for (const std::string& name : unlinked) fs::rename(run_folder_ / name, folder_ / name);
  if (!unlinked.empty()) fs::remove_all(run_folder_);
  for (const fs::path& file : earlier_events_) fs::remove(file);
}

}  // namespace kbit
