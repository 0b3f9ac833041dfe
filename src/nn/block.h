// A block with its weights, as BlockSpec::build makes it.
#pragma once

#include <initializer_list>
#include <span>

#include "dist/group.h"
#include "nn/batch.h"
#include "nn/decoder_cache.h"
#include "nn/linear.h"
#include "nn/norm.h"
#include "nn/sharded_norm.h"
#include "nn/spec.h"

namespace kbit {

/// What a block is built from. Under tensor parallelism the spec and the weights are one rank's.
struct BuildContext {
  const DecoderSpec& decoder;
  const Parameters& parameters;
  Group& ranks;
  int layer;
  /// If the block has a state, its index in DecoderSpec::states.
  int state;

  Backend& backend() const { return *parameters.backend; }

  // Each of these four is absent if the model has no such module.
  Normalization norm(ModuleName name) const { return {decoder, parameters, {name, layer}}; }
  ShardedNorm sharded_norm(ModuleName name) const {
    return {decoder, parameters, {name, layer}, ranks};
  }
  /// One row of float32.
  Tensor raw(ModuleName name) const;
  /// The weight as [taps, channels] and the bias, in float32.
  ConvParams convolution(ModuleName name) const;

  /// `gain * rms(x)` over `size` values, with the model's epsilon. It needs no module.
  Normalization weightless_norm(std::int64_t size, float gain = 1) const {
    return {backend(), size, decoder.norm.epsilon, gain};
  }
  /// A group of projections of one input. Those that the model lacks are left out.
  Linear linear(std::initializer_list<ModuleName> names, int expert = -1) const {
    return {parameters, names, layer, expert};
  }
};

/// What all blocks of one forward pass have in common.
struct ForwardContext {
  const Batch& batch;
  DecoderCache& cache;
  /// The cosines and sines of the batch's positions, for each of DecoderSpec::ropes.
  std::span<const Tensor> rope_tables;
  /// Values that pass from a block to later ones beside the residual stream. One block sets each,
  /// with a row for every token of the batch. Until then it is absent.
  std::span<Value> side_values;
  /// The batch with `layout_of_outputs`, where a block with a SharedKv state needs that.
  const Batch* output_batch = nullptr;

  /// Whether the residual stream has been reduced to the rows that the batch lists as outputs.
  bool has_only_outputs(const Value& x) const { return x.data.rows() != batch.ids.rows(); }
};

class Block {
 public:
  virtual ~Block() = default;

  /// Returns the residual stream `x`, which is [tokens, hidden], with the block's output added. If
  /// neither this block nor a later one writes a state, `x` may have only the batch's output rows.
  virtual Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const = 0;
};

/// The residual connection that ends a block: x + residual_scale * output_norm(sum of the ranks'
/// outputs).
class Residual {
 public:
  Residual(const BuildContext& context, ModuleName output_norm);

  /// The residual that the block's last operation must fuse into its output. May be absent.
  Value fused(const Value& x) const;
  /// Gives the new residual stream from the old one and that output.
  Value operator()(const Value& x, Value output, const Mode& mode) const;

 private:
  Normalization norm_;
  float scale_;
  Group* ranks_;
};

}  // namespace kbit
