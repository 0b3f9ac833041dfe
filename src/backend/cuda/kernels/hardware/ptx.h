// Everything that kernels ask of the hardware. The emulated device in tests/backend/emulator has a
// file of the same name, which defines each of these in plain C++.
#pragma once

#include <cstdint>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backend/cuda/kernels/registers.h"
#include "base/dtype.h"

#define KBIT_DEVICE __device__ __forceinline__
#define KBIT_UNROLL _Pragma("unroll")

namespace kbit::cuda {

KBIT_DEVICE int thread_index() {
  return static_cast<int>(threadIdx.x);
}
KBIT_DEVICE Place block_index() {
  return {static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.z)};
}
KBIT_DEVICE Place grid_size() {
  return {static_cast<int>(gridDim.x), static_cast<int>(gridDim.y), static_cast<int>(gridDim.z)};
}

// All threads of the block, or of the warp, must make the same call.

KBIT_DEVICE void sync_block() {
  __syncthreads();
}
KBIT_DEVICE std::uint32_t shuffle_word(std::uint32_t word, int from_lane) {
  return __shfl_sync(~0U, word, from_lane);
}
KBIT_DEVICE std::uint32_t ballot(bool vote) {
  return __ballot_sync(~0U, vote);
}

KBIT_DEVICE int atomic_add(int* target, int value) {
  return atomicAdd(target, value);
}
KBIT_DEVICE int count_bits(std::uint32_t word) {
  return __popc(word);
}
/// Nibble i of `selector` names byte i of the result: 0 to 3 in `first`, and 4 to 7 in `second`.
KBIT_DEVICE std::uint32_t select_bytes(std::uint32_t first, std::uint32_t second, int selector) {
  return __byte_perm(first, second, selector);
}
KBIT_DEVICE float as_float(std::uint32_t word) {
  return __uint_as_float(word);
}
KBIT_DEVICE std::uint32_t as_word(float value) {
  return __float_as_uint(value);
}
/// 2^x within 2 ulp.
KBIT_DEVICE float quick_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// From sm_90 on, a kernel may start while the one before it still runs. Until it has waited, it may
// only read memory that no kernel writes.

KBIT_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
KBIT_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// A load that bypasses the L1 cache, for weights, which are constant and used once.
KBIT_DEVICE Words load_streamed(const Words* source) {
  Words words;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(source));
  return words;
}

/// A hint to move memory to the L2 cache. Both arguments are multiples of 16 bytes.
KBIT_DEVICE void prefetch_to_l2([[maybe_unused]] const void* start, [[maybe_unused]] size_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start),
               "r"(static_cast<std::uint32_t>(bytes)));
#endif
}

/// A load from global memory, which is quicker than one through a generic pointer.
template <class T>
KBIT_DEVICE T load_global(const T* source) {
  __builtin_assume(__isGlobal(source));
  return *source;
}

// Half is Float16 or BFloat16. A word holds two of them, the first in its low bits.

template <class Half>
KBIT_DEVICE std::uint32_t pack(float first, float second) {
  if constexpr (std::is_same_v<Half, Float16>) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | static_cast<std::uint32_t>(pair.y) << 16;
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | static_cast<std::uint32_t>(pair.y) << 16;
  }
}

/// Unpacks the first half of the word.
template <class Half>
KBIT_DEVICE float unpack(std::uint32_t word) {
  if constexpr (std::is_same_v<Half, Float16>) {
    return __half2float(__ushort_as_half(static_cast<unsigned short>(word)));
  } else {
    return as_float(word << 16);
  }
}

/// Signed bytes 2 * pair and the next, as two float16.
KBIT_DEVICE std::uint32_t bytes_to_float16(std::uint32_t bytes, int pair) {
  // 0x6400 + n is 1024 + n, and 0x6480 is 1024 + 128.
  std::uint32_t word = __byte_perm(bytes ^ 0x80808080, 0x64646464, pair == 0 ? 0x4140 : 0x4342);
  asm("sub.f16x2 %0, %0, %1;" : "+r"(word) : "r"(0x64806480));
  return word;
}

KBIT_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts copying to shared memory, or zeroing it unless `is_present`.
KBIT_DEVICE void start_copy(Words* target, const Words* source, bool is_present) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(is_present ? 16 : 0)
               : "memory");
#else
  *target = is_present ? *source : Words{};
#endif
}
/// Waits for this thread's asynchronous copies.
KBIT_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Without this, the warpgroup MMAs might not see the copies.
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// Four matrices of 8 by 8 halves from shared memory. Lane 8i + r gives row r of matrix i, and lane
/// l gets in word i the values 2 * (l % 4) and the next of that matrix's row, or column, l / 4.
template <bool Transposed>
KBIT_DEVICE Words load_matrices(const Words* row) {
  Words m;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return m;
}

/// c [16, 8] += a [16, 16] · b [16, 8] on the tensor cores. With g = lane / 4 and t = 2 * (lane %
/// 4), each word or pair of floats holds an element and the next along k, or for c along its row:
///
///   a: (g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8)
///   b: (t, g), (t + 8, g)
///   c: (g, t), (g + 8, t)
template <class Half>
KBIT_DEVICE void multiply_add(float (&c)[4], const Words& a, std::uint32_t b0, std::uint32_t b1) {
#define KBIT_SUMS "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#if __CUDA_ARCH__ >= 800
#define KBIT_MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : KBIT_SUMS                                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Half, Float16>) {
    KBIT_MMA("f16");
  } else {
    KBIT_MMA("bf16");
  }
#else
#define KBIT_MMA(upper, lower, b)                                                           \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, " \
      "{%0, %1, %2, %3};"                                                                   \
      : KBIT_SUMS                                                                           \
      : "r"(upper), "r"(lower), "r"(b))
  if constexpr (std::is_same_v<Half, Float16>) {
    KBIT_MMA(a[0], a[1], b0);
    KBIT_MMA(a[2], a[3], b1);
  } else {
    __trap();
  }
#endif
#undef KBIT_MMA
#undef KBIT_SUMS
}

// Hopper's warpgroup MMA (wgmma), which only code for sm_90a has. Four warps make the same calls,
// each with its own 16 rows of a and c, laid out as for `multiply_add`. They share b, which stays
// in shared memory. It has rows of 64 halves from a multiple of 1,024 bytes on, and the 16 bytes at
// place i of row r lie at place i ^ r % 8.

KBIT_DEVICE constexpr bool has_warpgroup_mma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  return true;
#else
  return false;
#endif
}

/// Keeps the compiler from moving any use of `c` across this point.
template <int Blocks>
KBIT_DEVICE void pin_registers(float (&c)[Blocks][4]) {
  KBIT_UNROLL
  for (int i = 0; i < 4 * Blocks; ++i) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

/// Runs the warpgroup MMAs that `start` starts on `c`, and waits for them.
template <int Blocks, class Start>
KBIT_DEVICE void run_warpgroup_mmas([[maybe_unused]] float (&c)[Blocks][4],
                                    [[maybe_unused]] const Start& start) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  pin_registers(c);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_registers(c);
#endif
}

/// With `ByRows`, c [16, 32] += a · (16 columns of 32 rows of b)ᵀ. Otherwise c [16, 64] += a · 16
/// rows of b. `b` points into the first of those rows, whose number is a multiple of 8.
template <class Half, bool ByRows>
KBIT_DEVICE void start_warpgroup_mma([[maybe_unused]] float (*c)[4],
                                     [[maybe_unused]] const Words& a,
                                     [[maybe_unused]] const Words* b) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The 128-byte swizzle, and twice 1,024 bytes from eight rows to the next eight.
  constexpr std::uint64_t kLayout = 1ULL << 62 | 64ULL << 32 | 64ULL << 16;
  const std::uint64_t descriptor = kLayout | shared_address(b) >> 4;
#define KBIT_BLOCK(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define KBIT_FOUR_BLOCKS(i) KBIT_BLOCK(i), KBIT_BLOCK(i + 1), KBIT_BLOCK(i + 2), KBIT_BLOCK(i + 3)
#define KBIT_FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor)
#define KBIT_16_SUMS "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KBIT_WGMMA(type)                                                                        \
  if constexpr (ByRows) {                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type " {" KBIT_16_SUMS  \
                 "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"                                    \
                 : KBIT_FOUR_BLOCKS(0)                                                          \
                 : KBIT_FACTORS);                                                               \
  } else {                                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" KBIT_16_SUMS  \
                 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30," \
                 " %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"                                \
                 : KBIT_FOUR_BLOCKS(0), KBIT_FOUR_BLOCKS(4)                                     \
                 : KBIT_FACTORS);                                                               \
  }
  if constexpr (std::is_same_v<Half, Float16>) {
    KBIT_WGMMA("f16")
  } else {
    KBIT_WGMMA("bf16")
  }
#undef KBIT_WGMMA
#undef KBIT_16_SUMS
#undef KBIT_FACTORS
#undef KBIT_FOUR_BLOCKS
#undef KBIT_BLOCK
#endif
}

// On sm_75, leaving registers for a second block makes the GEMV spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define KBIT_MIN_BLOCKS 1
#else
#define KBIT_MIN_BLOCKS Program::kMinBlocks
#endif

template <class Program>
__global__ __launch_bounds__(Program::kThreads,
                             KBIT_MIN_BLOCKS) void entry(const __grid_constant__
                                                         typename Program::Arguments arguments) {
  extern __shared__ __align__(1024) unsigned char shared_memory[];
  Program::run(arguments, shared_memory);
}

/// What cudaLaunchKernelExC takes.
template <class Program>
const void* kernel_address() {
  return reinterpret_cast<const void*>(&entry<Program>);
}

}  // namespace kbit::cuda
