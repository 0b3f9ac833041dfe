#include "backend/ops/tensor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "backend/ops/host_math.h"
#include "base/error.h"
#include "base/random.h"

namespace kbit {

void TensorOps::for_rows(std::int64_t rows, std::int64_t /*cols*/,
                         const std::function<void(std::int64_t row)>& body) {
  for (std::int64_t row = 0; row < rows; ++row) body(row);
}

void TensorOps::copy(const View& from, const View& to, Into into) {
  KBIT_CHECK(from.rows == to.rows && from.cols == to.cols && to.col_step == 1);
  const auto host_from = on_host(from.tensor);
  const auto host_to = on_host(to.tensor);
  const auto copy_row = [&](std::int64_t row) {
    const float* source = host_from[0] + from.offset(row, 0);
    float* target = host_to[0] + to.offset(row, 0);
    const std::int64_t step = from.col_step;
    if (into == Into::replace) std::fill_n(target, to.cols, 0.0F);
    for (std::int64_t i = 0, cols = to.cols; i < cols; ++i) target[i] += source[i * step];
  };
  // A std::function that wraps a reference allocates nothing, which decode steps rely on.
  for_rows(to.rows, to.cols, std::ref(copy_row));
  host_to.commit();
}

Tensor TensorOps::transposed_copy(const Tensor& x) {
  Tensor y = allocate(DType::float32, x.cols(), x.rows());
  copy(View(x).transposed(), y, Into::replace);
  return y;
}

void TensorOps::matmul(const View& a, const View& b, float factor, const View& c, Into into) {
  const auto host_a = on_host(a.tensor);
  const auto host_b = on_host(b.tensor);
  const auto host_c = on_host(c.tensor);
  for (std::int64_t m = 0; m < c.rows; ++m) {
    for (std::int64_t n = 0; n < c.cols; ++n) {
      double sum = 0;
      for (std::int64_t k = 0; k < a.cols; ++k)
        sum += static_cast<double>(host_a[0][a.offset(m, k)]) * host_b[0][b.offset(k, n)];
      host_math::store(host_c[0][c.offset(m, n)], factor * sum, into);
    }
  }
  host_c.commit();
}

Tensor TensorOps::scale_add(const Tensor& x, float factor, const Tensor& other) {
  const auto host_x = on_host(x);
  const auto addend = on_host(other);
  const auto y = on_host(temporary(DType::float32, x.rows(), x.cols()));
  for (std::int64_t row = 0; row < x.rows(); ++row) {
    for (std::int64_t i = 0; i < x.cols(); ++i)
      y[row][i] = host_x[row][i] * factor + (other ? addend[row % other.rows()][i] : 0);
  }
  return y.commit();
}

Tensor TensorOps::multiply(const Tensor& x, const Tensor& other) {
  const auto host_x = on_host(x);
  const auto factors = on_host(other);
  const auto y = on_host(temporary(DType::float32, x.rows(), x.cols()));
  const auto multiply_row = [&](std::int64_t row) {
    std::transform(host_x[row], host_x[row + 1], factors[row % other.rows()], y[row],
                   std::multiplies());
  };
  for_rows(x.rows(), x.cols(), std::ref(multiply_row));
  return y.commit();
}

void TensorOps::scale_rows(const Tensor& x, const Tensor& factors) {
  const auto values = on_host(x);
  const auto host_factors = on_host(factors);
  const auto scale_row = [&](std::int64_t row) {
    const float factor = *host_factors[row];
    for (float& value : std::span(values[row], values[row + 1])) value *= factor;
  };
  for_rows(x.rows(), x.cols(), std::ref(scale_row));
  values.commit();
}

void drop_out(std::span<const float> x, float probability, std::uint64_t key, std::int64_t row,
              std::int64_t first, float* y) {
  const auto threshold = static_cast<unsigned>(std::lround(probability * 0x10000));
  const std::array<float, 2> factors{0, probability < 1 ? 1 / (1 - probability) : 0};
  const std::uint64_t row_key = mix_bits(key + row) + first;
  // One 64-bit hash decides four values.
  for (size_t i = 0; i < x.size(); i += 4) {
    std::uint64_t bits = mix_bits(row_key + i);
    for (size_t j = i; j < std::min(i + 4, x.size()); ++j, bits >>= 16)
      y[j] = x[j] * factors[(bits & 0xFFFF) >= threshold ? 1 : 0];
  }
}

Tensor TensorOps::dropout(const Tensor& x, float probability, std::uint64_t key) {
  const auto host_x = on_host(x);
  const auto y = on_host(temporary(DType::float32, x.rows(), x.cols()));
  for_rows(x.rows(), x.cols(), [&](std::int64_t row) {
    drop_out({host_x[row], host_x[row + 1]}, probability, key, row, 0, y[row]);
  });
  return y.commit();
}

Tensor TensorOps::gather_rows(const Tensor& table, const Tensor& indices) {
  const auto ids = on_host<std::int32_t>(indices);
  const auto y = on_host(temporary(DType::float32, indices.rows(), table.cols()));
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    KBIT_CHECK(*ids[row] >= 0 && *ids[row] < table.rows());
    const auto source = on_host<std::byte>(table.slice(*ids[row], 1));
    convert(source[0], table.dtype(), y[row], DType::float32, table.cols());
  }
  return y.commit();
}

void TensorOps::scatter_add_rows(const Tensor& dy, const Tensor& indices, const Tensor& table) {
  const auto host_dy = on_host(dy);
  const auto ids = on_host<std::int32_t>(indices);
  for (std::int64_t row = 0; row < dy.rows(); ++row) {
    const auto sum = on_host(table.slice(*ids[row], 1));
    std::transform(host_dy[row], host_dy[row + 1], sum[0], sum[0], std::plus());
    sum.commit();
  }
}

Tensor TensorOps::compress(const Tensor& x, DType dtype) {
  const auto y = on_host<std::byte>(temporary(dtype, x.rows(), x.cols()));
  convert(on_host<std::byte>(x)[0], x.dtype(), y[0], dtype, x.rows() * x.cols());
  return y.commit();
}

}  // namespace kbit
