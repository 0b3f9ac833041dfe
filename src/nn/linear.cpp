#include "nn/linear.h"

#include <algorithm>

#include "base/random.h"

namespace kbit {
namespace {

ops::LoraTerm term_of(const Lora& lora, ModuleId id, const Mode& mode, std::int64_t column) {
  std::uint64_t key = mode.dropout_seed.value_or(0);
  if (lora.dropout_stream != 0) key = mix_bits(key) + lora.dropout_stream;
  for (const int part : {static_cast<int>(id.name), id.layer, id.expert})
    key = mix_bits(key + static_cast<std::uint64_t>(part));
  return {lora.a,
          lora.b,
          lora.a_transposed,
          lora.b_transposed,
          lora.scale,
          mode.dropout_seed ? lora.dropout : 0,
          key,
          column};
}

/// `logits` are the head's for `x`. Those of the adapter's tokens come from its own rows instead.
Value with_token_logits(Tape& tape, const Value& logits, const Value& x, const ModuleAdapter& own) {
  std::vector<std::int64_t> columns;
  columns.reserve(own.tokens.size());
  for (const TokenId token : own.tokens) columns.push_back(token - own.first_token);
  return ops::replace_columns(tape, logits, ops::project(tape, x, own.token_rows), columns);
}

}  // namespace

Linear::Linear(const Parameters& parameters, std::initializer_list<ModuleName> names, int layer,
               int expert) {
  for (const ModuleName name : names) {
    const auto found = parameters.matrices.find({name, layer, expert});
    if (found == parameters.matrices.end()) continue;
    ids_.push_back(found->first);
    parts_.push_back(found->second);
    if (found->second.matrix->format().is_llm_int8())
      scale_sharers_ = parameters.row_parallel_ranks(found->first);
  }
}

Value Linear::input_for_frozen(Tape& tape, const Value& x) const {
  if (scale_sharers_ == nullptr) return x;
  return ops::with_shared_int8_scale(tape, x, parts_[0].matrix->format().outlier_threshold,
                                     *scale_sharers_);
}

bool Linear::is_adapted(const Mode& mode) const {
  return std::ranges::any_of(ids_, [&](ModuleId id) { return mode.adapts(id); });
}

Value Linear::operator()(const Value& x, const Mode& mode, const Steps& steps) const {
  Tape& tape = mode.tape;
  LinearOptions options{
      .activation = steps.activation, .gated = steps.gated, .softcap = steps.softcap};
  Backend& backend = x.data.backend();
  const bool has_norm = steps.norm != nullptr;
  const bool is_norm_adapted = has_norm && steps.norm->is_adapted(mode);
  const Norm* frozen_norm = has_norm ? &steps.norm->frozen() : nullptr;
  if (mode.observer != nullptr)
    (*mode.observer)(ids_[0], has_norm ? (*steps.norm)(x, mode).data : x.data);
  if (!tape.needs_grad(x, steps.residual) && !is_adapted(mode) && !is_norm_adapted) {
    options.norm = frozen_norm;
    options.residual = steps.residual.data;
    return {backend.linear(input_for_frozen(tape, x).data, parts_, options)};
  }
  const std::optional<PlainTerms> plain = mode.segments.empty() ? plain_terms(mode) : std::nullopt;
  const bool may_fuse = !is_norm_adapted && scale_sharers_ == nullptr;
  const bool is_packed = !tape.is_on() && may_fuse && gather_updates(mode, x.data.rows());
  if (plain && may_fuse && backend.fuses_lora(parts_, plain->rank, is_packed)) {
    options.norm = frozen_norm;
    return ops::lora_linear(tape, x, parts_, plain->all(), options, steps.residual);
  }
  if (is_packed) {
    options.norm = frozen_norm;
    options.residual = steps.residual.data;
    return {backend.multi_lora_linear(x.data, parts_, updates_, options)};
  }
  if (!mode.segments.empty()) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      Steps own_steps = steps;
      own_steps.residual = rows_of(steps.residual, segment);
      return (*this)(rows_of(x, segment), own, own_steps);
    });
  }
  const Value y =
      ops::activate(tape, products(has_norm ? (*steps.norm)(x, mode) : x, mode, plain), options);
  return steps.residual ? ops::scale_add(tape, y, 1, steps.residual) : y;
}

bool Linear::gather_updates(const Mode& mode, std::int64_t rows) const {
  updates_.clear();
  const AdapterSegment whole{mode.adapter, 0, rows};
  for (const AdapterSegment& segment :
       mode.segments.empty() ? std::span(&whole, 1) : mode.segments) {
    for (int i = 0; i < std::ssize(ids_); ++i) {
      const ModuleAdapter* own = Mode{mode.tape, segment.adapter}.adapter_of(ids_[i]);
      if (own == nullptr) continue;
      if (!own->lora || own->lora->packed.empty()) return false;
      for (int part = 0; part < own->parts && segment.rows > 0; ++part)
        updates_.push_back({&own->lora->packed[part], i + part, segment.first_row, segment.rows});
    }
  }
  return true;
}

std::optional<Linear::PlainTerms> Linear::plain_terms(const Mode& mode) const {
  PlainTerms plain;
  std::int64_t column = 0;
  for (size_t i = 0; i < ids_.size(); column += parts_[i++].matrix->rows()) {
    const ModuleAdapter* own = mode.adapter_of(ids_[i]);
    if (own == nullptr) continue;
    if (!own->is_plain_lora()) return std::nullopt;
    plain.terms.at(plain.count++) = term_of(*own->lora, ids_[i], mode, column);
    plain.rank = std::max(plain.rank, own->lora->a.data.rows());
  }
  return plain;
}

Value Linear::products(const Value& x, const Mode& mode,
                       const std::optional<PlainTerms>& plain) const {
  if (plain) {
    Value y = ops::linear(mode.tape, input_for_frozen(mode.tape, x), parts_);
    ops::add_lora(mode.tape, y, x, plain->all());
    return y;
  }

  std::vector<Value> pieces;
  for (size_t i = 0; i < ids_.size();) {
    const ModuleAdapter* own = mode.adapter_of(ids_[i]);
    pieces.push_back(own != nullptr ? adapted_product(x, mode, i, *own)
                                    : ops::linear(mode.tape, x, {&parts_[i], 1}));
    i += own != nullptr ? own->parts : 1;
  }
  return pieces.size() == 1 ? pieces[0] : ops::concat_columns(mode.tape, pieces);
}

Value Linear::adapted_product(const Value& x, const Mode& mode, size_t first,
                              const ModuleAdapter& own) const {
  Tape& tape = mode.tape;
  std::vector<Weights> bare;
  std::vector<Value> biases;
  for (const Weights& part : std::span(parts_).subspan(first, own.parts)) {
    bare.push_back({.matrix = part.matrix, .gain = part.gain});
    if (part.bias) biases.push_back({part.bias});
  }
  const auto base = [&](const Value& input) {
    return own.weight ? ops::project(tape, input, own.weight)
                      : ops::linear(tape, input_for_frozen(tape, input), bare);
  };

  Value y = base(x);
  if (own.token_rows) y = with_token_logits(tape, y, x, own);
  if (own.lora) {
    const Lora& lora = *own.lora;
    ops::LoraTerm term = term_of(lora, ids_[first], mode, 0);
    if (!lora.magnitude) {
      ops::add_lora(tape, y, x, {&term, 1});
    } else if (term.dropout == 0) {
      ops::add_lora(tape, y, x, {&term, 1});
      y = ops::scale_columns(tape, y, dora_gain(tape, lora));
    } else {
      // All that DoRA changes sees the input after dropout, the rescaling of the base included.
      const Value seen = ops::dropout(tape, x, std::exchange(term.dropout, 0), term.dropout_key);
      const Value unchanged = base(seen);
      Value changed = ops::scale_add(tape, unchanged, 1);
      ops::add_lora(tape, changed, seen, {&term, 1});
      changed = ops::scale_columns(tape, changed, dora_gain(tape, lora));
      y = ops::scale_add(tape, changed, 1, ops::scale_add(tape, unchanged, -1, y));
    }
    if (lora.bias) y = ops::scale_add(tape, y, 1, ops::scale_add(tape, lora.bias, lora.scale));
  }
  if (own.bias) return ops::scale_add(tape, y, 1, own.bias);
  return biases.empty() ? y : ops::scale_add(tape, y, 1, ops::concat_columns(tape, biases));
}

}  // namespace kbit
