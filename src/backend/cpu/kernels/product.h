// The loops of a matrix product, for any format of blocks. A format provides:
//
//   kBytes, Input     the size of a block, and the type of 64 values of a token
//   add<T>            adds a block times T tokens to two vectors of sums for each token,
//                     calling `tick(i)` before the i-th eighth of the block
//   kDirectTokens     up to this many tokens, blocks are decoded in registers
//   Unpacked, unpack  beyond that, each is decoded once into this format, which stays in cache
//   column            one column of a block, as floats
//
// Each output adds its blocks in order and then its outliers in order, whichever loop computes it.
#pragma once

#include <type_traits>

#include "backend/cpu/kernels/fetching.h"
#include "backend/cpu/kernels/float_blocks.h"
#include "backend/cpu/kernels/integer_blocks.h"
#include "backend/cpu/kernels/matrix_unit.h"
#include "backend/cpu/kernels/plane_blocks.h"
#include "backend/cpu/kernels/slabs.h"
#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

/// Adds `count` blocks times one tile to the sums in `out`, or to zero if `is_first`.
template <class V, class Format, int T>
[[gnu::noinline]] void add_tile(const PackedMatrix& matrix, const std::byte* block,
                                std::int64_t count, const typename Format::Input* x,
                                std::int64_t width, float* out, std::int64_t stride, bool is_first,
                                Fetching<V> weights, Fetching<V> inputs) {
  const Format format(matrix);
  typename V::F sums[T][2];
  KBIT_UNROLL
  for (int i = 0; i < 2 * T; ++i) {
    sums[i / 2][i % 2] = is_first ? V::splat(0) : V::load(out + i / 2 * stride + i % 2 * V::kLanes);
  }
  for (std::int64_t b = 0; b < count; ++b, block += Format::kBytes, x += width) {
    weights.step();
    inputs.step();
    format.add(block, x, sums, [](int) {});
  }
  KBIT_UNROLL
  for (int i = 0; i < 2 * T; ++i)
    V::store(out + i / 2 * stride + i % 2 * V::kLanes, sums[i / 2][i % 2]);
}

template <class V, class Format>
class Multiplication {
 public:
  explicit Multiplication(const Product& product)
      : p_(product),
        format_(*product.matrix),
        blocks_(product.matrix->blocks),
        width_(product.input->tile_tokens),
        stride_(std::int64_t{product.strips} * kRows),
        weights_(product.matrix->data + product.first_strip * blocks_ * Format::kBytes),
        input_(reinterpret_cast<const Input*>(product.input->data) +
               product.first_token * blocks_) {}

  void run() const { p_.tokens > Format::kDirectTokens ? tiled() : run_streamed(); }

  /// For no more than `Format::kDirectTokens` tokens.
  void run_streamed() const {
    with_count<Format::kDirectTokens>(p_.tokens,
                                      [&]<int T>(Count<T>) { this->template streamed<T>(); });
  }

  void run_tiled() const { tiled(); }

 private:
  using F = typename V::F;
  using M = Math<V>;
  using Input = typename Format::Input;
  using Unpacked = typename Format::Unpacked;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kRows = 2 * kLanes;

  const std::byte* block_at(std::int64_t strip, std::int64_t block) const {
    return weights_ + (strip * blocks_ + block) * Format::kBytes;
  }

  // ---- A few tokens: every weight is used once, and memory sets the pace. ----

  static constexpr int kStreams = 3;
  static constexpr size_t kPartBytes = (Format::kBytes + kStreams - 1) / kStreams;

  /// Asks for an eighth of the lines in kStreams parts, taking the parts in turn.
  KBIT_INLINE static void prefetch(const std::byte* parts, size_t gap, size_t step, size_t eighth) {
    constexpr size_t kLines = (kPartBytes + kLine - 1) / kLine * kStreams;
    // The compiler would gather all eighths into one burst, which stalls the core.
    asm volatile("" : "+r"(parts) : : "memory");
    KBIT_UNROLL
    for (size_t i = 0; i < (kLines + 7) / 8; ++i) {
      const size_t line = eighth * kLines / 8 + i;
      if (line < (eighth + 1) * kLines / 8)
        __builtin_prefetch(parts + line % kStreams * gap + line / kStreams * step);
    }
  }

  template <int T>
  void streamed() const {
    if (!p_.matrix->reading.interleaves) {
      for (int i = 0; i < p_.strips; ++i) stream<T>(i, 1, 1);
      return;
    }
    const int length = p_.strips / kStreams;
    for (int i = 0; i < length; ++i) stream<T>(i, length, kStreams);
    if (p_.strips % kStreams != 0) stream<T>(length * kStreams, 1, p_.strips % kStreams);
  }

  template <int T>
  [[gnu::noinline]] void stream(int first, int spacing, int count) const {
    const Format format = format_;
    F sums[kStreams][T][2];
    for (int s = 0; s < count; ++s) clear(sums[s]);
    const size_t gap = spacing * blocks_ * Format::kBytes;
    // Several streams deliver most when requests alternate between them line by line. So the work
    // on one stream's block prefetches a part of every stream's; or, with too few, all of its own.
    const size_t between_steps = count == kStreams ? kPartBytes : gap;
    const size_t between_parts = count == kStreams ? gap : kLine;
    const size_t between_lines = count == kStreams ? kLine : kStreams * kLine;
    const size_t distance = p_.matrix->reading.ahead;
    const Input* x = input_;
    for (std::int64_t b = 0; b < blocks_; ++b, x += width_) {
      const std::byte* block = block_at(first, b);
      const std::byte* ahead = block + distance;
#pragma GCC unroll 1
      for (int s = 0; s < count; ++s, block += gap, ahead += between_steps) {
        // Hoisting the tokens' broadcasts out of this loop would only spill them.
        asm volatile("" : "+r"(x));
        format.add(block, x, sums[s], [&](size_t eighth) KBIT_LAMBDA {
          prefetch(ahead, between_parts, between_lines, eighth);
        });
      }
    }
    for (int s = 0; s < count; ++s) store(sums[s], p_.out + (first + s * spacing) * kRows);
    for (int t = 0; t < T; ++t) complete(t, first, spacing, count);
  }

  // ---- Many tokens: a chunk of a strip stays in the first-level cache while all tiles pass. ----

  const std::byte* chunk_after(int strip, std::int64_t first, std::int64_t count) const {
    if (strip + 1 < p_.strips) return block_at(strip + 1, first);
    // After the last chunk, this thread's next task most likely starts at the next strip.
    return first + count < blocks_ ? block_at(0, first + count) : block_at(p_.strips, 0);
  }

  /// A strip's share of the first tile's next chunk. Long rows outgrow the second-level cache.
  Fetching<V> inputs_after(int strip, std::int64_t first, std::int64_t count) const {
    const size_t line_for_each = p_.strips * kLine;
    const auto lines =
        static_cast<int>((width_ * sizeof(Input) + line_for_each - 1) / line_for_each);
    const Input* next = first + count < blocks_
                            ? input_ + (first + count) * width_
                            : input_ + (p_.next_token - p_.first_token) * blocks_;
    return {reinterpret_cast<const std::byte*>(next) + strip * count * lines * kLine, lines};
  }

  void tiled() const {
    constexpr std::int64_t kChunkBytes = 20 * 1024;
    constexpr std::int64_t kMostBlocks = kChunkBytes / Unpacked::kBytes;
    const std::int64_t chunks = (blocks_ + kMostBlocks - 1) / kMostBlocks;
    const std::int64_t chunk_blocks = (blocks_ + chunks - 1) / chunks;
    const int tiles = (p_.tokens + V::kTileTokens - 1) / V::kTileTokens;
    alignas(kLine) std::byte buffer[kChunkBytes];

    for (std::int64_t first = 0; first < blocks_; first += chunk_blocks) {
      const std::int64_t count = M::lesser(chunk_blocks, blocks_ - first);
      const int lines_per_block = static_cast<int>(Format::kBytes / kLine) / tiles + 1;
      for (int strip = 0; strip < p_.strips; ++strip) {
        const std::byte* chunk = block_at(strip, first);
        if constexpr (!std::is_same_v<Format, Unpacked>) {
          for (std::int64_t b = 0; b < count; ++b) {
            format_.unpack(chunk + b * Format::kBytes, buffer + b * Unpacked::kBytes);
          }
          chunk = buffer;
        }
        const std::byte* next = chunk_after(strip, first, count);
        const std::byte* const end = next + count * Format::kBytes;
        const Fetching<V> first_inputs = inputs_after(strip, first, count);
        for (int token = 0; token < p_.tokens; token += V::kTileTokens) {
          const Fetching<V> weights{next, next < end ? lines_per_block : 0};
          next += weights.lines_per_block * count * kLine;
          const Input* x = input_ + token * blocks_ + first * width_;
          float* out = p_.out + token * stride_ + strip * kRows;
          if constexpr (HasMatrixUnit<V>) {
            if (token + MatrixUnit<V>::kTokens <= p_.tokens) {
              next += weights.lines_per_block * count * kLine;
              for (const std::byte* line = weights.next; line < next; line += kLine)
                __builtin_prefetch(line, 0, 2);
              MatrixUnit<V>::template add<Unpacked>(chunk, count, x, blocks_, out, stride_,
                                                    first == 0);
              token += V::kTileTokens;
              continue;
            }
          }
          Fetching<V> inputs = first_inputs;
          inputs.next += token * blocks_ * sizeof(Input);
          with_count<V::kTileTokens>(p_.tokens - token, [&]<int T>(Count<T>) {
            add_tile<V, Unpacked, T>(*p_.matrix, chunk, count, x, width_, out, stride_, first == 0,
                                     weights, inputs);
          });
        }
      }
    }
    for (int t = 0; t < p_.tokens; ++t) complete(t, 0, 1, p_.strips);
  }

  template <int T>
  KBIT_INLINE static void clear(F (&sums)[T][2]) {
    for (int t = 0; t < T; ++t) sums[t][0] = sums[t][1] = V::splat(0);
  }

  template <int T>
  KBIT_INLINE void store(const F (&sums)[T][2], float* out) const {
    for (int t = 0; t < T; ++t, out += stride_) {
      V::store(out, sums[t][0]);
      V::store(out + kLanes, sums[t][1]);
    }
  }

  /// For integer sums: applies the scales that all blocks share, and adds the token's outliers.
  void complete(int token, int first, int spacing, int count) const {
    if constexpr (std::is_same_v<Input, QuantizedBlock>) {
      constexpr int kTogether = 4;
      constexpr int kTokensAhead = 3;
      if (token + kTokensAhead < p_.tokens) {
        const QuantizedToken& later = p_.input->tokens[p_.first_token + token + kTokensAhead];
        for (int i = 0; i < later.outlier_count; i += kLine / sizeof(Outlier))
          __builtin_prefetch(later.outliers + i);
      }
      int done = 0;
      for (; done + kTogether <= count; done += kTogether)
        complete_strips<kTogether>(token, first + done * spacing, spacing);
      for (; done < count; ++done) complete_strips<1>(token, first + done * spacing, spacing);
    }
  }

  template <int Strips>
  void complete_strips(int token, int first, int spacing) const {
    const QuantizedToken info = p_.input->tokens[p_.first_token + token];
    const float unit = p_.matrix->scale_unit;
    const Format format = format_;
    float* const out = p_.out + token * stride_ + first * kRows;
    const size_t gap = spacing * blocks_ * Format::kBytes;
    const auto each = [spacing](const auto& visit) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int i = 0; i < 2 * Strips; ++i) visit(i, i / 2 * spacing * kRows + i % 2 * kLanes);
    };

    F sums[2 * Strips];
    const F scale = V::splat(info.scale * p_.matrix->table_step * unit);
    each([&](int i, int at) KBIT_LAMBDA { sums[i] = V::load(out + at) * scale; });
    for (int n = 0; n < info.outlier_count; ++n) {
      const auto column = static_cast<unsigned>(info.outliers[n].column);
      const F value = V::splat(info.outliers[n].value * unit);
      const std::byte* block = block_at(first, column / kBlock);
      each([&](int i, int) KBIT_LAMBDA {
        const F weights =
            format.column(block + i / 2 * gap, static_cast<int>(column % kBlock), i % 2);
        sums[i] = V::fma(weights, value, sums[i]);
      });
    }
    if (p_.matrix->row_scales != nullptr) {
      const float* factors = p_.matrix->row_scales + (p_.first_strip + first) * kRows;
      each([&](int i, int at) KBIT_LAMBDA { sums[i] = sums[i] * V::load(factors + at); });
    }
    each([&](int i, int at) KBIT_LAMBDA { V::store(out + at, sums[i]); });
  }

  const Product p_;
  const Format format_;
  const std::int64_t blocks_;
  const std::int64_t width_;
  const std::int64_t stride_;
  const std::byte* const weights_;
  const Input* const input_;
};

/// Calls `visit` with the format of a matrix that was packed at load for integer arithmetic.
template <class V, class Visitor>
void with_integer_format(const PackedMatrix& matrix, const Visitor& visit) {
  if (matrix.layout == Layout::bytes) return visit(ByteBlocks<V, true, Float16, 1>(matrix));
  if (matrix.layout == Layout::planes) return visit(PlaneBlocks<V, true>(matrix));
  matrix.split_scales ? visit(CodeBlocks<V, 2>(matrix)) : visit(CodeBlocks<V, 1>(matrix));
}

/// Likewise for any arithmetic.
template <class V, class Visitor>
void with_format(const PackedMatrix& matrix, const Visitor& visit) {
  switch (matrix.layout) {
    case Layout::codes:
    case Layout::bytes:
    case Layout::planes:
      return with_integer_format<V>(matrix, visit);
    case Layout::exact_codes:
      return matrix.split_scales ? visit(FloatBlocks<V, CodeColumns<V, 2>>(matrix))
                                 : visit(FloatBlocks<V, CodeColumns<V, 1>>(matrix));
    case Layout::bfloat16:
      return visit(FloatBlocks<V, PairedColumns<V>>(matrix));
    case Layout::float16:
      return visit(FloatBlocks<V, PlainColumns<V, Float16>>(matrix));
    default:
      return visit(FloatBlocks<V, PlainColumns<V, float>>(matrix));
  }
}

/// Screening takes a few tokens at a time, so its layout needs no tiles.
template <class V>
void multiply_coarsely(const Product& product) {
  Multiplication<V, PlaneBlocks<V, false>>(product).run_streamed();
}

template <class V>
void multiply(const Product& product) {
  if (product.matrix->layout == Layout::coarse_planes) return multiply_coarsely<V>(product);
  with_format<V>(*product.matrix,
                 [&]<class Format>(const Format&) { Multiplication<V, Format>(product).run(); });
}

/// Leaves the products of floats to another instruction set with the same lanes.
template <class V, const Kernels& (*Base)()>
void multiply_integers(const Product& product) {
  if (product.matrix->layout == Layout::coarse_planes) return multiply_coarsely<V>(product);
  if (product.matrix->layout > kLastIntegerLayout) return Base().multiply(product);
  with_integer_format<V>(*product.matrix, [&]<class Format>(const Format&) {
    Multiplication<V, Format>(product).run();
  });
}

/// Sends to the matrix unit the products that suit it. It changes no bit.
template <class V, const Kernels& (*Base)()>
void use_matrix_unit(Kernels& kernels) {
  kernels.multiply = [](const Product& product) {
    const PackedMatrix& matrix = *product.matrix;
    const auto run = [&]<class Format>(const Format&) {
      MatrixUnit<V>::configure();
      Multiplication<V, Format>(product).run_tiled();
      V::release_registers();
    };
    if (product.tokens >= MatrixUnit<V>::kTokens && !matrix.split_scales) {
      if (matrix.layout == Layout::codes) return run(CodeBlocks<V, 1>(matrix));
      if (matrix.layout == Layout::bytes) return run(ByteBlocks<V, true, Float16, 1>(matrix));
      if (matrix.layout == Layout::planes) return run(PlaneBlocks<V, true>(matrix));
    }
    Base().multiply(product);
  };
  kernels.multiply_slab = [](const SlabProduct& product) {
    MatrixUnit<V>::configure();
    Slabs<V>::multiply(product);
    V::release_registers();
  };
  kernels.spin = MatrixUnit<V>::spin;
}

}  // namespace kbit::cpu
