#include "backend/cuda/kernels/activations.h"
#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/vec8.h"
#include "base/random.h"

namespace kbit::cuda {
namespace {

KBIT_DEVICE void combine(const Combine& a) {
  const Cell at = own_vec8(a.cols + a.padding);
  if (at.row >= a.rows) return;
  Vec8 x{};
  if (a.is_from_transposed) {
    each([&](int i) {
      if (at.col + i < a.cols) x[i] = load_value(a.from, at.col + i, at.row);
    });
  } else {
    x = load_vec8(a.from, at.row, at.col, a.cols);
  }
  const float factor = a.factor * (a.row_factors != nullptr ? a.row_factors[at.row] : 1);
  each([&](int i) { x[i] *= factor; });
  if (a.times) {
    const Vec8 times = load_vec8(a.times, at.row, at.col, a.cols);
    each([&](int i) { x[i] *= times[i]; });
  }
  if (a.plus) {
    const Vec8 plus = load_vec8(a.plus, at.row, at.col, a.cols);
    each([&](int i) { x[i] += plus[i]; });
  }
  store_vec8(a.to, at.row, at.col, a.cols + a.padding, x);
}

KBIT_DEVICE void combine_many(const CombineMany& a) {
  combine(a.jobs[block_index().y]);
}

KBIT_DEVICE void dropout(const Dropout& a) {
  const Cell at = own_vec8(a.cols);
  if (at.row >= a.rows) return;
  const auto least = static_cast<unsigned>(lroundf(a.rate * 0x10000));
  const float factor = a.rate < 1 ? 1 / (1 - a.rate) : 0;
  const std::uint64_t key = mix_bits(a.key + at.row) + at.col;
  const std::uint64_t bits[2] = {mix_bits(key), mix_bits(key + 4)};
  const Vec8 x = load_vec8(a.from, at.row, at.col, a.cols);
  Vec8 y = load_vec8(a.plus, at.row, at.col, a.cols);
  each([&](int i) { y[i] += x[i] * ((bits[i / 4] >> i % 4 * 16 & 0xFFFF) >= least ? factor : 0); });
  store_vec8(a.to, at.row, at.col, a.cols, y);
}

KBIT_DEVICE void gather_rows(const GatherRows& a) {
  const Cell at = own_vec8(a.cols);
  if (at.row >= a.rows) return;
  store_vec8(a.to, at.row, at.col, a.cols, load_vec8(a.table, a.indices[at.row], at.col, a.cols));
}

// The first row with an index adds all rows with that index, so the order is fixed.
KBIT_DEVICE void scatter_add_rows(const ScatterAddRows& a) {
  const int own = block_index().x;
  const std::int32_t index = a.indices[own];
  for (int first = 0; first < a.rows; first += kWarpLanes) {
    const int candidate = first + lane_index();
    std::uint32_t matches = ballot(candidate < a.rows && a.indices[candidate] == index);
    for (; matches != 0; matches &= matches - 1) {
      const int row = first + count_bits(~matches & (matches - 1));
      if (row < own) return;
      for (int col = thread_index() * kVecSize; col < a.cols; col += kBlockThreads * kVecSize) {
        const Vec8 x = load_vec8(a.from, row, col, a.cols);
        Vec8 sum = load_vec8(a.table, index, col, a.cols);
        each([&](int i) { sum[i] += x[i]; });
        store_vec8(a.table, index, col, a.cols, sum);
      }
    }
  }
}

KBIT_DEVICE Vec8 load_up(const Rows& products, Cell at, int cols, const Epilogue& steps) {
  return steps.gated ? load_vec8(products.from(0, cols), at.row, at.col, cols) : Vec8{};
}

KBIT_DEVICE void activate(const Activate& a) {
  const Cell at = own_vec8(a.cols);
  if (at.row >= a.rows) return;
  const Vec8 x = load_vec8(a.products, at.row, at.col, a.cols);
  const Vec8 up = load_up(a.products, at, a.cols, a.steps);
  Vec8 y = load_vec8(a.steps.residual, at.row, at.col, a.cols);
  each([&](int i) { y[i] += apply_epilogue(a.steps, x[i], up[i]); });
  store_vec8(a.to, at.row, at.col, a.cols, y);
}

KBIT_DEVICE void activate_backward(const ActivateBackward& a) {
  const Cell at = own_vec8(a.cols);
  if (at.row >= a.rows) return;
  const Vec8 dy = load_vec8(a.dy, at.row, at.col, a.cols);
  Vec8 x = load_vec8(a.products, at.row, at.col, a.cols);
  Vec8 up = load_up(a.products, at, a.cols, a.steps);
  each([&](int i) {
    const WithDerivative gate = activated(a.steps.activation, x[i]);
    const float other = a.steps.gated ? up[i] : 1;
    const float d = dy[i] * apply_softcap(gate.value * other, a.steps.softcap).derivative;
    x[i] = d * other * gate.derivative;
    up[i] = d * gate.value;
  });
  store_vec8(a.to, at.row, at.col, a.cols, x);
  if (a.steps.gated) store_vec8(a.to.from(0, a.cols), at.row, at.col, a.cols, up);
}

/// Copies the 16 bytes at `offset`, or those that are left. Without a source they are zeros.
KBIT_DEVICE void copy_piece(const HostCopy& copy, std::int64_t offset) {
  constexpr std::int64_t kPiece = sizeof(Words);
  const Words words =
      copy.source != nullptr ? *reinterpret_cast<const Words*>(copy.source + offset) : Words{};
  if (offset + kPiece <= copy.bytes && is_aligned(copy.target)) {
    *reinterpret_cast<Words*>(copy.target + offset) = words;
    return;
  }
  each<kPiece>([&](int i) {
    if (offset + i < copy.bytes)
      copy.target[offset + i] = static_cast<std::byte>(words[i / 4] >> i % 4 * 8);
  });
}

KBIT_DEVICE void clear(const Clear& a) {
  copy_piece({a.memory, nullptr, a.bytes}, flat_index() * std::int64_t{sizeof(Words)});
}

KBIT_DEVICE void copy_from_host(const CopyFromHost& a) {
  constexpr int kPiece = sizeof(Words);
  const HostCopy copy = a.copies[block_index().x];
  for (int at = thread_index() * kPiece; at < copy.bytes; at += kBlockThreads * kPiece)
    copy_piece(copy, at);
}

}  // namespace

void add_elementwise_kernels(KernelTable& table) {
  add_kernel<combine>(table);
  add_kernel<combine_many>(table);
  add_kernel<dropout>(table);
  add_kernel<gather_rows>(table);
  add_kernel<scatter_add_rows>(table);
  add_kernel<activate>(table);
  add_kernel<activate_backward>(table);
  add_kernel<clear>(table);
  add_kernel<copy_from_host>(table);
  // Only a launch without overlap is sure to see what the host has just written.
  table.back().may_overlap = false;
}

}  // namespace kbit::cuda
