// Chooses the tokens whose embedding and LM head rows are trained alongside LoRA.
#pragma once

#include <optional>
#include <vector>

#include "kbit/train.h"
#include "runtime/opened_model.h"
#include "train/data/dataset.h"

namespace kbit {

struct TrainedTokens {
  std::vector<TokenId> embedding;
  std::vector<TokenId> head;
};

/// Returns the tokens in the data that the base model never learned, if its weights are available.
/// A resumed run keeps the tokens of its `checkpoint`.
TrainedTokens tokens_to_train(const OpenedModel& opened, const TrainOptions& options,
                              const train::ModelText& text, const train::TrainingData& data,
                              const std::optional<fs::path>& checkpoint);

}  // namespace kbit
