#include "nn/routed_experts.h"

#include "ops/moe.h"

namespace kbit {

RoutedExperts::RoutedExperts(const MoeSpec& spec, const BuildContext& context)
    : spec_(spec),
      router_tensors_{context.raw(MoeSpec::kSelectionBias), context.raw(MoeSpec::kExpertScales)},
      router_(context.linear({MoeSpec::kRouter})),
      latent_down_(context.linear({MoeSpec::kLatentDown})),
      up_(context, {MoeSpec::kExpertGate, MoeSpec::kExpertUp, MoeSpec::kExpertGateUp},
          spec.experts),
      down_(context, {MoeSpec::kExpertDown}, spec.experts),
      latent_up_(context.linear({MoeSpec::kLatentUp})),
      ranks_(&context.ranks) {}

Value RoutedExperts::operator()(const Value& x, const Value& router_input, const Value& residual,
                                const Mode& mode) const {
  Tape& tape = mode.tape;
  const ops::TopK routing =
      ops::moe_route(tape, router_(router_input, mode, {}), spec_.routing, router_tensors_);
  if (spec_.latent_size == 0)
    return ops::moe_combine(tape, outputs(x, routing.experts, mode), routing.weights, residual);

  const Value latent = ops::moe_combine(
      tape, outputs(latent_down_(x, mode, {}), routing.experts, mode), routing.weights, {});
  if (ranks_->size() == 1) return latent_up_(latent, mode, {.residual = residual});
  // Every rank computes the whole result, and contributes an equal part of it.
  return ops::scale_add(tape, latent_up_(ops::all_reduce_sum(tape, latent, *ranks_), mode, {}),
                        1 / static_cast<float>(ranks_->size()), residual);
}

Value RoutedExperts::outputs(const Value& x, const Tensor& choices, const Mode& mode) const {
  const Value hidden =
      spec_.clamped_swiglu
          ? ops::clamped_swiglu(mode.tape, up_(x, choices, mode), *spec_.clamped_swiglu)
          : up_(x, choices, mode, spec_.expert.activation, spec_.expert.gated);
  return down_(hidden, choices, mode);
}

}  // namespace kbit
