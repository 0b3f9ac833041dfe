#pragma once

namespace kbit {

/// The instruction sets that both the CPU and the operating system support.
struct CpuFeatures {
  /// AVX2, FMA and F16C.
  bool avx2 = false;
  /// AVX-512 F, BW, DQ and VL.
  bool avx512 = false;
  /// AVX-512 and AVX512-VNNI.
  bool avx512_vnni = false;
  /// AVX-512, AVX512-VNNI and AVX512-BF16.
  bool avx512_bf16 = false;
  /// All of `avx512_bf16`, and AMX-INT8 with Linux's permission for this process to use tile data.
  bool amx = false;
  /// AVX2 and AVX-VNNI.
  bool avx_vnni = false;
  /// AMD's Zen 5, or a later one.
  bool zen5 = false;
  bool neon_dot = false;
  /// NEON's dot product and int8 matrix multiplication (I8MM) extensions.
  bool neon_i8mm = false;
};

CpuFeatures cpu_features();

}  // namespace kbit
