// Products with a matrix's transpose, of which each thread holds only a panel at a time.
#include "backend/cpu/linear_backward.h"

#include "backend/cpu/prepared_input.h"

namespace kbit::cpu {
namespace {

/// Shares out the columns of a result, and takes the tokens in steps.
class Panels {
 public:
  Panels(Machine& machine, const Tensor& dx, Into into)
      : machine_(machine),
        dx_(dx),
        into_(into),
        strip_rows_(machine.kernels.strip_rows),
        strips_(divide_up(dx.cols(), strip_rows_)),
        count_(
            std::min(strips_, round_up(divide_up(dx.cols(), kPanelColumns), machine.pool.size()))),
        step_(round_up(divide_up(dx.rows(), divide_up(dx.rows(), kMostTokens)),
                       machine.kernels.tile_tokens)) {}

  /// `multiply(tile, next_token, panel)` fills a tile. At token 0 it must fill the panel first.
  template <class Multiply>
  void run(std::int64_t bytes_per_column, const Multiply& multiply) const {
    const auto zone = machine_.zone("products, backward");
    const std::int64_t most_cols = divide_up(strips_, count_) * strip_rows_;
    const std::int64_t threads = machine_.pool.size();
    const Scratch<std::byte> panels(dx_.backend(), threads * most_cols * bytes_per_column);
    const Scratch<float> tiles(dx_.backend(), threads * step_ * most_cols);
    machine_.pool.run(count_, [&](std::int64_t panel, int thread) {
      const std::int64_t first = panel * strips_ / count_ * strip_rows_;
      const std::int64_t end = (panel + 1) * strips_ / count_ * strip_rows_;
      for (std::int64_t token = 0; token < dx_.rows(); token += step_) {
        const ResultTile tile{.values = tiles.at(thread * step_ * most_cols),
                              .step = end - first,
                              .first_token = token,
                              .tokens = std::min(step_, dx_.rows() - token),
                              .first_col = first,
                              .cols = std::min(end, dx_.cols()) - first};
        multiply(tile, token + step_ < dx_.rows() ? token + step_ : 0,
                 panels.at(thread * most_cols * bytes_per_column));
        write(tile);
      }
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
            .strips = static_cast<int>(tile.step / strip_rows_)};
  }

 private:
  static constexpr std::int64_t kMostTokens = 192;

  void write(const ResultTile& tile) const {
    const bool bypasses_caches = into_ == Into::replace && outgrows_caches(dx_);
    for (std::int64_t t = 0; t < tile.tokens; ++t) {
      float* out = dx_.data<float>(tile.first_token + t) + tile.first_col;
      if (!bypasses_caches && t + kRowsAhead < tile.tokens)
        prefetch(out + kRowsAhead * dx_.cols(), tile.cols * sizeof(float));
      machine_.kernels.finish({.y = {tile.values + t * tile.step},
                               .activation = Activation::none,
                               .residual = into_ == Into::add ? out : nullptr,
                               .out = out,
                               .count = tile.cols,
                               .bypasses_caches = bypasses_caches});
    }
  }

  Machine& machine_;
  const Tensor& dx_;
  const Into into_;
  const std::int64_t strip_rows_;
  const std::int64_t strips_;
  const std::int64_t count_;
  const std::int64_t step_;
};

void backward_in_floats(Machine& machine, const View& dy, const Weights& weights, const Tensor& dx,
                        Into into) {
  const PreparedInput input(machine, dy, Slots::in_order(dy.rows, machine.kernels), nullptr,
                            {InputForm::Kind::floats, DType::float32, 0});
  const Panels panels(machine, dx, into);
  const auto multiply = [&](const ResultTile& tile, std::int64_t next_token, std::byte* panel) {
    const Columns columns = panels.columns(weights, tile, 0, dy.cols);
    if (tile.first_token == 0) machine.kernels.transpose_exactly(columns, panel);
    const PackedMatrix matrix{.layout = Layout::float32, .data = panel, .blocks = columns.blocks};
    machine.kernels.multiply({&matrix, 0, columns.strips, input.get(), tile.first_token,
                              static_cast<int>(tile.tokens), tile.values, next_token});
  };
  panels.run(round_up(dy.cols, kBlock) * std::int64_t{sizeof(float)}, multiply);
}

void backward_in_integers(CpuBackend& cpu, const View& dy, const Weights& weights, const Tensor& dx,
                          Into into) {
  Machine& machine = cpu.machine();
  const RoundedGradient gradient(cpu, {&weights, 1}, dy.rows);
  {
    const auto zone = machine.zone("rounding inputs");
    const std::int64_t width = machine.kernels.tile_tokens;
    machine.for_each(divide_up(dy.rows, width), width * dy.cols, [&](std::int64_t tile, int) {
      alignas(kLine) float values[kSlab];
      for (std::int64_t first = 0; first < dy.cols; first += kSlab) {
        for (std::int64_t t = tile * width; t < std::min(dy.rows, (tile + 1) * width); ++t) {
          if (first + 3L * kSlab <= dy.cols) prefetch(dy.at(t, first + 2L * kSlab), sizeof(values));
          std::copy_n(dy.at(t, first), std::min<std::int64_t>(kSlab, dy.cols - first), values);
          gradient.put(values, 0, first, t);
        }
      }
    });
  }
  multiply_transposed(machine, gradient, {&weights, 1}, dx, into);
}

}  // namespace

RoundedGradient::RoundedGradient(CpuBackend& cpu, std::span<const Weights> group,
                                 std::int64_t tokens)
    : kernels_(cpu.machine().kernels),
      group_(group),
      tiles_(divide_up(tokens, kernels_.tile_tokens)) {
  for (const Weights& weights : group)
    first_slabs_.push_back(slabs() + divide_up(weights.matrix->rows(), kSlab));
  data_ = {cpu, slabs() * tiles_};
  // Tiles are multiplied whole.
  for (std::int64_t slab = 0; slab < slabs(); ++slab) *tile(slab, tokens - 1) = {};
}

void RoundedGradient::put(float* values, size_t member, std::int64_t first,
                          std::int64_t token) const {
  const auto count = std::min<std::int64_t>(kSlab, group_[member].matrix->rows() - first);
  std::fill(values + count, values + round_up(count, kBlock), 0.0F);
  kernels_.round_gradient(values, static_cast<int>(divide_up(count, kBlock)),
                          *tile(first_slabs_[member] + first / kSlab, token),
                          static_cast<int>(token % kernels_.tile_tokens));
}

void multiply_transposed(Machine& machine, const RoundedGradient& dy,
                         std::span<const Weights> group, const Tensor& dx, Into into,
                         const std::function<void(const ResultTile&)>& update) {
  const Kernels& kernels = machine.kernels;
  const Panels panels(machine, dx, into);
  const auto multiply = [&](const ResultTile& tile, std::int64_t next_token, std::byte* panel) {
    std::int64_t slab = 0;
    for (const Weights& weights : group) {
      const std::int64_t rows = weights.matrix->rows();
      for (std::int64_t first = 0; first < rows; first += kSlab, ++slab) {
        const Columns columns =
            panels.columns(weights, tile, first, std::min<std::int64_t>(kSlab, rows - first));
        std::byte* own = panel + slab * tile.step * kSlabColumnBytes;
        if (tile.first_token == 0) kernels.transpose_slab(columns, own);
        const std::int64_t next = (slab + 1) % dy.slabs();
        kernels.multiply_slab(
            {.weights = own,
             .strips = columns.strips,
             .blocks = columns.blocks,
             .tiles = dy.tile(slab, tile.first_token),
             .tile_count = static_cast<int>(divide_up(tile.tokens, kernels.tile_tokens)),
             .out = tile.values,
             .adds = slab > 0,
             .next_weights = panel + next * tile.step * kSlabColumnBytes,
             .next_tiles = dy.tile(next, next > 0 ? tile.first_token : next_token)});
      }
    }
    if (update) update(tile);
  };
  panels.run(dy.slabs() * kSlabColumnBytes, multiply);
}

void CpuBackend::linear_backward(const Tensor& dy, std::span<const Weights> group, const Tensor& dx,
                                 Into into) {
  if (dy.rows() == 0) return;
  std::int64_t column = 0;
  for (const Weights& weights : group) {
    const View own(dy, column, weights.matrix->rows());
    if (on_cpu(*weights.matrix).packed.layout <= kLastIntegerLayout) {
      backward_in_integers(*this, own, weights, dx, into);
    } else {
      backward_in_floats(machine_, own, weights, dx, into);
    }
    into = Into::add;
    column += own.cols;
  }
}

Tensor CpuBackend::row_squares(const Matrix& matrix) {
  const std::int64_t strip_rows = machine_.kernels.strip_rows;
  const Tensor squares = allocate(DType::float32, 1, round_up(matrix.rows(), strip_rows));
  machine_.for_each(squares.cols() / strip_rows, matrix.cols(), [&](std::int64_t strip, int) {
    machine_.kernels.row_squares(on_cpu(matrix).packed, strip, matrix.cols(),
                                 squares.data<float>() + strip * strip_rows);
  });
  return squares.columns(0, matrix.rows());
}

}  // namespace kbit::cpu
