// Sets of numbers, and the grammar rules that write them.
#pragma once

#include <compare>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "engine/grammar/grammar.h"

namespace kbit::grammar {

struct Interval {
  struct Bound {
    auto operator<=>(const Bound&) const = default;

    long double value;
    bool is_excluded = false;
  };
  static constexpr long double kInfinity = std::numeric_limits<long double>::infinity();

  bool is_empty() const;
  bool holds(long double number) const {
    return !(*this & Interval{{number}, {number}}).is_empty();
  }
  Interval operator&(const Interval& other) const;
  /// The numbers that are too small, and those that are too large.
  Interval below() const { return {.high = {low.value, !low.is_excluded}}; }
  Interval above() const { return {.low = {high.value, !high.is_excluded}}; }
  auto operator<=>(const Interval&) const = default;

  Bound low{-kInfinity};
  Bound high{kInfinity};
};

/// The number `digits` / 10^`decimals`.
struct Decimal {
  /// Returns the shortest form that reads as `number`, if that has at most 18 digits and 15
  /// decimals.
  static std::optional<Decimal> of(long double number);
  auto operator<=>(const Decimal&) const = default;

  std::int64_t digits = 1;
  int decimals = 0;
};

struct Numbers {
  /// A number must be a multiple of `factor`, or must not be. The arithmetic is decimal and exact.
  struct Divisor {
    auto operator<=>(const Divisor&) const = default;

    Decimal factor;
    bool must_divide = true;
  };

  auto operator<=>(const Numbers&) const = default;

  Interval interval;
  bool is_integer = false;
  std::vector<Divisor> divisors;
};

/// Matches `numbers`. Their digits are limited, so that each comes to an end. With `is_canonical`,
/// each number has only one spelling, which has no exponent and no zero at the end of a fraction.
void add_numbers(Grammar& grammar, Node from, Node to, const Numbers& numbers, bool is_canonical);

}  // namespace kbit::grammar
