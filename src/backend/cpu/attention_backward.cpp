// The backward pass of attention. A task takes one head of one sequence, a tile of queries at a
// time, and computes their shares again: so memory grows with the length, not with its square.
#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {
namespace {

constexpr std::int64_t kTileQueries = 32;

class HeadBackward {
 public:
  /// The floats that a task needs for a sequence of this length.
  static std::int64_t room(std::int64_t tokens, std::int64_t dim) {
    return 2 * (dim + kTileQueries) * spread_step(tokens);
  }

  HeadBackward(const Kernels& kernels, const Scoring& scoring, std::int64_t tokens,
               std::int64_t dim, float* memory)
      : kernels_(kernels),
        scoring_(scoring),
        tokens_(tokens),
        dim_(dim),
        step_(spread_step(tokens)),
        keys_(memory),
        values_(keys_ + dim * step_),
        scores_(values_ + dim * step_),
        gradients_(scores_ + kTileQueries * step_) {}

  /// `d_kv` is [tokens][2 * dim], and starts at zero.
  void run(Strided q, Strided k, Strided v, Strided dy, float slope, float* dq,
           std::int64_t dq_step, float* d_kv) const {
    transpose(k, keys_);
    transpose(v, values_);
    const auto from = [](Strided x, std::int64_t row) {
      return Strided{x.data + row * x.row_step, x.row_step};
    };
    const std::int64_t window = scoring_.window != 0 ? scoring_.window : tokens_;
    for (std::int64_t first = 0; first < tokens_; first += kTileQueries) {
      const std::int64_t rows = std::min(kTileQueries, tokens_ - first);
      const std::int64_t begin =
          std::max<std::int64_t>(0, first + 1 - window) / kHeadUnit * kHeadUnit;
      const std::int64_t keys = first + rows - begin;
      const std::int64_t padded = round_up(keys, kHeadUnit);
      const auto multiply = kernels_.multiply_floats;
      multiply({from(q, first), {keys_ + begin, step_}, scores_, step_, rows, padded, dim_});
      multiply({from(dy, first), {values_ + begin, step_}, gradients_, step_, rows, padded, dim_});
      for (std::int64_t i = 0; i < rows; ++i) {
        const auto position = static_cast<int>(first + i - begin);
        kernels_.softmax_backward({scores_ + i * step_, gradients_ + i * step_,
                                   static_cast<int>(padded),
                                   position + 1 - static_cast<int>(window), position,
                                   scoring_.scale, slope, scoring_.cap});
      }
      float* dk = d_kv + begin * 2 * dim_;
      multiply(
          {{gradients_, step_}, from(k, begin), dq + first * dq_step, dq_step, rows, dim_, keys});
      multiply({{gradients_, 1, step_}, from(q, first), dk, 2 * dim_, keys, dim_, rows, 1, true});
      multiply(
          {{scores_, 1, step_}, from(dy, first), dk + dim_, 2 * dim_, keys, dim_, rows, 1, true});
    }
  }

 private:
  void transpose(Strided x, float* out) const {
    for (std::int64_t i = 0; i < dim_; ++i)
      std::fill(out + i * step_ + tokens_, out + (i + 1) * step_, 0.0F);
    kernels_.transpose_floats(x, tokens_, dim_, out, step_);
  }

  const Kernels& kernels_;
  const Scoring& scoring_;
  const std::int64_t tokens_;
  const std::int64_t dim_;
  const std::int64_t step_;
  /// Transposed.
  float* const keys_;
  float* const values_;
  float* const scores_;
  float* const gradients_;
};

}  // namespace

Tensor CpuBackend::attention_backward(const Tensor& qkv, const AttentionShape& shape,
                                      const BatchLayout& layout, const Scoring& scoring,
                                      const Tensor& dy) {
  const auto zone = machine_.zone("attention, backward");
  if (qkv.dtype() != DType::float32)
    return attention_backward(expand(qkv), shape, layout, scoring, dy);
  const std::span sequences(layout.sequences.data<SequenceRows>(), layout.sequences.rows());
  const std::int64_t dim = shape.head_dim;
  const std::int64_t sharing = shape.heads / shape.kv_heads;
  const std::int64_t room =
      HeadBackward::room(std::ranges::max(sequences, {}, &SequenceRows::rows).rows, dim);
  const Scratch<float> memory(*this, machine_.pool.size() * room);
  // What each query head adds to its keys and values: [head][token][2 * dim].
  const Scratch<float> parts(*this, shape.heads * qkv.rows() * 2 * dim);
  Tensor dx = temporary(DType::float32, qkv.rows(), qkv.cols());

  machine_.pool.run(shape.heads * std::ssize(sequences), [&](std::int64_t task, int thread) {
    const auto [first, tokens, unused] = sequences[task % sequences.size()];
    const std::int64_t head = task / std::ssize(sequences);
    const float* x = qkv.data<float>(first);
    const float* key = x + shape.query_width() + head / sharing * dim;
    float* part = parts.at((head * qkv.rows() + first) * 2 * dim);
    std::fill_n(part, tokens * 2 * dim, 0.0F);
    HeadBackward(machine_.kernels, scoring, tokens, dim, memory.at(thread * room))
        .run({x + head * dim, qkv.cols()}, {key, qkv.cols()}, {key + shape.kv_width(), qkv.cols()},
             {dy.data<float>(first) + head * dim, dy.cols()},
             scoring.slopes ? scoring.slopes.data<float>()[head] : 0,
             dx.data<float>(first) + head * dim, dx.cols(), part);
  });
  machine_.for_each(qkv.rows(), qkv.cols(), [&](std::int64_t row, int) {
    for (std::int64_t head = 0; head < shape.heads; ++head) {
      for (std::int64_t half = 0; half < 2; ++half) {
        float* sum = dx.data<float>(row) + shape.query_width() + half * shape.kv_width() +
                     head / sharing * dim;
        machine_.kernels.scale_add(parts.at(((head * qkv.rows() + row) * 2 + half) * dim), 1,
                                   head % sharing == 0 ? nullptr : sum, dim, sum);
      }
    }
  });
  return dx;
}

}  // namespace kbit::cpu
