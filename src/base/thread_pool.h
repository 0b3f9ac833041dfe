#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace kbit {

/// Runs parallel loops that last microseconds: workers spin briefly before they sleep, and nothing
/// is allocated. One thread uses a pool at a time, and takes part in the work.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(ranges_.size()); }

  /// Calls `body(task, thread)` once for every task in [0, tasks), and waits. Each thread works
  /// through its own contiguous range, then steals tasks from the others. If tasks throw, one of
  /// their exceptions is rethrown, and the remaining tasks may or may not have run.
  template <class Body>
  void run(std::int64_t tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* context, std::int64_t task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* context, std::int64_t task, int thread);

  struct alignas(64) TaskRange {
    std::atomic<std::int64_t> next{0};
    std::int64_t end = 0;
  };

  void dispatch(std::int64_t tasks, const void* context, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  // `state_` packs the loop's number, whether workers may still join it, and how many have joined.
  // The caller waits only for those, so a descheduled worker delays nobody.
  alignas(64) std::atomic<std::uint32_t> state_{0};
  const void* context_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  /// Only the thread that sets `has_failed_` writes `failure_`.
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;
  std::vector<TaskRange> ranges_;
  std::vector<std::thread> workers_;
};

}  // namespace kbit
