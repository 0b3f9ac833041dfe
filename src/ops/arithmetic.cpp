#include <utility>
#include <vector>

#include "ops/ops.h"

namespace kbit::ops {
namespace {

/// `part_of(whole, offset, size)` is a part's view in the result, and `size_of_part` gives its
/// size.
template <class Size, class Part>
Value concat(Tape& tape, std::span<const Value> parts, Tensor whole, const Size& size_of_part,
             const Part& part_of) {
  std::vector<std::pair<GradientSlot, std::int64_t>> slots;
  bool needs_grad = false;
  std::int64_t offset = 0;
  for (const Value& part : parts) {
    const std::int64_t size = size_of_part(part.data);
    whole.backend().copy(part.data, part_of(whole, offset, size), Into::replace);
    offset += size;
    if (tape.is_on()) slots.emplace_back(part, size);
    needs_grad = needs_grad || tape.needs_grad(part);
  }
  Value y{std::move(whole)};
  if (!needs_grad) return y;
  tape.record(y, [slots, part_of](const Tensor& dy) {
    std::int64_t first = 0;
    for (const auto& [slot, size] : slots) {
      if (slot) {
        const auto [target, into] = slot.open(dy.backend());
        dy.backend().copy(part_of(dy, first, size), target, into);
      }
      first += size;
    }
  });
  return y;
}

/// Consecutive columns of a part that go to consecutive columns of a whole.
struct ColumnRun {
  std::int64_t in_part;
  std::int64_t in_whole;
  std::int64_t count;
};

std::vector<ColumnRun> column_runs(std::span<const std::int64_t> columns, std::int64_t width) {
  std::vector<ColumnRun> runs;
  for (std::int64_t i = 0; i < std::ssize(columns); ++i) {
    if (columns[i] < 0 || columns[i] >= width) continue;
    if (runs.empty() || runs.back().in_part + runs.back().count != i ||
        runs.back().in_whole + runs.back().count != columns[i]) {
      runs.push_back({i, columns[i], 0});
    }
    ++runs.back().count;
  }
  return runs;
}

}  // namespace

Tensor column_sums(const Tensor& x) {
  Backend& backend = x.backend();
  Tensor sums = backend.temporary(DType::float32, 1, x.cols());
  backend.matmul(backend.upload(std::vector<float>(x.rows(), 1)), x, 1, sums, Into::replace);
  return sums;
}

Value scale_add(Tape& tape, const Value& x, float factor, const Value& other) {
  Value y{x.data.backend().scale_add(x.data, factor, other.data)};
  if (!tape.needs_grad(x, other)) return y;
  const bool is_row = other && other.data.rows() != x.data.rows();
  tape.record(
      y, [dx = GradientSlot(x), d_other = GradientSlot(other), factor, is_row](const Tensor& dy) {
        if (dx) dx.add(dy.backend().scale_add(dy, factor, {}));
        if (d_other) d_other.add(is_row ? column_sums(dy) : dy);
      });
  return y;
}

Value scale_columns(Tape& tape, const Value& x, const Value& row) {
  Value y{x.data.backend().multiply(x.data, row.data)};
  if (!tape.needs_grad(x, row)) return y;
  const Tensor saved = row.requires_grad() ? tape.save(x.data) : Tensor();
  tape.record(y, [dx = GradientSlot(x), saved, row](const Tensor& dy) {
    if (saved) GradientSlot(row).add(column_sums(dy.backend().multiply(dy, Tape::restore(saved))));
    if (dx) dx.add(dy.backend().multiply(dy, row.data));
  });
  return y;
}

Value project(Tape& tape, const Value& x, const Value& matrix) {
  Backend& backend = x.data.backend();
  Value y{backend.temporary(DType::float32, x.data.rows(), matrix.data.rows())};
  backend.matmul(x.data, View(matrix.data).transposed(), 1, y.data, Into::replace);
  if (!tape.needs_grad(x, matrix)) return y;
  const Tensor saved = matrix.requires_grad() ? tape.save(x.data) : Tensor();
  tape.record(y, [&backend, dx = GradientSlot(x), saved, matrix](const Tensor& dy) {
    if (saved) {
      const auto [target, into] = GradientSlot(matrix).open(backend);
      backend.matmul(View(dy).transposed(), Tape::restore(saved), 1, target, into);
    }
    if (!dx) return;
    const auto [target, into] = dx.open(backend);
    backend.matmul(dy, matrix.data, 1, target, into);
  });
  return y;
}

Value reshape(Tape& tape, const Value& x, std::int64_t cols) {
  Value y{x.data.reshaped(x.data.rows() * x.data.cols() / cols, cols)};
  if (!tape.needs_grad(x)) return y;
  tape.record(y, [dx = GradientSlot(x), rows = x.data.rows(),
                  width = x.data.cols()](const Tensor& dy) { dx.add(dy.reshaped(rows, width)); });
  return y;
}

Value gate(Tape& tape, const Value& x, const Value& gates, Activation activation) {
  Value y{x.data.backend().gate(x.data, gates.data, activation)};
  if (!tape.needs_grad(x, gates)) return y;
  tape.record(y, [dx = GradientSlot(x), d_gates = GradientSlot(gates), saved = tape.save(x.data),
                  saved_gates = tape.save(gates.data), activation](const Tensor& dy) {
    const auto gradients = dy.backend().gate_backward(Tape::restore(saved),
                                                      Tape::restore(saved_gates), activation, dy);
    dx.add(gradients.first);
    d_gates.add(gradients.second);
  });
  return y;
}

Value gather_columns(Tape& tape, const Value& x, const Tensor& columns) {
  Value y{x.data.backend().gather_columns(x.data, columns)};
  if (!tape.needs_grad(x)) return y;
  tape.record(y, [dx = GradientSlot(x), columns, cols = x.data.cols()](const Tensor& dy) {
    dx.add(dy.backend().gather_columns_backward(dy, columns, cols));
  });
  return y;
}

Value transpose(Tape& tape, const Value& x) {
  Backend& backend = x.data.backend();
  Value y{backend.temporary(DType::float32, x.data.cols(), x.data.rows())};
  backend.copy(View(x.data).transposed(), y.data, Into::replace);
  if (!tape.needs_grad(x)) return y;
  tape.record(y, [&backend, dx = GradientSlot(x)](const Tensor& dy) {
    const auto [target, into] = dx.open(backend);
    backend.copy(View(dy).transposed(), target, into);
  });
  return y;
}

Value gather_rows(Tape& tape, const Value& table, const Tensor& indices) {
  Backend& backend = table.data.backend();
  Value y{backend.gather_rows(table.data, indices)};
  if (!tape.needs_grad(table)) return y;
  tape.record(y, [&backend, d_table = GradientSlot(table), indices](const Tensor& dy) {
    const auto [target, into] = d_table.open(backend);
    if (into == Into::replace) backend.clear(target);
    backend.scatter_add_rows(dy, indices, target);
  });
  return y;
}

Value scatter_rows(Tape& tape, const Value& x, const Tensor& indices, std::int64_t rows) {
  Backend& backend = x.data.backend();
  Value y{backend.temporary(DType::float32, rows, x.data.cols())};
  backend.clear(y.data);
  backend.scatter_add_rows(x.data, indices, y.data);
  if (!tape.needs_grad(x)) return y;
  tape.record(y, [dx = GradientSlot(x), indices](const Tensor& dy) {
    dx.add(dy.backend().gather_rows(dy, indices));
  });
  return y;
}

Value slice_columns(Tape& tape, const Value& x, std::int64_t first, std::int64_t count) {
  Backend& backend = x.data.backend();
  Value y{backend.temporary(DType::float32, x.data.rows(), count)};
  backend.copy({x.data, first, count}, y.data, Into::replace);
  if (!tape.needs_grad(x)) return y;
  tape.record(y, [&backend, dx = GradientSlot(x), first](const Tensor& dy) {
    const auto [target, into] = dx.open(backend);
    if (into == Into::replace) backend.clear(target);
    backend.copy(dy, {target, first, dy.cols()}, Into::add);
  });
  return y;
}

Value concat_columns(Tape& tape, std::span<const Value> parts) {
  std::int64_t cols = 0;
  for (const Value& part : parts) cols += part.data.cols();
  const Tensor& first = parts.front().data;
  return concat(
      tape, parts, first.backend().temporary(DType::float32, first.rows(), cols),
      [](const Tensor& part) { return part.cols(); },
      [](const Tensor& whole, std::int64_t offset, std::int64_t size) {
        return View(whole, offset, size);
      });
}

Value concat_rows(Tape& tape, std::span<const Value> parts) {
  std::int64_t rows = 0;
  for (const Value& part : parts) rows += part.data.rows();
  const Tensor& first = parts.front().data;
  return concat(
      tape, parts, first.backend().temporary(DType::float32, rows, first.cols()),
      [](const Tensor& part) { return part.rows(); },
      [](const Tensor& whole, std::int64_t offset, std::int64_t size) {
        return View(whole.slice(offset, size));
      });
}

Value replace_columns(Tape& tape, const Value& whole, const Value& part,
                      std::span<const std::int64_t> columns) {
  Backend& backend = whole.data.backend();
  const std::vector<ColumnRun> runs = column_runs(columns, whole.data.cols());
  for (const auto [from, to, count] : runs)
    backend.copy({part.data, from, count}, {whole.data, to, count}, Into::replace);
  Value y{whole.data};
  if (!tape.needs_grad(whole, part)) return y;
  tape.record(y, [&backend, runs, d_whole = GradientSlot(whole), d_part = GradientSlot(part),
                  width = part.data.cols()](const Tensor& dy) {
    const Tensor taken = backend.temporary(DType::float32, dy.rows(), width);
    const Tensor zeros = backend.temporary(DType::float32, dy.rows(), width);
    backend.clear(taken);
    backend.clear(zeros);
    for (const auto [from, to, count] : runs) {
      backend.copy({dy, to, count}, {taken, from, count}, Into::replace);
      backend.copy({zeros, from, count}, {dy, to, count}, Into::replace);
    }
    d_part.add(taken);
    d_whole.add(dy);
  });
  return y;
}

Value dropout(Tape& tape, const Value& x, float probability, std::uint64_t key) {
  if (probability == 0) return x;
  Value y{x.data.backend().dropout(x.data, probability, key)};
  if (!tape.needs_grad(x)) return y;
  tape.record(y, [dx = GradientSlot(x), probability, key](const Tensor& dy) {
    dx.add(dy.backend().dropout(dy, probability, key));
  });
  return y;
}

}  // namespace kbit::ops
