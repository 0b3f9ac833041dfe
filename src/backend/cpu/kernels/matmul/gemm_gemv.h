// The matmul with packed weights: a GEMV for decode and a GEMM for prefill and training.
//
//   out[t][n] = Σₖ x[t][k] · W[n][k]     x: Activations, W: PackedMatrix, out: floats, row-major
//
// The GEMV is memory-bound. It streams each panel once, and dequantizes its blocks in registers.
// The GEMM is compute-bound. It unpacks a chunk of a panel into the L1 cache once, and runs a
// register-tiled microkernel over it for each tile of tokens:
//
//                    chunk of K              panel_rows
//   tile of tokens  [ x x x x ]  ·  chunk  [ W W ]   +=   tile_tokens × 2 vectors of sums
//
// Between the two, the small-batch GEMM runs the same microkernel on the packed blocks, in the
// order that they lie in memory. It prefetches at an even pace, so it takes about as long as the
// slower of reading and multiplying, and not their sum.
//
// All add an output's blocks in order and then its outliers in order, so they give the same bits.
// They are templates over a block format, which provides:
//
//   kBytes, Input     the size of a block (or `bytes()`), and the type of 64 activations of a token
//   add<T>            adds a block times T tokens to two vectors of sums for each token,
//                     calling `tick(i)` before the i-th eighth of the block
//   kGemvTokens       the most tokens that take the GEMV
//   Unpacked, unpack  the format that the GEMM keeps in the L1 cache, and the conversion to it
//   column            one column of a block, dequantized
#pragma once

#include <type_traits>

#include "backend/cpu/kernels/matmul/amx.h"
#include "backend/cpu/kernels/matmul/bit_plane_blocks.h"
#include "backend/cpu/kernels/matmul/float_blocks.h"
#include "backend/cpu/kernels/matmul/gemm_backward.h"
#include "backend/cpu/kernels/matmul/group_blocks.h"
#include "backend/cpu/kernels/matmul/integer_blocks.h"
#include "backend/cpu/kernels/matmul/microkernels.h"
#include "backend/cpu/kernels/matmul/outliers.h"
#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V, class Format>
class Matmul {
 public:
  explicit Matmul(const MatmulArgs& args)
      : p_(args),
        format_(*args.matrix),
        blocks_(args.matrix->blocks),
        width_(args.input->tile_tokens),
        stride_(std::int64_t{args.panels} * kRows),
        weights_(args.matrix->data + args.first_panel * blocks_ * bytes()),
        input_(reinterpret_cast<const Input*>(args.input->data) + args.first_token * blocks_) {}

  void run() const {
    // On one stream of weights, the small-batch GEMM is the faster even for a single token.
    const bool prefers_gemv = !kHasIntegers || kUnpacks || p_.matrix->tuning.interleaves;
    if (p_.tokens <= Format::kGemvTokens && prefers_gemv) return run_gemv();
    if constexpr (kHasIntegers) {
      if (p_.tokens <= kSmallBatch) return small_gemm();
    }
    gemm();
  }

  /// Runs the GEMV, for no more than `Format::kGemvTokens` tokens.
  void run_gemv() const {
    with_count<Format::kGemvTokens>(p_.tokens, [&]<int T>(Count<T>) { this->template gemv<T>(); });
  }

  void run_gemm() const { gemm(); }

 private:
  using F = typename V::F;
  using M = Math<V>;
  using Input = typename Format::Input;
  using Unpacked = typename Format::Unpacked;
  using ColumnFormat =
      std::conditional_t<std::is_same_v<Input, SummedBlock>, GroupColumns<V>, Format>;
  static constexpr bool kHasIntegers = std::is_base_of_v<QuantizedBlock, Input>;
  static constexpr bool kUnpacks = requires { requires !Format::kUnpacksInRegisters; };
  static constexpr int kLanes = V::kLanes;
  static constexpr int kRows = 2 * kLanes;

  KBIT_INLINE size_t bytes() const { return block_bytes(format_); }

  const std::byte* block_at(std::int64_t panel, std::int64_t block) const {
    return weights_ + (panel * blocks_ + block) * bytes();
  }

  // ---- GEMV: every weight is used once, so memory bandwidth is the limit. ----

  static constexpr int kStreams = 3;

  KBIT_INLINE size_t part_bytes() const { return (bytes() + kStreams - 1) / kStreams; }

  /// Prefetches an eighth of the cache lines in kStreams parts, taking the parts in turn.
  KBIT_INLINE void prefetch(const std::byte* parts, size_t gap, size_t step, size_t eighth) const {
    // The compiler would gather all eighths into one burst, which stalls the core.
    asm volatile("" : "+r"(parts) : : "memory");
    if constexpr (requires { Format::kBytes; }) {
      constexpr size_t kPartBytes = (Format::kBytes + kStreams - 1) / kStreams;
      constexpr size_t kLines = (kPartBytes + kLine - 1) / kLine * kStreams;
      KBIT_UNROLL
      for (size_t i = 0; i < (kLines + 7) / 8; ++i) {
        const size_t line = eighth * kLines / 8 + i;
        if (line < (eighth + 1) * kLines / 8)
          __builtin_prefetch(parts + line % kStreams * gap + line / kStreams * step);
      }
    } else {
      const size_t lines = (part_bytes() + kLine - 1) / kLine;
      for (size_t line = eighth * lines / 8; line < (eighth + 1) * lines / 8; ++line) {
        KBIT_UNROLL
        for (int part = 0; part < kStreams; ++part)
          __builtin_prefetch(parts + part * gap + line * step);
      }
    }
  }

  template <int T>
  void gemv() const {
    if (!p_.matrix->tuning.interleaves) {
      for (int i = 0; i < p_.panels; ++i) gemv_panels<T>(i, 1, 1);
      return;
    }
    const int length = p_.panels / kStreams;
    for (int i = 0; i < length; ++i) gemv_panels<T>(i, length, kStreams);
    if (p_.panels % kStreams != 0) gemv_panels<T>(length * kStreams, 1, p_.panels % kStreams);
  }

  template <int T>
  [[gnu::noinline]] void gemv_panels(int first, int spacing, int count) const {
    const Format format = format_;
    F sums[kStreams][T][2];
    for (int s = 0; s < count; ++s) clear(sums[s]);
    const size_t gap = spacing * blocks_ * bytes();
    // Several streams deliver most when requests alternate between them line by line. So the work
    // on one stream's block prefetches a part of every stream's; or, with too few, all of its own.
    const size_t between_steps = count == kStreams ? part_bytes() : gap;
    const size_t between_parts = count == kStreams ? gap : kLine;
    const size_t between_lines = count == kStreams ? kLine : kStreams * kLine;
    const size_t distance = p_.matrix->tuning.ahead;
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
    complete(first, spacing, count, [](const auto& panels) { panels.after_gemv(); });
  }

  // ---- Small-batch GEMM: the weights stream in at an even pace while the tiles multiply. ----

  void small_gemm() const {
    constexpr std::int64_t kChunk = kUnpacks ? 8 : 16;
    using Source = std::conditional_t<kUnpacks, Unpacked, Format>;
    alignas(kLine) std::byte buffer[kUnpacks ? kChunk * Unpacked::kBytes : 1];
    // Unpacking a block takes about as long as half of one tile's pass over it.
    constexpr int kUnpackEighths = kUnpacks ? 4 : 0;
    const int tiles = (p_.tokens + V::kTileTokens - 1) / V::kTileTokens;
    const size_t step = (bytes() - 1) / (8 * tiles + kUnpackEighths) + 1;
    const size_t distance =
        p_.matrix->tuning.ahead + (tiles > 1 || kUnpacks ? kChunk * bytes() : 0);
    for (int panel = 0; panel < p_.panels; ++panel) {
      for (std::int64_t first = 0; first < blocks_; first += kChunk) {
        const std::int64_t count = M::lesser(kChunk, blocks_ - first);
        const std::byte* blocks = block_at(panel, first);
        StreamPrefetcher<V> prefetcher{blocks + distance, step};
        if constexpr (kUnpacks) {
          for (std::int64_t b = 0; b < count; ++b) {
            for (int i = 0; i < kUnpackEighths; ++i) prefetcher.before_eighth();
            format_.unpack(blocks + b * bytes(), buffer + b * Unpacked::kBytes);
          }
          blocks = buffer;
        }
        for (int token = 0; token < p_.tokens; token += V::kTileTokens) {
          with_count<V::kTileTokens>(p_.tokens - token, [&]<int T>(Count<T>) {
            add_tile<V, Source, T>(
                *p_.matrix, blocks, count, input_ + token * blocks_ + first * width_, width_,
                p_.out + token * stride_ + panel * kRows, stride_, first == 0, prefetcher);
          });
          prefetcher.next += 8 * count * step;
        }
      }
      // The outliers' columns are read while their panels are still in the L2 cache.
      if (panel % 4 != 3 && panel + 1 != p_.panels) continue;
      complete(panel / 4 * 4, 1, panel % 4 + 1,
               [&](const auto& panels) { tiles > 1 ? panels.after_gemm() : panels.after_gemv(); });
    }
  }

  // ---- GEMM: a chunk of a panel stays in the L1 cache while all tiles of tokens pass. ----

  static constexpr int kPanels = std::is_same_v<Input, QuantizedBlock> ? kTilePanels<V> : 1;
  static constexpr std::int64_t kChunkBytes = (kPanels == 1 ? 20 : 22) * 1024;

  /// Some blocks of one panel, or of two.
  struct Chunk {
    int panel;
    int panels;
    std::int64_t first;
    std::int64_t count;
  };

  const std::byte* after(const Chunk& c) const {
    if (c.panel + c.panels < p_.panels) return block_at(c.panel + c.panels, c.first);
    // After the last chunk, this thread's next task most likely starts at the next panel.
    return c.first + c.count < blocks_ ? block_at(0, c.first + c.count) : block_at(p_.panels, 0);
  }

  /// These panels' part of prefetching the first tile's next chunk. Long rows outgrow the L2 cache.
  LinePrefetcher<V> inputs_after(const Chunk& c) const {
    const size_t line_for_each = p_.panels * kLine;
    const auto lines =
        static_cast<int>((width_ * sizeof(Input) + line_for_each - 1) / line_for_each);
    const Input* next = c.first + c.count < blocks_
                            ? input_ + (c.first + c.count) * width_
                            : input_ + (p_.next_token - p_.first_token) * blocks_;
    return {reinterpret_cast<const std::byte*>(next) + c.panel * c.count * lines * kLine,
            lines * c.panels};
  }

  void gemm() const {
    const int step = p_.matrix->tuning.pairs_panels ? kPanels : 1;
    const std::int64_t max_blocks = kChunkBytes / (step * Unpacked::kBytes);
    const std::int64_t chunks = (blocks_ + max_blocks - 1) / max_blocks;
    const std::int64_t chunk_blocks = (blocks_ + chunks - 1) / chunks;
    alignas(kLine) std::byte buffer[kChunkBytes];
    for (std::int64_t first = 0; first < blocks_; first += chunk_blocks) {
      for (int panel = 0; panel < p_.panels; panel += step) {
        const Chunk chunk{panel, M::lesser(step, p_.panels - panel), first,
                          M::lesser(chunk_blocks, blocks_ - first)};
        if constexpr (std::is_same_v<Format, Unpacked>) {
          pass_tiles(chunk, block_at(panel, first), blocks_ * bytes());
        } else {
          std::byte* to = buffer;
          for (int s = 0; s < chunk.panels; ++s) {
            for (std::int64_t b = 0; b < chunk.count; ++b, to += Unpacked::kBytes)
              format_.unpack(block_at(panel + s, first + b), to);
          }
          pass_tiles(chunk, buffer, chunk.count * Unpacked::kBytes);
        }
      }
    }
    complete(0, 1, p_.panels, [](const auto& panels) { panels.after_gemm(); });
  }

  /// Multiplies all tiles by a chunk, which lies unpacked at `blocks`, with its second panel `gap`
  /// bytes further on.
  KBIT_INLINE void pass_tiles(const Chunk& c, const std::byte* blocks,
                              [[maybe_unused]] size_t gap) const {
    const int tiles = (p_.tokens + V::kTileTokens - 1) / V::kTileTokens;
    const int lines_per_block = static_cast<int>(bytes() / kLine) / tiles + 1;
    const std::byte* next = after(c);
    const std::byte* const end = next + c.count * bytes();
    const LinePrefetcher<V> first_inputs = inputs_after(c);
    // Lines that were prefetched much earlier would be evicted again.
    constexpr std::int64_t kLastBlocks = 16;
    PrefetchQueue* prefetches = c.first + kLastBlocks >= blocks_ ? p_.prefetches : nullptr;
    for (int token = 0; token < p_.tokens; token += V::kTileTokens) {
      const LinePrefetcher<V> weights{next, next < end ? lines_per_block : 0};
      next += weights.lines_per_block * c.count * kLine;
      const Input* x = input_ + token * blocks_ + c.first * width_;
      float* out = p_.out + token * stride_ + c.panel * kRows;
      if constexpr (HasAmx<V> && std::is_same_v<Input, QuantizedBlock>) {
        if (token + AmxGemm<V>::kTokens <= p_.tokens) {
          next += weights.lines_per_block * c.count * kLine;
          for (const std::byte* line = weights.next; line < next; line += kLine)
            __builtin_prefetch(line, 0, 2);
          AmxGemm<V>::template add<Unpacked>(blocks, c.count, x, blocks_, out, stride_,
                                             c.first == 0);
          token += V::kTileTokens;
          continue;
        }
      }
      LinePrefetcher<V> inputs = first_inputs;
      inputs.next += token * blocks_ * sizeof(Input);
      with_count<V::kTileTokens>(p_.tokens - token, [&]<int T>(Count<T>) {
        if constexpr (kPanels == 2) {
          if (c.panels == 2) {
            return add_tile_pair<V, Unpacked, T>({blocks, blocks + gap}, c.count, x, width_, out,
                                                 stride_, c.first == 0, weights, blocks_ * bytes(),
                                                 inputs, prefetches);
          }
        }
        add_tile<V, Unpacked, T>(*p_.matrix, blocks, c.count, x, width_, out, stride_, c.first == 0,
                                 TilePrefetcher<V>{weights, inputs, prefetches});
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

  /// Calls `visit` with an OutlierPass for each of `count` panels, four at a time where it can.
  template <class Visitor>
  KBIT_INLINE void complete(int first, int spacing, int count, const Visitor& visit) const {
    if constexpr (kHasIntegers) {
      for (; count >= 4; count -= 4, first += 4 * spacing)
        visit(OutlierPass<V, ColumnFormat, 4>(p_, first, spacing));
      for (; count > 0; --count, first += spacing)
        visit(OutlierPass<V, ColumnFormat, 1>(p_, first, spacing));
    }
  }

  const MatmulArgs p_;
  const Format format_;
  const std::int64_t blocks_;
  const std::int64_t width_;
  const std::int64_t stride_;
  const std::byte* const weights_;
  const Input* const input_;
};

/// Calls `visit` with the block format of a matrix that was packed for integer arithmetic.
template <class V, class Visitor>
void with_integer_format(const PackedMatrix& matrix, const Visitor& visit) {
  if (matrix.layout == Layout::int8) return visit(ByteBlocks<V, true, Float16, 1>(matrix));
  if (matrix.layout == Layout::bit_planes) return visit(BitPlaneBlocks<V, true>(matrix));
  if (matrix.layout == Layout::groups) return visit(GroupColumns<V>(matrix));
  matrix.split_scales ? visit(CodeBlocks<V, 2>(matrix)) : visit(CodeBlocks<V, 1>(matrix));
}

/// Calls `visit` with the block format of any matrix.
template <class V, class Visitor>
void with_format(const PackedMatrix& matrix, const Visitor& visit) {
  switch (matrix.layout) {
    case Layout::codes:
    case Layout::int8:
    case Layout::groups:
    case Layout::bit_planes:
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

/// The pruned argmax takes only a few tokens, so the coarse plane needs no GEMM.
template <class V>
void coarse_gemv(const MatmulArgs& args) {
  Matmul<V, BitPlaneBlocks<V, false>>(args).run_gemv();
}

template <class V, class Format>
void multiply_as(const Format& /*format*/, const MatmulArgs& args) {
  if constexpr (std::is_same_v<Format, GroupColumns<V>>) {
    const GroupLayout& groups = args.matrix->groups;
    if (groups.is_signed) return Matmul<V, GroupBlocks<V, 2, true>>(args).run();
    const int bits = groups.low_bits + groups.high_bits;
    if (bits == 4 && groups.parts == 2) return Matmul<V, CommonGroupBlocks<V, 4>>(args).run();
    if (bits == 6 && groups.parts == 4) return Matmul<V, CommonGroupBlocks<V, 6>>(args).run();
    groups.parts == 2 ? Matmul<V, GroupBlocks<V, 2, false>>(args).run()
                      : Matmul<V, GroupBlocks<V, 4, false>>(args).run();
  } else {
    Matmul<V, Format>(args).run();
  }
}

template <class V>
void matmul(const MatmulArgs& args) {
  if (args.matrix->layout == Layout::coarse_plane) return coarse_gemv<V>(args);
  with_format<V>(*args.matrix, [&](const auto& format) { multiply_as<V>(format, args); });
}

/// Leaves floating-point matmuls to Base, an instruction set with the same number of lanes.
template <class V, const Kernels& (*Base)()>
void integer_matmul(const MatmulArgs& args) {
  if (args.matrix->layout == Layout::coarse_plane) return coarse_gemv<V>(args);
  if (!has_integers(args.matrix->layout)) return Base().matmul(args);
  with_integer_format<V>(*args.matrix, [&](const auto& format) { multiply_as<V>(format, args); });
}

/// Runs on AMX the GEMMs that suit it. The results keep their bits.
template <class V, const Kernels& (*Base)()>
void use_amx(Kernels& kernels) {
  kernels.matmul = [](const MatmulArgs& args) {
    const PackedMatrix& matrix = *args.matrix;
    const auto run = [&]<class Format>(const Format&) {
      AmxGemm<V>::configure();
      Matmul<V, Format>(args).run_gemm();
      V::release_registers();
    };
    if (args.tokens >= AmxGemm<V>::kTokens && !matrix.split_scales) {
      if (matrix.layout == Layout::codes) return run(CodeBlocks<V, 1>(matrix));
      if (matrix.layout == Layout::int8) return run(ByteBlocks<V, true, Float16, 1>(matrix));
      if (matrix.layout == Layout::bit_planes) return run(BitPlaneBlocks<V, true>(matrix));
    }
    Base().matmul(args);
  };
  kernels.gemm_backward = [](const BackwardGemmArgs& args) {
    AmxGemm<V>::configure();
    BackwardGemm<V>::multiply(args);
    V::release_registers();
  };
  kernels.peak_dots = AmxGemm<V>::peak_dots;
}

}  // namespace kbit::cpu
