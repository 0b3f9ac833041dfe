// A training method: everything that `--method` decides. Each has a file in objectives/, and a row
// in method.cpp.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "kbit/train.h"
#include "model/adapter/peft_adapter.h"
#include "runtime/micro_batch_runner.h"
#include "runtime/opened_model.h"
#include "train/checkpoint/run_state.h"
#include "train/data/batches.h"
#include "train/data/dataset.h"
#include "train/memory.h"
#include "train/objective.h"
#include "train/training_plan.h"

namespace kbit::train {

struct PassCosts;
class Reporter;

/// The loaded run that a BatchSource works with. All of it outlives the source.
struct MethodContext {
  const OpenedModel& opened;
  const LoadPlan& model;
  const ModelText& text;
  const TrainingPlan& plan;
  Decoder& decoder;
  MicroBatchRunner& runner;
  /// The adapter that is trained.
  std::shared_ptr<const Adapter> policy;
  /// If the method needs a reference, the policy as the run began. Null means the base model.
  const Adapter* reference;
  Reporter& reporter;
  /// The parameters of `policy`.
  const PeftAdapter& adapter;
  const TrainingMemory& memory;
};

/// A run calls these functions in the order in which they are declared, and a dry run stops before
/// `objective`. The constructor checks the method's options.
class Method {
 public:
  /// `options` has the method's defaults, and outlives it.
  explicit Method(const TrainOptions& options) : options_(options) {}
  virtual ~Method() = default;

  /// Sets the kind of row, and whatever else the method needs of the data.
  virtual void choose_rows(const OpenedModel& opened, DataOptions& rows) const = 0;
  /// Runs once the data is read and before the model is planned, which it may change.
  virtual void accept_data(OpenedModel& /*opened*/, const TrainingData& /*data*/) {}
  /// Assigns groups to steps. By default, an index stands for `group_size` consecutive examples.
  virtual BatchPlan plan_batches(const Dataset& data, const BatchOptions& batches) const;
  /// Whether MethodContext::reference is used.
  virtual bool needs_reference() const { return false; }
  /// Changes `needs`, which fits the data's own sequences in the planned batches.
  virtual void add_needs(const OpenedModel& /*opened*/, const TrainingPlan& /*plan*/,
                         MemoryNeeds& /*needs*/) const {}
  /// Whether `read_headers` would download weights.
  virtual bool needs_download() const { return false; }
  /// Fetches the weights of the method's other models. A dry run does not call it.
  virtual void read_headers(const OpenedModel& /*opened*/) {}
  /// Adds what a resumed run must match beside the options, such as a digest of another model.
  virtual void add_settings(Settings& /*settings*/) const {}
  /// By default, the time of training on the data's sequences and of scoring the held-out ones.
  virtual double estimate_seconds(const TrainingPlan& plan, const PassCosts& costs) const;

  virtual std::unique_ptr<Objective> objective() const = 0;
  virtual std::unique_ptr<BatchSource> batch_source(const MethodContext& context) = 0;

 protected:
  const TrainOptions& options() const { return options_; }

 private:
  const TrainOptions& options_;
};

/// What a method's file provides.
struct MethodInfo {
  /// The value of `--method`.
  std::string_view name;
  /// The defaults. The learning rate suits LoRA under AdamW. A `max_length` of 0 is SFT's, and a
  /// method without `--beta` or `--loss-type` leaves those unset.
  double learning_rate = 0;
  int max_length = 0;
  std::optional<double> beta;
  std::string_view loss_type;
  bool disables_dropout = false;
  std::unique_ptr<Method> (*make)(const TrainOptions& options) = nullptr;
};

/// For MethodInfo::make.
template <class Concrete>
std::unique_ptr<Method> make_method(const TrainOptions& options) {
  return std::make_unique<Concrete>(options);
}

/// Returns the method of that name, or SFT for an empty one. Throws an Error for an unknown one.
const MethodInfo& method_info(std::string_view name);
/// Returns `options` with the defaults of their method filled in, for a model with a context of
/// `max_positions` tokens. Throws an Error if they set an option of another method.
TrainOptions with_method_defaults(TrainOptions options, int max_positions);

// These are defined in objectives/.
MethodInfo sft_method();
MethodInfo dpo_method();
MethodInfo kto_method();
MethodInfo classify_method();
MethodInfo reward_method();
MethodInfo grpo_method();
MethodInfo rloo_method();
MethodInfo distill_method();

}  // namespace kbit::train
