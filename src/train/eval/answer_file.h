// The file of `kbit eval --save-answers`.
#pragma once

#include <span>
#include <string>

#include "base/files.h"
#include "train/eval/task_metric.h"

namespace kbit::train {

struct ModelAnswers {
  std::string model;
  const ScoredAnswers* answers;
  /// The answers of an adapter's base, or null.
  const ScoredAnswers* base;
};

/// Writes a JSON line for each answer, with those of all models to one prompt together.
void write_answer_file(const fs::path& file, std::span<const ModelAnswers> models);

}  // namespace kbit::train
