#pragma once

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {

/// Prepares the operands of a GEMM and runs it: as an int16 GEMM where that is allowed and faster,
/// and otherwise as a float GEMM on the matrices themselves.
class GemmOperands {
 public:
  GemmOperands(const Kernels& kernels, bool may_quantize)
      : kernels_(kernels), is_int16_(may_quantize && kernels.int16.multiply != nullptr) {}

  bool is_int16() const { return is_int16_; }

  /// Allocates room for a whole tensor as a left or a right operand. It lasts as long as this
  /// object.
  Int16Operand room_for_left(const Tensor& x) {
    const std::int64_t lanes = kernels_.panel_rows / 2;
    return room_for(x, x.rows(), round_up(divide_up(x.cols(), 2), lanes), x.rows());
  }
  Int16Operand room_for_right(const Tensor& x) {
    return room_for(x, divide_up(x.rows(), 2), padded_stride(x.cols()), x.cols());
  }

  Strided left(const Int16Operand& x) const {
    if (is_int16_) kernels_.int16.quantize_rows(x);
    return made(x);
  }
  Strided right(const Int16Operand& x) const {
    if (is_int16_) kernels_.int16.quantize_columns(x);
    return made(x);
  }
  /// The left operand that is the transpose of `x`.
  Strided transposed_left(const Int16Operand& x) const {
    const Strided columns = right(x);
    return {columns.data, 1, columns.row_step, columns.scales};
  }

  /// Some rows of a left operand.
  Int16Operand rows_of(Int16Operand a, std::int64_t first, std::int64_t count) const {
    a.x += first * a.step;
    a.rows = count;
    if (is_int16_) {
      a.words += first * a.word_step;
      a.scales += first;
    }
    return a;
  }
  /// A right operand without its first rows, an even number, and its first columns.
  Strided from(Strided b, std::int64_t row, std::int64_t col) const {
    b.data += (is_int16_ ? row / 2 : row) * b.row_step + col;
    if (is_int16_) b.scales += col;
    return b;
  }

  void multiply(const GemmArgs& args) const {
    (is_int16_ ? kernels_.int16.multiply : kernels_.float_gemm)(args);
  }
  /// Runs `part` on some rows of `a` and some columns of `b`, which were both prepared before.
  void multiply_part(const Int16Operand& a, std::int64_t first_row, const Int16Operand& b,
                     std::int64_t first_col, GemmArgs part) const {
    part.a = made(rows_of(a, first_row, part.rows));
    part.b = from(made(b), 0, first_col);
    part.depth = b.rows;
    multiply(part);
  }

 private:
  /// The operand that `left` or `right` returned for `x`.
  Strided made(const Int16Operand& x) const {
    return is_int16_ ? Strided{x.words, x.word_step, 1, x.scales} : Strided{x.x, x.step};
  }

  Int16Operand room_for(const Tensor& x, std::int64_t rows, std::int64_t step,
                        std::int64_t scales) {
    Int16Operand result{x.data<float>(), x.cols(), x.rows(), x.cols()};
    if (!is_int16_) return result;
    rooms_.push_back(x.backend().temporary(DType::float32, 1, rows * step + scales));
    result.words = rooms_.back().data<float>();
    result.word_step = step;
    result.scales = result.words + rows * step;
    return result;
  }

  const Kernels& kernels_;
  const bool is_int16_;
  std::vector<Tensor> rooms_;
};

}  // namespace kbit::cpu
