// The operations that layers are made of. Each runs on the device of its input, so that no layer
// sees one; backend.h says what they compute.
#pragma once

#include <span>

#include "backend/backend.h"
#include "dist/group.h"

namespace kbit::ops {

inline Tensor take_rows(const Tensor& table, const Tensor& indices) {
  return table.backend().take_rows(table, indices);
}

inline Tensor scale_add(const Tensor& x, float factor, const Tensor& other) {
  return x.backend().scale_add(x, factor, other);
}

inline Tensor normalize(const Tensor& x, const Norm& norm) {
  return x.backend().normalize(x, norm);
}

inline Tensor linear(const Tensor& x, std::span<const Weights> group,
                     const LinearOptions& options) {
  return x.backend().linear(x, group, options);
}

inline void normalize_heads(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                            const Norm& keys) {
  qkv.backend().normalize_heads(qkv, shape, queries, keys);
}

inline Tensor rotary_table(const BatchLayout& layout, const Rotary& rotary) {
  return layout.positions.backend().rotary_table(layout, rotary);
}

inline void rotate(const Tensor& qkv, const AttentionShape& shape, const Tensor& table,
                   Pairing pairing) {
  qkv.backend().rotate(qkv, shape, table, pairing);
}

inline Tensor attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                        const Scoring& scoring) {
  return qkv.backend().attention(qkv, cache, layout, scoring);
}

inline Routing route(const Tensor& logits, int chosen, bool rescale) {
  return logits.backend().route(logits, chosen, rescale);
}

inline Tensor grouped_linear(const Tensor& x, const Tensor& choices,
                             std::span<const std::vector<Weights>> groups,
                             const LinearOptions& options) {
  return x.backend().grouped_linear(x, choices, groups, options);
}

inline Tensor mix(const Tensor& y, const Tensor& shares, const Tensor& residual) {
  return y.backend().mix(y, shares, residual);
}

inline Tensor logits(const Tensor& hidden, const Head& head) {
  return hidden.backend().logits(hidden, head);
}

inline Tensor select_tokens(const Tensor& hidden, const Head& head, std::span<const Draw> draws) {
  return hidden.backend().select_tokens(hidden, head, draws);
}

inline Tensor token_losses(const Tensor& hidden, const Head& head, const Tensor& targets) {
  return hidden.backend().token_losses(hidden, head, targets);
}

inline Tensor all_reduce_sum(Tensor x, Group& ranks) {
  ranks.all_reduce_sum(x);
  return x;
}

}  // namespace kbit::ops
