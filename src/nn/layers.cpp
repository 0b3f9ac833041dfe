#include "nn/layers.h"

#include <algorithm>

namespace kbit {

Value Residual::fused(const Value& x) const {
  // The sum over the ranks must hold the stream once.
  return !norm_ && ranks_->rank() == 0 ? x : Value();
}

Value Residual::operator()(const Value& x, Value update, const Mode& mode) const {
  update = ops::all_reduce_sum(mode.tape, std::move(update), *ranks_);
  return norm_ ? ops::scale_add(mode.tape, norm_(update, mode), 1, x) : update;
}

Attention::Attention(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks)
    : spec_(spec.layers[layer].attention),
      layer_(layer),
      rope_style_(spec_.rope ? spec.ropes[*spec_.rope].style : RopeStyle::neox),
      params_{.scale = spec_.scale, .softcap = spec_.softcap, .window = spec_.window},
      norm_(spec, parameters, {Role::attention_norm, layer}),
      qkv_(parameters, {Role::query, Role::key, Role::value}, layer),
      query_norm_(spec, parameters, {Role::query_norm, layer}),
      key_norm_(spec, parameters, {Role::key_norm, layer}),
      output_(parameters, {Role::attention_output}, layer),
      residual_({spec, parameters, {Role::attention_output_norm, layer}}, ranks) {
  if (!spec_.alibi) return;
  const std::vector<float> slopes =
      alibi_slopes(spec_.heads_before + spec_.shape.heads + spec_.heads_after);
  params_.slopes = norm_.frozen().weight.backend().upload(
      std::span(slopes).subspan(spec_.heads_before, spec_.shape.heads));
}

Value Attention::operator()(const Value& x, const Pass& pass, const Mode& mode) const {
  Value qkv = qkv_(x, mode, {.norm = &norm_});
  if (spec_.qk_norm) qkv = with_qk_norm(std::move(qkv), mode);
  if (spec_.rope)
    ops::apply_rope(mode.tape, qkv, spec_.shape, pass.rope_tables[*spec_.rope], rope_style_);
  const Value mixed =
      ops::attention(mode.tape, qkv, pass.cache.layer(layer_), pass.batch.layout, params_);
  return residual_(x, output_(mixed, mode, {.residual = residual_.fused(x)}), mode);
}

Value Attention::with_qk_norm(Value qkv, const Mode& mode) const {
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
  const Norm unweighted = query_norm_.unweighted();
  ops::qk_norm(mode.tape, qkv, shape, unweighted, unweighted);
  std::vector<Value> weights(shape.heads, query_norm_.weight(mode));
  weights.insert(weights.end(), shape.kv_heads, key_norm_.weight(mode));
  weights.insert(weights.end(), shape.kv_heads, Value{unweighted.weight});
  return ops::scale_columns(mode.tape, qkv, ops::concat_columns(mode.tape, weights));
}

Mlp::Mlp(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks)
    : spec_(spec.layers[layer].mlp),
      norm_(spec, parameters, {Role::mlp_norm, layer}),
      up_(parameters, {Role::gate, Role::up}, layer),
      down_(parameters, {Role::down}, layer),
      residual_({spec, parameters, {Role::mlp_output_norm, layer}}, ranks) {}

Value Mlp::operator()(const Value& x, const Mode& mode) const {
  const Value hidden =
      up_(x, mode, {.norm = &norm_, .activation = spec_.activation, .gated = spec_.gated});
  return residual_(x, down_(hidden, mode, {.residual = residual_.fused(x)}), mode);
}

Experts::Experts(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks)
    : spec_(spec.layers[layer].mlp),
      norm_(spec, parameters, {Role::mlp_norm, layer}),
      router_(parameters, {Role::router}, layer),
      residual_({spec, parameters, {Role::mlp_output_norm, layer}}, ranks) {
  for (int expert = 0; expert < spec_.experts->count; ++expert) {
    up_.push_back({parameters, {Role::expert_gate, Role::expert_up}, layer, expert});
    down_.push_back({parameters, {Role::expert_down}, layer, expert});
    up_groups_.push_back(up_.back().frozen());
    down_groups_.push_back(down_.back().frozen());
    take_same_input_ = take_same_input_ &&
                       down_groups_.back()[0].matrix->cols() == down_groups_[0][0].matrix->cols();
  }
}

Value Experts::operator()(const Value& x, const Mode& mode) const {
  const auto is_adapted = [&](const Linear& linear) { return linear.is_adapted(mode); };
  const bool has_adapter =
      (mode.adapter != nullptr || !mode.segments.empty()) &&
      (std::ranges::any_of(up_, is_adapted) || std::ranges::any_of(down_, is_adapted));
  if (has_adapter && !mode.segments.empty()) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return (*this)(rows_of(x, segment), own);
    });
  }
  const Value input = norm_(x, mode);
  const auto [experts, weights] = ops::moe_route(mode.tape, router_(input, mode, {}),
                                                 spec_.experts->top_k, spec_.experts->renormalize);
  const bool is_plain =
      !mode.tape.needs_grad(input) && !has_adapter && take_same_input_ && mode.observer == nullptr;
  if (x.data.rows() == 0 && !take_same_input_) return x;
  const Value updates = is_plain || x.data.rows() == 0 ? grouped(input.data, experts)
                                                       : one_by_one(input, experts, mode);
  return residual_(x, ops::moe_combine(mode.tape, updates, weights, residual_.fused(x)), mode);
}

Value Experts::grouped(const Tensor& x, const Tensor& experts) const {
  const Tensor hidden = x.backend().grouped_linear(
      x, experts, up_groups_, {.activation = spec_.activation, .gated = spec_.gated});
  Tape off;
  const Tensor input = down_[0].input_for_frozen(off, {hidden}).data;
  return {x.backend().grouped_linear(input, experts, down_groups_, {})};
}

Value Experts::one_by_one(const Value& x, const Tensor& experts, const Mode& mode) const {
  Backend& backend = experts.backend();
  const std::vector<std::int32_t> choices = backend.download<std::int32_t>(experts);
  std::vector<std::vector<std::int32_t>> entries(up_.size());
  for (int entry = 0; entry < std::ssize(choices); ++entry)
    entries[choices[entry]].push_back(entry);

  std::vector<Value> updates;
  // Where each entry's row is among the updates.
  std::vector<std::int32_t> places(choices.size());
  int place = 0;
  for (size_t expert = 0; expert < entries.size(); ++expert) {
    if (entries[expert].empty()) continue;
    std::vector<std::int32_t> tokens;
    for (const std::int32_t entry : entries[expert]) {
      tokens.push_back(entry / spec_.experts->top_k);
      places[entry] = place++;
    }
    const Value rows = ops::gather_rows(mode.tape, x, backend.upload(tokens));
    const Value hidden =
        up_[expert](rows, mode, {.activation = spec_.activation, .gated = spec_.gated});
    updates.push_back(down_[expert](hidden, mode, {}));
  }
  return ops::gather_rows(mode.tape, ops::concat_rows(mode.tape, updates), backend.upload(places));
}

Layer::Layer(const DecoderSpec& spec, int index, const Parameters& parameters, Group& ranks)
    : attention(spec, index, parameters, ranks),
      mlp(spec.layers[index].mlp.experts ? decltype(mlp)(Experts(spec, index, parameters, ranks))
                                         : Mlp(spec, index, parameters, ranks)) {}

Value Layer::feed_forward(const Value& x, const Mode& mode) const {
  return std::visit([&](const auto& block) { return block(x, mode); }, mlp);
}

Value embed(const DecoderSpec& spec, const Parameters& parameters, const Batch& batch,
            const Mode& mode) {
  Value x = Embedding(parameters, {Role::embedding})(batch.ids, mode);
  if (spec.embedding_scale == 1 && !spec.learned_positions) return x;
  return ops::scale_add(mode.tape, x, spec.embedding_scale,
                        spec.learned_positions ? Embedding(parameters, {Role::position_embedding})(
                                                     batch.layout.positions, mode)
                                               : Value());
}

}  // namespace kbit
