// Which tokens get their rows of the embedding and the head trained, beside LoRA.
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

/// The data's untrained tokens, if the weights are at hand. A resumed run has its `checkpoint`'s.
TrainedTokens tokens_to_train(const OpenedModel& opened, const TrainOptions& options,
                              const train::ModelText& text, const train::TrainingData& data,
                              const std::optional<fs::path>& checkpoint);

}  // namespace kbit
