// The forward and backward passes of training, and the memory that they take.
#pragma once

#include <cstdint>
#include <span>

#include "nn/decoder.h"
#include "train/example.h"

namespace kbit::train {

/// The size of the largest pass.
struct PassLimits {
  int tokens = 0;
  int rows = 0;
  /// The first so many layers keep only their input, and run again in the backward pass.
  int recomputed_layers = 0;
};

/// What such a pass needs beyond the weights, the adapter, its gradients and the optimizer's state.
std::uint64_t pass_bytes(const DecoderSpec& spec, const Backend& backend, Compute compute,
                         const PassLimits& limits);

/// Over trained tokens: as sums, or as means.
struct Score {
  double loss = 0;
  /// Of those that the model ranks first.
  double hits = 0;
};

/// Rows of a pass are never padded, and never attend to one another.
class Learner {
 public:
  /// The decoder runs with whatever adapter it has been given.
  Learner(Backend& backend, Decoder& decoder, Compute compute, const PassLimits& limits);

  /// Returns the sums over all trained tokens, and adds the gradient of `weight` times the
  /// loss to the adapter's gradients. `dropout_seed` should differ from pass to pass.
  Score learn(std::span<const Example* const> rows, float weight, std::uint64_t dropout_seed);
  /// The same without dropout or gradients.
  Score score(std::span<const Example* const> rows);

 private:
  Score run(std::span<const Example* const> rows, const Training& training);

  Backend& backend_;
  Decoder& decoder_;
  Compute compute_;
  PassLimits limits_;
  Cache cache_;
  BatchBuilder builder_;
};

}  // namespace kbit::train
