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
    return reinterpret_cast<float*>(memory.data()) + index * shape().cached_width();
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

/// Calls `visit(row, block_table, position)` for each token of a batch.
template <class Visitor>
void for_each_token(const BatchLayout& layout, const Visitor& visit) {
  for (const SequenceRows& sequence :
       std::span(layout.sequences.data<SequenceRows>(), layout.sequences.rows())) {
    const std::int32_t* block_table = layout.block_table.data<std::int32_t>(sequence.table_start);
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row)
      visit(row, block_table, *layout.positions.data<std::int32_t>(row));
  }
}

}  // namespace

std::unique_ptr<KvCache> ReferenceBackend::make_kv_cache(const AttentionShape& shape, DType dtype,
                                                         int blocks) {
  return std::make_unique<ReferenceKvCache>(shape, dtype, blocks * kv_block_bytes(shape, dtype));
}

std::uint64_t ReferenceBackend::kv_block_bytes(const AttentionShape& shape, DType /*dtype*/) const {
  return shape.cached_width() * kKvBlockTokens * sizeof(float);
}

void ReferenceBackend::store_kv(const Tensor& x, KvCache& cache, const BatchLayout& layout) {
  const auto& store = static_cast<const ReferenceKvCache&>(cache);
  const AttentionShape& shape = cache.shape();
  const std::int64_t width = shape.cached_width();
  for_each_token(layout, [&](int row, const std::int32_t* block_table, int position) {
    float* slot = store.slot(block_table, position);
    std::copy_n(x.data<float>(row) + x.cols() - width, width, slot);
    for (float* head = slot; store.is_int8 && head < slot + width; head += shape.head_dim) {
      round_to_int8({head, head + shape.latent_dim});
      round_to_int8({head + shape.latent_dim, head + shape.head_dim});
    }
  });
}

Tensor ReferenceBackend::attend(const Tensor& x, const KvCache& cache, const BatchLayout& layout,
                                const AttentionParams& params) {
  const auto& store = static_cast<const ReferenceKvCache&>(cache);
  const AttentionShape& shape = cache.shape();
  const std::int64_t d = shape.head_dim;
  Tensor y = temporary(DType::float32, x.rows(), shape.output_width());
  for_each_token(layout, [&](int row, const std::int32_t* block_table, int position) {
    const int first = params.window == 0 ? 0 : std::max(0, position + 1 - params.window);
    for (std::int64_t head = 0; head < shape.heads; ++head) {
      const std::int64_t key = head / (shape.heads / shape.kv_heads) * d;
      const std::int64_t value = shape.is_compressed() ? key : shape.kv_width() + key;
      const double slope = params.slopes ? params.slopes.data<float>()[head] : 0;
      std::vector<double> scores;
      for (int j = first; j <= position; ++j) {
        const double score =
            host_math::dot(x.data<float>(row) + head * d, store.slot(block_table, j) + key, d);
        scores.push_back(host_math::softcapped(params.scale * score, params.softcap) -
                         slope * (position - j));
      }
      if (params.sinks) scores.push_back(params.sinks.data<float>()[head]);
      const std::vector<double> probabilities = host_math::softmax(scores);
      for (int i = 0; i < shape.value_dim(); ++i) {
        double sum = 0;
        for (int j = first; j <= position; ++j)
          sum += probabilities[j - first] * store.slot(block_table, j)[value + i];
        y.data<float>(row)[head * shape.value_dim() + i] = static_cast<float>(sum);
      }
    }
  });
  return y;
}

}  // namespace kbit
