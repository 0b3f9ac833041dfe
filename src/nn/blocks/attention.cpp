#include "nn/blocks/attention.h"

#include <span>
#include <utility>
#include <vector>

#include "nn/block.h"

namespace kbit {
namespace {

Partition query_partition(const AttentionShape& shape) {
  return {.size = shape.query_width(), .heads = shape.heads, .groups = shape.kv_heads};
}

Partition kv_partition(const AttentionShape& shape) {
  return {.size = shape.kv_width(), .heads = shape.kv_heads, .groups = shape.kv_heads};
}

class Attention final : public Block {
 public:
  using Spec = AttentionSpec;

  Attention(const Spec& spec, const BuildContext& context)
      : spec_(spec),
        state_(context.state),
        rope_style_(spec.rope ? context.decoder.ropes[*spec.rope].style : RopeStyle::neox),
        params_{.scale = spec.scale, .softcap = spec.softcap, .window = spec.window},
        norm_(context.norm(Spec::kNorm)),
        qkv_(context.linear({Spec::kQuery, Spec::kKey, Spec::kValue})),
        query_norm_(context.norm(Spec::kQueryNorm)),
        key_norm_(context.norm(Spec::kKeyNorm)),
        output_(context.linear({Spec::kOutput})),
        residual_(context, Spec::kOutputNorm) {
    if (!spec.alibi) return;
    const std::vector<float> slopes =
        alibi_slopes(spec.heads_before + spec.shape.heads + spec.heads_after);
    params_.slopes = norm_.frozen().weight.backend().upload(
        std::span(slopes).subspan(spec.heads_before, spec.shape.heads));
  }

  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const override {
    Value qkv = qkv_(x, mode, {.norm = &norm_});
    if (spec_.qk_norm) qkv = with_qk_norm(std::move(qkv), mode);
    if (spec_.rope)
      ops::apply_rope(mode.tape, qkv, spec_.shape, context.rope_tables[*spec_.rope], rope_style_);
    const Value attended = ops::attention(mode.tape, qkv, context.cache.layer(state_),
                                          context.cache.layout(state_, context.batch), params_);
    return residual_(x, output_(attended, mode, {.residual = residual_.fused(x)}), mode);
  }

 private:
  Value with_qk_norm(Value qkv, const Mode& mode) const {
    const AttentionShape& shape = spec_.shape;
    if (!query_norm_.is_adapted(mode) && !key_norm_.is_adapted(mode)) {
      ops::qk_norm(mode.tape, qkv, shape, query_norm_.frozen(), key_norm_.frozen());
      return qkv;
    }
    if (!mode.segments.empty()) {
      return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
        return with_qk_norm(rows_of(qkv, segment), own);
      });
    }
    // The kernel takes only frozen weights, so an adapter's weights are applied after it.
    const Norm unweighted = query_norm_.unweighted();
    ops::qk_norm(mode.tape, qkv, shape, unweighted, unweighted);
    std::vector<Value> weights(shape.heads, query_norm_.weight(mode));
    weights.insert(weights.end(), shape.kv_heads, key_norm_.weight(mode));
    weights.insert(weights.end(), shape.kv_heads, Value{unweighted.weight});
    return ops::scale_columns(mode.tape, qkv, ops::concat_columns(mode.tape, weights));
  }

  Spec spec_;
  int state_;
  RopeStyle rope_style_;
  AttentionParams params_;
  Normalization norm_;
  Linear qkv_;
  Normalization query_norm_;
  Normalization key_norm_;
  Linear output_;
  Residual residual_;
};

}  // namespace

void AttentionSpec::list_modules(ModuleList& list) const {
  const Partition queries = query_partition(shape);
  const Partition kv = kv_partition(shape);
  list.norm(kNorm, list.decoder.hidden_size);
  const auto qkv = list.column_parallel({{kQuery, queries}, {kKey, kv}, {kValue, kv}}, qkv_bias);
  qkv[0].is_default_lora_target = qkv[2].is_default_lora_target = true;
  if (qk_norm) {
    list.norm(kQueryNorm, shape.head_dim);
    list.norm(kKeyNorm, shape.head_dim);
  }
  list.row_parallel(kOutput, queries, output_bias);
  list.output_norm(kOutputNorm);
}

BlockCost AttentionSpec::cost(const DecoderSpec& decoder) const {
  const std::int64_t hidden = decoder.hidden_size;
  const std::int64_t qkv = shape.qkv_width();
  const std::int64_t queries = shape.query_width();
  return {.widest = qkv,
          .saved = (qk_norm ? 2 : 1) * qkv + queries,
          .backward_peak = 2 * qkv + 3 * queries,
          .projections = 4,
          .projection_outputs = qkv + hidden,
          .unfused_inputs = 2 * hidden,
          .work_per_context_token = 2 * queries};
}

void AttentionSpec::shard(int rank, int ranks) {
  const Range queries = query_partition(shape).range(rank, ranks);
  const Range kv = kv_partition(shape).range(rank, ranks);
  heads_before = static_cast<int>(queries.first / shape.head_dim);
  heads_after = shape.heads - static_cast<int>(queries.end() / shape.head_dim);
  shape.heads = static_cast<int>(queries.count / shape.head_dim);
  shape.kv_heads = static_cast<int>(kv.count / shape.head_dim);
}

std::unique_ptr<Block> AttentionSpec::build(const BuildContext& context) const {
  return std::make_unique<Attention>(*this, context);
}

}  // namespace kbit
