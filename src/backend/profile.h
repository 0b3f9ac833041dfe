#pragma once

#include <map>
#include <string_view>
#include <utility>

#include "base/clock.h"

namespace kbit {

/// Attributes the time since its construction to operations, whose names must outlive it.
class Profile {
 public:
  /// A scope whose time, apart from that of nested zones, counts for `name`.
  class Zone {
   public:
    /// Does nothing without a profile.
    Zone(Profile* profile, std::string_view name) : profile_(profile) {
      if (profile_ != nullptr) outer_ = profile_->switch_to(name);
    }
    Zone(const Zone&) = delete;
    Zone& operator=(const Zone&) = delete;
    ~Zone() {
      if (profile_ != nullptr) profile_->switch_to(outer_);
    }

   private:
    Profile* profile_;
    std::string_view outer_;
  };

  const std::map<std::string_view, double>& seconds() {
    switch_to(current_);
    return seconds_;
  }

 private:
  /// Returns the name of the operation that was running.
  std::string_view switch_to(std::string_view name) {
    const double now = clock_.seconds();
    seconds_[current_] += now - std::exchange(since_, now);
    return std::exchange(current_, name);
  }

  Stopwatch clock_;
  double since_ = 0;
  std::string_view current_ = "other";
  std::map<std::string_view, double> seconds_;
};

}  // namespace kbit
