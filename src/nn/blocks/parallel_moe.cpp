#include "nn/blocks/parallel_moe.h"

#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "nn/block.h"
#include "nn/routed_experts.h"

namespace kbit {
namespace {

Norm router_norm(const BuildContext& context) {
  std::vector<float> weight =
      context.backend().download<float>(context.raw(ParallelMoeSpec::kRouterScale));
  const float scale = 1 / std::sqrt(static_cast<float>(weight.size()));
  for (float& value : weight) value *= scale;
  return {context.backend().upload(weight), context.decoder.norm.epsilon};
}

class ParallelMoe final : public Block {
 public:
  using Spec = ParallelMoeSpec;

  ParallelMoe(const Spec& spec, const BuildContext& context)
      : mlp_(spec.mlp),
        norm_(context.norm(MlpSpec::kNorm)),
        up_(context.linear({MlpSpec::kGate, MlpSpec::kUp})),
        down_(context.linear({MlpSpec::kDown})),
        mlp_output_norm_(context.norm(Spec::kMlpOutputNorm)),
        router_norm_{router_norm(context)},
        experts_norm_(context.norm(Spec::kExpertsNorm)),
        experts_(spec.moe, context),
        experts_output_norm_(context.norm(Spec::kExpertsOutputNorm)),
        output_norm_(context.norm(MlpSpec::kOutputNorm)),
        residual_scale_(context.decoder.residual_scale),
        ranks_(&context.ranks) {}

  Value forward(const Value& x, const ForwardContext& /*context*/,
                const Mode& mode) const override {
    const Value dense = dense_output(x, mode);
    const Value both = ops::scale_add(mode.tape, routed_output(x, mode), 1, dense);
    return ops::scale_add(mode.tape, output_norm_(both, mode), residual_scale_, x);
  }

 private:
  Value dense_output(const Value& x, const Mode& mode) const {
    const Value hidden =
        up_(x, mode, {.norm = &norm_, .activation = mlp_.activation, .gated = mlp_.gated});
    return mlp_output_norm_(ops::all_reduce_sum(mode.tape, down_(hidden, mode, {}), *ranks_), mode);
  }

  Value routed_output(const Value& x, const Mode& mode) const {
    const Value router_input = ops::normalize(mode.tape, x, router_norm_, nullptr);
    Value output = experts_(experts_norm_(x, mode), router_input, {}, mode);
    return experts_output_norm_(ops::all_reduce_sum(mode.tape, std::move(output), *ranks_), mode);
  }

  MlpSpec mlp_;
  Normalization norm_;
  Linear up_;
  Linear down_;
  Normalization mlp_output_norm_;
  ops::AdaptableNorm router_norm_;
  Normalization experts_norm_;
  RoutedExperts experts_;
  Normalization experts_output_norm_;
  Normalization output_norm_;
  float residual_scale_;
  Group* ranks_;
};

}  // namespace

void ParallelMoeSpec::list_modules(ModuleList& list) const {
  const int hidden = list.decoder.hidden_size;
  list.norm(MlpSpec::kNorm, hidden);
  mlp.list_projections(list, MlpSpec::kGate, MlpSpec::kUp, MlpSpec::kDown);
  list.norm(kMlpOutputNorm, hidden);
  list.raw(kRouterScale, hidden);
  list.norm(kExpertsNorm, hidden);
  moe.list_routed_experts(list);
  list.norm(kExpertsOutputNorm, hidden);
  list.output_norm(MlpSpec::kOutputNorm);
}

BlockCost ParallelMoeSpec::cost(const DecoderSpec& decoder) const {
  BlockCost total = mlp.cost(decoder);
  total += moe.cost(decoder);
  // The four further norms save their inputs, and the router saves its own.
  total.saved += 5L * decoder.hidden_size;
  // The MLP's output and the router's input stay while the experts run.
  total.widest += decoder.hidden_size;
  return total;
}

void ParallelMoeSpec::shard(int rank, int ranks) {
  mlp.shard(rank, ranks);
  moe.shard(rank, ranks);
}

std::unique_ptr<Block> ParallelMoeSpec::build(const BuildContext& context) const {
  return std::make_unique<ParallelMoe>(*this, context);
}

}  // namespace kbit
