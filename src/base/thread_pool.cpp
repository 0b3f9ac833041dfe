#include "base/thread_pool.h"

#include <climits>
#include <csignal>
#include <utility>

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"

namespace kbit {
namespace {

// The fields of ThreadPool::state_.
constexpr std::uint32_t kOpen = 1U << 12;
constexpr std::uint32_t kInside = kOpen - 1;
constexpr std::uint32_t kLoop = kOpen << 1;

// Workers spin for long enough to bridge the gap between two decode steps.
constexpr double kSpinSeconds = 1e-3;

// Spins for a few microseconds, then yields the core.
template <class Condition>
bool spin_until(const Condition& condition) {
  for (int i = 0; i < 512; ++i) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

void futex(std::atomic<std::uint32_t>& word, int operation, std::uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

size_t checked_thread_count(int threads) {
  constexpr int kMaxThreads = 1024;
  if (threads < 1 || threads > kMaxThreads) {
    throw error("cannot run {} threads", threads)
        .cure("set --threads between 1 and {}", kMaxThreads);
  }
  return static_cast<size_t>(threads);
}

}  // namespace

ThreadPool::ThreadPool(int threads) : ranges_(checked_thread_count(threads)) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& failure) {
    stop();
    throw error("cannot start {} threads: {}", threads, failure.what()).cure("lower --threads");
  }
}

ThreadPool::~ThreadPool() {
  stop();
}

void ThreadPool::stop() {
  stopping_ = true;
  state_ += kLoop;
  futex(state_, FUTEX_WAKE_PRIVATE, INT_MAX);
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(std::int64_t tasks, const void* context, Call call) {
  if (tasks <= 1 || workers_.empty()) {
    for (std::int64_t task = 0; task < tasks; ++task) call(context, task, 0);
    return;
  }
  for (int thread = 0; thread < size(); ++thread) {
    ranges_[thread].next.store(tasks * thread / size(), std::memory_order_relaxed);
    ranges_[thread].end = tasks * (thread + 1) / size();
  }
  context_ = context;
  call_ = call;
  state_ += kLoop + kOpen;
  if (sleepers_ > 0) futex(state_, FUTEX_WAKE_PRIVATE, INT_MAX);
  work(0);
  state_ -= kOpen;
  while (!spin_until([&] { return (state_ & kInside) == 0; })) {
  }
  if (!has_failed_) return;
  has_failed_ = false;
  std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::work(int thread) {
  try {
    for (int i = 0; i < size(); ++i) {
      TaskRange& range = ranges_[(thread + i) % size()];
      while (range.next.load(std::memory_order_relaxed) < range.end) {
        const std::int64_t task = range.next.fetch_add(1, std::memory_order_relaxed);
        if (task < range.end) call_(context_, task, thread);
      }
    }
  } catch (...) {
    if (!has_failed_.exchange(true)) failure_ = std::current_exception();
  }
}

void ThreadPool::serve(int thread) {
  // Workers block these signals, so that they reach a thread whose blocking read they can end.
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  for (std::uint32_t seen = 0;;) {
    std::uint32_t state = 0;
    const auto new_loop = [&] { return (state = state_) / kLoop != seen; };
    for (const Stopwatch idle; !spin_until(new_loop);) {
      if (idle.seconds() < kSpinSeconds) continue;
      ++sleepers_;
      futex(state_, FUTEX_WAIT_PRIVATE, state);
      --sleepers_;
    }
    if (stopping_) return;
    while ((state & kOpen) != 0 && !state_.compare_exchange_weak(state, state + 1)) {
    }
    seen = state / kLoop;
    if ((state & kOpen) != 0) {
      work(thread);
      --state_;
    }
    if (stopping_) return;
  }
}

}  // namespace kbit
