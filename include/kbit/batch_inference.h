// Batch inference from data files to JSON Lines.
#pragma once

#include <cstdint>
#include <string>

#include "kbit/train.h"

namespace kbit {

/// Each field is the option of `kbit run` of the same name. The fields of `RowFormat` that shape
/// only training examples, such as `max_length`, have no effect.
struct BatchInferenceOptions : RowOptions {
  std::string output_file;
  /// Starts again, in place of resuming or refusing an existing file.
  bool overwrite = false;
  /// Whether a model that was fine-tuned on plain text gets `raw` prompts.
  bool detects_raw = true;
  GenerateOptions generation;
};

struct BatchInferenceResult {
  /// The rows in the file. Of these, some were written by an earlier run, and some are errors.
  std::int64_t rows = 0;
  std::int64_t resumed_rows = 0;
  std::int64_t failed_rows = 0;
  /// The tokens and the time of this run alone, without loading.
  std::int64_t generated_tokens = 0;
  double seconds = 0;
};

/// Writes each row of the data, in order, with `generated_text` and `finish_reason` added, or with
/// a classifier's results. The same call resumes an interrupted run, and ends with the same file.
BatchInferenceResult run_batch_inference(const std::string& model,
                                         const BatchInferenceOptions& options);

}  // namespace kbit
