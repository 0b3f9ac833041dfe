#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/ops/host_math.h"
#include "backend/reference/reference_backend.h"
#include "base/pages.h"

namespace kbit {
namespace {

/// A row for each token slot holds its keys and then its values.
struct ReferenceKvCache final : KvCache {
  ReferenceKvCache(const AttentionShape& shape, DType dtype, size_t bytes)
      : KvCache(shape), memory(bytes, Pages::Size::small), is_int8(dtype == DType::int8) {}

  float* slot(const std::int32_t* block_table, int position) const {
    const std::int64_t index =
        block_table[position / kKvBlockTokens] * kKvBlockTokens + position % kKvBlockTokens;
    return reinterpret_cast<float*>(memory.data()) + index * 2 * shape().kv_width();
  }

  Pages memory;
  bool is_int8;
};

void round_to_int8(std::span<float> head) {
  float largest = 0;
  for (const float value : head) largest = std::max(largest, std::abs(value));
  if (largest == 0) return;
  for (float& value : head) value = std::nearbyint(value * (127 / largest)) * (largest / 127);
}

}  // namespace

std::unique_ptr<KvCache> ReferenceBackend::make_kv_cache(const AttentionShape& shape, DType dtype,
                                                         int blocks) {
  return std::make_unique<ReferenceKvCache>(shape, dtype, blocks * kv_block_bytes(shape, dtype));
}

std::uint64_t ReferenceBackend::kv_block_bytes(const AttentionShape& shape, DType /*dtype*/) const {
  return shape.kv_width() * 2 * kKvBlockTokens * sizeof(float);
}

Tensor ReferenceBackend::attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                                   const AttentionParams& params) {
  const auto& store = static_cast<const ReferenceKvCache&>(cache);
  const AttentionShape& shape = cache.shape();
  const std::int64_t d = shape.head_dim;
  Tensor y = temporary(DType::float32, qkv.rows(), shape.query_width());

  const auto attend = [&](int row, std::int64_t head, const std::int32_t* block_table,
                          int position) {
    const std::int64_t key = head / (shape.heads / shape.kv_heads) * d;
    const int first = params.window == 0 ? 0 : std::max(0, position + 1 - params.window);
    const double slope = params.slopes ? params.slopes.data<float>()[head] : 0;
    std::vector<double> scores;
    for (int j = first; j <= position; ++j) {
      const double score =
          host_math::dot(qkv.data<float>(row) + head * d, store.slot(block_table, j) + key, d);
      scores.push_back(host_math::softcapped(params.scale * score, params.softcap) -
                       slope * (position - j));
    }
    const std::vector<double> probabilities = host_math::softmax(scores);
    for (std::int64_t i = 0; i < d; ++i) {
      double sum = 0;
      for (int j = first; j <= position; ++j) {
        sum += probabilities[j - first] * store.slot(block_table, j)[shape.kv_width() + key + i];
      }
      y.data<float>(row)[head * d + i] = static_cast<float>(sum);
    }
  };

  for (const SequenceRows& sequence :
       std::span(layout.sequences.data<SequenceRows>(), layout.sequences.rows())) {
    const std::int32_t* block_table = layout.block_table.data<std::int32_t>(sequence.table_start);
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const int position = *layout.positions.data<std::int32_t>(row);
      std::copy_n(qkv.data<float>(row) + shape.query_width(), 2 * shape.kv_width(),
                  store.slot(block_table, position));
      for (int head = 0; store.is_int8 && head < 2 * shape.kv_heads; ++head)
        round_to_int8({store.slot(block_table, position) + head * d, static_cast<size_t>(d)});
      for (int head = 0; head < shape.heads; ++head) attend(row, head, block_table, position);
    }
  }
  return y;
}

}  // namespace kbit
