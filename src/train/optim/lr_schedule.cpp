#include "train/optim/lr_schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <optional>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"

namespace kbit::train {
namespace {

/// Maps the number of updates done to a fraction of the peak learning rate.
using Factor = std::function<double(double)>;

/// Parses `lr_scheduler_kwargs`, and tracks which keys the schedule has read.
class ScheduleKeywords {
 public:
  explicit ScheduleKeywords(const std::string& text)
      : given_(text.empty() ? Json::object()
                            : parse_json(text, spell_options("--lr-scheduler-kwargs"))) {
    if (given_.is_null()) given_ = Json::object();
    if (given_.is_object()) return;
    throw error("--lr-scheduler-kwargs is a JSON {}, not an object", given_.type_name())
        .cure("write it like {}", R"({"num_cycles": 2})");
  }

  std::optional<double> number(const std::string& key, double least = 0,
                               double most = std::numeric_limits<double>::infinity()) {
    const Json value = take(key);
    if (value.is_null()) return {};
    if (value.is_number() && value.get<double>() >= least && value.get<double>() <= most) {
      return value.get<double>();
    }
    throw bad(key).cure("give a number from {} {}", least,
                        std::isinf(most) ? "up" : fmt::format("to {}", most));
  }

  std::string curve(const std::string& key, const std::string& otherwise) {
    const Json value = take(key);
    if (value.is_null()) return otherwise;
    if (value == "linear" || value == "cosine" || value == "1-sqrt")
      return value.get<std::string>();
    throw bad(key).cure("give linear, cosine or 1-sqrt");
  }

  void refuse_others(std::string_view schedule) const {
    for (const auto& [key, value] : given_.items()) {
      if (std::ranges::find(known_, key) != known_.end()) continue;
      const CurableError unknown =
          error("--lr-scheduler-kwargs has '{}', which the schedule {} lacks", key, schedule);
      if (known_.empty()) throw unknown.cure("remove it, or choose another --lr-scheduler-type");
      throw unknown.cure("use only {}", fmt::join(known_, ", "));
    }
  }

 private:
  Json take(const std::string& key) {
    known_.push_back(key);
    return given_.value(key, Json());
  }
  CurableError bad(const std::string& key) const {
    return error("{} of --lr-scheduler-kwargs is {}", key, given_[key].dump());
  }

  Json given_;
  std::vector<std::string> known_;
};

struct RunShape {
  double peak;
  double warmup;
  double total;

  /// Returns 0 at the end of the warm-up, rising to 1 at the end of the run.
  double progress(double step) const { return (step - warmup) / std::max(1.0, total - warmup); }

  /// Returns a schedule with a linear warm-up, followed by `decay(progress)`.
  template <class Decay>
  Factor warm_then(Decay decay) const {
    return [run = *this, decay](double step) {
      return step < run.warmup ? step / run.warmup : decay(run.progress(step));
    };
  }
};

double cosine_wave(double progress, double cycles) {
  return (1 + std::cos(2 * std::numbers::pi * cycles * progress)) / 2;
}

double above_floor(double floor, double factor) {
  return floor + (1 - floor) * factor;
}

double cosine_floor(const RunShape& run, ScheduleKeywords& keywords) {
  const std::optional<double> rate = keywords.number("min_lr", 0, run.peak);
  const std::optional<double> fraction = keywords.number("min_lr_rate", 0, 1);
  if (rate.has_value() == fraction.has_value()) {
    throw error("this schedule needs exactly one of min_lr and min_lr_rate")
        .cure("give --lr-scheduler-kwargs '{}'", R"({"min_lr_rate": 0.1})");
  }
  if (fraction) return *fraction;
  return run.peak > 0 ? *rate / run.peak : 0;
}

Factor linear(const RunShape& run, ScheduleKeywords& /*keywords*/) {
  return [run](double step) {
    if (step < run.warmup) return step / run.warmup;
    return std::max(0.0, (run.total - step) / std::max(1.0, run.total - run.warmup));
  };
}

Factor cosine(const RunShape& run, ScheduleKeywords& keywords) {
  const double cycles = keywords.number("num_cycles").value_or(0.5);
  return run.warm_then([=](double x) { return cosine_wave(x, cycles); });
}

Factor cosine_with_restarts(const RunShape& run, ScheduleKeywords& keywords) {
  const double cycles = keywords.number("num_cycles").value_or(1);
  return run.warm_then(
      [=](double x) { return x < 1 ? cosine_wave(std::fmod(cycles * x, 1.0), 0.5) : 0.0; });
}

Factor cosine_with_min_lr(const RunShape& run, ScheduleKeywords& keywords) {
  const double cycles = keywords.number("num_cycles").value_or(0.5);
  const double floor = cosine_floor(run, keywords);
  return run.warm_then([=](double x) { return above_floor(floor, cosine_wave(x, cycles)); });
}

Factor cosine_warmup_with_min_lr(const RunShape& run, ScheduleKeywords& keywords) {
  const Factor plain = cosine_with_min_lr(run, keywords);
  const std::optional<double> start = keywords.number("warmup_lr_rate", 0, 1);
  return [=](double step) {
    if (step >= run.warmup || !start) return plain(step + 1);
    return above_floor(*start, step / std::max(1.0, run.warmup - 1));
  };
}

Factor polynomial(const RunShape& run, ScheduleKeywords& keywords) {
  const double last = keywords.number("lr_end").value_or(1e-7);
  const double power = keywords.number("power").value_or(1);
  if (last >= run.peak) {
    throw error("the schedule would end at {}, which is not below the learning rate {}", last,
                run.peak)
        .cure("lower lr_end in --lr-scheduler-kwargs, or raise --learning-rate");
  }
  return run.warm_then([=](double x) {
    return above_floor(last / run.peak, std::pow(std::max(0.0, 1 - x), power));
  });
}

Factor inverse_sqrt(const RunShape& run, ScheduleKeywords& keywords) {
  const double scale =
      keywords.number("timescale", 1).value_or(run.warmup > 0 ? run.warmup : 10'000);
  return [=](double step) {
    return step < run.warmup ? step / run.warmup : std::sqrt(scale / (step - run.warmup + scale));
  };
}

Factor constant(const RunShape& /*run*/, ScheduleKeywords& /*keywords*/) {
  return [](double /*step*/) { return 1.0; };
}

Factor constant_with_warmup(const RunShape& run, ScheduleKeywords& /*keywords*/) {
  return run.warm_then([](double /*x*/) { return 1.0; });
}

Factor warmup_stable_decay(const RunShape& run, ScheduleKeywords& keywords) {
  const std::optional<double> decay = keywords.number("num_decay_steps");
  if (!decay) {
    throw error("the schedule warmup_stable_decay needs num_decay_steps")
        .cure("give --lr-scheduler-kwargs '{}'", R"({"num_decay_steps": 100})");
  }
  const double stable =
      keywords.number("num_stable_steps").value_or(run.total - run.warmup - *decay);
  const std::string rise = keywords.curve("warmup_type", "linear");
  const std::string fall = keywords.curve("decay_type", "cosine");
  const double floor = keywords.number("min_lr_ratio", 0, 1).value_or(0);
  const double cycles = keywords.number("num_cycles").value_or(0.5);

  // `falling` goes from 1 down to 0. The warm-up runs through it backwards.
  const auto falling = [](const std::string& curve, double x, double waves) {
    if (curve == "cosine") return cosine_wave(x, waves);
    return 1 - (curve == "linear" ? x : std::sqrt(x));
  };
  return [=](double step) {
    if (step < run.warmup) return above_floor(floor, falling(rise, 1 - step / run.warmup, 0.5));
    const double decayed = step - run.warmup - stable;
    if (decayed < 0) return 1.0;
    if (decayed >= *decay) return floor;
    return above_floor(floor, falling(fall, decayed / std::max(1.0, *decay), cycles));
  };
}

struct ScheduleKind {
  std::string_view name;
  Factor (*make)(const RunShape&, ScheduleKeywords&);
};

constexpr std::array<ScheduleKind, 10> kScheduleKinds{{
    {"linear", linear},
    {"cosine", cosine},
    {"cosine_with_restarts", cosine_with_restarts},
    {"cosine_with_min_lr", cosine_with_min_lr},
    {"cosine_warmup_with_min_lr", cosine_warmup_with_min_lr},
    {"polynomial", polynomial},
    {"inverse_sqrt", inverse_sqrt},
    {"constant", constant},
    {"constant_with_warmup", constant_with_warmup},
    {"warmup_stable_decay", warmup_stable_decay},
}};

const ScheduleKind& schedule_named(const std::string& name) {
  std::vector<std::string> names;
  for (const ScheduleKind& kind : kScheduleKinds) {
    if (kind.name == name) return kind;
    names.emplace_back(kind.name);
  }
  const CurableError unknown = error("--lr-scheduler-type {} is not supported", name);
  if (const auto meant = nearest(name, names)) throw unknown.cure("did you mean {}?", *meant);
  throw unknown.cure("use one of {}", fmt::join(names, ", "));
}

std::int64_t warmup_of(const LrScheduleOptions& options, std::int64_t total_steps) {
  if (!(options.warmup_steps >= 0 && options.warmup_steps < 1e15)) {
    throw error("--warmup-steps is {}", options.warmup_steps)
        .cure("give a number of steps, or a fraction of the run below 1");
  }
  if (!(options.warmup_ratio >= 0 && options.warmup_ratio <= 1)) {
    throw error("--warmup-ratio is {}", options.warmup_ratio).cure("give a fraction from 0 to 1");
  }
  if (options.warmup_steps >= 1) return static_cast<std::int64_t>(options.warmup_steps);
  const double fraction = options.warmup_steps > 0 ? options.warmup_steps : options.warmup_ratio;
  return static_cast<std::int64_t>(std::ceil(static_cast<double>(total_steps) * fraction));
}

}  // namespace

LrSchedule::LrSchedule(const LrScheduleOptions& options, std::int64_t total_steps)
    : peak_(options.learning_rate), warmup_steps_(warmup_of(options, total_steps)) {
  if (!std::isfinite(peak_) || peak_ < 0) {
    throw error("--learning-rate is {}", peak_).cure("give a positive number, such as 2e-4");
  }
  const ScheduleKind& kind = schedule_named(options.lr_scheduler_type);
  if (kind.name == "constant") warmup_steps_ = 0;
  ScheduleKeywords keywords(options.lr_scheduler_kwargs);
  factor_ = kind.make({peak_, static_cast<double>(warmup_steps_), static_cast<double>(total_steps)},
                      keywords);
  keywords.refuse_others(kind.name);
}

double LrSchedule::rate(std::int64_t updates_done) const {
  return peak_ * factor_(static_cast<double>(updates_done));
}

}  // namespace kbit::train
