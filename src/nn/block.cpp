#include "nn/block.h"

#include <utility>

namespace kbit {

Tensor BuildContext::raw(ModuleName name) const {
  const auto found = parameters.raw.find({name, layer});
  return found != parameters.raw.end() ? found->second : Tensor();
}

ConvParams BuildContext::convolution(ModuleName name) const {
  const auto found = parameters.convolutions.find({name, layer});
  return found != parameters.convolutions.end() ? found->second : ConvParams();
}

Residual::Residual(const BuildContext& context, ModuleName output_norm)
    : norm_(context.norm(output_norm)),
      scale_(context.decoder.residual_scale),
      ranks_(&context.ranks) {}

Value Residual::fused(const Value& x) const {
  // The sum over the ranks must contain the residual only once.
  return !norm_ && scale_ == 1 && ranks_->rank() == 0 ? x : Value();
}

Value Residual::operator()(const Value& x, Value output, const Mode& mode) const {
  output = ops::all_reduce_sum(mode.tape, std::move(output), *ranks_);
  if (!norm_ && scale_ == 1) return output;
  return ops::scale_add(mode.tape, norm_ ? norm_(output, mode) : output, scale_, x);
}

}  // namespace kbit
