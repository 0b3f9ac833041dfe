#include <algorithm>

#include "ops/ops.h"

namespace kbit::ops {

Value normalize(Tape& tape, const Value& x, const Norm& norm) {
  Value y{x.data.backend().normalize(x.data, norm)};
  if (!tape.traces(x)) return y;
  tape.record(y, [dx = GradientPlace(x), kept = tape.kept(x.data), norm](const Tensor& dy) {
    dx.add(dy.backend().normalize_backward(Tape::restored(kept), norm, dy));
  });
  return y;
}

Value linear(Tape& tape, const Value& x, std::span<const Weights> group) {
  Value y{x.data.backend().linear(x.data, group, {})};
  if (!tape.traces(x)) return y;
  tape.record(y, [dx = GradientPlace(x),
                  group = std::vector(group.begin(), group.end())](const Tensor& dy) {
    const auto [target, into] = dx.open(dy.backend());
    dy.backend().linear_backward(dy, group, target, into);
  });
  return y;
}

Value activate(Tape& tape, const Value& y, const LinearOptions& options) {
  if (!options.activates()) return y;
  Value out{y.data.backend().activate(y.data, options)};
  if (!tape.traces(y)) return out;
  tape.record(out, [dx = GradientPlace(y), kept = tape.kept(y.data), options](const Tensor& dy) {
    dx.add(dy.backend().activate_backward(Tape::restored(kept), options, dy));
  });
  return out;
}

void normalize_heads(Tape& tape, Value& qkv, const AttentionShape& shape, const Norm& queries,
                     const Norm& keys) {
  Backend& backend = qkv.data.backend();
  if (tape.traces(qkv)) {
    const Tensor kept = tape.kept(backend.scale_add(qkv.data, 1, {}));
    tape.record_change(qkv, [kept, shape, queries, keys](const Tensor& dy) {
      dy.backend().normalize_heads_backward(Tape::restored(kept), shape, queries, keys, dy);
    });
  }
  backend.normalize_heads(qkv.data, shape, queries, keys);
}

void rotate(Tape& tape, Value& qkv, const AttentionShape& shape, const Tensor& table,
            Pairing pairing) {
  qkv.data.backend().rotate(qkv.data, shape, table, pairing, Turn::forward);
  if (!tape.traces(qkv)) return;
  tape.record_change(qkv, [shape, table, pairing](const Tensor& dy) {
    dy.backend().rotate(dy, shape, table, pairing, Turn::back);
  });
}

Value attention(Tape& tape, const Value& qkv, KvCache& cache, const BatchLayout& layout,
                const Scoring& scoring) {
  Value y{qkv.data.backend().attention(qkv.data, cache, layout, scoring)};
  if (!tape.traces(qkv)) return y;
  // Scores are exponentiated, so they need the finer of the two types.
  const Tensor kept = tape.kept(qkv.data, DType::float16);
  tape.record(
      y, [dx = GradientPlace(qkv), kept, shape = cache.shape(), layout, scoring](const Tensor& dy) {
        dx.add(dy.backend().attention_backward(kept, shape, layout, scoring, dy));
      });
  return y;
}

Choices route(Tape& tape, const Value& logits, int chosen, bool rescale) {
  const Routing routing = logits.data.backend().route(logits.data, chosen, rescale);
  Choices choices{routing.experts, {routing.shares}};
  if (!tape.traces(logits)) return choices;
  tape.record(choices.shares, [logits, routing, rescale](const Tensor& dy) {
    GradientPlace(logits).add(dy.backend().route_backward(logits.data, routing, rescale, dy));
  });
  return choices;
}

Value mix(Tape& tape, const Value& y, const Value& shares, const Value& residual) {
  Value mixed{y.data.backend().mix(y.data, shares.data, residual.data)};
  if (!tape.traces(y, shares, residual)) return mixed;
  tape.record(mixed, [dx = GradientPlace(y), d_residual = GradientPlace(residual),
                      kept = tape.kept(y.data), shares](const Tensor& dy) {
    const auto [d_rows, d_shares] =
        dy.backend().mix_backward(Tape::restored(kept), shares.data, dy);
    dx.add(d_rows);
    GradientPlace(shares).add(d_shares);
    d_residual.add(dy);
  });
  return mixed;
}

Value recomputed(Tape& tape, const Value& x,
                 const std::function<Value(Tape&, const Value&)>& block) {
  Tape off;
  Value y{block(off, {x.data}).data};
  if (!tape.is_on()) return y;
  tape.record(y, [x, block, again = tape.sibling()](const Tensor& dy) mutable {
    GradientPlace(block(again, x)).add(dy);
    again.rewind();
  });
  return y;
}

Tensor head_losses(Tape& tape, const Value& hidden, const Tensor& targets, float weight,
                   std::int64_t chunk_rows,
                   const std::function<Value(Tape&, const Value&, std::int64_t first_row)>& head) {
  Backend& backend = hidden.data.backend();
  const std::int64_t rows = hidden.data.rows();
  Tensor losses = backend.temporary(DType::float32, rows, 2);
  const Tensor d_hidden =
      tape.traces(hidden) ? backend.temporary(DType::float32, rows, hidden.data.cols()) : Tensor();
  if (d_hidden) backend.clear(d_hidden);
  for (std::int64_t first = 0; first < rows; first += chunk_rows) {
    const std::int64_t count = std::min(chunk_rows, rows - first);
    const Value part{hidden.data.slice(first, count),
                     d_hidden ? std::make_shared<Tensor>(d_hidden.slice(first, count)) : nullptr};
    Tape own = tape.sibling();
    const Value logits = head(own, part, first);
    backend.cross_entropy(logits.data, targets.slice(first, count), losses.slice(first, count),
                          tape.is_on() ? weight : 0);
    if (!tape.is_on() || weight == 0) continue;
    GradientPlace(logits).add(logits.data);
    own.rewind();
  }
  if (d_hidden) GradientPlace(hidden).add(d_hidden);
  return losses;
}

Tensor frozen_head_losses(const Value& hidden, const Head& head, const Tensor& targets,
                          float weight, std::int64_t chunk_rows) {
  Backend& backend = hidden.data.backend();
  const std::int64_t rows = hidden.data.rows();
  Tensor losses = backend.temporary(DType::float32, rows, 2);
  const Tensor d_hidden = backend.temporary(DType::float32, rows, hidden.data.cols());
  for (std::int64_t first = 0; first < rows; first += chunk_rows) {
    const std::int64_t count = std::min(chunk_rows, rows - first);
    backend.head_loss(hidden.data.slice(first, count), head, targets.slice(first, count),
                      losses.slice(first, count), weight, d_hidden.slice(first, count));
  }
  GradientPlace(hidden).add(d_hidden);
  return losses;
}

}  // namespace kbit::ops
