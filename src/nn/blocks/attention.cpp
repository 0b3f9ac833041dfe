#include "nn/blocks/attention.h"

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "nn/block.h"
#include "nn/column_list.h"

namespace kbit {
namespace {

/// An axis with `per_head` values for each query head.
Partition head_partition(const AttentionShape& shape, std::int64_t per_head) {
  return {.size = shape.heads * per_head, .heads = shape.heads, .groups = shape.kv_heads};
}

Partition query_partition(const AttentionShape& shape) {
  return head_partition(shape, shape.head_dim);
}

Partition kv_partition(const AttentionShape& shape) {
  return {.size = shape.kv_width(), .heads = shape.kv_heads, .groups = shape.kv_heads};
}

std::int64_t gates_per_head(const AttentionSpec& spec) {
  if (spec.gate == OutputGate::none) return 0;
  return spec.gate == OutputGate::per_head ? 1 : spec.shape.head_dim;
}

bool has_gate_projection(const AttentionSpec& spec) {
  return spec.gate == OutputGate::per_channel || spec.gate == OutputGate::per_head;
}

/// How many of the key and value projections the block has.
int kv_projections(const AttentionSpec& spec) {
  if (spec.kv_source) return 0;
  return spec.value_from_key ? 1 : 2;
}

/// The heads that the block computes itself.
AttentionShape computed_shape(const AttentionSpec& spec) {
  return spec.kv_source ? spec.shape.queries_only() : spec.shape;
}

/// For OutputGate::in_query: the projections' columns that hold the queries (`half` 0) or the gates
/// (`half` 1), followed by the `rest` columns that come after the last head.
Tensor interleaved_columns(Backend& backend, const AttentionShape& shape, int half,
                           std::int64_t rest) {
  const std::int64_t size = shape.head_dim;
  return ColumnList()
      .add_strided({half * size, size}, shape.heads, 2 * size)
      .add({2 * size * shape.heads, rest})
      .upload(backend);
}

/// The norms of the queries, the keys and the values.
class QkvNorms {
 public:
  QkvNorms(const AttentionSpec& spec, const BuildContext& context)
      : kind_(spec.qk_norm),
        normalizes_values_(spec.value_norm && !spec.kv_source),
        shape_(computed_shape(spec)),
        queries_(context.norm(AttentionSpec::kQueryNorm)),
        keys_(context.norm(AttentionSpec::kKeyNorm)) {
    if (kind_ == QkNorm::weightless || normalizes_values_)
      weightless_ = context.weightless_norm(shape_.head_dim).frozen();
    if (kind_ != QkNorm::all_heads) return;
    all_queries_ = context.sharded_norm(AttentionSpec::kQueryNorm);
    all_keys_ = context.sharded_norm(AttentionSpec::kKeyNorm);
  }

  /// May overwrite `qkv`.
  Value operator()(Value qkv, const Mode& mode) const {
    if (kind_ == QkNorm::per_head) qkv = per_head(std::move(qkv), mode);
    if (kind_ == QkNorm::weightless) ops::qk_norm(mode.tape, qkv, shape_, weightless_, weightless_);
    if (kind_ == QkNorm::all_heads) qkv = across_heads(qkv, mode);
    if (normalizes_values_) ops::value_norm(mode.tape, qkv, shape_, weightless_);
    return qkv;
  }

 private:
  Value per_head(Value qkv, const Mode& mode) const {
    if (!queries_.is_adapted(mode) && !keys_.is_adapted(mode)) {
      ops::qk_norm(mode.tape, qkv, shape_, queries_.frozen(), keys_.frozen());
      return qkv;
    }
    if (!mode.segments.empty()) {
      return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
        return per_head(rows_of(qkv, segment), own);
      });
    }
    // The kernel takes only frozen weights, so an adapter's weights are applied after it.
    const Norm unweighted = queries_.unweighted();
    ops::qk_norm(mode.tape, qkv, shape_, unweighted, unweighted);
    std::vector<Value> weights(shape_.heads, queries_.weight(mode));
    weights.insert(weights.end(), shape_.kv_heads, keys_.weight(mode));
    weights.insert(weights.end(), shape_.kv_heads, Value{unweighted.weight});
    return ops::scale_columns(mode.tape, qkv, ops::concat_columns(mode.tape, weights));
  }

  Value across_heads(const Value& qkv, const Mode& mode) const {
    const std::int64_t queries = shape_.query_width();
    const std::int64_t kv = shape_.kv_width();
    const std::array parts{(*all_queries_)(ops::slice_columns(mode.tape, qkv, 0, queries), mode),
                           (*all_keys_)(ops::slice_columns(mode.tape, qkv, queries, kv), mode),
                           ops::slice_columns(mode.tape, qkv, queries + kv, kv)};
    return ops::concat_columns(mode.tape, parts);
  }

  QkNorm kind_;
  bool normalizes_values_;
  AttentionShape shape_;
  Normalization queries_;
  Normalization keys_;
  Norm weightless_;
  std::optional<ShardedNorm> all_queries_;
  std::optional<ShardedNorm> all_keys_;
};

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
        gate_(context.linear({Spec::kGate})),
        qkv_norms_(spec, context),
        output_(context.linear({Spec::kOutput})),
        residual_(context, Spec::kOutputNorm) {
    if (spec.sinks) params_.sinks = context.raw(Spec::kSinks);
    if (spec.gate == OutputGate::in_query) {
      const std::int64_t kv = kv_projections(spec) * spec.shape.kv_width();
      qkv_columns_ = interleaved_columns(context.backend(), spec.shape, 0, kv);
      gate_columns_ = interleaved_columns(context.backend(), spec.shape, 1, 0);
    }
    if (!spec.alibi) return;
    const std::vector<float> slopes =
        alibi_slopes(spec.heads_before + spec.shape.heads + spec.heads_after);
    params_.slopes =
        context.backend().upload(std::span(slopes).subspan(spec.heads_before, spec.shape.heads));
  }

  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const override {
    auto [qkv, gates] = project(x, mode);
    qkv = qkv_norms_(std::move(qkv), mode);
    Value attended = attend(qkv, context, mode.tape);
    if (gates) attended = ops::gate(mode.tape, attended, gates, Activation::sigmoid);
    return residual_(x, output_(attended, mode, {.residual = residual_.fused(x)}), mode);
  }

 private:
  /// Gives the queries, keys and values side by side, and the output gate's logits if it has one.
  std::pair<Value, Value> project(const Value& x, const Mode& mode) const {
    Value qkv = qkv_(x, mode, {.norm = &norm_});
    Value gates;
    if (spec_.gate == OutputGate::in_query) {
      gates = ops::gather_columns(mode.tape, qkv, gate_columns_);
      qkv = ops::gather_columns(mode.tape, qkv, qkv_columns_);
    } else if (has_gate_projection(spec_)) {
      gates = gate_(x, mode, {.norm = &norm_});
    }
    if (kv_projections(spec_) == 1) {
      const Value keys =
          ops::slice_columns(mode.tape, qkv, spec_.shape.query_width(), spec_.shape.kv_width());
      qkv = ops::concat_columns(mode.tape, std::array{qkv, keys});
    }
    return {std::move(qkv), std::move(gates)};
  }

  /// Applies RoPE, which may overwrite `qkv`, and then attention.
  Value attend(Value& qkv, const ForwardContext& context, Tape& tape) const {
    Backend& backend = qkv.data.backend();
    if (spec_.rope) {
      Tensor table = context.rope_tables[*spec_.rope];
      if (context.has_only_outputs(qkv)) table = backend.gather_rows(table, context.batch.outputs);
      if (!spec_.kv_source && !context.cache.holds_whole_sequences()) {
        KvCache& cache = context.cache.layer(state_);
        const BatchLayout layout = context.cache.layout(state_, context.batch);
        backend.rope_and_store_kv(qkv.data, table, rope_style_, cache, layout);
        return {backend.attend(qkv.data, cache, layout, params_)};
      }
      ops::apply_rope(tape, qkv, computed_shape(spec_), table, rope_style_);
    }
    return spec_.kv_source ? attend_to_shared(qkv, context, tape)
                           : attend_to_own(qkv, context, tape);
  }

  Value attend_to_own(const Value& qkv, const ForwardContext& context, Tape& tape) const {
    if (spec_.kv_side_value && context.cache.holds_whole_sequences()) {
      context.side_values[*spec_.kv_side_value] =
          ops::slice_columns(tape, qkv, spec_.shape.query_width(), spec_.shape.cached_width());
    }
    return ops::attention(tape, qkv, context.cache.layer(state_),
                          context.cache.layout(state_, context.batch), params_,
                          context.batch.unshared);
  }

  Value attend_to_shared(const Value& queries, const ForwardContext& context, Tape& tape) const {
    const Batch& batch = context.batch;
    const bool has_only_outputs = context.has_only_outputs(queries);
    KvCache& cache = context.cache.layer(state_);
    if (!context.cache.holds_whole_sequences()) {
      const Batch& rows = has_only_outputs ? *context.output_batch : batch;
      return {queries.data.backend().attend(queries.data, cache, context.cache.layout(state_, rows),
                                            params_)};
    }
    // Other layers have overwritten this cache since the source wrote it. The backward pass takes
    // whole sequences, so zeros stand in for the queries of dropped rows.
    const std::array parts{has_only_outputs
                               ? ops::scatter_rows(tape, queries, batch.outputs, batch.ids.rows())
                               : queries,
                           context.side_values[*spec_.kv_side_value]};
    const Value attended =
        ops::attention(tape, ops::concat_columns(tape, parts), cache,
                       context.cache.layout(state_, batch), params_, batch.unshared);
    return has_only_outputs ? ops::gather_rows(tape, attended, batch.outputs) : attended;
  }

  Spec spec_;
  int state_;
  RopeStyle rope_style_;
  AttentionParams params_;
  Normalization norm_;
  Linear qkv_;
  Linear gate_;
  /// These two are absent unless the gate is OutputGate::in_query.
  Tensor qkv_columns_;
  Tensor gate_columns_;
  QkvNorms qkv_norms_;
  Linear output_;
  Residual residual_;
};

void list_qkv(const AttentionSpec& spec, ModuleList& list) {
  using Spec = AttentionSpec;
  const std::int64_t rows = (spec.gate == OutputGate::in_query ? 2 : 1) * spec.shape.head_dim;
  const ModuleList::Projection query{Spec::kQuery, head_partition(spec.shape, rows)};
  const ModuleList::Projection key{Spec::kKey, kv_partition(spec.shape)};
  const ModuleList::Projection value{Spec::kValue, kv_partition(spec.shape)};
  const size_t first = list.modules.size();
  if (kv_projections(spec) == 0) list.column_parallel({query}, spec.qkv_bias);
  if (kv_projections(spec) == 1) list.column_parallel({query, key}, spec.qkv_bias);
  if (kv_projections(spec) == 2) list.column_parallel({query, key, value}, spec.qkv_bias);
  for (ModuleSpec& module : std::span(list.modules).subspan(first))
    module.is_default_lora_target = module.id.name != Spec::kKey;
}

}  // namespace

void AttentionSpec::list_modules(ModuleList& list) const {
  list.norm(kNorm, list.decoder.hidden_size);
  list_qkv(*this, list);
  if (has_gate_projection(*this)) {
    list.column_parallel({{kGate, head_partition(shape, gates_per_head(*this))}}, false)[0]
        .is_sensitive = gate == OutputGate::per_head;
  }
  if (qk_norm == QkNorm::per_head) {
    list.norm(kQueryNorm, shape.head_dim);
    if (!kv_source) list.norm(kKeyNorm, shape.head_dim);
  } else if (qk_norm == QkNorm::all_heads) {
    KBIT_CHECK(!kv_source);
    list.sharded_norm(kQueryNorm, query_partition(shape));
    list.sharded_norm(kKeyNorm, kv_partition(shape));
  }
  if (sinks) list.sharded_raw(kSinks, head_partition(shape, 1));
  list.row_parallel(kOutput, query_partition(shape), output_bias);
  list.output_norm(kOutputNorm);
}

StateSpec AttentionSpec::state() const {
  if (kv_source) return SharedKv{*kv_source};
  return PagedKv{shape, window};
}

BlockCost AttentionSpec::cost(const DecoderSpec& decoder) const {
  const std::int64_t hidden = decoder.hidden_size;
  const std::int64_t qkv = shape.qkv_width();
  const std::int64_t queries = shape.query_width();
  const std::int64_t gates = shape.heads * gates_per_head(*this);
  const std::int64_t gate_projections = has_gate_projection(*this) ? 1 : 0;
  const AttentionShape computed = computed_shape(*this);
  // The norms save their inputs, and so does the gate.
  const std::int64_t norm_inputs =
      (qk_norm != QkNorm::none ? computed.qkv_width() : 0) + (value_norm ? computed.kv_width() : 0);
  const std::int64_t gate_inputs = (gates != 0 ? queries + gates : 0) + gate_projections * hidden;
  const std::int64_t input_projections = 1 + kv_projections(*this) + gate_projections;
  // A norm across heads takes the projections apart, and then concatenates them again.
  const std::int64_t copies = qk_norm == QkNorm::all_heads ? 2 : 1;
  return {.widest = copies * qkv + gates,
          .saved = qkv + queries + norm_inputs + gate_inputs,
          .backward_peak = 2 * qkv + 3 * (queries + gates),
          .shared_prefix_workspace = 2 * qkv + queries,
          .thread_workspace = attention_thread_workspace(shape.head_dim),
          .side_values = kv_side_value ? computed.cached_width() : 0,
          .projections = input_projections + 1,
          .projection_outputs = queries + kv_projections(*this) * shape.kv_width() + gates + hidden,
          .unfused_inputs = (input_projections - 1) * hidden,
          .work_per_context_token = 2 * queries};
}

void AttentionSpec::shard(int rank, int ranks) {
  const Range heads = head_partition(shape, 1).range(rank, ranks);
  const Range kv = kv_partition(shape).range(rank, ranks);
  heads_before = static_cast<int>(heads.first);
  heads_after = shape.heads - static_cast<int>(heads.end());
  shape.heads = static_cast<int>(heads.count);
  shape.kv_heads = static_cast<int>(kv.count / shape.head_dim);
}

std::unique_ptr<Block> AttentionSpec::build(const BuildContext& context) const {
  return std::make_unique<Attention>(*this, context);
}

}  // namespace kbit
