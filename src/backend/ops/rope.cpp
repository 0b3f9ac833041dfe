#include "backend/ops/rope.h"

#include <cmath>
#include <tuple>
#include <utility>

namespace kbit {

Tensor RopeOps::rope_table(const BatchLayout& layout, const Rope& rope) {
  const auto positions = on_host<std::int32_t>(layout.positions);
  const auto lengths = on_host<std::int32_t>(layout.lengths);
  const auto frequencies = on_host(rope.frequencies);
  const std::int64_t pairs = frequencies.cols();
  const auto table = on_host(temporary(DType::float32, positions.rows(), rope.table_width()));
  for (std::int64_t row = 0; row < table.rows(); ++row) {
    const bool is_long = frequencies.rows() > 1 && *lengths[row] > rope.switch_length;
    for (std::int64_t i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(*positions[row]) * frequencies[is_long ? 1 : 0][i];
      table[row][i] = std::cos(angle) * rope.magnitude;
      table[row][pairs + i] = std::sin(angle) * rope.magnitude;
    }
    if (rope.query_period == 0) continue;
    const int periods = *positions[row] / rope.query_period;
    table[row][2 * pairs] = 1 + rope.query_growth * std::log(static_cast<float>(1 + periods));
  }
  return table.commit();
}

void RopeOps::apply_rope(const Tensor& qkv, const AttentionShape& shape, const Tensor& table,
                         RopeStyle style, RopeDirection direction) {
  const auto host_qkv = on_host(qkv);
  const auto host_table = on_host(table);
  const std::int64_t pairs = table.cols() / 2;
  for (std::int64_t row = 0; row < qkv.rows(); ++row) {
    const float* cos = host_table[row];
    const float* sin = cos + pairs;
    for (std::int64_t head = 0; head < shape.heads + shape.kv_heads; ++head) {
      float* x = host_qkv[row] + head * shape.head_dim;
      for (std::int64_t i = 0; i < pairs; ++i) {
        float& a = x[style == RopeStyle::neox ? i : 2 * i];
        float& b = x[style == RopeStyle::neox ? i + pairs : 2 * i + 1];
        const float sine = direction == RopeDirection::forward ? sin[i] : -sin[i];
        std::tie(a, b) = std::pair(a * cos[i] - b * sine, b * cos[i] + a * sine);
      }
      if (table.cols() == 2 * pairs || head >= shape.heads) continue;
      for (std::int64_t i = 0; i < 2 * pairs; ++i) x[i] *= sin[pairs];
    }
  }
  host_qkv.commit();
}

}  // namespace kbit
