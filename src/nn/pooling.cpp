#include "nn/pooling.h"

#include <algorithm>

#include "backend/backend.h"

namespace kbit {

void Pooler::add(const Pooling& pooling, int position, const Tensor& rows) {
  // This bounds the copy on the host.
  constexpr std::int64_t kRowsAtOnce = 64;
  const std::int64_t width = rows.cols();
  sums_.resize(width);
  for (std::int64_t first = std::max(0, pooling.first_position - position); first < rows.rows();
       first += kRowsAtOnce) {
    const std::int64_t count = std::min(kRowsAtOnce, rows.rows() - first);
    const std::vector<float> values = rows.backend().download<float>(rows.slice(first, count));
    for (std::int64_t row = 0; row < count; ++row) {
      const auto weight = static_cast<double>(
          pooling.mode == Pooling::Mode::weighted_mean ? position + first + row + 1 : 1);
      for (std::int64_t col = 0; col < width; ++col)
        sums_[col] += weight * values[row * width + col];
      total_weight_ += weight;
    }
  }
}

std::vector<float> Pooler::result(float scale) const {
  std::vector<float> values(sums_.size());
  std::ranges::transform(sums_, values.begin(), [&](double sum) {
    return static_cast<float>(sum / (total_weight_ * scale));
  });
  return values;
}

}  // namespace kbit
