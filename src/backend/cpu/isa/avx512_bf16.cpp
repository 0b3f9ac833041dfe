#include "backend/cpu/isa/avx512.h"
#include "backend/cpu/kernels/pair_blocks.h"

namespace kbit::cpu {
namespace {

struct Avx512Bf16 : Avx512Vnni {
  static F dot_pairs(F sums, I a, I b) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
  }
};

}  // namespace

void avx512_multiply_pairs(const Product& product) {
  multiply_pairs<Avx512Bf16>(product);
}

}  // namespace kbit::cpu
