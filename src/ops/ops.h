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

inline Tensor rms_norm(const Tensor& x, const RmsNorm& norm) {
  return x.backend().rms_norm(x, norm);
}

inline Tensor linear(const Tensor& x, std::span<const Weights> group,
                     const LinearOptions& options) {
  return x.backend().linear(x, group, options);
}

inline Tensor rotary_table(const Tensor& positions, const Tensor& frequencies) {
  return positions.backend().rotary_table(positions, frequencies);
}

inline void rotate(const Tensor& qkv, const AttentionShape& shape, const Tensor& table) {
  qkv.backend().rotate(qkv, shape, table);
}

inline Tensor attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout, float scale) {
  return qkv.backend().attention(qkv, cache, layout, scale);
}

inline Tensor select_tokens(const Tensor& hidden, const Weights& head,
                            std::span<const Draw> draws) {
  return hidden.backend().select_tokens(hidden, head, draws);
}

inline Tensor token_losses(const Tensor& hidden, const Weights& head, const Tensor& targets) {
  return hidden.backend().token_losses(hidden, head, targets);
}

inline Tensor all_reduce_sum(Tensor x, Group& ranks) {
  ranks.all_reduce_sum(x);
  return x;
}

}  // namespace kbit::ops
