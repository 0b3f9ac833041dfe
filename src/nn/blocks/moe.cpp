#include "nn/blocks/moe.h"

#include <algorithm>
#include <span>
#include <vector>

#include "nn/block.h"

namespace kbit {
namespace {

class Moe final : public Block {
 public:
  Moe(const MoeSpec& spec, const BuildContext& context);
  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const override;

 private:
  // Both give a row for every entry of `experts`. Only the second has a backward pass and takes
  // adapters.
  Value grouped(const Tensor& x, const Tensor& experts) const;
  Value one_by_one(const Value& x, const Tensor& experts, const Mode& mode) const;

  MoeSpec spec_;
  Normalization norm_;
  Linear router_;
  std::vector<Linear> up_;
  std::vector<Linear> down_;
  std::vector<std::vector<Weights>> up_groups_;
  std::vector<std::vector<Weights>> down_groups_;
  /// False if the experts are sharded and only some are int8, whose inputs get extra columns from
  /// ops::with_shared_int8_scale.
  bool take_same_input_ = true;
  Residual residual_;
};

Moe::Moe(const MoeSpec& spec, const BuildContext& context)
    : spec_(spec),
      norm_(context.norm(MlpSpec::kNorm)),
      router_(context.linear({MoeSpec::kRouter})),
      residual_(context, MlpSpec::kOutputNorm) {
  for (int expert = 0; expert < spec.experts; ++expert) {
    up_.push_back(context.linear({MoeSpec::kExpertGate, MoeSpec::kExpertUp}, expert));
    down_.push_back(context.linear({MoeSpec::kExpertDown}, expert));
    up_groups_.push_back(up_.back().frozen());
    down_groups_.push_back(down_.back().frozen());
    take_same_input_ = take_same_input_ &&
                       down_groups_.back()[0].matrix->cols() == down_groups_[0][0].matrix->cols();
  }
}

Value Moe::forward(const Value& x, const ForwardContext& context, const Mode& mode) const {
  const auto is_adapted = [&](const Linear& linear) { return linear.is_adapted(mode); };
  const bool has_adapter =
      (mode.adapter != nullptr || !mode.segments.empty()) &&
      (std::ranges::any_of(up_, is_adapted) || std::ranges::any_of(down_, is_adapted));
  if (has_adapter && !mode.segments.empty()) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return forward(rows_of(x, segment), context, own);
    });
  }
  const Value input = norm_(x, mode);
  const auto [experts, weights] =
      ops::moe_route(mode.tape, router_(input, mode, {}), spec_.top_k, spec_.renormalize);
  const bool is_plain =
      !mode.tape.needs_grad(input) && !has_adapter && take_same_input_ && mode.observer == nullptr;
  if (x.data.rows() == 0 && !take_same_input_) return x;
  const Value outputs = is_plain || x.data.rows() == 0 ? grouped(input.data, experts)
                                                       : one_by_one(input, experts, mode);
  return residual_(x, ops::moe_combine(mode.tape, outputs, weights, residual_.fused(x)), mode);
}

Value Moe::grouped(const Tensor& x, const Tensor& experts) const {
  const MlpSpec& mlp = spec_.expert;
  const Tensor hidden = x.backend().grouped_linear(
      x, experts, up_groups_, {.activation = mlp.activation, .gated = mlp.gated});
  Tape off;
  const Tensor input = down_[0].input_for_frozen(off, {hidden}).data;
  return {x.backend().grouped_linear(input, experts, down_groups_, {})};
}

Value Moe::one_by_one(const Value& x, const Tensor& experts, const Mode& mode) const {
  Backend& backend = experts.backend();
  const std::vector<std::int32_t> choices = backend.download<std::int32_t>(experts);
  std::vector<std::vector<std::int32_t>> entries(up_.size());
  for (int entry = 0; entry < std::ssize(choices); ++entry)
    entries[choices[entry]].push_back(entry);

  const MlpSpec& mlp = spec_.expert;
  std::vector<Value> outputs;
  // For each entry, the index of its row among the outputs.
  std::vector<std::int32_t> places(choices.size());
  int place = 0;
  for (size_t expert = 0; expert < entries.size(); ++expert) {
    if (entries[expert].empty()) continue;
    std::vector<std::int32_t> tokens;
    for (const std::int32_t entry : entries[expert]) {
      tokens.push_back(entry / spec_.top_k);
      places[entry] = place++;
    }
    const Value rows = ops::gather_rows(mode.tape, x, backend.upload(tokens));
    const Value hidden =
        up_[expert](rows, mode, {.activation = mlp.activation, .gated = mlp.gated});
    outputs.push_back(down_[expert](hidden, mode, {}));
  }
  return ops::gather_rows(mode.tape, ops::concat_rows(mode.tape, outputs), backend.upload(places));
}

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
