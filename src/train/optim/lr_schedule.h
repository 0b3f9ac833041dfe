// The learning rate schedules of transformers' Trainer.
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
  /// A value below 1 is a fraction of the run.
  double warmup_steps = 0;
  /// transformers' older name for that fraction.
  double warmup_ratio = 0;
};

class LrSchedule {
 public:
  /// Throws an Error for an unknown name or keyword, or a value out of range.
  LrSchedule(const LrScheduleOptions& options, std::int64_t total_steps);

  /// Returns the learning rate of the update that follows `updates_done` earlier ones.
  double rate(std::int64_t updates_done) const;
  double peak() const { return peak_; }
  std::int64_t warmup_steps() const { return warmup_steps_; }

 private:
  double peak_;
  std::int64_t warmup_steps_;
  std::function<double(double)> factor_;
};

}  // namespace kbit::train
