#pragma once

#include <optional>

#include "formats/hub/http.h"

namespace kbit::hub {

/// Decides whether a request is worth repeating, and when.
class Backoff {
 public:
  /// Seconds to wait after `response`, or nothing if it is final or patience has run out.
  std::optional<double> next_delay(const HttpResponse& response);
  /// Sleeps for `next_delay`, unless interrupted. False if there is to be no other attempt.
  bool wait(const HttpResponse& response);
  /// Forgets the failures so far, because the job has advanced.
  void reset() { failures_ = 0; }

 private:
  int failures_ = 0;
  bool answered_ = false;
};

}  // namespace kbit::hub
