#include "engine/grammar/work_budget.h"

#include "base/error.h"

namespace kbit::grammar {

void WorkBudget::fail() {
  throw error(
      "the schema has too many combinations of anyOf, oneOf, allOf, not, if and patterns, or too "
      "many uses of long names, values and references")
      .cure("simplify it");
}

void WorkBudget::spend(std::uint64_t steps) {
  if (steps > steps_left_) fail();
  steps_left_ -= steps;
}

void WorkBudget::keep(std::uint64_t bytes) {
  constexpr std::uint64_t kBytesPerStep = 16;
  constexpr std::uint64_t kGrowth = 32 << 10;
  spend(1 + bytes / kBytesPerStep);
  bytes_ += bytes;
  if (bytes_ > memory_.size()) memory_.cover(bytes_ + kGrowth, {"its schemas", "simplify them"});
}

}  // namespace kbit::grammar
