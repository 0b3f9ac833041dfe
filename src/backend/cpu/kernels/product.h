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

#include "backend/cpu/kernels/completion.h"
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
                                Fetching<V> weights, Fetching<V> inputs, WishList* wishes) {
  const Format format(matrix);
  typename V::F sums[T][2];
  KBIT_UNROLL
  for (int i = 0; i < 2 * T; ++i) {
    sums[i / 2][i % 2] = is_first ? V::splat(0) : V::load(out + i / 2 * stride + i % 2 * V::kLanes);
  }
  for (std::int64_t b = 0; b < count; ++b, block += Format::kBytes, x += width) {
    weights.step();
    inputs.step();
    grant_any(wishes);
    format.add(block, x, sums, [](int) {});
  }
  KBIT_UNROLL
  for (int i = 0; i < 2 * T; ++i)
    V::store(out + i / 2 * stride + i % 2 * V::kLanes, sums[i / 2][i % 2]);
}

/// The same for two strips. `gap` is the distance between them in the matrix that is fetched.
template <class V, class Format, int T>
[[gnu::noinline]] void add_tile_pair(typename Format::Words words, std::int64_t count,
                                     const QuantizedBlock* x, std::int64_t width, float* out,
                                     std::int64_t stride, bool is_first, Fetching<V> weights,
                                     size_t gap, Fetching<V> inputs, WishList* wishes) {
  for (; count > 0; --count, x += width, is_first = false) {
    weights.step_twice(gap);
    inputs.step();
    grant_any(wishes);
    Format::template add_pair<T>(words, x, out, stride, is_first);
    words = {words.block + Format::kBytes, words.next_strip + Format::kBytes};
  }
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
    complete(first, spacing, count, [](const auto& strips) { strips.for_few_tokens(); });
  }

  // ---- Many tokens: a chunk of a strip stays in the first-level cache while all tiles pass. ----

  static constexpr int kStrips = std::is_same_v<Input, QuantizedBlock> ? kTileStrips<V> : 1;
  static constexpr std::int64_t kChunkBytes = (kStrips == 1 ? 20 : 22) * 1024;

  /// Some blocks of one strip, or of two.
  struct Chunk {
    int strip;
    int strips;
    std::int64_t first;
    std::int64_t count;
  };

  const std::byte* after(const Chunk& c) const {
    if (c.strip + c.strips < p_.strips) return block_at(c.strip + c.strips, c.first);
    // After the last chunk, this thread's next task most likely starts at the next strip.
    return c.first + c.count < blocks_ ? block_at(0, c.first + c.count) : block_at(p_.strips, 0);
  }

  /// These strips' share of the first tile's next chunk. Long rows outgrow the second-level cache.
  Fetching<V> inputs_after(const Chunk& c) const {
    const size_t line_for_each = p_.strips * kLine;
    const auto lines =
        static_cast<int>((width_ * sizeof(Input) + line_for_each - 1) / line_for_each);
    const Input* next = c.first + c.count < blocks_
                            ? input_ + (c.first + c.count) * width_
                            : input_ + (p_.next_token - p_.first_token) * blocks_;
    return {reinterpret_cast<const std::byte*>(next) + c.strip * c.count * lines * kLine,
            lines * c.strips};
  }

  void tiled() const {
    constexpr std::int64_t kMostBlocks = kChunkBytes / (kStrips * Unpacked::kBytes);
    const std::int64_t chunks = (blocks_ + kMostBlocks - 1) / kMostBlocks;
    const std::int64_t chunk_blocks = (blocks_ + chunks - 1) / chunks;
    alignas(kLine) std::byte buffer[kChunkBytes];
    for (std::int64_t first = 0; first < blocks_; first += chunk_blocks) {
      for (int strip = 0; strip < p_.strips; strip += kStrips) {
        const Chunk chunk{strip, M::lesser(kStrips, p_.strips - strip), first,
                          M::lesser(chunk_blocks, blocks_ - first)};
        if constexpr (std::is_same_v<Format, Unpacked>) {
          pass_tiles(chunk, block_at(strip, first), blocks_ * Format::kBytes);
        } else {
          std::byte* to = buffer;
          for (int s = 0; s < chunk.strips; ++s) {
            for (std::int64_t b = 0; b < chunk.count; ++b, to += Unpacked::kBytes)
              format_.unpack(block_at(strip + s, first + b), to);
          }
          pass_tiles(chunk, buffer, chunk.count * Unpacked::kBytes);
        }
      }
    }
    complete(0, 1, p_.strips, [](const auto& strips) { strips.for_many_tokens(); });
  }

  /// The chunk lies unpacked at `blocks`, and its second strip `gap` bytes further on.
  KBIT_INLINE void pass_tiles(const Chunk& c, const std::byte* blocks,
                              [[maybe_unused]] size_t gap) const {
    const int tiles = (p_.tokens + V::kTileTokens - 1) / V::kTileTokens;
    const int lines_per_block = static_cast<int>(Format::kBytes / kLine) / tiles + 1;
    const std::byte* next = after(c);
    const std::byte* const end = next + c.count * Format::kBytes;
    const Fetching<V> first_inputs = inputs_after(c);
    // What came much sooner would be evicted again.
    constexpr std::int64_t kLastBlocks = 16;
    WishList* wishes = c.first + kLastBlocks >= blocks_ ? p_.wishes : nullptr;
    for (int token = 0; token < p_.tokens; token += V::kTileTokens) {
      const Fetching<V> weights{next, next < end ? lines_per_block : 0};
      next += weights.lines_per_block * c.count * kLine;
      const Input* x = input_ + token * blocks_ + c.first * width_;
      float* out = p_.out + token * stride_ + c.strip * kRows;
      if constexpr (HasMatrixUnit<V>) {
        if (token + MatrixUnit<V>::kTokens <= p_.tokens) {
          next += weights.lines_per_block * c.count * kLine;
          for (const std::byte* line = weights.next; line < next; line += kLine)
            __builtin_prefetch(line, 0, 2);
          MatrixUnit<V>::template add<Unpacked>(blocks, c.count, x, blocks_, out, stride_,
                                                c.first == 0);
          token += V::kTileTokens;
          continue;
        }
      }
      Fetching<V> inputs = first_inputs;
      inputs.next += token * blocks_ * sizeof(Input);
      with_count<V::kTileTokens>(p_.tokens - token, [&]<int T>(Count<T>) {
        if constexpr (kStrips == 2) {
          if (c.strips == 2) {
            return add_tile_pair<V, Unpacked, T>({blocks, blocks + gap}, c.count, x, width_, out,
                                                 stride_, c.first == 0, weights,
                                                 blocks_ * Format::kBytes, inputs, wishes);
          }
        }
        add_tile<V, Unpacked, T>(*p_.matrix, blocks, c.count, x, width_, out, stride_, c.first == 0,
                                 weights, inputs, wishes);
      });
    }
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

  /// Calls `visit` with the Completion of each of `count` strips, four at a time where it can.
  template <class Visitor>
  KBIT_INLINE void complete(int first, int spacing, int count, const Visitor& visit) const {
    if constexpr (std::is_same_v<Input, QuantizedBlock>) {
      for (; count >= 4; count -= 4, first += 4 * spacing)
        visit(Completion<V, Format, 4>(p_, first, spacing));
      for (; count > 0; --count, first += spacing)
        visit(Completion<V, Format, 1>(p_, first, spacing));
    }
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
  if (!has_integers(product.matrix->layout)) return Base().multiply(product);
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
