// The hardware of src/backend/cuda/kernels/hardware/ptx.h, in plain C++.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>
#include <typeinfo>

#include "backend/emulator/blocks.h"
#include "backend/emulator/card.h"
#include "backend/emulator/instructions.h"

#define KBIT_DEVICE inline
#define KBIT_UNROLL

namespace kbit::cuda {

using emulator::ballot, emulator::load_matrices, emulator::multiply_add, emulator::pack,
    emulator::shuffle_word, emulator::start_warpgroup_mma, emulator::unpack;
using emulator::start_copy, emulator::sync_block, emulator::wait_for_copies,
    emulator::wait_for_previous_kernel;

inline int thread_index() {
  return emulator::running.thread;
}
inline Place block_index() {
  return emulator::running.block;
}
inline Place grid_size() {
  return emulator::running.grid;
}

inline int atomic_add(int* target, int value) {
  return std::exchange(*target, *target + value);
}
inline int count_bits(std::uint32_t word) {
  return std::popcount(word);
}
inline std::uint32_t select_bytes(std::uint32_t first, std::uint32_t second, int selector) {
  const std::uint64_t bytes = std::uint64_t{second} << 32 | first;
  std::uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= static_cast<std::uint32_t>(bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return word;
}
inline float as_float(std::uint32_t word) {
  return std::bit_cast<float>(word);
}
inline std::uint32_t as_word(float value) {
  return std::bit_cast<std::uint32_t>(value);
}
inline float quick_exp2(float x) {
  return std::exp2(x);
}
inline void allow_next_kernel() {}
inline Words load_streamed(const Words* source) {
  return *source;
}
inline void prefetch_to_l2(const void* start, size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(start) % 16 != 0 || bytes % 16 != 0 ||
      !emulator::Card::current()->holds(start, bytes))
    emulator::fault("a prefetch is misaligned, or leaves its allocation");
}
template <class T>
T load_global(const T* source) {
  return *source;
}
inline std::uint32_t bytes_to_float16(std::uint32_t bytes, int pair) {
  return pack<Float16>(static_cast<std::int8_t>(bytes >> 16 * pair),
                       static_cast<std::int8_t>(bytes >> (16 * pair + 8)));
}

inline bool has_warpgroup_mma() {
  return emulator::running.capability == 90;
}
template <int Blocks, class Start>
void run_warpgroup_mmas(float (& /*c*/)[Blocks][4], const Start& start) {
  start();
}

template <class Program>
const void* kernel_address() {
  using Arguments = typename Program::Arguments;
  static const emulator::Code kCode{typeid(Arguments).name(), sizeof(Arguments), Program::kThreads,
                                    [](const void* arguments, void* shared) {
                                      Program::run(*static_cast<const Arguments*>(arguments),
                                                   shared);
                                    }};
  return &kCode;
}

}  // namespace kbit::cuda
