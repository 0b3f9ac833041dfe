#pragma once

#include <exception>
#include <optional>

#include "base/clock.h"
#include "kbit/error.h"
#include "kbit/runtime.h"
#include "python/bindings.h"

namespace kbit::python {

/// Runs a call into kbit with the GIL released. An exception from a signal handler or a
/// callback interrupts it, and is raised once it has cleaned up.
class Work {
 public:
  /// `poll`, unless it is None, is called periodically, and may raise.
  explicit Work(nb::handle poll = nb::none()) : poll_(poll) {}

  template <class Job>
  auto run(const Job& job) {
    std::optional<decltype(job())> result;
    try {
      const nb::gil_scoped_release unlocked;
      const InterruptWatch watch([this] { return should_stop(); });
      result.emplace(job());
    } catch (const Interrupted&) {
      if (!raised_) throw;
    }
    if (raised_) std::rethrow_exception(raised_);
    return std::move(*result);
  }

  /// Runs Python code from within the job.
  template <class Body>
  void call_back(const Body& body) {
    if (raised_) return;
    const nb::gil_scoped_acquire locked;
    try {
      body();
    } catch (const nb::python_error&) {
      raised_ = std::current_exception();
    }
  }

 private:
  bool should_stop() {
    // Taking the GIL from a busy thread costs 5 ms.
    constexpr double kPollSeconds = 0.2;
    if (since_poll_.seconds() >= kPollSeconds) {
      call_back([&] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        if (!poll_.is_none()) poll_();
      });
      since_poll_ = {};
    }
    return static_cast<bool>(raised_);
  }

  nb::handle poll_;
  Stopwatch since_poll_;
  std::exception_ptr raised_;
};

}  // namespace kbit::python
