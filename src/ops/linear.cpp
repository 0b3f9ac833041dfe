// `linear` takes the first of five paths that applies:
//
//   1. No adapter and no gradient            Backend::linear, with all steps fused
//   2. One plain LoRA that the device fuses  Backend::lora_linear, which has a backward pass
//   3. Only packed, frozen LoRA adapters     Backend::multi_lora_linear
//   4. Several adapters of other kinds       one call for each adapter's rows
//   5. Anything else                         the fallback: separate operations on the tape
#include "ops/linear.h"

#include <algorithm>
#include <utility>

#include "ops/lora.h"

namespace kbit::ops {
namespace {

/// The matmul with frozen weights, alone.
Value frozen_linear(Tape& tape, const Value& x, std::span<const Weights> weights) {
  Value y{x.data.backend().linear(x.data, weights, {})};
  if (!tape.needs_grad(x)) return y;
  tape.record(y, [dx = GradientSlot(x),
                  saved = std::vector(weights.begin(), weights.end())](const Tensor& dy) {
    const auto [target, into] = dx.open(dy.backend());
    dy.backend().linear_backward(dy, saved, target, into);
  });
  return y;
}

LoraTerm term_of(const LinearAdapter& adapter, size_t part, std::int64_t column) {
  const Lora& lora = *adapter.projections[part]->lora;
  const std::optional<std::uint64_t>& key = adapter.dropout_keys[part];
  return {&lora, key ? lora.dropout : 0, key.value_or(0), column};
}

struct PlainLora {
  std::array<LoraTerm, kMaxProjections> terms{};
  size_t count = 0;
  std::int64_t max_rank = 0;

  std::span<const LoraTerm> all() const { return {terms.data(), count}; }
};

/// Nothing if the adapter does more to the group than plain LoRA.
std::optional<PlainLora> as_plain_lora(const LinearGroup& group, const LinearAdapter& adapter) {
  PlainLora plain;
  std::int64_t column = 0;
  for (size_t i = 0; i < group.weights.size(); column += group.weights[i++].matrix->rows()) {
    const ModuleAdapter* module = adapter.projections[i];
    if (module == nullptr) continue;
    if (!module->is_plain_lora()) return std::nullopt;
    plain.terms[plain.count++] = term_of(adapter, i, column);
    plain.max_rank = std::max(plain.max_rank, module->lora->a.data.rows());
  }
  return plain;
}

/// Fills `group.updates`. Returns false if some adapter is not packed.
bool list_packed_updates(const LinearGroup& group, std::span<const LinearAdapter> adapters) {
  group.updates.clear();
  for (const LinearAdapter& adapter : adapters) {
    for (int i = 0; i < std::ssize(group.weights); ++i) {
      const ModuleAdapter* module = adapter.projections[i];
      if (module == nullptr) continue;
      if (!module->lora || module->lora->packed.empty()) return false;
      for (int part = 0; part < module->parts && adapter.rows > 0; ++part) {
        group.updates.push_back(
            {&module->lora->packed[part], i + part, adapter.first_row, adapter.rows});
      }
    }
  }
  return true;
}

/// Replaces the logits of the adapter's trainable tokens with those that its own rows give for `x`.
Value with_token_logits(Tape& tape, const Value& logits, const Value& x,
                        const ModuleAdapter& module) {
  std::vector<std::int64_t> columns;
  columns.reserve(module.tokens.size());
  for (const TokenId token : module.tokens) columns.push_back(token - module.first_token);
  return replace_columns(tape, logits, project(tape, x, module.token_rows), columns);
}

/// The result of the projections, from number `first` on, that one module's adapter covers.
Value adapted_projection(Tape& tape, const Value& x, const LinearGroup& group,
                         const LinearAdapter& adapter, size_t first) {
  const ModuleAdapter& module = *adapter.projections[first];
  std::vector<Weights> unbiased;
  std::vector<Value> biases;
  for (const Weights& part : std::span(group.weights).subspan(first, module.parts)) {
    unbiased.push_back({.matrix = part.matrix, .gain = part.gain});
    if (part.bias) biases.push_back({part.bias});
  }
  const auto base = [&](const Value& input) {
    return module.weight ? project(tape, input, module.weight)
                         : frozen_linear(tape, group.input_for(tape, input), unbiased);
  };

  Value y = base(x);
  if (module.token_rows) y = with_token_logits(tape, y, x, module);
  if (module.lora) {
    const Lora& lora = *module.lora;
    LoraTerm term = term_of(adapter, first, 0);
    if (lora.magnitude && term.dropout != 0) {
      // As in PEFT, all that DoRA changes sees the input after dropout, even the base's rescaling.
      const Value seen = dropout(tape, x, std::exchange(term.dropout, 0), term.dropout_key);
      const Value unchanged = base(seen);
      Value changed = scale_add(tape, unchanged, 1);
      add_lora(tape, changed, seen, {&term, 1});
      changed = apply_dora(tape, changed, lora);
      y = scale_add(tape, changed, 1, scale_add(tape, unchanged, -1, y));
    } else {
      add_lora(tape, y, x, {&term, 1});
      if (lora.magnitude) y = apply_dora(tape, y, lora);
    }
    if (lora.bias)
      y = scale_add(tape, y, 1, scale_add(tape, lora.bias, lora.scale * lora.bias_gain));
  }
  if (module.bias) return scale_add(tape, y, 1, module.bias);
  return biases.empty() ? y : scale_add(tape, y, 1, concat_columns(tape, biases));
}

/// The results of all projections, side by side, from separate operations.
Value unfused_projections(Tape& tape, const Value& x, const LinearGroup& group,
                          const LinearAdapter& adapter, const std::optional<PlainLora>& plain) {
  if (plain) {
    Value y = frozen_linear(tape, group.input_for(tape, x), group.weights);
    add_lora(tape, y, x, plain->all());
    return y;
  }
  std::vector<Value> pieces;
  for (size_t i = 0; i < group.weights.size();) {
    const ModuleAdapter* module = adapter.projections[i];
    pieces.push_back(module != nullptr ? adapted_projection(tape, x, group, adapter, i)
                                       : frozen_linear(tape, x, {&group.weights[i], 1}));
    i += module != nullptr ? module->parts : 1;
  }
  return pieces.size() == 1 ? pieces[0] : concat_columns(tape, pieces);
}

Value linear_per_adapter(Tape& tape, const Value& x, const LinearGroup& group,
                         const LinearSteps& steps, std::span<const LinearAdapter> adapters) {
  std::vector<Value> results;
  results.reserve(adapters.size());
  LinearSteps own = steps;
  for (LinearAdapter adapter : adapters) {
    const std::int64_t first = std::exchange(adapter.first_row, 0);
    if (steps.residual) own.residual = {steps.residual.data.slice(first, adapter.rows)};
    results.push_back(linear(tape, {x.data.slice(first, adapter.rows)}, group, own, {&adapter, 1}));
  }
  return concat_rows(tape, results);
}

}  // namespace

Value LinearGroup::input_for(Tape& tape, const Value& x) const {
  if (int8_ranks == nullptr) return x;
  return with_shared_int8_scale(tape, x, weights[0].matrix->format().outlier_threshold,
                                *int8_ranks);
}

Value linear(Tape& tape, const Value& x, const LinearGroup& group, const LinearSteps& steps,
             std::span<const LinearAdapter> adapters) {
  Backend& backend = x.data.backend();
  const LinearOptions options{steps.norm != nullptr ? &steps.norm->frozen : nullptr,
                              steps.activation, steps.gated, steps.softcap, steps.residual.data};
  bool adapts_norm = false;
  bool adapts_weights = false;
  for (const LinearAdapter& adapter : adapters) {
    adapts_norm |= adapter.norm != nullptr;
    for (const ModuleAdapter* module : adapter.projections) adapts_weights |= module != nullptr;
  }
  if (!adapts_norm && !adapts_weights && !tape.needs_grad(x, steps.residual))
    return {backend.linear(group.input_for(tape, x).data, group.weights, options)};

  const std::optional<PlainLora> plain =
      adapters.size() == 1 ? as_plain_lora(group, adapters[0]) : std::nullopt;
  const bool may_fuse = !adapts_norm && group.int8_ranks == nullptr;
  const bool is_packed = may_fuse && !tape.is_on() && list_packed_updates(group, adapters);
  if (may_fuse && plain && backend.fuses_lora(group.weights, plain->max_rank, is_packed))
    return fused_lora_linear(tape, x, group.weights, plain->all(), options, steps.residual);
  if (is_packed) return {backend.multi_lora_linear(x.data, group.weights, group.updates, options)};
  if (adapters.size() > 1) return linear_per_adapter(tape, x, group, steps, adapters);

  const Value y = activate(
      tape,
      unfused_projections(
          tape, steps.norm != nullptr ? normalize(tape, x, *steps.norm, adapters[0].norm) : x,
          group, adapters[0], plain),
      {.activation = steps.activation, .gated = steps.gated, .softcap = steps.softcap});
  return steps.residual ? scale_add(tape, y, 1, steps.residual) : y;
}

}  // namespace kbit::ops
