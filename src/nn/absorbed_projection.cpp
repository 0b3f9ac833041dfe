#include "nn/absorbed_projection.h"

#include <iterator>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kbit {

AbsorbedProjection::AbsorbedProjection(const Parameters& parameters, ModuleId id)
    : id_(id),
      weights_(parameters.absorbed.at(id)),
      head_numbers_(parameters.head_numbers),
      heads_(std::ssize(weights_.keys)),
      key_dim_(weights_.keys[0][0].matrix->cols()),
      value_dim_(weights_.values[0][0].matrix->rows()),
      latent_dim_(weights_.values[0][0].matrix->cols()) {}

Value AbsorbedProjection::to_latent(const Value& queries, const Mode& mode) const {
  KBIT_CHECK(!mode.tape.is_on());
  if (!mode.segments.empty() && mode.adapts(id_)) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return to_latent(rows_of(queries, segment), own);
    });
  }
  const ModuleAdapter* adapter = mode.adapter_of(id_);
  if (adapter == nullptr || !adapter->lora)
    return {base(queries.data, Direction::to_latent, adapter)};

  const Lora& lora = *adapter->lora;
  Backend& backend = queries.data.backend();
  const Tensor x = rescaled(queries.data, lora, Direction::to_latent);
  const Tensor y = base(x, Direction::to_latent, adapter);
  const std::int64_t rows = x.rows() * heads_;
  const std::int64_t rank = lora.a.data.rows();
  const Tensor middle = backend.temporary(DType::float32, x.rows(), heads_ * rank);
  multiply_heads(x, lora.b.data, Direction::to_latent, middle, Into::replace);
  backend.matmul(middle.reshaped(rows, rank), lora.a.data, lora.scale,
                 y.reshaped(rows, latent_dim_), Into::add);
  return {y};
}

Value AbsorbedProjection::from_latent(const Value& results, const Mode& mode) const {
  if (!mode.segments.empty() && mode.adapts(id_)) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return from_latent(rows_of(results, segment), own);
    });
  }
  const ModuleAdapter* adapter = mode.adapter_of(id_);
  const Tensor& x = results.data;
  Tensor y = base(x, Direction::from_latent, adapter);
  if (adapter == nullptr || !adapter->lora) return {y};

  const Lora& lora = *adapter->lora;
  Backend& backend = x.backend();
  const std::int64_t rows = x.rows() * heads_;
  const std::int64_t rank = lora.a.data.rows();
  const Tensor middle = backend.temporary(DType::float32, rows, rank);
  backend.matmul(x.reshaped(rows, latent_dim_), View(lora.a.data).transposed(), lora.scale, middle,
                 Into::replace);
  multiply_heads(middle.reshaped(x.rows(), heads_ * rank), lora.b.data, Direction::from_latent, y,
                 Into::add);
  y = rescaled(y, lora, Direction::from_latent);
  if (!lora.bias) return {y};
  const Tensor bias =
      backend.scale_add(part_of(lora.bias.data, Direction::from_latent), lora.scale, {});
  return {backend.scale_add(y, 1, bias)};
}

Range AbsorbedProjection::rows_for(Direction direction) const {
  return direction == Direction::to_latent ? Range{0, key_dim_} : Range{key_dim_, value_dim_};
}

Tensor AbsorbedProjection::base(const Tensor& x, Direction direction,
                                const ModuleAdapter* adapter) const {
  Backend& backend = x.backend();
  const bool is_key = direction == Direction::to_latent;
  const std::int64_t width = heads_ * (is_key ? latent_dim_ : value_dim_);
  if (adapter != nullptr && adapter->weight) {
    Tensor y = backend.temporary(DType::float32, x.rows(), width);
    multiply_heads(x, adapter->weight.data, direction, y, Into::replace);
    return y;
  }
  return backend
      .grouped_linear(x.reshaped(x.rows() * heads_, x.cols() / heads_),
                      head_numbers(backend, x.rows()), is_key ? weights_.keys : weights_.values, {})
      .reshaped(x.rows(), width);
}

void AbsorbedProjection::multiply_heads(const Tensor& x, const Tensor& matrix, Direction direction,
                                        const Tensor& y, Into into) const {
  const Range rows = rows_for(direction);
  const std::int64_t inputs = x.cols() / heads_;
  const std::int64_t outputs = y.cols() / heads_;
  for (std::int64_t head = 0; head < heads_; ++head) {
    const View own(matrix.slice(head * (key_dim_ + value_dim_) + rows.first, rows.count));
    x.backend().matmul({x, head * inputs, inputs},
                       direction == Direction::to_latent ? own : own.transposed(), 1,
                       {y, head * outputs, outputs}, into);
  }
}

Tensor AbsorbedProjection::part_of(const Tensor& row, Direction direction) const {
  const Range own = rows_for(direction);
  const Tensor part = row.backend().temporary(DType::float32, heads_, own.count);
  row.backend().copy({row.reshaped(heads_, key_dim_ + value_dim_), own.first, own.count}, part,
                     Into::replace);
  return part.reshaped(1, heads_ * own.count);
}

Tensor AbsorbedProjection::rescaled(const Tensor& x, const Lora& lora, Direction direction) const {
  if (!lora.magnitude) return x;
  Backend& backend = x.backend();
  return backend.multiply(
      x, part_of(backend.multiply(lora.inverse_norms, lora.magnitude.data), direction));
}

/// [tokens, heads], with each row counting from 0.
Tensor AbsorbedProjection::head_numbers(Backend& backend, std::int64_t tokens) const {
  Tensor& numbers = *head_numbers_;
  if (numbers.rows() < tokens || numbers.cols() != heads_) {
    numbers = backend.allocate(DType::int32, round_up(tokens, 512), heads_);
    std::vector<std::int32_t> values(numbers.rows() * heads_);
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<std::int32_t>(i % heads_);
    backend.write(numbers, values.data());
  }
  return numbers.slice(0, tokens);
}

}  // namespace kbit
