// Experiment trackers and the Hugging Face Hub. kbit reaches them through their own Python
// packages, in a child process. The interpreter is that of kbit's Python package, or `KBIT_PYTHON`,
// or else `python3`.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kbit {

struct PushOptions {
  /// Uploads the finished adapter or model, without checkpoints.
  bool push_to_hub = false;
  /// "NAME" or "OWNER/NAME". Empty means the name of the output.
  std::string hub_model_id;
  /// A new repository is private unless this is false. One that exists keeps its visibility, and
  /// true then refuses a public one.
  std::optional<bool> hub_private_repo;
};

struct TrackingOptions {
  /// Any of "tensorboard", "mlflow", "wandb" and "trackio", or else "none".
  std::vector<std::string> report_to;
  /// The run's name in the trackers. Empty lets each make one up.
  std::string run_name;
  /// The project, or MLflow's experiment. Empty means the tracker's own setting, or else "kbit".
  std::string project;
};

}  // namespace kbit
