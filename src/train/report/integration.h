// A child process that runs python/kbit/_integrations.py, which describes the protocol.
#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "base/os/line_process.h"

namespace kbit::train {

class Integration {
 public:
  /// `service` is "mlflow", "wandb", "trackio" or "hub". The child imports its package and checks
  /// the login meanwhile, and the first `receive` gives the outcome.
  explicit Integration(std::string_view service);

  /// Queues a call of one of the service's methods, and never blocks.
  void send(std::string_view method, const Json& arguments);
  /// Returns the next result. Throws an Error if the call failed, or took over `seconds`.
  Json receive(double seconds);
  /// Writes what is queued. Throws an Error if a call without a result has failed.
  void poll();

 private:
  static Json read_reply(const std::string& line);
  void require_alive() const;

  LineProcess child_;
};

}  // namespace kbit::train
