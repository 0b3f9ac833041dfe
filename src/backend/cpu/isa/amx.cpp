// See amx_emulation.h for what each operation means. GCC's intrinsics take no register number
// from a template, and do not tell the compiler that they touch memory.
#include "backend/cpu/isa/avx512_vnni.h"
#include "backend/cpu/kernels/matmul/gemm_gemv.h"

namespace kbit::cpu {
namespace {

struct Amx : Avx512Vnni {
  static void configure_registers(const AmxTileConfig& shapes) {
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  static void release_registers() { asm volatile("tilerelease"); }

  template <int R>
  static void clear_register() {
    asm volatile("tilezero %%tmm%c0" : : "i"(R));
  }
  template <int R>
  static void load_register(const void* first, std::int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(first), "r"(stride), "i"(R) : "memory");
  }
  template <int R>
  static void store_register(void* first, std::int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(first), "r"(stride), "i"(R) : "memory");
  }
  template <int Sums, int Left, int Right, bool IsRightSigned>
  static void dot_registers() {
    if constexpr (IsRightSigned) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
    } else {
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
    }
  }
};

}  // namespace

void add_amx(Kernels& kernels) {
  add_avx512_bf16(kernels);
  use_amx<Amx, avx512_vnni_kernels>(kernels);
}

}  // namespace kbit::cpu
