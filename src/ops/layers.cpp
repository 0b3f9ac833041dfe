#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "ops/ops.h"

namespace kbit::ops {
namespace {

Value frozen_normalize(Tape& tape, const Value& x, const Norm& norm) {
  Value y{x.data.backend().normalize(x.data, norm)};
  if (!tape.needs_grad(x)) return y;
  tape.record(y, [dx = GradientSlot(x), saved = tape.save(x.data), norm](const Tensor& dy) {
    dx.add(dy.backend().normalize_backward(Tape::restore(saved), norm, dy));
  });
  return y;
}

/// A copy of the values in `qkv`, with a row for each head of each token.
Tensor value_heads(const Tensor& qkv, const AttentionShape& shape) {
  const std::int64_t width = shape.kv_width();
  const Tensor values = qkv.backend().temporary(DType::float32, qkv.rows(), width);
  qkv.backend().copy({qkv, qkv.cols() - width, width}, values, Into::replace);
  return values.reshaped(qkv.rows() * shape.kv_heads, shape.head_dim);
}

void set_value_heads(const Tensor& qkv, const AttentionShape& shape, const Tensor& heads) {
  const std::int64_t width = shape.kv_width();
  qkv.backend().copy(heads.reshaped(qkv.rows(), width), {qkv, qkv.cols() - width, width},
                     Into::replace);
}

/// `saved` is the attention's input as the tape saved it, whose type chooses the arithmetic.
Tensor attention_gradient(const Tensor& saved, const AttentionShape& shape,
                          const BatchLayout& layout, const AttentionParams& params,
                          std::span<const UnsharedPart> parts, const Tensor& dy) {
  Backend& backend = dy.backend();
  if (parts.empty()) return backend.attention_backward(saved, shape, layout, params, dy);
  const Tensor qkv = Tape::restore(saved);
  Tensor dx;
  for (const UnsharedPart& part : parts) {
    Tensor whole = part.gather(qkv);
    if (saved.dtype() != DType::float32) whole = backend.compress(whole, saved.dtype());
    part.add_gradient(
        backend.attention_backward(whole, shape, part.layout, params, part.spread(dy)), dy.rows(),
        dx);
  }
  return dx;
}

}  // namespace

Norm AdaptableNorm::unweighted() const {
  const auto all = [&](float value) {
    return frozen.weight.backend().upload(std::vector<float>(frozen.weight.cols(), value));
  };
  return {all(1), frozen.epsilon, frozen.bias ? all(0) : Tensor()};
}

Value AdaptableNorm::weight(Tape& tape, const ModuleAdapter* adapter) const {
  if (adapter == nullptr || !adapter->weight) return {frozen.weight};
  return scale_add(tape, {unweighted().weight}, weight_offset, adapter->weight);
}

Value normalize(Tape& tape, const Value& x, const AdaptableNorm& norm,
                const ModuleAdapter* adapter) {
  if (adapter == nullptr) return frozen_normalize(tape, x, norm.frozen);
  Value scaled =
      scale_columns(tape, frozen_normalize(tape, x, norm.unweighted()), norm.weight(tape, adapter));
  if (!norm.frozen.bias) return scaled;
  return scale_add(tape, scaled, 1, adapter->bias ? adapter->bias : Value{norm.frozen.bias});
}

Value activate(Tape& tape, const Value& y, const LinearOptions& options) {
  if (!options.activates()) return y;
  Value out{y.data.backend().activate(y.data, options)};
  if (!tape.needs_grad(y)) return out;
  tape.record(out, [dx = GradientSlot(y), saved = tape.save(y.data), options](const Tensor& dy) {
    dx.add(dy.backend().activate_backward(Tape::restore(saved), options, dy));
  });
  return out;
}

void qk_norm(Tape& tape, Value& qkv, const AttentionShape& shape, const Norm& queries,
             const Norm& keys) {
  Backend& backend = qkv.data.backend();
  if (tape.needs_grad(qkv)) {
    const Tensor saved = tape.save(backend.scale_add(qkv.data, 1, {}));
    tape.record_change(qkv, [saved, shape, queries, keys](const Tensor& dy) {
      dy.backend().qk_norm_backward(Tape::restore(saved), shape, queries, keys, dy);
    });
  }
  backend.qk_norm(qkv.data, shape, queries, keys);
}

void value_norm(Tape& tape, Value& qkv, const AttentionShape& shape, const Norm& norm) {
  const Tensor heads = value_heads(qkv.data, shape);
  set_value_heads(qkv.data, shape, heads.backend().normalize(heads, norm));
  if (!tape.needs_grad(qkv)) return;
  tape.record_change(qkv, [saved = tape.save(heads), shape, norm](const Tensor& dy) {
    set_value_heads(
        dy, shape,
        dy.backend().normalize_backward(Tape::restore(saved), norm, value_heads(dy, shape)));
  });
}

void apply_rope(Tape& tape, Value& qkv, const AttentionShape& shape, const Tensor& table,
                RopeStyle style) {
  qkv.data.backend().apply_rope(qkv.data, shape, table, style, RopeDirection::forward);
  if (!tape.needs_grad(qkv)) return;
  tape.record_change(qkv, [shape, table, style](const Tensor& dy) {
    dy.backend().apply_rope(dy, shape, table, style, RopeDirection::inverse);
  });
}

Value attention(Tape& tape, const Value& qkv, KvCache& cache, const BatchLayout& layout,
                const AttentionParams& params, std::span<const UnsharedPart> parts) {
  Backend& backend = qkv.data.backend();
  const auto attend = [&](const Tensor& rows, const BatchLayout& places) {
    return tape.is_exact() ? backend.attention(rows, cache, places, params)
                           : backend.training_attention(rows, cache, places, params);
  };
  const auto on_part = [&](const UnsharedPart& part) {
    return attend(part.gather(qkv.data), part.layout);
  };
  Value y{parts.empty() ? attend(qkv.data, layout) : mix_unshared(parts, on_part)};
  if (!tape.needs_grad(qkv)) return y;
  // Scores are exponentiated, so they need the precision of float16 rather than bfloat16.
  const Tensor saved = tape.save(qkv.data, DType::float16);
  tape.record(y, [dx = GradientSlot(qkv), saved, shape = cache.shape(), layout, params,
                  kept = std::vector(parts.begin(), parts.end())](const Tensor& dy) {
    dx.add(attention_gradient(saved, shape, layout, params, kept, dy));
  });
  return y;
}

Value checkpoint(Tape& tape, const Value& x, std::span<Value> side_values,
                 const std::function<Value(Tape&, const Value&, std::span<Value>)>& block,
                 bool offloads_input) {
  std::vector<Value> inputs(side_values.begin(), side_values.end());
  Tape off = tape.paused();
  Value y{block(off, {x.data}, side_values).data};
  if (!tape.is_on()) return y;
  std::vector<std::shared_ptr<Tensor>> output_gradients(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i] && side_values[i])
      output_gradients[i] = side_values[i].gradient = std::make_shared<Tensor>();
  }
  Value saved = x;
  if (offloads_input) {
    saved.data = x.data.backend().host_temporary(DType::float32, x.data.rows(), x.data.cols());
    x.data.backend().copy(x.data, saved.data, Into::replace);
  }
  tape.record(y, [saved, offloads_input, block, values = std::move(inputs), output_gradients,
                  again = tape.sibling()](const Tensor& dy) mutable {
    if (offloads_input) saved.data = dy.backend().scale_add(saved.data, 1, {});
    GradientSlot(block(again, saved, values)).add(dy);
    // Later layers have finished their backward passes, so these gradients are complete.
    for (size_t i = 0; i < values.size(); ++i) {
      if (output_gradients[i] && *output_gradients[i])
        GradientSlot(values[i]).add(std::exchange(*output_gradients[i], {}));
    }
    again.backward();
  });
  return y;
}

}  // namespace kbit::ops
