// Multi-LoRA inference, in which each run of rows has its own adapter. The shrink matmuls run
// first, and each expand matmul runs inside the base matmul's task, on the tile that it has just
// computed.
#include "backend/cpu/matmul.h"

namespace kbit::cpu {
namespace {

/// The LoRA updates of one batch. The constructor computes scale · x · Aᵀ, and `apply` adds its
/// product with Bᵀ.
class LoraUpdates final : public TileUpdates {
 public:
  /// `x` is normalized already.
  LoraUpdates(Machine& machine, const Tensor& x, std::span<const LoraSegment> updates)
      : kernels_(machine.kernels), updates_(updates), starts_(x.backend(), std::ssize(updates)) {
    const auto zone = machine.zone("adapters");
    // A task's tokens stay in the L2 cache for the next update, which often has the same ones.
    constexpr std::int64_t kTaskTokens = 16;
    struct Task {
      size_t update;
      std::int64_t row;
    };
    std::int64_t floats = 0;
    std::int64_t max_tasks = 0;
    for (size_t i = 0; i < updates.size(); ++i) {
      starts_[i] = floats;
      floats += updates[i].rows * updates[i].factors->rank;
      max_tasks += divide_up(updates[i].rows, kTaskTokens);
    }
    middles_ = {x.backend(), floats};
    const Scratch<Task> tasks(x.backend(), max_tasks);
    std::int64_t count = 0;
    for (size_t first = 0, end = 0; first < updates.size(); first = end) {
      const auto has_same_rows = [&](const LoraSegment& other) {
        return other.first_row == updates[first].first_row && other.rows == updates[first].rows;
      };
      while (end < updates.size() && has_same_rows(updates[end])) ++end;
      for (std::int64_t row = 0; row < updates[first].rows; row += kTaskTokens) {
        for (size_t i = first; i < end; ++i) tasks[count++] = {i, row};
      }
    }
    machine.pool.run(count, [&](std::int64_t task, int) {
      const auto [index, row] = tasks[task];
      const LoraSegment& update = updates[index];
      const PackedLora& factors = *update.factors;
      kernels_.lora_shrink({.x = x.data<float>(update.first_row + row),
                            .tokens = static_cast<int>(std::min(kTaskTokens, update.rows - row)),
                            .cols = x.cols(),
                            .a = factors.a.data<float>(),
                            .rank = factors.rank,
                            .scale = factors.scale,
                            .middle = middles_.at(starts_[index] + row * factors.rank)});
    });
  }

  void prefetch(int part, const MatmulArgs& args) const override {
    for_each_expand(part, args, [](const LoraExpandArgs& expand) {
      constexpr std::int64_t kMaxFloats = 4096;
      cpu::prefetch(expand.b, std::min(expand.cols * expand.rank, kMaxFloats) * sizeof(float));
    });
  }

  void apply(int part, const MatmulArgs& args) const override {
    for_each_expand(part, args, kernels_.lora_expand);
  }

 private:
  template <class Visitor>
  void for_each_expand(int part, const MatmulArgs& args, const Visitor& visit) const {
    const std::int64_t stride = std::int64_t{args.panels} * kernels_.panel_rows;
    for (size_t i = 0; i < updates_.size(); ++i) {
      const LoraSegment& update = updates_[i];
      if (update.part != part) continue;
      const std::int64_t first = std::max(update.first_row, args.first_token);
      const std::int64_t end =
          std::min(update.first_row + update.rows, args.first_token + args.tokens);
      if (first >= end) continue;
      const int rank = update.factors->rank;
      visit(
          LoraExpandArgs{.middle = middles_.at(starts_[i] + (first - update.first_row) * rank),
                         .tokens = static_cast<int>(end - first),
                         .rank = rank,
                         .b = update.factors->b.data<float>(args.first_panel * kernels_.panel_rows),
                         .cols = stride,
                         .out = args.out + (first - args.first_token) * stride,
                         .stride = stride});
    }
  }

  const Kernels& kernels_;
  std::span<const LoraSegment> updates_;
  /// Where each update's [rows, rank] starts in `middles_`.
  Scratch<std::int64_t> starts_;
  Scratch<float> middles_;
};

}  // namespace

Tensor CpuBackend::multi_lora_linear(const Tensor& x, std::span<const Weights> group,
                                     std::span<const LoraSegment> updates,
                                     const LinearOptions& options) {
  const Tensor input = options.norm != nullptr ? normalize(x, *options.norm) : x;
  LinearOptions rest = options;
  rest.norm = nullptr;
  const LoraUpdates projected(machine_, input, updates);
  return matmul_group(machine_, input, group, rest, &projected);
}

PackedLora CpuBackend::pack_lora(const Tensor& a, const Tensor& b, float scale) {
  const std::int64_t lanes = machine_.kernels.panel_rows / 2;
  const std::int64_t rank = b.cols();
  const Tensor packed = allocate(DType::float32, round_up(b.rows(), 2 * lanes), rank);
  clear(packed);
  for (std::int64_t row = 0; row < b.rows(); ++row) {
    float* lane = packed.data<float>(row / lanes * lanes) + row % lanes;
    for (std::int64_t r = 0; r < rank; ++r) lane[r * lanes] = b.data<float>(row)[r];
  }
  return {a, packed, static_cast<int>(rank), scale};
}

}  // namespace kbit::cpu
