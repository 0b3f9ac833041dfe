#include "nn/blocks/short_conv.h"

#include <cstdint>

#include "backend/recurrent.h"
#include "nn/block.h"

namespace kbit {
namespace {

class ShortConv final : public Block {
 public:
  using Spec = ShortConvSpec;

  ShortConv(const Spec& spec, const BuildContext& context)
      : channels_(spec.channels),
        state_(context.state),
        norm_(context.norm(Spec::kNorm)),
        input_(context.linear({Spec::kInput})),
        conv_(context.convolution(Spec::kConv)),
        output_(context.linear({Spec::kOutput})),
        residual_(context, Spec::kOutputNorm) {}

  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const override {
    const Value projected = input_(x, mode, {.norm = &norm_});
    const auto part = [&](int index) {
      return ops::slice_columns(mode.tape, projected, index * channels_, channels_);
    };
    Value y = part(2);
    y = ops::gate(mode.tape, y, part(0), Activation::none);
    y = ops::causal_conv(mode.tape, y, conv_, context.cache.recurrent(state_, context.batch),
                         context.batch.unshared);
    y = ops::gate(mode.tape, y, part(1), Activation::none);
    return residual_(x, output_(y, mode, {.residual = residual_.fused(x)}), mode);
  }

 private:
  std::int64_t channels_;
  int state_;
  Normalization norm_;
  Linear input_;
  ConvParams conv_;
  Linear output_;
  Residual residual_;
};

}  // namespace

void ShortConvSpec::list_modules(ModuleList& list) const {
  const Partition inner{channels};
  list.norm(kNorm, list.decoder.hidden_size);
  list.fused_projection(kInput, {inner, inner, inner}, bias);
  list.convolution(kConv, {inner}, taps, bias);
  list.row_parallel(kOutput, inner, bias);
  list.output_norm(kOutputNorm);
}

StateSpec ShortConvSpec::state() const {
  return Recurrent{conv_state_floats(taps, channels)};
}

BlockCost ShortConvSpec::cost(const DecoderSpec& decoder) const {
  const std::int64_t width = channels;
  // Each gate saves both of its inputs, and the output projection saves one.
  return {.widest = 3 * width,
          .saved = 5 * width,
          .backward_peak = 8 * width,
          .shared_prefix_workspace = 2 * width,
          .projections = 2,
          .projection_outputs = 3 * width + decoder.hidden_size};
}

void ShortConvSpec::shard(int rank, int ranks) {
  channels = static_cast<int>(Partition{channels}.range(rank, ranks).count);
}

std::unique_ptr<Block> ShortConvSpec::build(const BuildContext& context) const {
  return std::make_unique<ShortConv>(*this, context);
}

}  // namespace kbit
