// Products with a matrix's transpose, of which each thread holds only a panel at a time.
#include "backend/cpu/linear_backward.h"

#include "backend/cpu/prepared_input.h"

namespace kbit::cpu {
namespace {

/// Shares out the columns of a result, and takes the tokens in steps.
class Panels {
 public:
  struct Task {
    const ResultTile& tile;
    std::int64_t next_token;
    std::byte* panel;
    bool is_new;
    WishList& wishes;
  };

  /// Threads have equal shares, cut into panels that suit the widest tiles. A share's last panel
  /// may grow to `most_columns`, since a narrow one would not repay reading the gradient again.
  static constexpr std::int64_t kUsualColumns = 128;

  Panels(Machine& machine, const Tensor& dx, Into into, std::int64_t most_columns)
      : machine_(machine),
        dx_(dx),
        into_(into),
        bypasses_caches_(into == Into::replace && outgrows_caches(dx)),
        strip_rows_(machine.kernels.strip_rows),
        strips_(divide_up(dx.cols(), strip_rows_)),
        shares_(std::min<std::int64_t>(strips_, machine.pool.size())),
        most_columns_(std::min(share_columns(), most_columns)),
        share_panels_(1 + divide_up(share_columns() - most_columns_, kUsualColumns)),
        step_(task_tokens(dx.rows(), machine.kernels)) {}

  /// `multiply(task)` fills its tile, and first its panel if that is new.
  template <class Multiply>
  void run(std::int64_t bytes_per_column, const Multiply& multiply) const {
    const auto zone = machine_.zone("products, backward");
    const std::int64_t threads = machine_.pool.size();
    const Scratch<std::byte> panels(dx_.backend(), threads * most_columns_ * bytes_per_column);
    const Scratch<float> tiles(dx_.backend(), threads * step_ * most_columns_);
    const std::int64_t steps = divide_up(dx_.rows(), step_);
    // A thread that helps another with its tokens makes that panel for itself.
    std::vector<std::int64_t> held(threads, -1);
    machine_.pool.run(shares_ * share_panels_ * steps, [&](std::int64_t index, int thread) {
      const std::int64_t panel = index / steps;
      const std::int64_t token = index % steps * step_;
      const std::int64_t first = start_of(panel);
      const std::int64_t end = start_of(panel + 1);
      // A smaller share may need one panel less.
      if (first == end) return;
      const ResultTile tile{.values = tiles.at(thread * step_ * most_columns_),
                            .step = end - first,
                            .first_token = token,
                            .tokens = std::min(step_, dx_.rows() - token),
                            .first_col = first,
                            .cols = std::min(end, dx_.cols()) - first};
      WishList wishes;
      for (std::int64_t t = 0; !bypasses_caches_ && t < tile.tokens; ++t)
        wishes.add(dx_.data<float>(token + t) + first, tile.cols * sizeof(float));
      multiply(Task{.tile = tile,
                    .next_token = (index + 1) % steps * step_,
                    .panel = panels.at(thread * most_columns_ * bytes_per_column),
                    .is_new = std::exchange(held[thread], panel) != panel,
                    .wishes = wishes});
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
            .strips = static_cast<int>(tile.step / strip_rows_)};
  }

 private:
  std::int64_t share_columns() const { return divide_up(strips_, shares_) * strip_rows_; }

  std::int64_t start_of(std::int64_t panel) const {
    const auto share = [&](std::int64_t i) { return i * strips_ / shares_ * strip_rows_; };
    return share(panel / share_panels_) + panel % share_panels_ * kUsualColumns;
  }

  void write(const ResultTile& tile) const {
    for (std::int64_t t = 0; t < tile.tokens; ++t) {
      float* out = dx_.data<float>(tile.first_token + t) + tile.first_col;
      machine_.kernels.finish({.y = {tile.values + t * tile.step},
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
  const std::int64_t strip_rows_;
  const std::int64_t strips_;
  const std::int64_t shares_;
  const std::int64_t most_columns_;
  const std::int64_t share_panels_;
  const std::int64_t step_;
};

void backward_in_floats(Machine& machine, const View& dy, const Weights& weights, const Tensor& dx,
                        Into into) {
  const PreparedInput input(machine, dy, Slots::in_order(dy.rows, machine.kernels), nullptr,
                            {InputForm::Kind::floats, DType::float32, 0});
  // The training plan has no room for wider panels of floats.
  const Panels panels(machine, dx, into, Panels::kUsualColumns);
  const auto multiply = [&](const Panels::Task& task) {
    const auto& [tile, next_token, panel, is_new, wishes] = task;
    const Columns columns = panels.columns(weights, tile, 0, dy.cols);
    if (is_new) machine.kernels.transpose_exactly(columns, panel);
    const PackedMatrix matrix{.layout = Layout::float32, .data = panel, .blocks = columns.blocks};
    machine.kernels.multiply({&matrix, 0, columns.strips, input.get(), tile.first_token,
                              static_cast<int>(tile.tokens), tile.values, next_token, &wishes});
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
      alignas(kLine) float values[kMostTileTokens][kSlab];
      const std::int64_t token = tile * width;
      for (std::int64_t first = 0; first < dy.cols; first += kSlab) {
        for (std::int64_t t = 0; t < std::min(dy.rows - token, width); ++t) {
          const float* from = dy.at(token + t, first);
          if (first + 3L * kSlab <= dy.cols) prefetch(from + 2L * kSlab, sizeof(values[t]));
          std::copy_n(from, std::min<std::int64_t>(kSlab, dy.cols - first), values[t]);
        }
        gradient.put(values[0], kSlab, 0, first, token);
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
      tokens_(tokens),
      tiles_(divide_up(tokens, kernels_.tile_tokens)) {
  for (const Weights& weights : group)
    first_slabs_.push_back(slabs() + divide_up(weights.matrix->rows(), kSlab));
  data_ = {cpu, slabs() * tiles_};
  // Tiles are multiplied whole.
  for (std::int64_t slab = 0; slab < slabs(); ++slab) *tile(slab, tokens - 1) = {};
}

void RoundedGradient::put(float* values, std::int64_t step, size_t member, std::int64_t first,
                          std::int64_t token) const {
  round(values, step, std::min<std::int64_t>(kernels_.tile_tokens, tokens_ - token),
        group_[member].matrix->rows() - first, *tile(first_slabs_[member] + first / kSlab, token));
}

void RoundedGradient::replace(float* values, size_t member, std::int64_t first,
                              std::int64_t token) const {
  GradientTile alone{};
  round(values, kSlab, 1, group_[member].matrix->rows() - first, alone);
  GradientTile& whole = *tile(first_slabs_[member] + first / kSlab, token);
  const std::int64_t place = token % kernels_.tile_tokens;
  whole.scales[place] = alone.scales[0];
  for (int b = 0; b < kSlabBlocks; ++b) whole.blocks[b][place] = alone.blocks[b][0];
}

void RoundedGradient::round(float* values, std::int64_t step, std::int64_t tokens,
                            std::int64_t left, GradientTile& out) const {
  const auto count = std::min<std::int64_t>(kSlab, left);
  for (std::int64_t t = 0; count % kBlock != 0 && t < tokens; ++t)
    std::fill(values + t * step + count, values + t * step + round_up(count, kBlock), 0.0F);
  kernels_.round_gradient(values, step, static_cast<int>(tokens),
                          static_cast<int>(divide_up(count, kBlock)), out);
}

void multiply_transposed(Machine& machine, const RoundedGradient& dy,
                         std::span<const Weights> group, const Tensor& dx, Into into,
                         const std::function<void(const ResultTile&)>& update) {
  const Kernels& kernels = machine.kernels;
  const Panels panels(machine, dx, into, kPanelColumns);
  const auto multiply = [&](const Panels::Task& task) {
    const auto& [tile, next_token, panel, is_new, wishes] = task;
    std::int64_t slab = 0;
    for (const Weights& weights : group) {
      const std::int64_t rows = weights.matrix->rows();
      for (std::int64_t first = 0; first < rows; first += kSlab, ++slab) {
        const Columns columns =
            panels.columns(weights, tile, first, std::min<std::int64_t>(kSlab, rows - first));
        std::byte* own = panel + slab * tile.step * kSlabColumnBytes;
        if (is_new) kernels.transpose_slab(columns, own);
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
             .next_tiles = dy.tile(next, next > 0 ? tile.first_token : next_token),
             .wishes = slab + 3 >= dy.slabs() ? &wishes : nullptr});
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
    if (has_integers(on_cpu(*weights.matrix).packed.layout)) {
      backward_in_integers(*this, own, weights, dx, into);
    } else {
      backward_in_floats(machine_, own, weights, dx, into);
    }
    into = Into::add;
    column += own.cols;
  }
}

Tensor CpuBackend::squared_row_norms(const Matrix& matrix) {
  const std::int64_t strip_rows = machine_.kernels.strip_rows;
  const Tensor squares = allocate(DType::float32, 1, round_up(matrix.rows(), strip_rows));
  machine_.for_each(squares.cols() / strip_rows, matrix.cols(), [&](std::int64_t strip, int) {
    machine_.kernels.row_squares(on_cpu(matrix).packed, strip, matrix.cols(),
                                 squares.data<float>() + strip * strip_rows);
  });
  return squares.columns(0, matrix.rows());
}

}  // namespace kbit::cpu
