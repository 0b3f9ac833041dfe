// The forward pass of `scan`, with one task for each head of each sequence. kernels/recurrent.h
// describes the layout of a state.
#include "backend/cpu/scan.h"

namespace kbit::cpu {
namespace {

/// Runs one head over the new tokens of one sequence.
class HeadScan {
 public:
  static std::int64_t scratch_floats(const ScanShape& shape) {
    return round_up(shape.head_floats(), 16) +
           round_up(2 * kScanChunk * shape.key_dim + shape.value_dim, 16);
  }

  HeadScan(const Kernels& kernels, const ScanReader& reader, const ScanParams& params,
           const RecurrentState& states, int head, float* scratch)
      : kernels_(kernels),
        reader_(reader),
        params_(params),
        states_(states),
        head_(head),
        unsaved_(scratch),
        queries_(scratch + round_up(params.shape.head_floats(), 16)),
        keys_(queries_ + kScanChunk * params.shape.key_dim),
        recalled_(keys_ + kScanChunk * params.shape.key_dim) {}

  void run(const RecurrentRows& sequence, const Tensor& y) {
    const ScanShape& shape = params_.shape;
    const float* state = state_in(sequence.slot);
    if (sequence.slot == kNoSlot) std::fill_n(unsaved_, shape.head_floats(), 0.0F);
    const int end = sequence.first_row + sequence.rows;
    for (int first = sequence.first_row; first < end; first += kScanChunk) {
      const int count = std::min(kScanChunk, end - first);
      for (int t = 0; t < count; ++t) {
        reader_.query(first + t, head_, queries_ + t * shape.key_dim);
        reader_.key(first + t, head_, keys_ + t * shape.key_dim);
        const ScanGate gate = reader_.gate(first + t, head_);
        tokens_[t] = {std::exp(gate.log_decay()), gate.beta(),
                      state_in(*states_.saves.data<std::int32_t>(first + t))};
      }
      for (int column = 0; column < shape.value_dim; column += kernels_.scan_columns)
        run_panel(state, column, first, count, end, y);
      state = tokens_[count - 1].state;
    }
  }

 private:
  struct Token {
    float decay;
    float beta;
    /// Where the state after the token goes.
    float* state;
  };

  float* state_in(std::int32_t slot) const {
    if (slot == kNoSlot) return unsaved_;
    return states_.slots.data<float>(slot) + states_.first + head_ * params_.shape.head_floats();
  }

  void run_panel(const float* state, int column, int first, int count, int end,
                 const Tensor& y) const {
    const ScanShape& shape = params_.shape;
    const std::int64_t panel = column * shape.key_dim;
    ScanStep step{.from = state + panel,
                  .key_dim = shape.key_dim,
                  .columns = std::min(kernels_.scan_columns, shape.value_dim - column),
                  .skip = reader_.skip(head_)};
    if (params_.delta_rule) {
      step.recalled = recalled_;
      kernels_.recall(step.from, keys_, shape.key_dim, step.columns, recalled_);
    }
    for (int t = 0; t < count; ++t) {
      const int row = first + t;
      if (column == 0 && row + kScanChunk < end)
        for_head_pieces(reader_.qkv(), shape, row + kScanChunk, head_, prefetch);
      step.to = tokens_[t].state + panel;
      step.query = queries_ + t * shape.key_dim;
      step.key = keys_ + t * shape.key_dim;
      step.value = reader_.value(row, head_) + column;
      step.next_key = params_.delta_rule && t + 1 < count ? step.key + shape.key_dim : nullptr;
      step.decay = tokens_[t].decay;
      step.beta = tokens_[t].beta;
      step.out = y.data<float>(row) + head_ * shape.value_dim + column;
      kernels_.scan(step);
      step.from = step.to;
    }
  }

  const Kernels& kernels_;
  const ScanReader& reader_;
  const ScanParams& params_;
  const RecurrentState& states_;
  int head_;
  /// Holds the state after a token that names no slot.
  float* unsaved_;
  float* queries_;
  float* keys_;
  float* recalled_;
  Token tokens_[kScanChunk]{};
};

}  // namespace

Tensor CpuBackend::scan(const Tensor& qkv, const Tensor& gates, const ScanParams& params,
                        const RecurrentState& state) {
  const auto zone = machine_.zone("recurrence");
  const ScanShape& shape = params.shape;
  Tensor y = temporary(DType::float32, qkv.rows(), shape.value_width());
  const ScanReader reader(machine_.kernels, qkv, gates, params);
  const std::int64_t floats = HeadScan::scratch_floats(shape);
  const Scratch<float> scratch(*this, machine_.pool.size() * floats);
  machine_.pool.run(state.sequences.rows() * shape.heads, [&](std::int64_t task, int thread) {
    HeadScan(machine_.kernels, reader, params, state, static_cast<int>(task % shape.heads),
             scratch.at(thread * floats))
        .run(state.sequences.data<RecurrentRows>()[task / shape.heads], y);
  });
  return y;
}

}  // namespace kbit::cpu
