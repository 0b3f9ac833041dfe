// The options of experiment trackers and of pushing to the hub, under Trainer's names.
#include <string>

#include "options/groups.h"
#include "options/values.h"

namespace kbit::options {

Group tracking_group(TrackingOptions& o) {
  static constexpr std::string_view kTrackers = "tensorboard|mlflow|wandb|trackio|none";
  const auto add_trackers = [&o](const Given& given) {
    std::vector<std::string> words;
    names(words).store(given);
    for (const std::string& word : words)
      o.report_to.push_back(read_choice({given.name, word, given.source}, kTrackers));
  };
  Group group{"Experiment tracking"};
  group.add("report-to",
            {.type = Type::texts,
             .placeholder = "NAME...",
             .store = add_trackers,
             .choices = split_choices(kTrackers)},
            "Where else to log: {}. tensorboard writes event files to the folder runs in "
            "--output-dir, and the others need their Python packages",
            {.default_text = "none"});
  group.add("run-name", text("NAME", o.run_name), "The run's name in the trackers",
            {.default_text = "the tracker's choice"});
  group.add("project", text("NAME", o.project), "The tracker's project, or MLflow's experiment",
            {.default_text = "the tracker's environment variable, or kbit"});
  return group;
}

Group push_group(PushOptions& o) {
  Group group{"Pushing to the hub"};
  group.add("push-to-hub", flag(o.push_to_hub),
            "Upload the finished result to the Hugging Face Hub, without checkpoints");
  group.add("hub-model-id", text("ID", o.hub_model_id), "The repository: NAME or OWNER/NAME",
            {.default_text = "the output's name", .needs = "push-to-hub"});
  group.add("hub-private-repo", flag(o.hub_private_repo),
            "Whether a new repository is private. If given, a public one that exists is refused",
            {.default_text = "private", .needs = "push-to-hub"});
  return group;
}

}  // namespace kbit::options
