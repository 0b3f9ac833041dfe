// The stages of a forward pass. Decoder holds all of them, and calibration loads one at a time.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "nn/block.h"
#include "nn/embedding.h"

namespace kbit {

/// Gives the residual stream before the first layer.
class InputEmbedding {
 public:
  InputEmbedding(const DecoderSpec& spec, const Parameters& parameters);

  Value operator()(const Batch& batch, const Mode& mode) const;

 private:
  Embedding tokens_;
  std::optional<Normalization> norm_;
  float scale_;
  std::optional<Embedding> positions_;
};

/// Gives the LM head's input from the residual stream after the last layer.
Value head_input(const DecoderSpec& spec, const Normalization& final_norm, const Value& x,
                 const Mode& mode);

class Layer {
 public:
  Layer(const DecoderSpec& spec, int index, const Parameters& parameters, Group& ranks);

  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const;
  /// Gives only the rows that the batch lists as outputs, which is enough unless a later layer
  /// writes a state. The other rows are dropped as soon as this layer's states have seen them.
  /// `output_mode` applies from there.
  Value forward_outputs(const Value& x, const ForwardContext& context, const Mode& mode,
                        const Mode& output_mode) const;

 private:
  /// Runs the blocks from index `first` on, and whatever ends the layer.
  Value finish(size_t first, const Value& x, const ForwardContext& context, const Mode& mode) const;

  std::vector<std::unique_ptr<const Block>> blocks_;
  /// No block from this index on writes a state.
  size_t writers_end_ = 0;
  float output_scale_ = 1;
};

}  // namespace kbit
