#include "nn/blocks/mla.h"

#include <array>
#include <vector>

#include "nn/absorbed_projection.h"
#include "nn/block.h"
#include "nn/column_list.h"

namespace kbit {
namespace {

Partition mla_partition(const MlaSpec& spec, int head_size) {
  return {.size = std::int64_t{spec.heads} * head_size, .heads = spec.heads, .groups = spec.heads};
}

/// The columns that turn (queries, kv_up's result, kr for each head) into a row of the expanded
/// shape. The rotated part of a head comes first there, because that is where RoPE applies.
ColumnList expanded_columns(const MlaSpec& spec) {
  const int size = spec.expanded_shape().head_dim;
  const int kv_size = spec.nope_dim + spec.value_dim;
  const auto kv_of = [&](int head) { return spec.heads * spec.query_dim() + head * kv_size; };
  ColumnList columns;
  const auto add_head = [&](int rope, int nope) {
    columns.add({rope, spec.rope_dim})
        .add({nope, spec.nope_dim})
        .add_zeros(size - spec.query_dim());
  };
  for (int head = 0; head < spec.heads; ++head)
    add_head(head * spec.query_dim() + spec.nope_dim, head * spec.query_dim());
  for (int head = 0; head < spec.heads; ++head)
    add_head(kv_of(spec.heads) + head * spec.rope_dim, kv_of(head));
  for (int head = 0; head < spec.heads; ++head)
    columns.add({kv_of(head) + spec.nope_dim, spec.value_dim}).add_zeros(size - spec.value_dim);
  return columns;
}

class Mla final : public Block {
 public:
  using Spec = MlaSpec;

  Mla(const Spec& spec, const BuildContext& context)
      : spec_(spec),
        state_(context.state),
        rope_style_(context.decoder.ropes[spec.rope].style),
        params_{.scale = spec.scale},
        expanded_columns_(expanded_columns(spec).upload(context.backend())),
        norm_(context.norm(Spec::kNorm)),
        down_(context.linear({Spec::kQueryDown, Spec::kKvDown, Spec::kQuery})),
        query_norm_(context.norm(Spec::kQueryNorm)),
        query_up_(context.linear({Spec::kQueryUp})),
        kv_norm_(context.norm(Spec::kKvNorm)),
        kv_up_(context.linear({Spec::kKvUp})),
        absorbed_(context.parameters, {Spec::kKvUp, context.layer}),
        output_(context.linear({Spec::kOutput})),
        residual_(context, Spec::kOutputNorm) {}

  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const override {
    const Value attended =
        context.cache.holds_whole_sequences()
            ? attend_expanded(expanded_qkv(project(x, mode), mode), context, mode)
            : attend_compressed(project(x, mode), context, mode);
    return residual_(x, output_(attended, mode, {.residual = residual_.fused(x)}), mode);
  }

 private:
  /// (qn, qr) for each head, l before its norm, and kr. Nothing is rotated yet.
  struct Latents {
    Value queries;
    Value kv;
    Value rope_key;
  };

  Latents project(const Value& x, const Mode& mode) const {
    const Value down = down_(x, mode, {.norm = &norm_});
    const auto part = [&](std::int64_t first, std::int64_t count) {
      return ops::slice_columns(mode.tape, down, first, count);
    };
    const int rope_key = spec_.query_rank + spec_.kv_rank;
    return {spec_.query_rank != 0
                ? query_up_(part(0, spec_.query_rank), mode, {.norm = &query_norm_})
                : part(rope_key + spec_.rope_dim, std::int64_t{spec_.heads} * spec_.query_dim()),
            part(spec_.query_rank, spec_.kv_rank), part(rope_key, spec_.rope_dim)};
  }

  /// Some columns of each head of `x`.
  Value part_of_heads(Tape& tape, const Value& x, int first, int count) const {
    const Value heads = ops::reshape(tape, x, x.data.cols() / spec_.heads);
    return ops::reshape(tape, ops::slice_columns(tape, heads, first, count),
                        std::int64_t{spec_.heads} * count);
  }

  Value expanded_qkv(const Latents& latents, const Mode& mode) const {
    std::vector<Value> parts{latents.queries, kv_up_(latents.kv, mode, {.norm = &kv_norm_})};
    parts.insert(parts.end(), spec_.heads, latents.rope_key);
    const Value joined = ops::concat_columns(mode.tape, parts);
    parts.clear();
    return ops::gather_columns(mode.tape, joined, expanded_columns_);
  }

  Value attend_expanded(Value qkv, const ForwardContext& context, const Mode& mode) const {
    const AttentionShape shape = spec_.expanded_shape();
    ops::apply_rope(mode.tape, qkv, shape, context.rope_tables[spec_.rope], rope_style_);
    Value y = ops::attention(mode.tape, qkv, context.cache.layer(state_),
                             context.cache.layout(state_, context.batch), params_,
                             context.batch.unshared);
    if (shape.head_dim == spec_.value_dim) return y;
    return part_of_heads(mode.tape, y, 0, spec_.value_dim);
  }

  /// `x` has only such heads as RoPE rotates whole.
  Value rotated(Value x, const ForwardContext& context, const Mode& mode) const {
    const AttentionShape shape{static_cast<int>(x.data.cols() / spec_.rope_dim), 0, spec_.rope_dim};
    ops::apply_rope(mode.tape, x, shape, context.rope_tables[spec_.rope], rope_style_);
    return x;
  }

  Tensor absorbed_queries(const Value& queries, const ForwardContext& context,
                          const Mode& mode) const {
    Tape& tape = mode.tape;
    const Value rope_part = part_of_heads(tape, queries, spec_.nope_dim, spec_.rope_dim);
    const Value latent_part =
        absorbed_.to_latent(part_of_heads(tape, queries, 0, spec_.nope_dim), mode);
    const std::array parts{ops::reshape(tape, latent_part, spec_.kv_rank),
                           ops::reshape(tape, rotated(rope_part, context, mode), spec_.rope_dim)};
    return ops::concat_columns(tape, parts)
        .data.reshaped(queries.data.rows(), spec_.compressed_shape().query_width());
  }

  Value attend_compressed(const Latents& latents, const ForwardContext& context,
                          const Mode& mode) const {
    Backend& backend = latents.kv.data.backend();
    KvCache& cache = context.cache.layer(state_);
    const BatchLayout layout = context.cache.layout(state_, context.batch);
    const std::array key{kv_norm_(latents.kv, mode), rotated(latents.rope_key, context, mode)};
    backend.store_kv(ops::concat_columns(mode.tape, key).data, cache, layout);
    const Value y{
        backend.attend(absorbed_queries(latents.queries, context, mode), cache, layout, params_)};
    return absorbed_.from_latent(y, mode);
  }

  Spec spec_;
  int state_;
  RopeStyle rope_style_;
  AttentionParams params_;
  Tensor expanded_columns_;
  Normalization norm_;
  Linear down_;
  Normalization query_norm_;
  Linear query_up_;
  Normalization kv_norm_;
  Linear kv_up_;
  AbsorbedProjection absorbed_;
  Linear output_;
  Residual residual_;
};

}  // namespace

void MlaSpec::list_modules(ModuleList& list) const {
  const Partition queries = mla_partition(*this, query_dim());
  const Partition cached{kv_rank + rope_dim};
  list.norm(kNorm, list.decoder.hidden_size);
  if (query_rank != 0) {
    list.replicated_group({{kQueryDown, {query_rank}}, {kKvDown, cached}}, bias);
    list.norm(kQueryNorm, query_rank);
    list.column_parallel({{kQueryUp, queries}}, false, query_rank);
  } else {
    ModuleSpec& kv_down = list.column_parallel({{kKvDown, cached}, {kQuery, queries}}, false)[0];
    kv_down.sharding = {};
    kv_down.has_bias = bias;
  }
  list.norm(kKvNorm, kv_rank);
  const Partition kv = mla_partition(*this, nope_dim + value_dim);
  list.column_parallel({{kKvUp, kv}}, false, kv_rank)[0].absorbed_key_dim = nope_dim;
  list.row_parallel(kOutput, mla_partition(*this, value_dim), bias);
  list.output_norm(kOutputNorm);
}

BlockCost MlaSpec::cost(const DecoderSpec& decoder) const {
  const std::int64_t hidden = decoder.hidden_size;
  const std::int64_t queries = mla_partition(*this, query_dim()).size;
  const std::int64_t kv = mla_partition(*this, nope_dim + value_dim).size;
  const std::int64_t latents = query_rank + kv_rank;
  const std::int64_t qkv = expanded_shape().qkv_width();
  const std::int64_t results = expanded_shape().output_width();
  // Either form has the queries and two large results at its peak.
  const std::int64_t expanded = queries + kv + std::int64_t{heads} * rope_dim;
  return {.widest = queries / 2 + std::max({expanded, qkv, compressed_shape().query_width()}),
          .saved = 2 * latents + qkv + mla_partition(*this, value_dim).size,
          .backward_peak = 2 * qkv + 3 * results,
          .shared_prefix_workspace = 2 * qkv + results,
          .thread_workspace = attention_thread_workspace(expanded_shape().head_dim),
          .projections = query_rank != 0 ? 5 : 4,
          .projection_outputs = latents + rope_dim + queries + kv + hidden,
          .unfused_inputs = hidden,
          .work_per_context_token = 2 * results};
}

void MlaSpec::shard(int rank, int ranks) {
  heads = static_cast<int>(mla_partition(*this, 1).range(rank, ranks).count);
}

std::unique_ptr<Block> MlaSpec::build(const BuildContext& context) const {
  return std::make_unique<Mla>(*this, context);
}

}  // namespace kbit
