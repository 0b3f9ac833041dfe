// Gives a model the score head that `--method classify` and `--method reward` train.
#pragma once

#include <string>
#include <vector>

#include "runtime/opened_model.h"
#include "train/data/dataset.h"

namespace kbit::train {

/// Whether rows of this kind are for a score head, and not for the LM head.
constexpr bool needs_score_head(RowKind kind) {
  return kind == RowKind::classes || kind == RowKind::scored_pairs;
}

/// Returns the labels of the model's score head, if that picks one of several classes.
std::vector<std::string> known_classes(const OpenedModel& opened);

/// Keeps the model's score head if it suits the data, and otherwise gives the model a new one.
void choose_score_head(OpenedModel& opened, const text::Tokenizer& tokenizer,
                       const TrainingData& data);

/// Leaves only the pooled token in each example's loss mask.
void mark_pooled_tokens(const ScoreHead& head, TrainingData& data);

}  // namespace kbit::train
