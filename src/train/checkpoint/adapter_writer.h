#pragma once

#include <map>
#include <string>

#include "train/checkpoint/run_state.h"
#include "train/plan.h"
#include "train/report/model_card.h"

namespace kbit {

/// Writes an adapter with what it needs beside its tensors. People publish such folders, so nothing
/// in one quotes the data or names a path other than the base's.
class AdapterWriter {
 public:
  AdapterWriter(const OpenedModel& opened, const LoadPlan& model, const TrainOptions& options,
                const train::ModelText& text, const train::TrainingData& data,
                const train::Settings& settings);

  /// Writes the adapter, and the tokenizer, template and EOS token where they differ from the
  /// base's.
  void write(const PeftAdapter& adapter, const fs::path& folder) const;
  /// Writes the adapter with all tokenizer files.
  void write_whole(const PeftAdapter& adapter, const fs::path& folder) const;
  /// Updates the files of `write_whole` without using more disk space, and adds the log and card.
  void finish(const PeftAdapter& adapter, const train::RunState& state, const fs::path& folder,
              train::ModelCardInfo info) const;

 private:
  Repository repository_;
  AdapterBase base_;
  bool is_base_multimodal_;
  train::DataRecord data_record_;
  /// The files of the initial adapter that override the base's.
  std::map<std::string, fs::path> inherited_;
  // Each of these is empty if the base's own applies.
  std::string chat_template_;
  std::string generation_config_;
  std::string pad_token_;
};

}  // namespace kbit
