#include "api/train_output.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "formats/output_folder.h"
#include "model/saver.h"
#include "train/checkpoints.h"
#include "train/report.h"

namespace kbit {
namespace {

bool lies_within(const fs::path& path, const fs::path& folder) {
  if (!fs::exists(path) || !fs::exists(folder)) return false;
  const fs::path inner = fs::canonical(path);
  const fs::path outer = fs::canonical(folder);
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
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

std::optional<fs::path> check_training_output(const OpenedModel& opened,
                                              const TrainOptions& options) {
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
        .cure("choose another, or go on with that run with --resume-from-checkpoint");
  }

  if (!options.resume_from_checkpoint) {
    if (options.overwrite || !fs::exists(folder) || fs::is_empty(folder)) return {};
    throw refusal("exists and is not empty")
        .cure("choose another, or add --overwrite or --resume-from-checkpoint");
  }
  const std::string& named = *options.resume_from_checkpoint;
  std::optional<fs::path> found = train::find_checkpoint(named.empty() ? folder : fs::path(named));
  if (found) return found;
  if (!named.empty()) {
    throw error("there is no checkpoint in {}", named)
        .cure("give --resume-from-checkpoint a folder such as {}",
              (folder / "checkpoint-100").string());
  }
  if (!options.overwrite && fs::exists(folder / kAdapterConfigFile)) {
    throw refusal("has an adapter, but no checkpoint to resume from")
        .cure("add --overwrite to start again");
  }
  log::warning("{} has no checkpoint yet, so training starts from the beginning", folder.string());
  return {};
}

AdapterWriter::AdapterWriter(const OpenedModel& opened, const LoadPlan& model,
                             const TrainOptions& options, const train::ModelText& text,
                             const train::TrainingData& data)
    : repository_(opened.repository),
      base_(opened.as_base(model)),
      chat_template_(data.chat_template),
      generation_config_(generation_config_for(repository_, text, options.eos_token)) {
  if (chat_template_.empty() && !options.chat_template.empty()) {
    chat_template_ = read_file(options.chat_template);
  }
}

void AdapterWriter::write(const PeftAdapter& adapter, const fs::path& folder) const {
  adapter.save(folder, base_);
  if (!chat_template_.empty()) {
    fs::remove_all(folder / "additional_chat_templates");
    write_file(folder / "chat_template.jinja", chat_template_);
  }
  if (!generation_config_.empty())
    write_file(folder / "generation_config.json", generation_config_);
}

void AdapterWriter::publish(const PeftAdapter& adapter, const train::RunState& state,
                            const fs::path& folder) const {
  OutputFolder output(folder, /*overwrite=*/true);
  copy_companion_files(repository_, output.path());
  write(adapter, output.path());
  state.write_trainer_state(output.path());
  train::write_report(output.path(), base_.name, state);
  output.commit();
}

}  // namespace kbit
