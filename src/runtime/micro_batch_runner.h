// Runs the forward and backward passes of training, one micro-batch at a time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "nn/decoder.h"
#include "runtime/example.h"

namespace kbit::train {

/// The size of the largest micro-batch.
struct MicroBatchLimits {
  int tokens = 0;
  int rows = 0;
  /// This many leading layers use activation checkpointing: they save only their input, and run
  /// again in the backward pass.
  int checkpointed_layers = 0;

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

/// Returns the memory that a micro-batch needs beyond the weights, the adapter, its gradients and
/// the optimizer state. A float head is an LM head that is not quantized, even in memory.
std::uint64_t micro_batch_bytes(const DecoderSpec& spec, const Backend& backend, Compute compute,
                                const MicroBatchLimits& limits, const AdapterShape& adapter,
                                bool has_float_head);

/// The loss and the token accuracy over trained tokens, as sums or as means.
struct Score {
  double loss = 0;
  /// The tokens that the model's argmax predicts correctly.
  double hits = 0;

  void operator+=(const Score& other) { *this = {loss + other.loss, hits + other.hits}; }
};

/// The examples of one forward and backward pass.
using MicroBatch = std::vector<const Example*>;

/// Splits `rows`, in order, into micro-batches within `limits`, and appends them.
void add_micro_batches(std::span<const Example* const> rows, const MicroBatchLimits& limits,
                       std::vector<MicroBatch>& micro_batches);

/// A micro-batch is ragged: its rows are never padded, and never attend to one another.
class MicroBatchRunner {
 public:
  /// `adapter` must have been prepared by `decoder`. Null means the base model.
  MicroBatchRunner(Backend& backend, Decoder& decoder, Compute compute,
                   const MicroBatchLimits& limits, const Adapter* adapter);
  MicroBatchRunner(const MicroBatchRunner&) = delete;
  MicroBatchRunner& operator=(const MicroBatchRunner&) = delete;
  virtual ~MicroBatchRunner() = default;

  /// Returns the sums over all trained tokens, and adds the gradient of `weight` times the
  /// loss to the adapter's gradients. `dropout_seed` should differ between micro-batches.
  Score forward_backward(std::span<const Example* const> rows, float weight,
                         std::uint64_t dropout_seed);
  /// Returns the sums over all trained tokens, without dropout or gradients.
  Score evaluate(std::span<const Example* const> rows);

  /// These two run several micro-batches, which data-parallel ranks may divide among them. The
  /// dropout seeds derive from `seed`.
  virtual Score accumulate_gradients(std::span<const MicroBatch> micro_batches, float weight,
                                     std::uint64_t seed);
  virtual Score evaluate_all(std::span<const MicroBatch> micro_batches);

 private:
  Score run(std::span<const Example* const> rows, const Training& training);

  Backend& backend_;
  Decoder& decoder_;
  const Adapter* adapter_;
  Compute compute_;
  MicroBatchLimits limits_;
  DecoderCache cache_;
  BatchBuilder builder_;
};

}  // namespace kbit::train
