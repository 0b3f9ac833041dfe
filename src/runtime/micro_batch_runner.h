// Runs the forward and backward passes of training, one micro-batch at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "nn/decoder.h"
#include "runtime/example.h"
#include "runtime/outputs.h"
#include "runtime/teacher.h"

namespace kbit::train {

/// The size of the largest micro-batch.
struct MicroBatchLimits {
  int tokens = 0;
  int rows = 0;
  /// This many leading layers use activation checkpointing: they save only their input, and run
  /// again in the backward pass.
  int checkpointed_layers = 0;
  /// Whether a GPU moves those inputs to host memory.
  bool offloads_activations = false;

  int kv_blocks() const { return tokens / kKvBlockTokens + rows; }
  bool operator==(const MicroBatchLimits&) const = default;
};

/// The properties of an adapter that decide how much activation memory training needs.
struct AdapterShape {
  /// The largest rank among the LoRA modules that are trained.
  int rank = 0;
  /// Whether the layers have more than plain LoRA, so that their matrices run unfused.
  bool is_unfused = false;
  bool has_dora = false;
  bool has_dropout = false;
  /// Whether the adapter trains the whole LM head, and whether it has LoRA on the head.
  bool replaces_head = false;
  bool adapts_head = false;
};

/// The properties of the sequences that decide it too.
struct RowShape {
  int longest = 0;
  bool shares_prompts = false;
};

/// Returns the memory that a micro-batch needs beyond the weights, the adapter, its gradients and
/// the optimizer state. A float head is an LM head that is not quantized, even in memory.
std::uint64_t micro_batch_bytes(const DecoderSpec& spec, const Backend& backend, Compute compute,
                                const MicroBatchLimits& limits, const RowShape& rows,
                                const AdapterShape& adapter, bool has_float_head);

/// Sequences that share a prompt with the first of them, which is then computed once.
using RowGroup = std::vector<const Example*>;
/// The sequences of one forward pass. They are never padded, and never attend to one another.
using MicroBatch = std::vector<RowGroup>;

enum class Pass {
  /// A forward pass with the arithmetic of inference.
  inference,
  /// A forward pass with the arithmetic of training, but without a tape.
  scoring,
  /// A forward pass on a tape.
  training,
};

struct PassSettings {
  Pass pass = Pass::inference;
  /// It must have been prepared by the runner's decoder. Null means the base model.
  const Adapter* adapter = nullptr;
  OutputSpec outputs;
  /// In training, the gradient of every output, if it is known. `forward` then runs the backward
  /// pass too.
  std::optional<float> constant_gradient;
};

/// One replica's part of a round.
struct ReplicaWork {
  MicroBatch rows;
  /// Without a seed there is no dropout.
  std::optional<std::uint64_t> dropout_seed;
};

/// Runs rounds, in each of which every data-parallel replica takes one micro-batch. This class is a
/// single replica, and the driver's runner overrides its virtual methods.
class MicroBatchRunner {
 public:
  MicroBatchRunner(Backend& backend, Decoder& decoder, Compute compute,
                   const MicroBatchLimits& limits);
  MicroBatchRunner(const MicroBatchRunner&) = delete;
  MicroBatchRunner& operator=(const MicroBatchRunner&) = delete;
  virtual ~MicroBatchRunner();

  const MicroBatchLimits& limits() const { return limits_; }
  /// Returns how many of `limits().tokens` a row takes in a group that starts with `first`.
  std::int64_t tokens_of(const Example& row, const Example& first) const;

  /// Sets this rank's teacher, for OutputKind::divergence.
  void set_teacher(std::shared_ptr<Teacher> teacher) { teacher_ = std::move(teacher); }

  virtual int replicas() const { return 1; }
  /// Returns the outputs of all sequences of the round, in order. A micro-batch may be empty.
  virtual std::vector<Outputs> forward(std::span<const ReplicaWork> round,
                                       const PassSettings& settings);
  /// Adds to the adapter's gradients, given the gradient of each of the outputs that the last
  /// `forward` returned. That must have been a training pass without a constant gradient.
  virtual void backward(std::span<const OutputGradient> gradients);
  /// Sums the gradients of all ranks into `adapter`, after the last round of a step.
  virtual void gather_gradients(const Adapter& /*adapter*/) {}

 private:
  struct Pending;
  struct OutputRows {
    /// The number of output rows of each sequence, and the target of each row.
    std::vector<std::int64_t> counts;
    std::vector<TokenId> targets;
  };

  int shared_tokens(const Example& row, const Example& first) const;
  /// Adds the rows to the builder.
  OutputRows add_rows(const MicroBatch& rows);
  /// Runs the teacher and the student on a batch, and in training the backward pass too.
  std::vector<Outputs> divergences(const Batch& batch, std::span<const std::int64_t> counts,
                                   const PassSettings& settings, const Training& training);

  Backend& backend_;
  Decoder& decoder_;
  Compute compute_;
  MicroBatchLimits limits_;
  DecoderCache cache_;
  BatchBuilder builder_;
  std::shared_ptr<Teacher> teacher_;
  /// The forward pass that awaits `backward`.
  std::unique_ptr<Pending> pending_;
};

}  // namespace kbit::train
