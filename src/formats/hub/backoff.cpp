#include "formats/hub/backoff.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <thread>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/log.h"

namespace kbit::hub {
namespace {

constexpr std::array kBackoffSeconds{0.1, 0.5, 2.0, 4.0, 8.0};
/// The hub counts requests in windows of five minutes.
constexpr double kLongestWait = 310;

bool is_transient(const HttpResponse& response) {
  constexpr std::array<long, 6> kStatuses{408, 429, 500, 502, 503, 504};
  if (response.status == 0 || response.is_success()) {
    return !response.failure.empty() && !response.untrusted;
  }
  return std::ranges::find(kStatuses, response.status) != kStatuses.end();
}

std::optional<double> requested_delay(const HttpResponse& response) {
  if (response.retry_seconds || response.status != 429) return response.retry_seconds;
  // The hub's own form, in which t is the time until the limit resets: "api";r=0;t=55
  const std::string limit = response.header("ratelimit");
  const size_t field = limit.find(";t=");
  if (field == limit.npos) return std::nullopt;
  unsigned seconds = 0;
  std::from_chars(limit.data() + field + 3, limit.data() + limit.size(), seconds);
  return seconds + 1.0;
}

}  // namespace

std::optional<double> Backoff::next_delay(const HttpResponse& response) {
  // A server that has never answered suggests a machine without a network, not a bad moment.
  answered_ |= response.status != 0;
  const int retries = answered_ ? static_cast<int>(kBackoffSeconds.size()) : 1;
  if (!is_transient(response) || failures_ >= retries) return std::nullopt;
  const double seconds = requested_delay(response).value_or(kBackoffSeconds[failures_]);
  ++failures_;
  return seconds <= kLongestWait ? std::optional(std::max(seconds, 0.0)) : std::nullopt;
}

bool Backoff::wait(const HttpResponse& response) {
  const std::optional<double> seconds = next_delay(response);
  if (!seconds) return false;
  log::write(*seconds >= 1 ? LogLevel::info : LogLevel::debug,
             fmt::format("The hub's reply failed ({}); trying again in {:.0f} s",
                         response.failure.empty() ? fmt::format("HTTP {}", response.status)
                                                  : response.failure,
                         *seconds));
  for (const Stopwatch clock; clock.seconds() < *seconds;) {
    check_interrupt();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

}  // namespace kbit::hub
