// Scores a classifier on labelled rows, or a reward model on pairs (`kbit eval --data`).
#pragma once

#include "train/eval/scored_model.h"

namespace kbit::train {

/// Reads the rows that the model's score head can be scored on. Throws an Error for a head that has
/// neither one class nor one score for a row.
TrainingData read_head_rows(const OpenedModel& opened, DataOptions sources, const ModelText& text);

/// Gives `result` the loss and the accuracy. A classifier also gets its F1 score and its confusion
/// matrix, and a reward model the margin of the chosen score over the rejected one.
void add_head_scores(const LoadedBase& base, const Adapter* adapter, const Dataset& data,
                     Measurement& result);

}  // namespace kbit::train
