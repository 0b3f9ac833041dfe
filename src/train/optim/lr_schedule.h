// Trainer's learning-rate schedules.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace kbit::train {

struct LrScheduleOptions {
  double learning_rate = 2e-4;
  std::string lr_scheduler_type = "linear";
  /// A JSON object, or empty.
  std::string lr_scheduler_kwargs;
  /// Below 1, a share of the run.
  double warmup_steps = 0;
  /// The older name of that share.
  double warmup_ratio = 0;
};

class LrSchedule {
 public:
  /// Throws an Error for an unknown name or keyword, or a value out of range.
  LrSchedule(const LrScheduleOptions& options, std::int64_t total_steps);

  /// The rate of the update that follows so many earlier ones.
  double rate(std::int64_t updates_done) const;
  std::int64_t warmup_steps() const { return warmup_steps_; }

 private:
  double peak_;
  std::int64_t warmup_steps_;
  std::function<double(double)> factor_;
};

}  // namespace kbit::train
