#include "ops/head_loss.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "base/error.h"

namespace kbit::ops {
namespace {

HeadLossResult allocate_result(const Tensor& hidden, const HeadLoss& loss, bool has_gradient) {
  Backend& backend = hidden.backend();
  return {
      backend.temporary(DType::float32, hidden.rows(), loss.has_statistics ? 4 : 2),
      has_gradient ? backend.temporary(DType::float32, hidden.rows(), hidden.cols()) : Tensor()};
}

/// Writes the losses of a chunk. Unless `weight` is 0, its logits become their gradient.
void apply_loss(const HeadLoss& loss, const Tensor& logits, std::int64_t first_row,
                const Tensor& losses, float weight) {
  Backend& backend = logits.backend();
  const std::int64_t count = logits.rows();
  if (loss.teacher) {
    return backend.divergence(logits, loss.teacher(first_row, count), {loss.beta, loss.temperature},
                              losses, weight);
  }
  if (loss.temperature != 1)
    backend.scale_rows(logits, backend.upload(std::vector(count, 1 / loss.temperature), count));
  backend.cross_entropy(logits, loss.targets.slice(first_row, count), losses,
                        weight / loss.temperature);
}

}  // namespace

HeadLossResult head_losses(const Tape& tape, const Value& hidden, const HeadFunction& head,
                           const HeadLoss& loss) {
  Backend& backend = hidden.data.backend();
  const std::int64_t rows = hidden.data.rows();
  const float weight = tape.is_on() ? loss.weight : 0;
  HeadLossResult result = allocate_result(hidden.data, loss, weight != 0 && hidden.requires_grad());
  const Tensor& d_hidden = result.d_hidden;
  if (d_hidden) backend.clear(d_hidden);
  for (std::int64_t first = 0; first < rows; first += loss.chunk_rows) {
    const std::int64_t count = std::min(loss.chunk_rows, rows - first);
    const Value part{hidden.data.slice(first, count),
                     d_hidden ? std::make_shared<Tensor>(d_hidden.slice(first, count)) : nullptr};
    Tape own = weight != 0 ? tape.sibling() : tape.paused();
    const Value logits = head(own, part, first);
    apply_loss(loss, logits.data, first, result.losses.slice(first, count), weight);
    if (weight == 0) continue;
    if (loss.row_weights) backend.scale_rows(logits.data, loss.row_weights.slice(first, count));
    GradientSlot(logits).add(logits.data);
    own.backward();
  }
  return result;
}

HeadLossResult fused_head_losses(const Tensor& hidden, const LmHead& head, const HeadLoss& loss) {
  KBIT_CHECK(!loss.row_weights && !loss.teacher);
  Backend& backend = hidden.backend();
  HeadLossResult result = allocate_result(hidden, loss, loss.weight != 0);
  // A fused head is linear, so the temperature can be applied to its input.
  const Tensor input =
      loss.temperature != 1 ? backend.scale_add(hidden, 1 / loss.temperature, {}) : hidden;
  for (std::int64_t first = 0; first < hidden.rows(); first += loss.chunk_rows) {
    const std::int64_t count = std::min(loss.chunk_rows, hidden.rows() - first);
    backend.head_loss(input.slice(first, count), head, loss.targets.slice(first, count),
                      result.losses.slice(first, count), loss.weight / loss.temperature,
                      result.d_hidden ? result.d_hidden.slice(first, count) : Tensor());
  }
  return result;
}

}  // namespace kbit::ops
