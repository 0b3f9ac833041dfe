#pragma once

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {

/// Makes the factors of float products, and multiplies them: in 16-bit integers where that is
/// allowed and the CPU gains by it. Otherwise a factor is the matrix itself.
class Factors {
 public:
  Factors(const Kernels& kernels, bool may_round)
      : kernels_(kernels), rounds_(may_round && kernels.shorts.multiply != nullptr) {}

  bool rounds() const { return rounds_; }

  /// Room that lasts as long as this does, for a whole tensor as a left or a right factor.
  Rounding room_for_left(const Tensor& x) {
    const std::int64_t lanes = kernels_.strip_rows / 2;
    return room_for(x, x.rows(), round_up(divide_up(x.cols(), 2), lanes), x.rows());
  }
  Rounding room_for_right(const Tensor& x) {
    return room_for(x, divide_up(x.rows(), 2), spread_step(x.cols()), x.cols());
  }

  Strided left(const Rounding& x) const {
    if (rounds_) kernels_.shorts.round_rows(x);
    return made(x);
  }
  Strided right(const Rounding& x) const {
    if (rounds_) kernels_.shorts.round_columns(x);
    return made(x);
  }
  /// The left factor that is the transpose of `x`.
  Strided transposed_left(const Rounding& x) const {
    const Strided columns = right(x);
    return {columns.data, 1, columns.row_step, columns.scales};
  }

  /// Some rows of a left factor.
  Rounding rows_of(Rounding a, std::int64_t first, std::int64_t count) const {
    a.x += first * a.step;
    a.rows = count;
    if (rounds_) {
      a.words += first * a.word_step;
      a.scales += first;
    }
    return a;
  }
  /// A right factor without its first rows, an even number, and its first columns.
  Strided from(Strided b, std::int64_t row, std::int64_t col) const {
    b.data += (rounds_ ? row / 2 : row) * b.row_step + col;
    if (rounds_) b.scales += col;
    return b;
  }

  void multiply(const FloatProduct& product) const {
    (rounds_ ? kernels_.shorts.multiply : kernels_.multiply_floats)(product);
  }
  /// Gives `part` its factors and depth, from some rows and columns of two that were made before.
  void multiply_part(const Rounding& a, std::int64_t first_row, const Rounding& b,
                     std::int64_t first_col, FloatProduct part) const {
    part.a = made(rows_of(a, first_row, part.rows));
    part.b = from(made(b), 0, first_col);
    part.depth = b.rows;
    multiply(part);
  }

 private:
  /// What `left` or `right` gave.
  Strided made(const Rounding& x) const {
    return rounds_ ? Strided{x.words, x.word_step, 1, x.scales} : Strided{x.x, x.step};
  }

  Rounding room_for(const Tensor& x, std::int64_t rows, std::int64_t step, std::int64_t scales) {
    Rounding result{x.data<float>(), x.cols(), x.rows(), x.cols()};
    if (!rounds_) return result;
    rooms_.push_back(x.backend().temporary(DType::float32, 1, rows * step + scales));
    result.words = rooms_.back().data<float>();
    result.word_step = step;
    result.scales = result.words + rows * step;
    return result;
  }

  const Kernels& kernels_;
  const bool rounds_;
  std::vector<Tensor> rooms_;
};

}  // namespace kbit::cpu
