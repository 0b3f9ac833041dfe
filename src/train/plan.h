// The steps that training shares with its dry run, its evaluation and its benchmark.
#pragma once

#include "kbit/train.h"
#include "runtime/opened_model.h"
#include "train/data/dataset.h"
#include "train/eval/eval_prompts.h"
#include "train/memory.h"
#include "train/trained_tokens.h"
#include "train/trainer.h"

namespace kbit {

/// `--max-length`, or its default.
int row_limit(const OpenedModel& opened, const RowFormat& options);
train::ModelText read_model_text(const OpenedModel& opened);
/// Without anything held out.
train::DataOptions data_options(const OpenedModel& opened, const RowOptions& options);
/// Throws an Error if the model has no embedding for one of `ids`.
void require_embeddings_for(std::span<const TokenId> ids, const OpenedModel& opened,
                            const text::Tokenizer& tokenizer);
/// Logs the notices.
train::TrainingData read_training_data(const OpenedModel& opened, const train::DataOptions& options,
                                       const train::ModelText& text);
/// What any pass over `data` needs, however small its batches.
train::MemoryNeeds needs_of(const train::TrainingData& data);

/// Reads the data, and plans the batches, the rates and the records.
train::Course make_course(const OpenedModel& opened, const TrainOptions& options,
                          const train::ModelText& text, double learning_rate, train::Rules rules);
/// Those that are answered at each evaluation.
Questions sample_questions(const OpenedModel& opened, const TrainOptions& options,
                           const train::ModelText& text, const train::Course& course);
train::MemoryNeeds needs_of_course(const OpenedModel& opened, const train::Course& course,
                                   const Questions& samples);

/// The model's plan, with the arithmetic of training.
LoadPlan plan_for_training(const OpenedModel& opened);
/// Throws an Error unless it fits.
void require_training_fit(const TrainingMemory& memory);

struct TrainingPlan {
  /// `needs` has no adapter or optimizer yet.
  TrainingPlan(const OpenedModel& opened, const TrainOptions& options,
               const train::OptimizerRecipe& recipe, train::MemoryNeeds needs,
               const TrainedTokens& tokens = {});

  LoadPlan model;
  AdapterPlan adapter;
  TrainingMemory memory;
  train::PassLimits limits;
};

/// That plan on a device.
struct TrainingRig {
  TrainingRig(const OpenedModel& opened, const TrainingPlan& plan,
              const train::OptimizerRecipe& recipe, const TrainOptions& options);

  std::unique_ptr<Decoder> decoder;
  PeftAdapter adapter;
  std::unique_ptr<train::Learner> learner;
  train::Optimizer optimizer;
};

}  // namespace kbit
