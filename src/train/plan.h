// The set-up that training shares with the dry run, evaluation and the benchmark.
#pragma once

#include "kbit/train.h"
#include "runtime/opened_model.h"
#include "train/data/dataset.h"
#include "train/eval/eval_prompts.h"
#include "train/memory.h"
#include "train/method.h"
#include "train/trained_tokens.h"
#include "train/trainer.h"

namespace kbit {

/// Returns `--max-length`, or its default.
int resolve_max_length(const OpenedModel& opened, const RowFormat& options);
train::ModelText read_model_text(const OpenedModel& opened);
/// Returns the options for reading the data, with no rows held out.
train::DataOptions data_options(const OpenedModel& opened, const RowOptions& options);
/// Throws an Error if the model has no embedding for one of `ids`.
void require_embeddings_for(std::span<const TokenId> ids, const OpenedModel& opened,
                            const text::Tokenizer& tokenizer);
/// Prepares the data, and logs its warnings.
train::TrainingData read_training_data(const OpenedModel& opened, const train::DataOptions& options,
                                       const train::ModelText& text);
/// Returns the memory needs of `data` at the smallest batch size, one row.
train::MemoryNeeds needs_of(const train::TrainingData& data);

/// Reads the data, and plans the batches, the learning rates, and when to evaluate and save.
train::TrainingPlan make_training_plan(OpenedModel& opened, const TrainOptions& options,
                                       train::Method& method, const train::ModelText& text,
                                       double learning_rate, train::CompatVersion compat);
/// Returns the held-out prompts that are answered at each evaluation.
EvalPrompts make_eval_prompts(const OpenedModel& opened, const TrainOptions& options,
                              const train::ModelText& text, const train::TrainingPlan& plan);
train::MemoryNeeds needs_of_plan(const OpenedModel& opened, const train::Method& method,
                                 const train::TrainingPlan& plan, const EvalPrompts& samples);

/// Returns the model's load plan, adjusted for training.
LoadPlan plan_for_training(const OpenedModel& opened);
/// Throws an Error unless `memory` fits its budget.
void require_training_fit(const TrainingMemory& memory);
/// What `require_training_fit` throws.
Error lack_of_training_memory(const TrainingMemory& memory);

/// The model, the adapter and the micro-batch size, planned to fit the memory budget.
struct ResourcePlan {
  /// The constructor adds the adapter and the optimizer state to `needs`.
  ResourcePlan(const OpenedModel& opened, const TrainOptions& options,
               const train::OptimizerConfig& optimizer_config, train::MemoryNeeds needs,
               const TrainedTokens& tokens = {});

  LoadPlan model;
  AdapterPlan adapter;
  TrainingMemory memory;
  train::MicroBatchLimits limits;
  /// Whether the method's reference model needs a copy of the adapter, as the base cannot serve.
  bool copies_reference = false;
};

/// The model, the adapter and the optimizer of a ResourcePlan, loaded on a device.
struct TrainableModel {
  TrainableModel(const OpenedModel& opened, const ResourcePlan& plan,
                 const train::OptimizerConfig& optimizer_config, const TrainOptions& options);

  std::unique_ptr<Decoder> decoder;
  PeftAdapter adapter;
  std::unique_ptr<train::MicroBatchRunner> runner;
  train::Optimizer optimizer;
  /// With ResourcePlan::copies_reference, the adapter as the run began.
  std::shared_ptr<Adapter> reference;
};

}  // namespace kbit
