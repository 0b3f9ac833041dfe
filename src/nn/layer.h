// The stages of a forward pass. Decoder holds all of them, and calibration loads one at a time.
#pragma once

#include <memory>
#include <vector>

#include "nn/block.h"

namespace kbit {

/// Gives the residual stream before the first layer.
Value embed(const DecoderSpec& spec, const Parameters& parameters, const Batch& batch,
            const Mode& mode);

/// Gives the LM head's input from the residual stream after the last layer.
Value head_input(const DecoderSpec& spec, const Normalization& final_norm, const Value& x,
                 const Mode& mode);

class Layer {
 public:
  Layer(const DecoderSpec& spec, int index, const Parameters& parameters, Group& ranks);

  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const;
  /// Gives only the rows that the batch lists as outputs, which is enough for the last layer. The
  /// other rows are dropped as soon as every state has seen them. `output_mode` applies from there.
  Value forward_outputs(const Value& x, const ForwardContext& context, const Mode& mode,
                        const Mode& output_mode) const;

 private:
  std::vector<std::unique_ptr<const Block>> blocks_;
  /// No block from this index on has a state.
  size_t first_stateless_ = 0;
};

}  // namespace kbit
