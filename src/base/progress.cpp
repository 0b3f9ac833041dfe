#include "base/progress.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/strings.h"
#include "base/styled_log.h"

namespace kbit {

Progress::Progress(std::string label, std::uint64_t total, Unit unit, std::uint64_t done)
    : label_(std::move(label)), total_(total), unit_(unit), first_(done), done_(done) {}

Progress::~Progress() {
  log::status("");
}

std::string Progress::figures(double seconds) const {
  const auto amount = [&](std::uint64_t n) {
    return unit_ == Unit::bytes ? format_bytes(n) : std::to_string(n);
  };
  std::string text = amount(done_);
  if (total_ > 0) text += " of " + amount(total_);
  if (done_ > first_ && total_ > done_) {
    const double rate = static_cast<double>(done_ - first_) / seconds;
    text += fmt::format(", {:.0f} s left", static_cast<double>(total_ - done_) / rate);
  }
  return text;
}

void Progress::set(std::uint64_t done) {
  done_ = done;
  const double now = clock_.seconds();
  if (now - shown_at_ < (log::on_terminal() ? 0.15 : 10.0)) return;
  shown_at_ = now;
  if (!log::on_terminal()) {
    log::info("{}: {}", label_, figures(now));
    return;
  }
  constexpr std::uint64_t kWidth = 20;
  const std::uint64_t filled = total_ > 0 ? std::min(done_, total_) * kWidth / total_ : 0;
  const std::string line =
      fmt::format("{} [{:<{}}] {}", label_, std::string(filled, '='), kWidth, figures(now));
  log::styled_status(clipped(printable(line), log::terminal().columns - 1));
}

}  // namespace kbit
