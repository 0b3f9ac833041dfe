// The backward pass of attention, which recomputes the probabilities as FlashAttention does (Dao et
// al., 2022), so that memory grows with the length and not with its square. For one head, with Q,
// K, V and dY each [tokens, head_dim]:
//
//   P = softmax(scale · Q · Kᵀ)     dP = dY · Vᵀ     dS = scale · P ∘ (dP - rowsum(P ∘ dP))
//   dV = Pᵀ · dY                    dQ = dS · K      dK = dSᵀ · Q
//
// A task takes some heads of one sequence, 32 queries at a time. The five GEMMs are in int16 unless
// qkv is float32 or the CPU gains nothing by it.
#include <cmath>
#include <cstring>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/gemm_operands.h"

namespace kbit::cpu {
namespace {

constexpr std::int64_t kTileQueries = kMaxScoreRows;

/// One head's columns of a tensor, from a sequence's first row on.
struct HeadPlace {
  HeadPlace(const Tensor& tensor, std::int64_t first_row, std::int64_t column)
      : dtype(tensor.dtype()),
        size(size_of(dtype)),
        row_bytes(tensor.cols() * size),
        first(tensor.data<std::byte>() + first_row * row_bytes + column * size) {}

  std::byte* at(std::int64_t token) const { return first + token * row_bytes; }
  float* floats(std::int64_t token) const { return reinterpret_cast<float*>(at(token)); }

  DType dtype;
  size_t size;
  size_t row_bytes;
  std::byte* first;
};

/// A head's rows lie far apart in a batch, so the work is done on copies.
class HeadBackward {
 public:
  /// The floats that a task needs for a sequence of this length.
  static std::int64_t room(std::int64_t tokens, std::int64_t dim) {
    return (2 * (dim + kTileQueries) + 3) * padded_stride(tokens) +
           (3 * (tokens + kTileQueries) + 2) * padded_stride(dim);
  }

  HeadBackward(const Kernels& kernels, bool may_quantize, const AttentionParams& params,
               std::int64_t tokens, std::int64_t dim, float* memory)
      : kernels_(kernels),
        operands_(kernels, may_quantize),
        params_(params),
        tokens_(tokens),
        dim_(dim),
        step_(padded_stride(tokens)),
        head_step_(padded_stride(dim)),
        unused_(memory) {}

  void read(const HeadPlace& key, const HeadPlace& value) {
    gather(value, 0, tokens_, keys_);
    value_columns_ = transposed(keys_);
    gather(key, 0, tokens_, keys_);
    if (operands_.is_int16() && params_.softcap == 0 && !params_.sinks) centre_keys();
    key_columns_ = transposed(keys_);
    key_rows_ =
        operands_.right({keys_, head_step_, tokens_, dim_, keys_, head_step_, take(head_step_)});
  }

  struct Heads {
    HeadPlace query;
    HeadPlace key;
    HeadPlace value;
  };

  /// Handles one query head of the KV head that `read` loaded. `into` applies to dK and dV.
  void run(const HeadPlace& query, const HeadPlace& dy, std::int64_t head, const Heads& dx,
           Into into) const {
    std::fill_n(d_keys_, 2 * tokens_ * head_step_, 0.0F);
    for (std::int64_t first = 0; first < tokens_; first += kTileQueries) {
      const std::int64_t rows = std::min(kTileQueries, tokens_ - first);
      gather(query, first, rows, queries_);
      gather(dy, first, rows, d_results_);
      PrefetchQueue prefetches;
      prefetch_into(dx.query, first, prefetches);
      prefetch_into(query, first + kTileQueries, prefetches);
      prefetch_into(dy, first + kTileQueries, prefetches);
      prefetch_into(dx.key, first, prefetches);
      prefetch_into(dx.value, first, prefetches);
      add_tile(first, rows, head, prefetches);
      scatter(d_queries_, first, rows, dx.query, Into::replace);
    }
    scatter(d_keys_, 0, tokens_, dx.key, into);
    scatter(d_values_, 0, tokens_, dx.value, into);
  }

 private:
  static constexpr std::int64_t kTokensAhead = 24;

  /// Fills `d_queries_`, and adds to the other gradients.
  void add_tile(std::int64_t first, std::int64_t rows, std::int64_t query_head,
                PrefetchQueue& prefetches) const {
    const std::int64_t window = params_.window != 0 ? params_.window : tokens_;
    const std::int64_t begin =
        std::max<std::int64_t>(0, first + 1 - window) / kHeadUnit * kHeadUnit;
    const std::int64_t keys = first + rows - begin;
    const std::int64_t padded = round_up(keys, kHeadUnit);
    const auto multiply = [&](GemmArgs args) {
      args.prefetches = &prefetches;
      operands_.multiply(args);
    };
    // An operand is quantized into memory that is free at that point, or else in place.
    const auto head = [&](const float* x, float* room, float* scales) {
      return Int16Operand{x, head_step_, rows, dim_, room, head_step_, scales};
    };
    const auto by_keys = [&](const float* x, float* room) {
      return Int16Operand{x, step_, rows, keys, room, step_, left_scales_};
    };
    multiply({operands_.left(head(queries_, d_queries_, left_scales_)),
              operands_.from(key_columns_, 0, begin), scores_, step_, rows, padded, dim_});
    multiply({operands_.left(head(d_results_, d_queries_, left_scales_)),
              operands_.from(value_columns_, 0, begin), gradients_, step_, rows, padded, dim_});
    const auto position = static_cast<int>(first - begin);
    const float slope = params_.slopes ? params_.slopes.data<float>()[query_head] : 0;
    const float sink = params_.sinks ? params_.sinks.data<float>()[query_head] : -HUGE_VALF;
    kernels_.softmax_backward({scores_, gradients_, static_cast<int>(rows), step_,
                               static_cast<int>(padded), position + 1 - static_cast<int>(window),
                               position, params_.scale, slope, params_.softcap, sink});
    const auto add_to_keys = [&](float* weights, float* x, float* sums) {
      multiply({.a = operands_.transposed_left(by_keys(weights, weights)),
                .b = operands_.right(head(x, x, right_scales_)),
                .c = sums + begin * head_step_,
                .c_row_step = head_step_,
                .rows = keys,
                .cols = dim_,
                .depth = rows,
                .adds = true});
    };
    // The first of these frees `scores_` for the second, and the third overwrites `gradients_`.
    add_to_keys(scores_, d_results_, d_values_);
    multiply({operands_.left(by_keys(gradients_, scores_)), operands_.from(key_rows_, begin, 0),
              d_queries_, head_step_, rows, dim_, keys});
    add_to_keys(gradients_, queries_, d_keys_);
  }

  /// Queues prefetches for the tile that starts at `first`.
  void prefetch_into(const HeadPlace& head, std::int64_t first, PrefetchQueue& prefetches) const {
    for (std::int64_t token = first; token < std::min(tokens_, first + kTileQueries); ++token)
      prefetches.add(head.at(token), dim_ * head.size);
  }

  void gather(const HeadPlace& head, std::int64_t first, std::int64_t rows, float* to) const {
    const DType dtype = head.dtype;
    const std::int64_t whole = dim_ / kHeadUnit * kHeadUnit;
    for (std::int64_t t = 0; t < rows; ++t, to += head_step_) {
      if (t + kTokensAhead < rows) prefetch(head.at(first + t + kTokensAhead), dim_ * head.size);
      const std::byte* from = head.at(first + t);
      if (dtype == DType::float32) {
        std::memcpy(to, from, dim_ * sizeof(float));
        continue;
      }
      kernels_.expand(from, whole, dtype, to);
      if (whole < dim_)
        convert(from + whole * head.size, dtype, to + whole, DType::float32, dim_ - whole);
    }
  }

  void scatter(const float* from, std::int64_t first, std::int64_t rows, const HeadPlace& head,
               Into into) const {
    for (std::int64_t t = first; t < first + rows; ++t, from += head_step_) {
      kernels_.scale_add(from, 1, into == Into::add ? head.floats(t) : nullptr, dim_,
                         head.floats(t));
    }
  }

  /// Subtracts the keys' mean. A plain softmax ignores it, but quantization errors would grow with
  /// it.
  void centre_keys() const {
    float* shift = d_queries_;
    const float factor = -1 / static_cast<float>(tokens_);
    for (std::int64_t t = 0; t < tokens_; ++t)
      kernels_.scale_add(keys_ + t * head_step_, factor, t > 0 ? shift : nullptr, dim_, shift);
    for (float* key = keys_; key < keys_ + tokens_ * head_step_; key += head_step_)
      kernels_.scale_add(shift, 1, key, dim_, key);
  }

  /// The right operand whose columns are the rows of `x`, padded with zeros.
  Strided transposed(const float* x) {
    float* out = take(dim_ * step_);
    for (std::int64_t i = 0; i < dim_; ++i)
      std::fill(out + i * step_ + tokens_, out + (i + 1) * step_, 0.0F);
    kernels_.transpose_floats({x, head_step_}, tokens_, dim_, out, step_);
    return operands_.right(
        {out, step_, dim_, round_up(tokens_, kHeadUnit), out, step_, take(step_)});
  }

  float* take(std::int64_t floats) { return std::exchange(unused_, unused_ + floats); }

  const Kernels& kernels_;
  const GemmOperands operands_;
  const AttentionParams& params_;
  const std::int64_t tokens_;
  const std::int64_t dim_;
  /// The strides of a row with a value for each token, and of a row with a head's values.
  const std::int64_t step_;
  const std::int64_t head_step_;
  float* unused_;
  float* const keys_ = take(tokens_ * head_step_);
  float* const d_keys_ = take(tokens_ * head_step_);
  float* const d_values_ = take(tokens_ * head_step_);
  Strided key_rows_{};
  Strided key_columns_{};
  Strided value_columns_{};
  /// These buffers hold one tile of queries.
  float* const scores_ = take(kTileQueries * step_);
  float* const gradients_ = take(kTileQueries * step_);
  float* const queries_ = take(kTileQueries * head_step_);
  float* const d_queries_ = take(kTileQueries * head_step_);
  float* const d_results_ = take(kTileQueries * head_step_);
  float* const left_scales_ = take(step_);
  float* const right_scales_ = take(head_step_);
};

}  // namespace

Tensor CpuBackend::attention_backward(const Tensor& qkv, const AttentionShape& shape,
                                      const BatchLayout& layout, const AttentionParams& params,
                                      const Tensor& dy) {
  const auto zone = machine_.zone("attention, backward");
  // Only float16 is saved with its values in order.
  if (qkv.dtype() == DType::bfloat16)
    return attention_backward(expand(qkv), shape, layout, params, dy);
  const std::span sequences(layout.sequences.data<SequenceRows>(), layout.sequences.rows());
  const std::int64_t dim = shape.head_dim;
  const std::int64_t group_size = shape.heads / shape.kv_heads;
  // If that leaves enough tasks, one task takes all the query heads of a KV head. Their gradients
  // add up in the same order either way.
  const std::int64_t together =
      shape.kv_heads * std::ssize(sequences) >= 6L * machine_.pool.size() ? group_size : 1;
  const std::int64_t runs = shape.heads / together;
  const std::int64_t room =
      HeadBackward::room(std::ranges::max(sequences, {}, &SequenceRows::rows).rows, dim);
  const Scratch<float> memory(*this, machine_.pool.size() * room);
  Tensor dx = temporary(DType::float32, qkv.rows(), qkv.cols());
  // The first task of a KV head writes to `dx`, and each later one to its own rows of `parts`.
  const std::int64_t later = group_size / together - 1;
  const Tensor parts = temporary(DType::float32, later * qkv.rows(), 2 * shape.kv_width());

  machine_.pool.run(runs * std::ssize(sequences), [&](std::int64_t task, int thread) {
    const auto [first, tokens, unused] = sequences[task / runs];
    const std::int64_t first_head = task % runs * together;
    const std::int64_t kv = first_head / group_size * dim;
    const std::int64_t key = shape.query_width() + kv;
    const std::int64_t turn = first_head % group_size;
    const auto gradient = [&](std::int64_t offset) {
      return turn == 0 ? HeadPlace(dx, first, key + offset)
                       : HeadPlace(parts, (turn - 1) * qkv.rows() + first, kv + offset);
    };
    HeadBackward work(machine_.kernels, qkv.dtype() != DType::float32, params, tokens, dim,
                      memory.at(thread * room));
    work.read({qkv, first, key}, {qkv, first, key + shape.kv_width()});
    for (std::int64_t head = first_head; head < first_head + together; ++head) {
      work.run({qkv, first, head * dim}, {dy, first, head * dim}, head,
               {{dx, first, head * dim}, gradient(0), gradient(shape.kv_width())},
               head == first_head ? Into::replace : Into::add);
    }
  });
  if (later == 0) return dx;
  machine_.for_each(qkv.rows(), later * parts.cols(), [&](std::int64_t row, int) {
    float* sum = dx.data<float>(row) + shape.query_width();
    for (std::int64_t part = row; part < parts.rows(); part += qkv.rows())
      machine_.kernels.scale_add(parts.data<float>(part), 1, sum, parts.cols(), sum);
  });
  return dx;
}

}  // namespace kbit::cpu
