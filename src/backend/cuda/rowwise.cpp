// The operations that work on each row by itself: element-wise ones, norms and RoPE.
#include "backend/cuda/matmul.h"
#include "base/error.h"

namespace kbit::cuda {
namespace {

bool is_transposed(const View& view) {
  return view.col_step != 1 || view.row_step < view.cols;
}

/// The rows of a view as they are stored, ignoring any transposition.
Rows stored_rows(const View& view) {
  return {reinterpret_cast<std::byte*>(view.at(0, 0)),
          is_transposed(view) ? view.col_step : view.row_step};
}

/// Calls `visit(norm, first column)` for the query heads, and for the key heads.
template <class Visitor>
void for_query_and_key_norms(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                             const Norm& keys, const Visitor& visit) {
  visit(span_of(queries, qkv.rows(), shape.heads), 0);
  if (shape.kv_heads != 0) visit(span_of(keys, qkv.rows(), shape.kv_heads), shape.query_width());
}

}  // namespace

Tensor CudaBackend::gather_rows(const Tensor& table, const Tensor& indices) {
  Tensor y = temporary(DType::float32, indices.rows(), table.cols());
  stream_->launch(GatherRows{rows_of(table), indices.data<std::int32_t>(), rows_of(y),
                             narrow(y.rows()), narrow(y.cols())},
                  vec8s_for(y.rows(), y.cols()));
  return y;
}

void CudaBackend::scatter_add_rows(const Tensor& dy, const Tensor& indices, const Tensor& table) {
  stream_->launch(ScatterAddRows{rows_of(dy), indices.data<std::int32_t>(), rows_of(table),
                                 narrow(dy.rows()), narrow(dy.cols())},
                  {dy.rows()});
}

Tensor CudaBackend::scale_add(const Tensor& x, float factor, const Tensor& other) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  combine({.from = rows_of(x),
           .to = rows_of(y),
           .rows = narrow(x.rows()),
           .cols = narrow(x.cols()),
           .factor = factor,
           .plus = repeated(other)});
  return y;
}

Tensor CudaBackend::multiply(const Tensor& x, const Tensor& other) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  combine({.from = rows_of(x),
           .to = rows_of(y),
           .rows = narrow(x.rows()),
           .cols = narrow(x.cols()),
           .times = repeated(other)});
  return y;
}

void CudaBackend::scale_rows(const Tensor& x, const Tensor& factors) {
  combine({.from = rows_of(x),
           .to = rows_of(x),
           .rows = narrow(x.rows()),
           .cols = narrow(x.cols()),
           .row_factors = factors.data<float>()});
}

Tensor CudaBackend::compress(const Tensor& x, DType dtype) {
  Tensor y = temporary(dtype, x.rows(), x.cols());
  combine({rows_of(x), rows_of(y), narrow(x.rows()), narrow(x.cols())});
  return y;
}

void CudaBackend::copy(const View& from, const View& to, Into into) {
  KBIT_CHECK(from.rows == to.rows && from.cols == to.cols && !is_transposed(to));
  combine({.from = stored_rows(from),
           .to = stored_rows(to),
           .rows = narrow(to.rows),
           .cols = narrow(to.cols),
           .plus = into == Into::add ? stored_rows(to) : Rows(),
           .is_from_transposed = is_transposed(from)});
}

void CudaBackend::matmul(const View& a, const View& b, float factor, const View& c, Into into) {
  const Rows plus = into == Into::add ? stored_rows(c) : Rows();
  if (a.cols == 0) return combine({plus, stored_rows(c), narrow(c.rows), narrow(c.cols)});
  stream_->multiply({stored_rows(a), stored_rows(b), stored_rows(c), plus, c.rows, c.cols, a.cols,
                     factor, is_transposed(a), is_transposed(b)});
}

Tensor CudaBackend::dropout(const Tensor& x, float probability, std::uint64_t key) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  stream_->launch(
      Dropout{rows_of(x), rows_of(y), {}, narrow(x.rows()), narrow(x.cols()), probability, key},
      vec8s_for(x.rows(), x.cols()));
  return y;
}

Tensor CudaBackend::activate(const Tensor& y, const LinearOptions& options) {
  Tensor out = temporary(DType::float32, y.rows(), y.cols() / (options.gated ? 2 : 1));
  stream_->launch(Activate{rows_of(y),
                           rows_of(out),
                           narrow(out.rows()),
                           narrow(out.cols()),
                           {options.activation, options.gated, options.softcap}},
                  vec8s_for(out.rows(), out.cols()));
  return out;
}

Tensor CudaBackend::activate_backward(const Tensor& y, const LinearOptions& options,
                                      const Tensor& dy) {
  Tensor dx = temporary(DType::float32, y.rows(), y.cols());
  stream_->launch(ActivateBackward{rows_of(y), rows_of(dy), rows_of(dx), narrow(dy.rows()),
                                   narrow(dy.cols()), epilogue_of(options)},
                  vec8s_for(dy.rows(), dy.cols()));
  return dx;
}

Tensor CudaBackend::normalize(const Tensor& x, const Norm& norm) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  stream_->launch(Normalize{rows_of(x), rows_of(y), span_of(norm, x.rows())}, {x.rows()});
  return y;
}

Tensor CudaBackend::normalize_backward(const Tensor& x, const Norm& norm, const Tensor& dy) {
  Tensor dx = temporary(DType::float32, x.rows(), x.cols());
  stream_->launch(NormalizeBackward{rows_of(x), rows_of(dy), rows_of(dx), span_of(norm, x.rows())},
                  {x.rows()});
  return dx;
}

void CudaBackend::qk_norm(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                          const Norm& keys) {
  for_query_and_key_norms(qkv, shape, queries, keys, [&](const NormSpan& norm, std::int64_t col) {
    const Rows x = rows_of(qkv).from(0, col);
    stream_->launch(Normalize{x, x, norm}, warps_for(qkv.rows() * norm.heads), kWarpForEachHead);
  });
}

void CudaBackend::qk_norm_backward(const Tensor& qkv, const AttentionShape& shape,
                                   const Norm& queries, const Norm& keys, const Tensor& dy) {
  for_query_and_key_norms(qkv, shape, queries, keys, [&](const NormSpan& norm, std::int64_t col) {
    const Rows d = rows_of(dy).from(0, col);
    stream_->launch(NormalizeBackward{rows_of(qkv).from(0, col), d, d, norm},
                    warps_for(qkv.rows() * norm.heads), kWarpForEachHead);
  });
}

Tensor CudaBackend::rope_table(const BatchLayout& layout, const Rope& rope) {
  const Tensor& frequencies = rope.frequencies;
  Tensor table = temporary(DType::float32, layout.positions.rows(), rope.table_width());
  stream_->launch(
      RopeTable{layout.positions.data<std::int32_t>(), layout.lengths.data<std::int32_t>(),
                frequencies.data<float>(),
                frequencies.rows() > 1 ? frequencies.data<float>(1) : nullptr, rope.switch_length,
                rope.magnitude, table.data<float>(), narrow(table.rows()),
                narrow(frequencies.cols()), rope.query_growth, rope.query_period},
      threads_for(table.rows() * frequencies.cols()));
  return table;
}

RopeAngles angles_of(const Tensor& table, const AttentionShape& shape, RopeStyle style,
                     RopeDirection direction) {
  const int pairs = narrow(table.cols() / 2);
  return {table.data<float>(), pairs, style == RopeStyle::interleaved,
          direction == RopeDirection::forward ? 1.0F : -1.0F,
          table.cols() > 2 * pairs ? shape.heads : 0};
}

void CudaBackend::apply_rope(const Tensor& qkv, const AttentionShape& shape, const Tensor& table,
                             RopeStyle style, RopeDirection direction) {
  const int heads = shape.heads + shape.kv_heads;
  const RopeAngles angles = angles_of(table, shape, style, direction);
  stream_->launch(ApplyRope{rows_of(qkv), angles, narrow(qkv.rows()), heads, shape.head_dim},
                  {threads_for(qkv.rows() * angles.pairs).x, divide_up(heads, ApplyRope::kHeads)});
}

}  // namespace kbit::cuda
