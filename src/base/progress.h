#pragma once

#include <cstdint>
#include <string>

#include "base/clock.h"

namespace kbit {

/// Reports the progress of a long job: as a bar on a terminal, otherwise as a line every ten
/// seconds. A job that ends quickly shows nothing.
class Progress {
 public:
  enum class Unit { items, bytes };

  /// `total` is 0 if unknown. `done` is the work of an earlier attempt, which the ETA ignores.
  Progress(std::string label, std::uint64_t total, Unit unit, std::uint64_t done = 0);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void advance(std::uint64_t amount) { set(done_ + amount); }
  void set(std::uint64_t done);

 private:
  std::string figures(double seconds) const;

  std::string label_;
  std::uint64_t total_;
  Unit unit_;
  std::uint64_t first_;
  std::uint64_t done_;
  Stopwatch clock_;
  double shown_at_ = 0;
};

}  // namespace kbit
