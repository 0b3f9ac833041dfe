// The forward and backward passes of training, and the memory that they take.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "nn/decoder.h"
#include "runtime/example.h"

namespace kbit::train {

/// The size of the largest pass.
struct MicroBatchLimits {
  int tokens = 0;
  int rows = 0;
  /// The first so many layers keep only their input, and run again in the backward pass.
  int checkpointed_layers = 0;

  bool operator==(const MicroBatchLimits&) const = default;
};

/// What of an adapter decides how much a pass keeps.
struct AdapterShape {
  /// The largest among the updates that are trained.
  int rank = 0;
  /// Whether it does more than plain LoRA in the layers, whose matrices then run one by one.
  bool is_unfused = false;
  bool has_dora = false;
  bool has_dropout = false;
  /// Whether it holds the whole head, or has LoRA on it.
  bool replaces_head = false;
  bool adapts_head = false;
};

/// What such a pass needs beyond the weights, the adapter, its gradients and the optimizer's state.
/// A float head is one that is neither quantized nor held rounded.
std::uint64_t micro_batch_bytes(const DecoderSpec& spec, const Backend& backend, Compute compute,
                                const MicroBatchLimits& limits, const AdapterShape& adapter,
                                bool has_float_head);

/// Over trained tokens: as sums, or as means.
struct Score {
  double loss = 0;
  /// Of those that the model ranks first.
  double hits = 0;

  void operator+=(const Score& other) { *this = {loss + other.loss, hits + other.hits}; }
};

/// Rows that go through the model together.
using MicroBatch = std::vector<const Example*>;

/// Adds `rows` to `micro_batches`, in order and in new ones, within `limits`.
void add_micro_batches(std::span<const Example* const> rows, const MicroBatchLimits& limits,
                       std::vector<MicroBatch>& micro_batches);

/// Rows of a pass are never padded, and never attend to one another.
class MicroBatchRunner {
 public:
  /// `adapter` must have been prepared by `decoder`. Null means the base model.
  MicroBatchRunner(Backend& backend, Decoder& decoder, Compute compute,
                   const MicroBatchLimits& limits, const Adapter* adapter);
  MicroBatchRunner(const MicroBatchRunner&) = delete;
  MicroBatchRunner& operator=(const MicroBatchRunner&) = delete;
  virtual ~MicroBatchRunner() = default;

  /// Returns the sums over all trained tokens, and adds the gradient of `weight` times the
  /// loss to the adapter's gradients. `dropout_seed` should differ from pass to pass.
  Score forward_backward(std::span<const Example* const> rows, float weight,
                         std::uint64_t dropout_seed);
  /// The same without dropout or gradients.
  Score evaluate(std::span<const Example* const> rows);

  /// These for several passes, which other ranks may help with. `seed` gives their dropout seeds.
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
