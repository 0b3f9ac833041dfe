#include "base/os/line_process.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <csignal>
#include <thread>
#include <tuple>
#include <utility>

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/os/process.h"

namespace kbit {
namespace {

/// Returns the reading and the writing end.
std::pair<Descriptor, Descriptor> open_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw system_error("cannot create a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

}  // namespace

LineProcess::LineProcess(std::vector<std::string> words, std::string_view cure,
                         std::vector<std::string> variables) {
  Descriptor childs_output;
  std::tie(childs_input_, input_) = open_pipe();
  std::tie(output_, childs_output) = open_pipe();
  if (fcntl(input_.get(), F_SETFL, O_NONBLOCK) != 0) throw system_error("cannot set up a pipe");
  process_ = spawn(std::move(words), {childs_input_.get(), childs_output.get(), STDERR_FILENO},
                   cure, std::move(variables));
}

LineProcess::~LineProcess() {
  constexpr double kGraceSeconds = 1;
  close_input();
  for (const Stopwatch clock; !exit_status() && clock.seconds() < kGraceSeconds;)
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  // The child has not been reaped, so its id still names its own group.
  kill(-process_, SIGKILL);
  while (waitpid(process_, nullptr, 0) < 0 && errno == EINTR) continue;
}

void LineProcess::send(std::string_view line) {
  queued_.append(line).push_back('\n');
}

void LineProcess::close_input() {
  input_ = Descriptor();
  queued_.clear();
  sent_ = 0;
}

std::optional<int> LineProcess::exit_status() const {
  siginfo_t info{};
  // A program that ignores SIGCHLD never learns how its children ended.
  if (waitid(P_PID, process_, &info, WEXITED | WNOHANG | WNOWAIT) != 0) return 0;
  if (info.si_pid == 0) return {};
  return info.si_code == CLD_EXITED ? info.si_status : 128 + info.si_status;
}

std::optional<std::string> LineProcess::receive(double seconds) {
  constexpr double kPollSeconds = 0.02;
  const Stopwatch clock;
  for (bool is_late = false;; is_late = clock.seconds() >= seconds) {
    if (std::optional<std::string> line = take_line()) return line;
    if (is_late) return {};
    check_interrupt();
    // What the child wrote before it exited is still in the pipe.
    const bool has_exited = exit_status().has_value();
    const double wait = has_exited ? 0 : std::clamp(seconds - clock.seconds(), 0.0, kPollSeconds);
    if (transfer(wait) || !has_exited) continue;
    if (received_.empty()) return {};
    return std::exchange(received_, {});
  }
}

std::optional<std::string> LineProcess::take_line() {
  constexpr size_t kMaxLineBytes = 16 << 20;
  const size_t end = received_.find('\n');
  if (end == std::string::npos && received_.size() < kMaxLineBytes) return {};
  std::string line = received_.substr(0, end);
  received_.erase(0, line.size() + 1);
  return line;
}

bool LineProcess::transfer(double seconds) {
  // poll ignores a negative descriptor.
  std::array<pollfd, 2> pipes{pollfd{output_.get(), POLLIN, 0},
                              pollfd{queued_.empty() ? -1 : input_.get(), POLLOUT, 0}};
  if (poll(pipes.data(), pipes.size(), static_cast<int>(std::ceil(1000 * seconds))) <= 0)
    return false;
  if (pipes[1].revents != 0) {
    sent_ +=
        std::max<ssize_t>(0, write(input_.get(), queued_.data() + sent_, queued_.size() - sent_));
    if (sent_ == queued_.size()) queued_.erase(0, std::exchange(sent_, 0));
  }
  if (pipes[0].revents == 0) return false;
  std::array<char, 1 << 16> buffer;
  const ssize_t count = read(output_.get(), buffer.data(), buffer.size());
  if (count == 0) output_ = Descriptor();
  if (count > 0) received_.append(buffer.data(), count);
  return count > 0;
}

}  // namespace kbit
