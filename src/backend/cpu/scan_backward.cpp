// The backward pass of `scan` in its chunked form, which is made of small GEMMs (Yang et al., 2024,
// "Gated Delta Networks"). A chunk's tokens are the rows of Q, K and V, and S₀ is the state before
// it. γ is the running sum of the log decays within the chunk, a = exp(γ), z = exp(γ_last - γ), and
// Γ[i][j] = exp(γ_i - γ_j) for j ≤ i, else 0. A vector before a matrix scales its rows.
//
// The forward sweep stores each chunk's S₀, M and errors E:
//
//   M = KKᵀ ⊙ Γ below the diagonal    E = V - aK·S₀ - M·U    U = βE    S₁ = a_last·S₀ + (zK)ᵀU
//
// The backward sweep carries the state's gradient dS from the last chunk to the first:
//
//   dU = (QKᵀ ⊙ Γ)ᵀ·dO + zK·dS - Mᵀ·dV    dV = β·dU    dβ = rowsum(dU ⊙ E)
//   X = dO·Uᵀ ⊙ Γ    Y = -dV·Uᵀ ⊙ Γ below the diagonal
//   dQ = a·dO·S₀ᵀ + XK    K₁ = YK - a·dV·S₀ᵀ    K₂ = zU·dSᵀ + XᵀQ + YᵀK    dK = K₁ + K₂
//   dγ = rowsum(Q ⊙ dQ + K ⊙ (K₁ - K₂)), plus Σ S₁ ⊙ dS for the last token
//   dS = a_last·dS + (aQ)ᵀ·dO - (aK)ᵀ·dV
//
// E and dU each stand on both sides, and are solved row by row. Without the delta rule E = V, and
// M, Y, K₁ and the last term of dS vanish.
#include <span>

#include "backend/cpu/scan.h"

namespace kbit::cpu {
namespace {

/// A small row-major matrix in a thread's scratch memory.
struct Tile {
  float* operator[](std::int64_t row) const { return data + row * step; }
  Strided plain() const { return {data, step}; }
  Strided transposed() const { return {data, 1, step}; }

  float* data = nullptr;
  std::int64_t step = 0;
};

/// Hands out consecutive tiles. With null for memory it only counts.
struct TileAllocator {
  Tile take(std::int64_t rows, std::int64_t cols) {
    const Tile tile{memory != nullptr ? memory + used : nullptr, padded_stride(cols)};
    used += rows * tile.step;
    return tile;
  }

  float* memory;
  std::int64_t used = 0;
};

/// A thread's working memory, named as in the formulas. A trailing `_t` is a transpose.
struct ScanTiles {
  ScanTiles(TileAllocator& room, const ScanShape& shape, std::int64_t chunks)
      : states(room.take((chunks + 1) * shape.key_dim, shape.value_dim)),
        errors(room.take(chunks * kScanChunk, shape.value_dim)),
        overlaps(room.take(chunks * kScanChunk, kScanChunk)),
        d_state(room.take(shape.key_dim, shape.value_dim)),
        state_t(room.take(shape.value_dim, shape.key_dim)),
        k_t(room.take(shape.key_dim, kScanChunk)),
        u_t(room.take(shape.value_dim, kScanChunk)) {
    for (Tile* tile : {&q, &k, &scaled, &dq, &dk1, &dk2})
      *tile = room.take(kScanChunk, shape.key_dim);
    for (Tile* tile : {&u, &d_out, &dv}) *tile = room.take(kScanChunk, shape.value_dim);
    for (Tile* tile : {&decays, &square}) *tile = room.take(kScanChunk, kScanChunk);
  }

  /// These three are stored for every chunk: S₀, E and -M.
  Tile states, errors, overlaps;
  Tile d_state, state_t, k_t, u_t;
  Tile q, k, scaled, dq, dk1, dk2, u, d_out, dv, decays, square;
};

/// Where a head's gradients go.
struct ScanGradients {
  const Tensor& d_qkv;
  const Tensor& d_gates;
  /// [tokens, heads * 2 * key_dim], if several heads share a query and a key: the terms to sum.
  const Tensor& d_query_key;
};

class HeadScanBackward {
 public:
  HeadScanBackward(const Kernels& kernels, const ScanReader& reader, const ScanParams& params,
                   int head, const ScanTiles& tiles)
      : kernels_(kernels),
        reader_(reader),
        shape_(params.shape),
        delta_rule_(params.delta_rule),
        head_(head),
        keys_(shape_.key_dim),
        values_(shape_.value_dim),
        t_(tiles) {}

  void run(const RecurrentRows& sequence, const Tensor& dy, const ScanGradients& out) {
    const int chunks = divide_up(sequence.rows, kScanChunk);
    std::fill_n(t_.states[0], keys_ * t_.states.step, 0.0F);
    std::fill_n(t_.d_state[0], keys_ * t_.d_state.step, 0.0F);
    const auto enqueue = [this](const float* data, size_t bytes) { prefetches_.add(data, bytes); };
    const int end = sequence.first_row + sequence.rows;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      load(sequence, chunk);
      for (int row = first_ + count_; row < std::min(end, first_ + 2 * kScanChunk); ++row)
        for_head_pieces(reader_.qkv(), shape_, row, head_, enqueue);
      forward();
    }
    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
      load(sequence, chunk);
      for (int i = 0; i < count_; ++i) {
        reader_.query(first_ + i, head_, t_.q[i]);
        std::copy_n(dy.data<float>(first_ + i) + head_ * values_, values_, t_.d_out[i]);
        for_head_pieces(out.d_qkv, shape_, first_ + i, head_, enqueue);
      }
      for (int row = std::max(sequence.first_row, first_ - kScanChunk); row < first_; ++row) {
        for_head_pieces(reader_.qkv(), shape_, row, head_, enqueue);
        enqueue(dy.data<float>(row) + head_ * values_, values_ * sizeof(float));
      }
      value_gradients();
      query_key_gradients();
      store(out);
      state_gradient();
    }
  }

 private:
  /// Smaller decays count as zero, since their products would be subnormal, which is slow.
  static float decay_of(float log_decay) { return log_decay < -40 ? 0 : std::exp(log_decay); }

  void gemm(const Strided& a, const Tile& b, const Tile& c, int rows, int cols, int depth,
            Into into) const {
    if (depth == 0) return;
    kernels_.float_gemm({a, b.plain(), c.data, c.step, rows, cols, depth, 1, into == Into::add,
                         nullptr, &prefetches_});
  }
  void transpose(const Tile& x, int rows, int cols, const Tile& out) const {
    kernels_.transpose_floats(x.plain(), rows, cols, out.data, out.step);
  }
  /// Row i of `out` becomes `sign * factors[i]` times that of `x`.
  void scale_rows(const Tile& x, const float* factors, float sign, int cols,
                  const Tile& out) const {
    for (int i = 0; i < count_; ++i)
      kernels_.scale_add(x[i], sign * factors[i], nullptr, cols, out[i]);
  }
  /// out = a · b ⊙ Γ, or with `is_strict` its negative below the diagonal and zero on it.
  void masked(const Tile& a, const Tile& b, int depth, bool is_strict, const Tile& out) const {
    gemm(a.plain(), b, out, count_, count_, depth, Into::replace);
    const float sign = is_strict ? -1 : 1;
    for (int i = 0; i < count_; ++i) {
      for (int j = 0; j < count_; ++j) out[i][j] *= sign * t_.decays[i][j];
      if (is_strict) out[i][i] = 0;
    }
  }

  /// Reads a chunk's keys and gates.
  void load(const RecurrentRows& sequence, int chunk) {
    prefetches_ = {};
    first_ = sequence.first_row + chunk * kScanChunk;
    count_ = std::min(kScanChunk, sequence.rows - chunk * kScanChunk);
    state_ = {t_.states[chunk * keys_], t_.states.step};
    next_state_ = {state_[keys_], state_.step};
    errors_ = {t_.errors[chunk * kScanChunk], t_.errors.step};
    overlaps_ = {t_.overlaps[chunk * kScanChunk], t_.overlaps.step};
    // Products of decays keep their precision where differences of γ would lose it.
    for (int i = 0; i < count_; ++i) {
      reader_.key(first_ + i, head_, t_.k[i]);
      gates_[i] = reader_.gate(first_ + i, head_);
      beta_[i] = gates_[i].beta();
      const float decay = decay_of(gates_[i].log_decay());
      const auto decayed = [decay](float x) { return x * decay < kMinProbability ? 0 : x * decay; };
      from_start_[i] = decayed(i > 0 ? from_start_[i - 1] : 1);
      if (i > 0) std::transform(t_.decays[i - 1], t_.decays[i - 1] + i, t_.decays[i], decayed);
      t_.decays[i][i] = 1;
      std::fill(t_.decays[i] + i + 1, t_.decays[i] + count_, 0.0F);
    }
    to_end_ = t_.decays[count_ - 1];
    transpose(t_.k, count_, keys_, t_.k_t);
  }

  void forward() {
    for (int i = 0; i < count_; ++i)
      std::copy_n(reader_.value(first_ + i, head_), values_, errors_[i]);
    if (delta_rule_) {
      scale_rows(t_.k, from_start_, -1, keys_, t_.scaled);
      gemm(t_.scaled.plain(), state_, errors_, count_, values_, keys_, Into::add);
      masked(t_.k, t_.k_t, keys_, true, overlaps_);
    }
    for (int i = 0; i < count_; ++i) {
      if (delta_rule_) gemm({overlaps_[i], 0}, t_.u, {errors_[i]}, 1, values_, i, Into::add);
      kernels_.scale_add(errors_[i], beta_[i], nullptr, values_, t_.u[i]);
    }
    decay_state(state_, next_state_);
    scale_rows(t_.k, to_end_, 1, keys_, t_.scaled);
    gemm(t_.scaled.transposed(), t_.u, next_state_, keys_, values_, count_, Into::add);
  }

  void decay_state(const Tile& state, const Tile& out) const {
    for (int i = 0; i < keys_; ++i)
      kernels_.scale_add(state[i], from_start_[count_ - 1], nullptr, values_, out[i]);
  }

  void value_gradients() {
    masked(t_.q, t_.k_t, keys_, false, t_.square);
    gemm(t_.square.transposed(), t_.d_out, t_.dv, count_, values_, count_, Into::replace);
    scale_rows(t_.k, to_end_, 1, keys_, t_.scaled);
    gemm(t_.scaled.plain(), t_.d_state, t_.dv, count_, values_, keys_, Into::add);
    for (int i = count_ - 1; i >= 0; --i) {
      if (delta_rule_ && i + 1 < count_) {
        gemm({overlaps_[i + 1] + i, 0, overlaps_.step}, {t_.dv[i + 1], t_.dv.step}, {t_.dv[i]}, 1,
             values_, count_ - 1 - i, Into::add);
      }
      d_beta_[i] = kernels_.dot(t_.dv[i], errors_[i], values_);
      kernels_.scale_add(t_.dv[i], beta_[i], nullptr, values_, t_.dv[i]);
    }
  }

  void query_key_gradients() {
    scale_rows(errors_, beta_, 1, values_, t_.u);
    transpose(t_.u, count_, values_, t_.u_t);
    transpose(t_.d_state, keys_, values_, t_.state_t);
    gemm(t_.u.plain(), t_.state_t, t_.dk2, count_, keys_, values_, Into::replace);
    scale_rows(t_.dk2, to_end_, 1, keys_, t_.dk2);

    transpose(state_, keys_, values_, t_.state_t);
    // Gives ±a·d·S₀ᵀ + (±d·Uᵀ ⊙ Γ)·K, and adds the mirrored term to K₂.
    const auto through = [&](const Tile& d, bool is_strict, const Tile& reader, const Tile& out) {
      gemm(d.plain(), t_.state_t, out, count_, keys_, values_, Into::replace);
      scale_rows(out, from_start_, is_strict ? -1 : 1, keys_, out);
      masked(d, t_.u_t, values_, is_strict, t_.square);
      gemm(t_.square.plain(), t_.k, out, count_, keys_, count_, Into::add);
      gemm(t_.square.transposed(), reader, t_.dk2, count_, keys_, count_, Into::add);
    };
    through(t_.d_out, false, t_.q, t_.dq);
    if (delta_rule_) through(t_.dv, true, t_.k, t_.dk1);
  }

  void store(const ScanGradients& out) const {
    // A log decay enters the γ of its own token and of all later ones.
    float d_log_decay = 0;
    for (int i = 0; i < keys_; ++i)
      d_log_decay += kernels_.dot(next_state_[i], t_.d_state[i], values_);
    for (int i = count_ - 1; i >= 0; --i) {
      const int row = first_ + i;
      const float* dk1 = delta_rule_ ? t_.dk1[i] : nullptr;
      d_log_decay +=
          kernels_.dot(t_.q[i], t_.dq[i], keys_) - kernels_.dot(t_.k[i], t_.dk2[i], keys_);
      if (dk1 != nullptr) d_log_decay += kernels_.dot(t_.k[i], dk1, keys_);
      gates_[i].backward(d_log_decay, d_beta_[i], out.d_gates.data<float>(row));
      kernels_.scale_add(t_.dk2[i], 1, dk1, keys_, t_.dk2[i]);
      if (out.d_query_key) {
        float* terms = out.d_query_key.data<float>(row) + head_ * 2 * keys_;
        std::copy_n(t_.dk2[i], keys_, std::copy_n(t_.dq[i], keys_, terms));
      } else {
        reader_.query_key_backward(row, head_, t_.dq[i], t_.dk2[i], out.d_qkv);
      }
      kernels_.scale_add(t_.d_out[i], reader_.skip(head_), t_.dv[i], values_,
                         out.d_qkv.data<float>(row) + shape_.value_column(head_));
    }
  }

  void state_gradient() const {
    decay_state(t_.d_state, t_.d_state);
    scale_rows(t_.q, from_start_, 1, keys_, t_.scaled);
    gemm(t_.scaled.transposed(), t_.d_out, t_.d_state, keys_, values_, count_, Into::add);
    if (!delta_rule_) return;
    scale_rows(t_.k, from_start_, -1, keys_, t_.scaled);
    gemm(t_.scaled.transposed(), t_.dv, t_.d_state, keys_, values_, count_, Into::add);
  }

  const Kernels& kernels_;
  const ScanReader& reader_;
  ScanShape shape_;
  bool delta_rule_;
  int head_;
  int keys_;
  int values_;
  ScanTiles t_;
  /// The GEMMs prefetch the chunk's results, and the next chunk's inputs.
  mutable PrefetchQueue prefetches_;

  // The chunk at hand.
  int first_ = 0;
  int count_ = 0;
  Tile state_, next_state_, errors_, overlaps_;
  ScanGate gates_[kScanChunk];
  float beta_[kScanChunk]{};
  float d_beta_[kScanChunk]{};
  /// The a and z of the formulas.
  float from_start_[kScanChunk]{};
  const float* to_end_ = nullptr;
};

}  // namespace

std::pair<Tensor, Tensor> CpuBackend::scan_backward(const Tensor& qkv, const Tensor& gates,
                                                    const ScanParams& params,
                                                    const Tensor& sequences, const Tensor& dy) {
  const auto zone = machine_.zone("recurrence");
  const Kernels& kernels = machine_.kernels;
  const ScanShape& shape = params.shape;
  const ScanReader reader(kernels, qkv, gates, params);
  const Tensor d_qkv = temporary(DType::float32, qkv.rows(), qkv.cols());
  const Tensor d_gates = temporary(DType::float32, gates.rows(), gates.cols());
  const int sharing = shape.heads / shape.key_heads;
  const int pair = 2 * shape.key_dim;
  const Tensor d_query_key =
      sharing > 1 ? temporary(DType::float32, qkv.rows(), shape.heads * pair) : Tensor();

  const std::span all(sequences.data<RecurrentRows>(), sequences.rows());
  const int chunks = divide_up(std::ranges::max(all, {}, &RecurrentRows::rows).rows, kScanChunk);
  TileAllocator size{nullptr};
  [[maybe_unused]] const ScanTiles counted(size, shape, chunks);
  const Scratch<float> scratch(*this, machine_.pool.size() * size.used);
  machine_.pool.run(std::ssize(all) * shape.heads, [&](std::int64_t task, int thread) {
    TileAllocator room{scratch.at(thread * size.used)};
    HeadScanBackward(kernels, reader, params, static_cast<int>(task % shape.heads),
                     {room, shape, chunks})
        .run(all[task / shape.heads], dy, {d_qkv, d_gates, d_query_key});
  });

  machine_.for_each(d_query_key.rows(), d_query_key.cols(), [&](std::int64_t row, int) {
    for (int head = 0; head < shape.heads; head += sharing) {
      float* sum = d_query_key.data<float>(row) + head * pair;
      for (int other = 1; other < sharing; ++other)
        kernels.scale_add(sum + other * pair, 1, sum, pair, sum);
      reader.query_key_backward(row, head, sum, sum + shape.key_dim, d_qkv);
    }
  });
  return {d_qkv, d_gates};
}

}  // namespace kbit::cpu
