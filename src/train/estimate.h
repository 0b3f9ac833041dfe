// Estimates how long a training run will take, without loading its weights.
#pragma once

#include "model/adapter/peft_adapter.h"
#include "runtime/micro_batch_runner.h"
#include "train/data/dataset.h"

namespace kbit::train {

/// The seconds that a token's forward pass takes. Its backward pass takes about as long again.
struct PassCosts {
  /// Counts the model's multiply-adds, and times a few of each kind on `backend`.
  PassCosts(const LoadPlan& model, const AdapterPlan& adapter, const MicroBatchLimits& limits,
            Backend& backend);

  /// The seconds of a forward pass over all of `data`, and of a forward and a backward pass.
  double scoring_seconds(const Dataset& data) const { return forward_seconds(data, 1); }
  double training_seconds(const Dataset& data) const {
    return 2 * forward_seconds(data, 1 + checkpointed / 2);
  }
  /// As `scoring_seconds`, if each layer runs `layer_passes` times.
  double forward_seconds(const Dataset& data, double layer_passes) const;

  double layers = 0;
  /// The head, and the layers that only trained tokens pass through.
  double outputs = 0;
  /// The time for each earlier token of the sequence.
  double attention = 0;
  /// The fraction of the layers that use activation checkpointing.
  double checkpointed = 0;
};

}  // namespace kbit::train
