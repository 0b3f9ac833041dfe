#include "backend/cpu/isa/neon.h"
#include "backend/cpu/kernels/matmul/gemm_gemv.h"
#include "backend/cpu/kernels/roofline.h"

namespace kbit::cpu {
namespace {

/// `smmla` multiplies eight activations of two tokens by the weights of two rows.
struct NeonI8mm : NeonDot {
  template <int Eights, int T, class Words, class Input, class Tick>
  KBIT_INLINE static void dot_eights(const Words& words, const Input* x, int first, I (&dots)[T][2],
                                     const Tick& tick) {
    if constexpr (T == 1) return NeonDot::dot_eights<Eights>(words, x, first, dots, tick);
    constexpr int kPairs = (T + 1) / 2;
    // For each vector and each pair of rows in it: the first token's two sums, then the second's.
    int32x4_t squares[kPairs][2][4] = {};
    KBIT_UNROLL
    for (int j = first; j < first + Eights; ++j) {
      tick(j);
      KBIT_UNROLL
      for (int v = 0; v < 2; ++v) {
        const I even = words.even(j, v);
        const I odd = words.odd(j, v);
        const int32x4_t rows[4] = {vzip1q_s32(even.low, odd.low), vzip2q_s32(even.low, odd.low),
                                   vzip1q_s32(even.high, odd.high),
                                   vzip2q_s32(even.high, odd.high)};
        KBIT_UNROLL
        for (int i = 0; i < 4 * kPairs; ++i) {
          const int t = i / 4 * 2;
          const int8x16_t values = vcombine_s8(vld1_s8(x[t].values + 8 * j),
                                               vld1_s8(x[t + 1 < T ? t + 1 : t].values + 8 * j));
          squares[t / 2][v][i % 4] =
              vmmlaq_s32(squares[t / 2][v][i % 4], values, bytes(rows[i % 4]));
        }
      }
    }
    KBIT_UNROLL
    for (int i = 0; i < 2 * T; ++i) {
      const int t = i / 2;
      const int32x4_t* own = squares[t / 2][i % 2];
      const auto of_token = [&](int32x4_t a, int32x4_t b) KBIT_LAMBDA {
        return t % 2 == 0 ? vcombine_s32(vget_low_s32(a), vget_low_s32(b))
                          : vcombine_s32(vget_high_s32(a), vget_high_s32(b));
      };
      dots[t][i % 2] = add(dots[t][i % 2], {of_token(own[0], own[1]), of_token(own[2], own[3])});
    }
  }

  /// Only the measurement of peak throughput calls this.
  static I dot(I sums, I a, I b) {
    return {vmmlaq_s32(sums.low, bytes(a.low), bytes(b.low)),
            vmmlaq_s32(sums.high, bytes(a.high), bytes(b.high))};
  }
};

}  // namespace

void add_neon_i8mm(Kernels& kernels) {
  kernels.matmul = integer_matmul<NeonI8mm, neon_dot_kernels>;
  kernels.gemm_backward = BackwardGemm<NeonI8mm>::multiply;
  kernels.peak_dots = [](std::int64_t rounds) { return 2 * Roofline<NeonI8mm>::peak_dots(rounds); };
}

}  // namespace kbit::cpu
