// The instructions that a whole warp executes, by the layouts in NVIDIA's PTX manual.
#pragma once

#include <cstdint>

#include "backend/cuda/kernels/registers.h"
#include "base/dtype.h"

namespace kbit::emulator {

std::uint32_t shuffle_word(std::uint32_t word, int from_lane);
std::uint32_t ballot(bool vote);
template <bool Transposed>
cuda::Words load_matrices(const cuda::Words* row);
template <class Half>
void multiply_add(float (&c)[4], const cuda::Words& a, std::uint32_t b0, std::uint32_t b1);
template <class Half, bool ByRows>
void start_warpgroup_mma(float (*c)[4], const cuda::Words& a, const cuda::Words* b);

template <class Half>
std::uint32_t pack(float first, float second);
template <class Half>
float unpack(std::uint32_t word);

}  // namespace kbit::emulator
