#include "quant/code_book.h"

#include "base/error.h"

namespace kbit::quant {
namespace {

constexpr CodeBook with_thresholds(CodeBook book) {
  for (int i = 0; i < 15; ++i) {
    book.thresholds[i] = (book.values[book.ranked[i]] + book.values[book.ranked[i + 1]]) / 2;
  }
  return book;
}

// Quantiles of the normal distribution, from the QLoRA paper (Dettmers et al., 2023).
constexpr CodeBook kNf4 = with_thresholds(
    {.values = {-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
                -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
                0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F,
                0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F,
                0.7229568362236023F, 1.0F},
     .ranked = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}});

// A sign, two bits of exponent and one of fraction. It is not OCP's E2M1, whose least step is 1/12.
constexpr CodeBook kFp4 =
    with_thresholds({.values = {0, 1.0F / 192, 2.0F / 3, 1, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F, 0,
                                -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F},
                     .ranked = {11, 10, 13, 12, 15, 14, 9, 0, 8, 1, 6, 7, 4, 5, 2, 3}});

}  // namespace

const CodeBook& code_book(Storage storage) {
  KBIT_CHECK(is_four_bit(storage));
  return storage == Storage::nf4 ? kNf4 : kFp4;
}

}  // namespace kbit::quant
