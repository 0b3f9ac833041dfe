#pragma once

#include <map>
#include <string>

#include "train/checkpoint/run_state.h"
#include "train/plan.h"
#include "train/report/report.h"

namespace kbit {

/// Writes an adapter with what it needs beside its tensors. People publish such folders, so nothing
/// in one quotes the data or names a path other than the base's.
class AdapterWriter {
 public:
  AdapterWriter(const OpenedModel& opened, const LoadPlan& model, const TrainOptions& options,
                const train::ModelText& text, const train::TrainingData& data,
                const train::Settings& settings);

  /// With the tokenizer, template and end token, where those are not the base's own.
  void write(const PeftAdapter& adapter, const fs::path& folder) const;
  /// The same with all of the tokenizer.
  void write_whole(const PeftAdapter& adapter, const fs::path& folder) const;
  /// Brings what `write_whole` wrote up to date in the same room, and adds the log and the card.
  void finish(const PeftAdapter& adapter, const train::RunState& state, const fs::path& folder,
              train::ModelCardInfo info) const;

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
