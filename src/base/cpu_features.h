#pragma once

namespace kbit {

/// What the processor and the operating system both support.
struct CpuFeatures {
  /// AVX2, FMA and F16C.
  bool avx2 = false;
  /// AVX-512 F, BW, DQ and VL.
  bool avx512 = false;
  /// Those, and VNNI.
  bool avx512_vnni = false;
  /// Those, and AVX512-BF16.
  bool avx512_bf16 = false;
  /// Those, and AMX for bytes, which the kernel has let this process use.
  bool amx = false;
  /// AVX2, and VNNI in its encoding.
  bool avx_vnni = false;
  /// AMD's Zen 5, or a later one.
  bool zen5 = false;
  bool neon_dot = false;
  /// That, and products of byte matrices.
  bool neon_i8mm = false;
};

CpuFeatures cpu_features();

}  // namespace kbit
