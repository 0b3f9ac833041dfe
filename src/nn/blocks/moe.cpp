#include "nn/blocks/moe.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "nn/block.h"
#include "nn/grouped_mlp.h"

namespace kbit {
namespace {

GroupedMlp build_experts(const MoeSpec& spec, const BuildContext& context) {
  std::vector<Linear> up;
  std::vector<Linear> down;
  for (int expert = 0; expert < spec.experts; ++expert) {
    up.push_back(context.linear({MoeSpec::kExpertGate, MoeSpec::kExpertUp}, expert));
    down.push_back(context.linear({MoeSpec::kExpertDown}, expert));
  }
  return {std::move(up), std::move(down), spec.expert.activation, spec.expert.gated};
}

class Moe final : public Block {
 public:
  Moe(const MoeSpec& spec, const BuildContext& context)
      : spec_(spec),
        norm_(context.norm(MlpSpec::kNorm)),
        router_(context.linear({MoeSpec::kRouter})),
        experts_(build_experts(spec, context)),
        residual_(context, MlpSpec::kOutputNorm) {}

  Value forward(const Value& x, const ForwardContext& /*context*/,
                const Mode& mode) const override {
    const Value input = norm_(x, mode);
    const auto [experts, weights] =
        ops::moe_route(mode.tape, router_(input, mode, {}), spec_.top_k, spec_.renormalize);
    const Value outputs = experts_(input, experts, mode);
    return residual_(x, ops::moe_combine(mode.tape, outputs, weights, residual_.fused(x)), mode);
  }

 private:
  MoeSpec spec_;
  Normalization norm_;
  Linear router_;
  GroupedMlp experts_;
  Residual residual_;
};

}  // namespace

void MoeSpec::list_modules(ModuleList& list) const {
  list.norm(MlpSpec::kNorm, list.decoder.hidden_size);
  list.replicated(kRouter, experts, list.decoder.hidden_size, false).is_router = true;
  for (int index = 0; index < experts; ++index) {
    const size_t first = list.modules.size();
    expert.list_projections(list, kExpertGate, kExpertUp, kExpertDown);
    for (ModuleSpec& module : std::span(list.modules).subspan(first)) {
      module.id.expert = index;
      module.experts = experts;
      module.top_k = top_k;
    }
  }
  list.output_norm(MlpSpec::kOutputNorm);
}

BlockCost MoeSpec::cost(const DecoderSpec& decoder) const {
  const BlockCost one = expert.cost(decoder);
  const std::int64_t hidden = decoder.hidden_size;
  // Each selected expert has its own copy of the token's input, and its own output.
  const std::int64_t routed = 2 * hidden * top_k;
  return {.widest = top_k * (one.widest + hidden),
          .saved = top_k * one.saved + routed,
          .backward_peak = std::max(one.backward_peak, 2 * routed),
          .projections = top_k * one.projections,
          .projection_outputs = top_k * (one.projection_outputs - hidden) + hidden,
          .unfused_inputs = one.unfused_inputs};
}

std::unique_ptr<Block> MoeSpec::build(const BuildContext& context) const {
  return std::make_unique<Moe>(*this, context);
}

}  // namespace kbit
