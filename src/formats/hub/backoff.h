#pragma once

#include <optional>

#include "formats/hub/http.h"

namespace kbit::hub {

/// Retries transient HTTP failures with increasing delays.
class Backoff {
 public:
  /// Returns the seconds to wait after `response`, or nothing if it must not be retried.
  std::optional<double> next_delay(const HttpResponse& response);
  /// Sleeps for `next_delay`, unless interrupted. Returns false if there is to be no retry.
  bool wait(const HttpResponse& response);
  /// Forgets the failures so far, because the job has advanced.
  void reset() { failures_ = 0; }

 private:
  int failures_ = 0;
  bool answered_ = false;
};

}  // namespace kbit::hub
