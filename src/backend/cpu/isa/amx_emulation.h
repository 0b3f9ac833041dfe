// The scalar emulation of AMX, with checks for the conditions on which the hardware faults.
#pragma once

#include "backend/cpu/isa/scalar_emulation.h"
#include "backend/cpu/kernels/matmul/amx.h"
#include "base/error.h"

namespace kbit::cpu {

struct AmxEmulation : ScalarEmulation<16, false, 6> {
  /// Like `ldtilecfg`, this also clears the registers.
  static void configure_registers(const AmxTileConfig& shapes) {
    KBIT_CHECK(shapes.palette == 1);
    for (int i = 0; i < 16; ++i)
      KBIT_CHECK(shapes.rows[i] <= (i < 8 ? 16 : 0) && shapes.row_bytes[i] <= (i < 8 ? 64 : 0));
    unit() = {shapes};
  }
  static void release_registers() { unit() = {}; }

  template <int R>
  static void clear_register() {
    std::memset(unit().words[R], 0, rows_of(R) * sizeof(Row));
  }
  template <int R>
  static void load_register(const void* first, std::int64_t stride) {
    for (int row = 0; row < rows_of(R); ++row)
      std::memcpy(unit().words[R][row], static_cast<const char*>(first) + row * stride,
                  bytes_of(R));
  }
  template <int R>
  static void store_register(void* first, std::int64_t stride) {
    for (int row = 0; row < rows_of(R); ++row)
      std::memcpy(static_cast<char*>(first) + row * stride, unit().words[R][row], bytes_of(R));
  }

  /// Word n of row m of `Sums` gains the products of word k of that row of `Left`, whose bytes are
  /// signed, with word n of row k of `Right`, for every k.
  template <int Sums, int Left, int Right, bool IsRightSigned>
  static void dot_registers() {
    static_assert(Sums != Left && Sums != Right && Left != Right);
    KBIT_CHECK(rows_of(Sums) == rows_of(Left) && bytes_of(Sums) == bytes_of(Right) &&
               bytes_of(Left) == 4 * rows_of(Right));
    auto& words = unit().words;
    for (int m = 0; m < rows_of(Sums); ++m) {
      for (int k = 0; k < rows_of(Right); ++k) {
        for (int i = 0, bytes = bytes_of(Sums); i < bytes; ++i) {
          const std::uint32_t right = words[Right][k][i / 4];
          words[Sums][m][i / 4] += signed_byte(words[Left][m][k], i % 4) *
                                   (IsRightSigned ? signed_byte(right, i % 4) : byte(right, i % 4));
        }
      }
    }
  }

 private:
  using Row = std::uint32_t[16];
  struct Unit {
    AmxTileConfig shapes;
    Row words[8][16];
  };

  static Unit& unit() {
    thread_local Unit own{};
    return own;
  }
  static int rows_of(int index) {
    KBIT_CHECK(unit().shapes.rows[index] > 0);
    return unit().shapes.rows[index];
  }
  static int bytes_of(int index) { return unit().shapes.row_bytes[index]; }
};

}  // namespace kbit::cpu
