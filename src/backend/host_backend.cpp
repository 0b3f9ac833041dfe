#include "backend/host_backend.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <new>
#include <numeric>

#include "base/error.h"
#include "base/pages.h"
#include "base/random.h"

namespace kbit {

std::shared_ptr<std::byte> allocate_host(size_t bytes) {
  if (bytes >= Pages::kHugePage) {
    const auto pages = std::make_shared<Pages>(bytes, Pages::Size::huge);
    return {pages, pages->data()};
  }
  constexpr std::align_val_t kLine{64};
  return {static_cast<std::byte*>(::operator new(bytes, kLine)),
          [](std::byte* memory) { ::operator delete(memory, kLine); }};
}

Tensor HostBackend::temporary(DType dtype, std::int64_t rows, std::int64_t cols) {
  return {*this, arena_.take(rows * cols * size_of(dtype)), dtype, rows, cols};
}

Tensor HostBackend::allocate(DType dtype, std::int64_t rows, std::int64_t cols) {
  return {*this, allocate_host(rows * cols * size_of(dtype)), dtype, rows, cols};
}

Tensor HostBackend::borrow(const HostMatrix& table, std::shared_ptr<const void> owner) {
  std::shared_ptr<std::byte> memory(owner, const_cast<std::byte*>(table.data));
  return {*this, std::move(memory), table.dtype, table.rows, table.cols};
}

void HostBackend::write(const Tensor& target, const void* source) {
  std::copy_n(static_cast<const std::byte*>(source), target.bytes(), target.data<std::byte>());
}

void HostBackend::read(const Tensor& source, void* target) {
  std::copy_n(source.data<std::byte>(), source.bytes(), static_cast<std::byte*>(target));
}

void HostBackend::clear(const Tensor& target) {
  std::memset(target.data<std::byte>(), 0, target.bytes());
}

Tensor HostBackend::gather_rows(const Tensor& table, const Tensor& indices) {
  const HostMatrix source{table.data<std::byte>(), table.dtype(), table.rows(), table.cols()};
  Tensor y = temporary(DType::float32, indices.rows(), table.cols());
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    const std::int32_t index = *indices.data<std::int32_t>(row);
    KBIT_CHECK(index >= 0 && index < table.rows());
    convert(source.row(index), table.dtype(), y.data<float>(row), DType::float32, table.cols());
  }
  return y;
}

Tensor HostBackend::rope_table(const BatchLayout& layout, const Rope& rope) {
  const std::int64_t pairs = rope.frequencies.cols();
  Tensor table = temporary(DType::float32, layout.positions.rows(), 2 * pairs);
  for (std::int64_t row = 0; row < table.rows(); ++row) {
    const auto position = static_cast<float>(*layout.positions.data<std::int32_t>(row));
    const bool is_long =
        rope.frequencies.rows() > 1 && *layout.lengths.data<std::int32_t>(row) > rope.switch_length;
    const float* frequencies = rope.frequencies.data<float>(is_long ? 1 : 0);
    for (std::int64_t i = 0; i < pairs; ++i) {
      const float angle = position * frequencies[i];
      table.data<float>(row)[i] = std::cos(angle) * rope.magnitude;
      table.data<float>(row)[pairs + i] = std::sin(angle) * rope.magnitude;
    }
  }
  return table;
}

void HostBackend::for_rows(std::int64_t rows, std::int64_t /*cols*/,
                           const std::function<void(std::int64_t row)>& body) {
  for (std::int64_t row = 0; row < rows; ++row) body(row);
}

void HostBackend::copy(const View& from, const View& to, Into into) {
  KBIT_CHECK(from.rows == to.rows && from.cols == to.cols && to.col_step == 1);
  for_rows(to.rows, to.cols, [&](std::int64_t row) {
    const float* source = from.at(row, 0);
    float* target = to.at(row, 0);
    const std::int64_t step = from.col_step;
    if (into == Into::replace) std::fill_n(target, to.cols, 0.0F);
    for (std::int64_t i = 0, cols = to.cols; i < cols; ++i) target[i] += source[i * step];
  });
}

Tensor HostBackend::multiply(const Tensor& x, const Tensor& other) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  for_rows(x.rows(), x.cols(), [&](std::int64_t row) {
    std::transform(x.data<float>(row), x.data<float>(row + 1),
                   other.data<float>(row % other.rows()), y.data<float>(row), std::multiplies());
  });
  return y;
}

void drop_out(std::span<const float> x, float share, std::uint64_t key, std::int64_t row,
              std::int64_t first, float* y) {
  const auto least = static_cast<unsigned>(std::lround(share * 0x10000));
  const std::array<float, 2> factors{0, share < 1 ? 1 / (1 - share) : 0};
  const std::uint64_t row_key = mix_bits(key + row) + first;
  for (size_t i = 0; i < x.size(); i += 4) {
    std::uint64_t bits = mix_bits(row_key + i);
    for (size_t j = i; j < std::min(i + 4, x.size()); ++j, bits >>= 16)
      y[j] = x[j] * factors[(bits & 0xFFFF) >= least ? 1 : 0];
  }
}

Tensor HostBackend::dropout(const Tensor& x, float share, std::uint64_t key) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  for_rows(x.rows(), x.cols(), [&](std::int64_t row) {
    drop_out({x.data<float>(row), x.data<float>(row + 1)}, share, key, row, 0, y.data<float>(row));
  });
  return y;
}

void HostBackend::scatter_add_rows(const Tensor& dy, const Tensor& indices, const Tensor& table) {
  for (std::int64_t row = 0; row < dy.rows(); ++row) {
    float* sum = table.data<float>(*indices.data<std::int32_t>(row));
    std::transform(dy.data<float>(row), dy.data<float>(row + 1), sum, sum, std::plus());
  }
}

Tensor HostBackend::moe_route_backward(const Tensor& logits, const Routing& routing,
                                       bool renormalize, const Tensor& dy) {
  Tensor dx = temporary(DType::float32, logits.rows(), logits.cols());
  for_rows(logits.rows(), logits.cols() * 8, [&](std::int64_t row) {
    const std::int32_t* experts = routing.experts.data<std::int32_t>(row);
    const float* weights = routing.weights.data<float>(row);
    const float* z = logits.data<float>(row);
    float* dz = dx.data<float>(row);
    const float mean = std::inner_product(weights, weights + dy.cols(), dy.data<float>(row), 0.0F);
    // Rescaled weights are a softmax over the chosen experts alone.
    for (std::int64_t i = 0; i < dx.cols(); ++i)
      dz[i] = renormalize ? 0 : -mean * weights[0] * std::exp(z[i] - z[experts[0]]);
    for (std::int64_t k = 0; k < dy.cols(); ++k)
      dz[experts[k]] = weights[k] * (dy.data<float>(row)[k] - mean);
  });
  return dx;
}

std::pair<Tensor, Tensor> HostBackend::moe_combine_backward(const Tensor& y, const Tensor& weights,
                                                            const Tensor& dy) {
  Tensor d_rows = temporary(DType::float32, y.rows(), y.cols());
  Tensor d_weights = temporary(DType::float32, weights.rows(), weights.cols());
  for_rows(y.rows(), y.cols(), [&](std::int64_t row) {
    const float* d = dy.data<float>(row / weights.cols());
    const float share = weights.data<float>()[row];
    std::transform(d, d + y.cols(), d_rows.data<float>(row), [&](float x) { return x * share; });
    d_weights.data<float>()[row] = std::transform_reduce(d, d + y.cols(), y.data<float>(row), 0.0F);
  });
  return {d_rows, d_weights};
}

}  // namespace kbit
