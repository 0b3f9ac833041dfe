#include "ops/unshared.h"

namespace kbit::ops {

Tensor UnsharedPart::spread(const Tensor& dy) const {
  Backend& backend = dy.backend();
  Tensor whole = backend.temporary(DType::float32, sources.rows(), dy.cols());
  backend.clear(whole);
  backend.scatter_add_rows(dy.slice(first_row, own_rows.rows()), own_rows, whole);
  return whole;
}

void UnsharedPart::add_gradient(const Tensor& d_whole, std::int64_t rows, Tensor& dx) const {
  Backend& backend = d_whole.backend();
  if (!dx) {
    dx = backend.temporary(DType::float32, rows, d_whole.cols());
    backend.clear(dx);
  }
  backend.scatter_add_rows(d_whole, sources, dx);
}

Tensor mix_unshared(std::span<const UnsharedPart> parts,
                    const std::function<Tensor(const UnsharedPart&)>& mix) {
  const std::int64_t rows = parts.back().first_row + parts.back().own_rows.rows();
  Backend& backend = parts.back().own_rows.backend();
  Tensor y;
  for (const UnsharedPart& part : parts) {
    Tensor own = backend.gather_rows(mix(part), part.own_rows);
    if (parts.size() == 1) return own;
    if (!y) y = backend.temporary(DType::float32, rows, own.cols());
    backend.copy(own, y.slice(part.first_row, own.rows()), Into::replace);
  }
  return y;
}

}  // namespace kbit::ops
