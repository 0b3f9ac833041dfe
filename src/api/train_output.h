// The output folder of a training run.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "api/train_plan.h"
#include "train/checkpoints.h"
#include "train/report.h"

namespace kbit {

/// Whether `path` exists and is `folder` or lies in it, after following links.
bool lies_within(const fs::path& path, const fs::path& folder);

/// Checks that the run may write to its folder, and gives the checkpoint to resume from, if any.
std::optional<fs::path> check_training_output(const OpenedModel& opened,
                                              const TrainOptions& options);
/// Removes the adapter and the checkpoints in the folder, unless they are the resumed run's own.
void clear_earlier_run(const train::Checkpoints& checkpoints,
                       const std::optional<fs::path>& resumed);

/// Writes an adapter with what it needs beside its tensors. People publish such folders, so nothing
/// in one quotes the data or names a path other than the base's.
class AdapterWriter {
 public:
  AdapterWriter(const OpenedModel& opened, const LoadPlan& model, const TrainOptions& options,
                const train::ModelText& text, const train::TrainingData& data);

  /// With the tokenizer, template and end token, where those are not the base's own. No request to
  /// interrupt stops this.
  void write(const PeftAdapter& adapter, const fs::path& folder) const;
  /// Replaces the result in `folder`, adding the tokenizer and the report.
  void publish(const PeftAdapter& adapter, const train::RunState& state, const fs::path& folder,
               train::CardFacts facts) const;

 private:
  Repository repository_;
  AdapterBase base_;
  train::DataRecord data_record_;
  /// The files that the adapter to start from has in place of the base's.
  std::map<std::string, fs::path> inherited_;
  // Empty if there is nothing to replace.
  std::string chat_template_;
  std::string generation_config_;
};

}  // namespace kbit
