#include "nn/blocks/moe.h"

#include <algorithm>
#include <cstdint>
#include <span>

#include "nn/block.h"
#include "nn/routed_experts.h"
#include "ops/moe.h"

namespace kbit {
namespace {

class Moe final : public Block {
 public:
  Moe(const MoeSpec& spec, const BuildContext& context)
      : spec_(spec),
        norm_(context.norm(MlpSpec::kNorm)),
        routed_(spec, context),
        shared_up_(context.linear({MoeSpec::kSharedGate, MoeSpec::kSharedUp})),
        shared_down_(context.linear({MoeSpec::kSharedDown})),
        shared_output_gate_(context.linear({MoeSpec::kSharedOutputGate})),
        residual_(context, MlpSpec::kOutputNorm) {}

  Value forward(const Value& x, const ForwardContext& /*context*/,
                const Mode& mode) const override {
    const Value input = norm_(x, mode);
    const Value rest = plus_shared_expert(input, residual_.fused(x), mode);
    return residual_(x, routed_(input, input, rest, mode), mode);
  }

 private:
  /// `sum` may be absent.
  Value plus_shared_expert(const Value& input, const Value& sum, const Mode& mode) const {
    if (!spec_.shared) return sum;
    const Value hidden = shared_up_(
        input, mode, {.activation = spec_.shared->activation, .gated = spec_.shared->gated});
    if (!spec_.shared_output_gate) return shared_down_(hidden, mode, {.residual = sum});
    // The gate is the routing weight of a mixture with one expert.
    const Value weight = shared_output_gate_(input, mode, {.activation = Activation::sigmoid});
    return ops::moe_combine(mode.tape, shared_down_(hidden, mode, {}), weight, sum);
  }

  MoeSpec spec_;
  Normalization norm_;
  RoutedExperts routed_;
  Linear shared_up_;
  Linear shared_down_;
  Linear shared_output_gate_;
  Residual residual_;
};

}  // namespace

void MoeSpec::list_routed_experts(ModuleList& list) const {
  const int hidden = list.decoder.hidden_size;
  ModuleSpec& router = list.replicated(kRouter, experts, hidden, router_bias);
  (router_is_linear ? router.is_sensitive : router.is_router) = true;
  if (selection_bias) list.raw(kSelectionBias, experts).is_buffer = true;
  if (expert_scales) list.raw(kExpertScales, experts);
  if (latent_size != 0) list.replicated(kLatentDown, latent_size, hidden, latent_bias);
  for (int index = 0; index < experts; ++index) {
    const size_t first = list.modules.size();
    if (clamped_swiglu) {
      const Partition pairs{.size = 2L * expert.width, .channel_size = 2};
      list.column_parallel({{kExpertGateUp, pairs}}, expert.bias, latent_size);
      list.row_parallel(kExpertDown, {expert.width}, expert.bias, latent_size);
    } else {
      expert.list_projections(list, kExpertGate, kExpertUp, kExpertDown, latent_size);
    }
    for (ModuleSpec& module : std::span(list.modules).subspan(first)) {
      module.id.expert = index;
      module.experts = experts;
      module.top_k = routing.top_k;
    }
  }
  if (latent_size != 0) list.replicated(kLatentUp, hidden, latent_size, latent_bias);
}

void MoeSpec::list_modules(ModuleList& list) const {
  list.norm(MlpSpec::kNorm, list.decoder.hidden_size);
  if (shared) shared->list_projections(list, kSharedGate, kSharedUp, kSharedDown);
  if (shared_output_gate)
    list.replicated(kSharedOutputGate, 1, list.decoder.hidden_size, false).is_sensitive = true;
  list_routed_experts(list);
  list.output_norm(MlpSpec::kOutputNorm);
}

BlockCost MoeSpec::cost(const DecoderSpec& decoder) const {
  const std::int64_t hidden = decoder.hidden_size;
  const std::int64_t top_k = routing.top_k;
  const std::int64_t inner = expert.width;
  const std::int64_t outer = latent_size != 0 ? latent_size : hidden;
  const std::int64_t gate_up = (expert.gated ? 2 : 1) * inner;
  // On a CPU the experts in progress keep copies of their rows, which are up to a quarter of all.
  const std::int64_t gathered = (gate_up + 2 * outer) / 4;
  // The router saves its input, and its logits in float32. The backward pass holds the experts'
  // outputs and their gradient, and fragmentation wastes about as much as one of the two.
  BlockCost total{
      .widest = top_k * std::max(inner + outer, (gate_up + inner) / 2),
      .saved = top_k * (gate_up + inner + outer) + outer + hidden + 2L * experts,
      .backward_peak = top_k * (std::max(2 * gate_up + inner, 3 * outer + inner) + gathered) +
                       gate_up + 2 * outer,
      .projections = 1,
      .projection_outputs = hidden,
      .unfused_inputs = hidden};
  if (latent_size != 0) total += {.saved = hidden + outer, .projections = 2};
  if (shared) {
    total += shared->cost(decoder);
    total.saved += (shared_output_gate ? 3 : 1) * hidden;
  }
  return total;
}

void MoeSpec::shard(int rank, int ranks) {
  expert.shard(rank, ranks);
  if (shared) shared->shard(rank, ranks);
}

std::unique_ptr<Block> MoeSpec::build(const BuildContext& context) const {
  return std::make_unique<Moe>(*this, context);
}

}  // namespace kbit
