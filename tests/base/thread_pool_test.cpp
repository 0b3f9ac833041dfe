#include "base/thread_pool.h"

#include <chrono>

#include "support/support.h"

namespace kbit {
namespace {

TEST(ThreadPool, RunsEveryTaskOnceWithAnyNumberOfThreads) {
  for (const int threads : {1, 2, 3, 8}) {
    ThreadPool pool(threads);
    for (int round = 0; round < 3000; ++round) {
      std::vector<int> runs(round % 20);
      pool.run(std::ssize(runs), [&](std::int64_t task, int thread) {
        runs[task] += thread >= 0 && thread < threads ? 1 : 100;
      });
      ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
    }
  }
}

TEST(ThreadPool, SleepingWorkersWakeAndTakePart) {
  ThreadPool pool(3);
  for (int round = 0; round < 3; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    // No task can end until all three have begun.
    std::atomic<int> begun{0};
    std::atomic<int> threads_seen{0};
    pool.run(3, [&](std::int64_t, int thread) {
      threads_seen |= 1 << thread;
      for (++begun; begun < 3;) std::this_thread::yield();
    });
    EXPECT_EQ(threads_seen, 0b111);
  }
}

TEST(ThreadPool, RethrowsWhatATaskThrowsAndStaysUsable) {
  ThreadPool pool(3);
  std::atomic<int> begun{0};
  const auto fail = [&](std::int64_t, int) {
    for (++begun; begun < 3;) std::this_thread::yield();
    throw Error("damaged");
  };
  EXPECT_THAT(test::error_of([&] { pool.run(3, fail); }), testing::HasSubstr("damaged"));
  pool.run(7, [&](std::int64_t, int) { ++begun; });
  EXPECT_EQ(begun, 10);
}

TEST(ThreadPool, RefusesImpossibleCounts) {
  EXPECT_THAT(test::error_of([] { const ThreadPool pool(-1); }), testing::HasSubstr("--threads"));
}

}  // namespace
}  // namespace kbit
