// Divides the backward matmul dx = dy · W among threads. Each thread transposes only a slice of W's
// columns at a time, so no dequantized copy of W exists. See kernels/matmul/gemm_backward.h.
#include "backend/cpu/matmul_backward.h"

#include "backend/cpu/prepared_input.h"

namespace kbit::cpu {
namespace {

/// Divides the columns of dx among the threads, and takes the tokens in steps.
class ColumnSlices {
 public:
  struct Task {
    const ResultTile& tile;
    std::int64_t next_token;
    std::byte* slice;
    bool is_new;
    PrefetchQueue& prefetches;
  };

  /// Threads get equal shards of the columns, cut into slices of this width, which suits the widest
  /// tiles. A shard's last slice may grow to `max_columns`, since a narrow one would not repay
  /// reading dy again.
  static constexpr std::int64_t kUsualColumns = 128;

  ColumnSlices(Machine& machine, const Tensor& dx, Into into, std::int64_t max_columns)
      : machine_(machine),
        dx_(dx),
        into_(into),
        bypasses_caches_(into == Into::replace && outgrows_caches(dx)),
        panel_rows_(machine.kernels.panel_rows),
        panels_(divide_up(dx.cols(), panel_rows_)),
        shards_(std::min<std::int64_t>(panels_, machine.pool.size())),
        max_columns_(std::min(shard_columns(), max_columns)),
        shard_slices_(1 + divide_up(shard_columns() - max_columns_, kUsualColumns)),
        step_(task_tokens(dx.rows(), machine.kernels)) {}

  /// `multiply(task)` fills its tile, and first transposes its slice of W if that is new.
  template <class Multiply>
  void run(std::int64_t bytes_per_column, const Multiply& multiply) const {
    const auto zone = machine_.zone("matmul, backward");
    const std::int64_t threads = machine_.pool.size();
    const Scratch<std::byte> slices(dx_.backend(), threads * max_columns_ * bytes_per_column);
    const Scratch<float> tiles(dx_.backend(), threads * step_ * max_columns_);
    const std::int64_t steps = divide_up(dx_.rows(), step_);
    // A thread that steals another's task transposes that slice for itself.
    std::vector<std::int64_t> held(threads, -1);
    machine_.pool.run(shards_ * shard_slices_ * steps, [&](std::int64_t index, int thread) {
      const std::int64_t slice = index / steps;
      const std::int64_t token = index % steps * step_;
      const std::int64_t first = start_of(slice);
      const std::int64_t end = start_of(slice + 1);
      // A smaller shard may need one slice less.
      if (first == end) return;
      const ResultTile tile{.values = tiles.at(thread * step_ * max_columns_),
                            .step = end - first,
                            .first_token = token,
                            .tokens = std::min(step_, dx_.rows() - token),
                            .first_col = first,
                            .cols = std::min(end, dx_.cols()) - first};
      PrefetchQueue prefetches;
      for (std::int64_t t = 0; !bypasses_caches_ && t < tile.tokens; ++t)
        prefetches.add(dx_.data<float>(token + t) + first, tile.cols * sizeof(float));
      multiply(Task{.tile = tile,
                    .next_token = (index + 1) % steps * step_,
                    .slice = slices.at(thread * max_columns_ * bytes_per_column),
                    .is_new = std::exchange(held[thread], slice) != slice,
                    .prefetches = prefetches});
      write(tile);
    });
  }

  Columns columns(const Weights& weights, const ResultTile& tile, std::int64_t first_row,
                  std::int64_t rows) const {
    return {.matrix = &on_cpu(*weights.matrix).packed,
            .rows = weights.matrix->rows(),
            .gains = weights.gain.data<float>(),
            .first_row = first_row,
            .blocks = static_cast<int>(divide_up(rows, kBlock)),
            .first_col = tile.first_col,
            .panels = static_cast<int>(tile.step / panel_rows_)};
  }

 private:
  std::int64_t shard_columns() const { return divide_up(panels_, shards_) * panel_rows_; }

  std::int64_t start_of(std::int64_t slice) const {
    const auto shard = [&](std::int64_t i) { return i * panels_ / shards_ * panel_rows_; };
    return shard(slice / shard_slices_) + slice % shard_slices_ * kUsualColumns;
  }

  void write(const ResultTile& tile) const {
    for (std::int64_t t = 0; t < tile.tokens; ++t) {
      float* out = dx_.data<float>(tile.first_token + t) + tile.first_col;
      machine_.kernels.apply_epilogue({.y = {tile.values + t * tile.step},
                                       .activation = Activation::none,
                                       .residual = into_ == Into::add ? out : nullptr,
                                       .out = out,
                                       .count = tile.cols,
                                       .bypasses_caches = bypasses_caches_});
    }
  }

  Machine& machine_;
  const Tensor& dx_;
  const Into into_;
  const bool bypasses_caches_;
  const std::int64_t panel_rows_;
  const std::int64_t panels_;
  const std::int64_t shards_;
  const std::int64_t max_columns_;
  const std::int64_t shard_slices_;
  const std::int64_t step_;
};

void backward_in_floats(Machine& machine, const View& dy, const Weights& weights, const Tensor& dx,
                        Into into) {
  const PreparedInput input(machine, dy, Slots::in_order(dy.rows, machine.kernels), nullptr,
                            {InputForm::Kind::floats, DType::float32, 0});
  // Training's memory plan has no room for wider slices of floats.
  const ColumnSlices slices(machine, dx, into, ColumnSlices::kUsualColumns);
  const auto multiply = [&](const ColumnSlices::Task& task) {
    const auto& [tile, next_token, slice, is_new, prefetches] = task;
    const Columns columns = slices.columns(weights, tile, 0, dy.cols);
    if (is_new) machine.kernels.transpose_float32(columns, slice);
    const PackedMatrix matrix{.layout = Layout::float32, .data = slice, .blocks = columns.blocks};
    machine.kernels.matmul({&matrix, 0, columns.panels, input.get(), tile.first_token,
                            static_cast<int>(tile.tokens), tile.values, next_token, &prefetches});
  };
  slices.run(round_up(dy.cols, kBlock) * std::int64_t{sizeof(float)}, multiply);
}

void backward_in_integers(CpuBackend& cpu, const View& dy, const Weights& weights, const Tensor& dx,
                          Into into) {
  Machine& machine = cpu.machine();
  const QuantizedGradient gradient(cpu, {&weights, 1}, dy.rows);
  {
    const auto zone = machine.zone("quantizing inputs");
    const std::int64_t width = machine.kernels.tile_tokens;
    machine.for_each(divide_up(dy.rows, width), width * dy.cols, [&](std::int64_t tile, int) {
      alignas(kLine) float values[kMaxTileTokens][kKBlock];
      const std::int64_t token = tile * width;
      for (std::int64_t first = 0; first < dy.cols; first += kKBlock) {
        for (std::int64_t t = 0; t < std::min(dy.rows - token, width); ++t) {
          const float* from = dy.at(token + t, first);
          if (first + 3L * kKBlock <= dy.cols) prefetch(from + 2L * kKBlock, sizeof(values[t]));
          std::copy_n(from, std::min<std::int64_t>(kKBlock, dy.cols - first), values[t]);
        }
        gradient.put(values[0], kKBlock, 0, first, token);
      }
    });
  }
  matmul_transposed(machine, gradient, {&weights, 1}, dx, into);
}

/// The product has its columns in the matrix's order, so they are scattered to that of the inputs.
void backward_permuted(CpuBackend& cpu, const View& dy, const Weights& weights, const Tensor& dx,
                       Into into) {
  const Tensor permuted = cpu.temporary(DType::float32, dx.rows(), dx.cols());
  backward_in_integers(cpu, dy, weights, permuted, Into::replace);
  const std::int32_t* order = on_cpu(*weights.matrix).input.column_order;
  cpu.machine().for_each(dx.rows(), dx.cols(), [&](std::int64_t row, int) {
    const float* from = permuted.data<float>(row);
    float* to = dx.data<float>(row);
    for (std::int64_t i = 0; i < dx.cols(); ++i)
      to[order[i]] = from[i] + (into == Into::add ? to[order[i]] : 0);
  });
}

}  // namespace

QuantizedGradient::QuantizedGradient(CpuBackend& cpu, std::span<const Weights> group,
                                     std::int64_t tokens)
    : kernels_(cpu.machine().kernels),
      group_(group),
      tokens_(tokens),
      tiles_(divide_up(tokens, kernels_.tile_tokens)) {
  for (const Weights& weights : group)
    first_k_blocks_.push_back(k_blocks() + divide_up(weights.matrix->rows(), kKBlock));
  data_ = {cpu, k_blocks() * tiles_};
  // Tiles are multiplied whole, so the last one's padding must be zero.
  for (std::int64_t k_block = 0; k_block < k_blocks(); ++k_block) *tile(k_block, tokens - 1) = {};
}

void QuantizedGradient::put(float* values, std::int64_t step, size_t member, std::int64_t first,
                            std::int64_t token) const {
  round(values, step, std::min<std::int64_t>(kernels_.tile_tokens, tokens_ - token),
        group_[member].matrix->rows() - first,
        *tile(first_k_blocks_[member] + first / kKBlock, token));
}

void QuantizedGradient::replace(float* values, size_t member, std::int64_t first,
                                std::int64_t token) const {
  GradientTile alone{};
  round(values, kKBlock, 1, group_[member].matrix->rows() - first, alone);
  GradientTile& whole = *tile(first_k_blocks_[member] + first / kKBlock, token);
  const std::int64_t place = token % kernels_.tile_tokens;
  whole.scales[place] = alone.scales[0];
  for (int b = 0; b < kBlocksPerKBlock; ++b) whole.blocks[b][place] = alone.blocks[b][0];
}

void QuantizedGradient::round(float* values, std::int64_t step, std::int64_t tokens,
                              std::int64_t left, GradientTile& out) const {
  const auto count = std::min<std::int64_t>(kKBlock, left);
  for (std::int64_t t = 0; count % kBlock != 0 && t < tokens; ++t)
    std::fill(values + t * step + count, values + t * step + round_up(count, kBlock), 0.0F);
  kernels_.quantize_gradient(values, step, static_cast<int>(tokens),
                             static_cast<int>(divide_up(count, kBlock)), out);
}

void matmul_transposed(Machine& machine, const QuantizedGradient& dy,
                       std::span<const Weights> group, const Tensor& dx, Into into,
                       const std::function<void(const ResultTile&)>& update) {
  const Kernels& kernels = machine.kernels;
  const ColumnSlices slices(machine, dx, into, kSliceColumns);
  const auto multiply = [&](const ColumnSlices::Task& task) {
    const auto& [tile, next_token, slice, is_new, prefetches] = task;
    std::int64_t k_block = 0;
    for (const Weights& weights : group) {
      const std::int64_t rows = weights.matrix->rows();
      for (std::int64_t first = 0; first < rows; first += kKBlock, ++k_block) {
        const Columns columns =
            slices.columns(weights, tile, first, std::min<std::int64_t>(kKBlock, rows - first));
        std::byte* own = slice + k_block * tile.step * kKBlockColumnBytes;
        if (is_new) kernels.transpose_k_block(columns, own);
        const std::int64_t next = (k_block + 1) % dy.k_blocks();
        kernels.gemm_backward(
            {.weights = own,
             .panels = columns.panels,
             .blocks = columns.blocks,
             .tiles = dy.tile(k_block, tile.first_token),
             .tile_count = static_cast<int>(divide_up(tile.tokens, kernels.tile_tokens)),
             .out = tile.values,
             .adds = k_block > 0,
             .next_weights = slice + next * tile.step * kKBlockColumnBytes,
             .next_tiles = dy.tile(next, next > 0 ? tile.first_token : next_token),
             .prefetches = k_block + 3 >= dy.k_blocks() ? &prefetches : nullptr});
      }
    }
    if (update) update(tile);
  };
  slices.run(dy.k_blocks() * kKBlockColumnBytes, multiply);
}

void CpuBackend::linear_backward(const Tensor& dy, std::span<const Weights> group, const Tensor& dx,
                                 Into into) {
  if (dy.rows() == 0) return;
  std::int64_t column = 0;
  for (const Weights& weights : group) {
    const View own(dy, column, weights.matrix->rows());
    if (on_cpu(*weights.matrix).column_order) {
      backward_permuted(*this, own, weights, dx, into);
    } else if (has_integers(on_cpu(*weights.matrix).packed.layout)) {
      backward_in_integers(*this, own, weights, dx, into);
    } else {
      backward_in_floats(machine_, own, weights, dx, into);
    }
    into = Into::add;
    column += own.cols;
  }
}

Tensor CpuBackend::squared_row_norms(const Matrix& matrix) {
  const std::int64_t panel_rows = machine_.kernels.panel_rows;
  const Tensor squares = allocate(DType::float32, 1, round_up(matrix.rows(), panel_rows));
  machine_.for_each(squares.cols() / panel_rows, matrix.cols(), [&](std::int64_t panel, int) {
    machine_.kernels.row_squares(on_cpu(matrix).packed, panel, matrix.cols(),
                                 squares.data<float>() + panel * panel_rows);
  });
  return squares.columns(0, matrix.rows());
}

}  // namespace kbit::cpu
