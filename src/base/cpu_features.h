#pragma once

namespace kbit {

/// What the processor and the operating system both support.
struct CpuFeatures {
  /// AVX2, FMA and F16C.
  bool avx2 = false;
  /// AVX-512 F, BW, DQ, VL and VNNI.
  bool avx512_vnni = false;
  /// Those, and AVX512-BF16.
  bool avx512_bf16 = false;
};

CpuFeatures cpu_features();

}  // namespace kbit
