// Runs a kernel's threads as fibers, one block at a time. Each warp runs as far as it can before
// the next one starts, so a missing barrier has its worst effect. Shared memory starts as NaNs.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <utility>

#include "backend/cuda/kernels/registers.h"

namespace kbit::emulator {

struct Settings;

struct Code {
  const char* name;
  size_t argument_bytes;
  int threads;
  void (*run)(const void* arguments, void* shared);
};

struct Running {
  int thread;
  cuda::Place block;
  cuda::Place grid;
  int capability;
  std::span<std::byte> shared;
};
/// Only one kernel runs at a time, whatever the number of cards.
extern Running running;

void run_grid(const Code& code, const void* arguments, cuda::Place grid, size_t shared_bytes,
              const Settings& settings);
/// Ends the process, as a kernel's undefined behaviour might.
[[noreturn]] void fault(std::string_view what);

/// Threads must meet at the same line, since a compiler may copy a call.
void sync_block(const char* file = __builtin_FILE(), int line = __builtin_LINE());
void wait_for_previous_kernel();
/// The target holds NaNs until the thread waits.
void start_copy(cuda::Words* target, const cuda::Words* source, bool is_present);
void wait_for_copies();

using WarpOperands = std::span<void* const, 32>;
/// Waits for the warp's other lanes, and has `operation` run once on the operands of all.
void meet_warp(void* operands, void (*operation)(WarpOperands lanes));

}  // namespace kbit::emulator
