#include "api/train_output.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "formats/output_folder.h"
#include "model/companions.h"
#include "train/tensorboard.h"

namespace kbit {
namespace {

/// Whether `folder` has the copy of its held-out rows that kbit once wrote. A file of that name
/// beside a data record is the user's.
bool has_old_held_out_rows(const fs::path& folder) {
  return fs::exists(folder / kAdapterConfigFile) && !fs::exists(folder / train::kDataRecordFile) &&
         fs::exists(folder / train::kTrainerStateFile) &&
         fs::exists(folder / train::kOldHeldOutFile);
}

bool is_checkpoint_of(const fs::path& checkpoint, const fs::path& folder) {
  std::error_code absent;
  return fs::equivalent(checkpoint / "..", folder, absent);
}

/// The model's own, but also ending answers at `--eos-token`. Empty if it does so already.
std::string generation_config_for(const Repository& repository, const train::ModelText& text,
                                  const std::string& eos_token) {
  const std::optional<TokenId> id = text.tokenizer->id_of(eos_token);
  if (eos_token.empty() || !id || std::ranges::count(text.end_ids, *id) > 0) return {};
  const std::optional<fs::path> own = repository.find("generation_config.json");
  Json config = own ? read_json_object(*own) : Json::object();
  config["eos_token_id"] = text.end_ids;
  config["eos_token_id"].push_back(*id);
  return config.dump(2) + "\n";
}

}  // namespace

bool lies_within(const fs::path& path, const fs::path& folder) {
  if (!fs::exists(path) || !fs::exists(folder)) return false;
  const fs::path inner = fs::canonical(path);
  const fs::path outer = fs::canonical(folder);
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

std::optional<fs::path> check_training_output(const OpenedModel& opened,
                                              const TrainOptions& options) {
  if (options.save_total_limit.value_or(0) < 0)
    throw error("--save-total-limit is {}", *options.save_total_limit).cure("set it to 0 or more");
  const fs::path folder = options.output_dir;
  const auto refusal = [&](std::string_view reason) {
    return error("the output folder {} {}", options.output_dir, reason);
  };
  if (folder.empty()) throw error("there is nowhere to write").cure("give an output folder");
  if (fs::exists(folder) && !fs::is_directory(folder)) {
    throw refusal("exists and is not a folder").cure("choose another");
  }
  if (fs::exists(folder / "config.json")) {
    throw refusal("holds a model (config.json)").cure("choose another for the adapter");
  }
  if (opened.adapter && lies_within(opened.adapter->name(), folder)) {
    throw refusal("holds the adapter to start from")
        .cure(
            "choose another; to go on with that run, repeat its command with "
            "--resume-from-checkpoint");
  }
  train::require_own_checkpoints(folder);
  for (const auto* paths : {&options.data, &options.eval_data}) {
    for (const std::string& path : *paths) {
      if (!has_old_held_out_rows(folder) || !lies_within(path, folder / train::kOldHeldOutFile))
        continue;
      throw refusal("has " + path + ", which the run would remove")
          .cure("give a copy of that file");
    }
  }

  std::optional<fs::path> found;
  if (const std::optional<std::string>& named = options.resume_from_checkpoint) {
    found = train::find_checkpoint(named->empty() ? folder : fs::path(*named));
    if (!found && !named->empty()) {
      throw error("there is no checkpoint in {}", *named)
          .cure("give --resume-from-checkpoint a run's folder, or a checkpoint-N inside it");
    }
  }
  const bool continues = found && is_checkpoint_of(*found, folder);
  if (!continues && !options.overwrite && !train::holds_no_results(folder)) {
    if (!options.resume_from_checkpoint) {
      throw refusal("exists and is not empty")
          .cure("choose another, or add --overwrite or --resume-from-checkpoint");
    }
    throw refusal(found ? "is not empty, and the checkpoint is another folder's"
                        : "is not empty, but has no checkpoint to resume from")
        .cure("choose another, or add --overwrite");
  }
  if (options.resume_from_checkpoint && !found)
    log::warning("{} has no checkpoint yet, so training starts from the beginning",
                 folder.string());
  return found;
}

void clear_earlier_run(const train::Checkpoints& checkpoints,
                       const std::optional<fs::path>& resumed) {
  const fs::path& folder = checkpoints.folder();
  if (has_old_held_out_rows(folder)) fs::remove(folder / train::kOldHeldOutFile);
  if (resumed && is_checkpoint_of(*resumed, folder)) return;
  // The first is what marks a folder as an adapter.
  for (const char* file :
       {kAdapterConfigFile, kAdapterWeightsFile, train::kTrainerStateFile, train::kDataRecordFile})
    fs::remove(folder / file);
  checkpoints.remove_all();
  train::EventFile::remove_all(folder);
}

AdapterWriter::AdapterWriter(const OpenedModel& opened, const LoadPlan& model,
                             const TrainOptions& options, const train::ModelText& text,
                             const train::TrainingData& data)
    : repository_(opened.repository),
      base_(opened.as_base(model)),
      data_record_(data.record),
      chat_template_(data.chat_template),
      generation_config_(generation_config_for(repository_, text, options.eos_token)) {
  if (chat_template_.empty() && !options.chat_template.empty()) {
    chat_template_ = read_file(options.chat_template);
  }
  if (!opened.adapter) return;
  for (const std::string& file : opened.adapter->files()) {
    if (opened.repository.is_overlaid(file)) inherited_[file] = opened.adapter->require(file);
  }
}

void AdapterWriter::write(const PeftAdapter& adapter, const fs::path& folder) const {
  adapter.save(folder, base_);
  data_record_.write(folder);
  for (const auto& [name, path] : inherited_) {
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, read_file(path));
  }
  if (!chat_template_.empty()) {
    fs::remove_all(folder / "additional_chat_templates");
    write_file(folder / "chat_template.jinja", chat_template_);
  }
  if (!generation_config_.empty())
    write_file(folder / "generation_config.json", generation_config_);
}

void AdapterWriter::publish(const PeftAdapter& adapter, const train::RunState& state,
                            const fs::path& folder, train::CardFacts facts) const {
  OutputFolder output(folder, /*overwrite=*/true);
  copy_companion_files(repository_, output.path());
  write(adapter, output.path());
  state.write_trainer_state(output.path());
  facts.base_model = base_.name;
  facts.is_base_searched = base_.encoder == Encoder::search;
  write_file(output.path() / "loss.svg", train::loss_plot(state));
  write_file(output.path() / "README.md", train::model_card(facts, state));
  output.commit();
}

}  // namespace kbit
