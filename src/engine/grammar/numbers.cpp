#include "engine/grammar/numbers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <string>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace kbit::grammar {
namespace {

// A 64-bit integer holds 18 digits, and a double 15.
constexpr int kIntegerDigits = 18;
constexpr int kDoubleDigits = 15;

std::int64_t power_of_ten(int exponent) {
  std::int64_t power = 1;
  for (int i = 0; i < exponent; ++i) power *= 10;
  return power;
}

/// Returns the node after `count` digits.
Node add_digits(Grammar& grammar, Node from, Count count) {
  const Node to = grammar.new_node();
  for (int done = 0; done < count.max; ++done) {
    if (done >= count.min) grammar.link(from, to);
    const Node next = grammar.new_node();
    grammar.bytes(from, next, '0', '9');
    from = next;
  }
  grammar.link(from, to);
  return to;
}

void add_any_number(Grammar& grammar, Node from, Node to) {
  const Node sign = grammar.new_node();
  grammar.one_of(from, sign, std::array<std::string, 2>{"", "-"});
  const Node whole = grammar.literal(sign, "0");
  const Node leading = grammar.new_node();
  grammar.bytes(sign, leading, '1', '9');
  grammar.link(add_digits(grammar, leading, {0, 17}), whole);
  const Node fraction = add_digits(grammar, grammar.literal(whole, "."), {1, 17});
  grammar.link(whole, fraction);
  const Node exponent = grammar.new_node();
  grammar.one_of(fraction, exponent, std::array<std::string, 6>{"e", "e-", "e+", "E", "E-", "E+"});
  grammar.link(add_digits(grammar, exponent, {1, 2}), to);
  grammar.link(fraction, to);
}

/// The smallest count of units of 10^-decimals, within ±`limit`, that a JSON parser reads as
/// satisfying the lower `bound`.
std::int64_t first_count_above(Interval::Bound bound, int decimals, std::int64_t limit) {
  const double unit = std::pow(10.0, decimals);
  const long double reach = limit;
  auto count =
      static_cast<std::int64_t>(std::clamp(std::floor(bound.value * unit), -reach, reach + 1));
  for (; count <= limit; ++count) {
    const long double value =
        decimals == 0 ? static_cast<long double>(count) : static_cast<double>(count) / unit;
    if (bound.is_excluded ? value > bound.value : value >= bound.value) break;
  }
  return count;
}

/// Builds the automaton of the numbers that have a fixed number of decimals. Such a number is a
/// count of units of 10^-decimals, which is read from its highest digit on. A state says what the
/// remaining digits, as an integer, must satisfy: a range, and a residue for each modulus.
class DigitAutomaton {
 public:
  DigitAutomaton(Grammar& grammar, Node to, int decimals)
      : g_(grammar), to_(to), decimals_(decimals) {}

  void require(const Numbers::Divisor& divisor) {
    // No count but 0 is a multiple of a modulus that is this large.
    constexpr std::int64_t kBeyond = 2'000'000'000'000'000'000;
    const auto [digits, own_decimals] = divisor.factor;
    const std::int64_t scale = power_of_ten(std::abs(decimals_ - own_decimals));
    std::int64_t modulus = digits / std::gcd(digits, scale);
    if (decimals_ >= own_decimals) modulus = digits < kBeyond / scale ? digits * scale : kBeyond;
    moduli_.push_back({modulus, divisor.must_divide});
  }

  /// Matches the counts from `low` to `high`, which are not negative.
  void add(Node from, std::int64_t low, std::int64_t high) {
    for (int length = decimals_ + 1; low <= high; ++length) {
      const std::int64_t last = std::min(high, power_of_ten(length) - 1);
      if (low > last) continue;
      add_digit(from, {length, low, last, std::vector<std::int64_t>(moduli_.size())});
      low = last + 1;
    }
  }

 private:
  struct Modulus {
    std::int64_t value;
    bool must_divide;
  };
  struct Rest {
    auto operator<=>(const Rest&) const = default;

    int length;
    std::int64_t low;
    std::int64_t high;
    /// For each modulus, the residue that makes the count a multiple, or `kOutOfReach`.
    std::vector<std::int64_t> residues;
  };
  static constexpr std::int64_t kOutOfReach = -1;
  static constexpr Node kNone = -1;

  void add_digit(Node from, const Rest& rest) {
    const std::int64_t weight = power_of_ten(rest.length - 1);
    std::array<Node, 11> targets{};
    targets.fill(kNone);
    for (std::int64_t digit = rest.low / weight; digit <= rest.high / weight; ++digit) {
      const std::int64_t value = digit * weight;
      Rest next{rest.length - 1, std::max<std::int64_t>(rest.low - value, 0),
                std::min(rest.high - value, weight - 1), rest.residues};
      for (size_t i = 0; i < moduli_.size(); ++i) {
        std::int64_t& residue = next.residues[i];
        if (residue == kOutOfReach) continue;
        residue = (residue + moduli_[i].value - value % moduli_[i].value) % moduli_[i].value;
        if (residue >= weight) residue = kOutOfReach;
      }
      targets[digit] = node_for(next);
    }
    for (int first = 0, digit = 1; digit <= 10; ++digit) {
      if (targets[digit] == targets[first]) continue;
      if (targets[first] != kNone) g_.bytes(from, targets[first], '0' + first, '0' + digit - 1);
      first = digit;
    }
  }

  Node node_for(const Rest& rest) {
    constexpr size_t kMaxStates = 20'000;
    for (size_t i = 0; i < moduli_.size(); ++i) {
      const bool may_divide = rest.residues[i] != kOutOfReach;
      if (moduli_[i].must_divide ? !may_divide : may_divide && rest.length == 0) return kNone;
    }
    if (rest.length == 0) return to_;
    if (const auto known = nodes_.find(rest); known != nodes_.end()) return known->second;
    if (nodes_.size() == kMaxStates) {
      throw error("the schema keyword 'multipleOf' needs more than {} states", kMaxStates)
          .cure("give a minimum and a maximum beside it, or a rounder factor");
    }
    const Node node = nodes_[rest] = g_.new_node();
    add_digit(rest.length == decimals_ ? g_.literal(node, ".") : node, rest);
    return node;
  }

  Grammar& g_;
  Node to_;
  int decimals_;
  std::vector<Modulus> moduli_;
  std::map<Rest, Node> nodes_;
};

int most_decimals(const Numbers& numbers) {
  constexpr int kUsual = 9;
  constexpr int kCents = 2;
  if (numbers.is_integer) return 0;
  for (const auto& [factor, must_divide] : numbers.divisors) {
    if (must_divide) return std::max(factor.decimals, kCents);
  }
  return kUsual;
}

}  // namespace

bool Interval::is_empty() const {
  if (low.value != high.value) return low.value > high.value;
  return low.is_excluded || high.is_excluded || std::isinf(low.value);
}

Interval Interval::operator&(const Interval& other) const {
  const bool is_lower =
      other.high.value < high.value || (other.high.value == high.value && other.high.is_excluded);
  return {std::max(low, other.low), is_lower ? other.high : high};
}

std::optional<Decimal> Decimal::of(long double number) {
  for (int places = 0; places <= kDoubleDigits; ++places) {
    const auto unit = static_cast<double>(power_of_ten(places));
    const long double scaled = std::round(number * unit);
    if (std::abs(scaled) >= power_of_ten(kIntegerDigits)) break;
    if (scaled == number || static_cast<double>(scaled) / unit == number)
      return Decimal{static_cast<std::int64_t>(scaled), places};
  }
  return {};
}

void add_numbers(Grammar& grammar, Node from, Node to, const Numbers& numbers, bool is_canonical) {
  if (numbers == Numbers{} && !is_canonical) return add_any_number(grammar, from, to);
  const auto& [lowest, highest] = numbers.interval;
  const Node minus = grammar.literal(from, "-");
  for (int decimals = 0; decimals <= most_decimals(numbers); ++decimals) {
    DigitAutomaton digits(grammar, to, decimals);
    for (const Numbers::Divisor& divisor : numbers.divisors) digits.require(divisor);
    if (is_canonical && decimals > 0) digits.require({{1, decimals - 1}, false});
    const std::int64_t limit = power_of_ten(decimals == 0 ? kIntegerDigits : kDoubleDigits) - 1;
    const std::int64_t low = first_count_above(lowest, decimals, limit);
    const std::int64_t high =
        -first_count_above({-highest.value, highest.is_excluded}, decimals, limit);
    digits.add(from, std::max<std::int64_t>(low, 0), high);
    digits.add(minus, std::max<std::int64_t>(-high, 1), -low);
  }
}

}  // namespace kbit::grammar
