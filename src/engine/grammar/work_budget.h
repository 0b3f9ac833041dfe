#pragma once

#include <cstdint>
#include <utility>

#include "base/request_memory.h"

namespace kbit::grammar {

/// Bounds the time and the memory that reading, compiling or applying schemas takes. A step is
/// about the work of one look-up in a map.
class WorkBudget {
 public:
  static constexpr std::uint64_t kStepsToCompile = 8'000'000;

  explicit WorkBudget(Reservation memory = {}, std::uint64_t steps = kStepsToCompile)
      : memory_(std::move(memory)), steps_left_(steps) {}

  // These throw an Error once the budget is used up.
  void spend(std::uint64_t steps);
  /// Pays for reading or copying a text.
  void spend_on_text(std::uint64_t bytes) { spend(1 + bytes / 2); }
  /// Pays for memory that stays allocated while the budget lives.
  void keep(std::uint64_t bytes);
  /// Throws the Error of a budget that is used up.
  [[noreturn]] static void fail();

 private:
  Reservation memory_;
  std::uint64_t steps_left_;
  std::uint64_t bytes_ = 0;
};

}  // namespace kbit::grammar
