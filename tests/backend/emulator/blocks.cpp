#include "backend/emulator/blocks.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <numeric>

#include <boost/context/fiber.hpp>
#include <fmt/core.h>

#include "backend/emulator/card.h"
#include "base/os/sanitizer.h"
#include "base/random.h"

namespace kbit::emulator {

Running running;

namespace {

constexpr int kLanes = 32;

/// Tells AddressSanitizer that the stack changes around `jump`.
template <class Jump>
void switch_stacks([[maybe_unused]] const void* bottom, [[maybe_unused]] size_t size,
                   [[maybe_unused]] const void** left, [[maybe_unused]] size_t* left_size,
                   const Jump& jump) {
#ifdef __SANITIZE_ADDRESS__
  void* saved = nullptr;
  __sanitizer_start_switch_fiber(&saved, bottom, size);
  jump();
  __sanitizer_finish_switch_fiber(saved, left, left_size);
#else
  jump();
#endif
}

/// It runs kernel after kernel, and lasts as long as the process.
class Thread {
 public:
  enum class State { ready, at_warp, at_barrier, done };
  struct Copy {
    cuda::Words* target;
    const cuda::Words* source;
  };

  explicit Thread(void (*body)()) {
    const boost::context::stack_context stack{kStackBytes, stack_.get() + kStackBytes};
    fiber_ = {std::allocator_arg, boost::context::preallocated(stack.sp, stack.size, stack), Lent(),
              [this, body](boost::context::fiber&& scheduler) -> boost::context::fiber {
#ifdef __SANITIZE_ADDRESS__
                __sanitizer_finish_switch_fiber(nullptr, &home_, &home_size_);
#endif
                for (fiber_ = std::move(scheduler);; pause(State::done)) body();
              }};
  }

  void resume() {
    switch_stacks(stack_.get(), kStackBytes, nullptr, nullptr, [&] { jump(); });
  }
  void pause(State reason) {
    state = reason;
    switch_stacks(home_, home_size_, &home_, &home_size_, [&] { jump(); });
  }

  State state = State::done;
  /// The file and line of the barrier, or the warp's operation and 0.
  const void* site = nullptr;
  int line = 0;
  void* operands = nullptr;
  int barriers = 0;
  bool has_waited = false;
  std::vector<Copy> copies;

 private:
  struct Lent {
    void deallocate(boost::context::stack_context& /*stack*/) {}
  };
  // Not a multiple of the cache's size, or the stacks' tops would evict one another.
  static constexpr size_t kStackBytes = (256 << 10) + 832;

  /// `fiber_` is always the side that does not run.
  void jump() { fiber_ = std::move(fiber_).resume(); }

  std::unique_ptr<std::byte[]> stack_ = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
  boost::context::fiber fiber_;
  const void* home_ = nullptr;
  size_t home_size_ = 0;
};

struct Launch {
  const Code* code = nullptr;
  const void* arguments = nullptr;
  bool misses_barrier = false;
  Thread* thread = nullptr;
};
Launch launch;

void run_thread() {
  launch.code->run(launch.arguments, running.shared.data());
  if (!launch.thread->has_waited) fault("a thread ended without waiting for the previous kernel");
  if (!launch.thread->copies.empty()) fault("a thread ended with copies under way");
}

class Order {
 public:
  explicit Order(const Settings& settings) : name_(settings.order) {}

  std::vector<int> of(int count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    if (name_ == "reverse") std::ranges::reverse(order);
    for (int i = count - 1; name_ == "random" && i > 0; --i)
      std::swap(order[i], order[random_.below(i + 1)]);
    return order;
  }

 private:
  std::string_view name_;
  Random random_{1};
};

/// Gives the state that all threads agree on.
Thread::State common_state(std::span<Thread* const> threads) {
  for (const Thread* thread : threads) {
    const bool is_done = thread->state == Thread::State::done;
    const bool is_elsewhere = thread->site != threads[0]->site || thread->line != threads[0]->line;
    if (thread->state != threads[0]->state || (!is_done && is_elsewhere))
      fault("threads diverge at a barrier or a warp's operation");
  }
  return threads[0]->state;
}

void run_warp(std::span<Thread* const> threads, int first, std::span<const int> lanes) {
  for (;;) {
    for (const int lane : lanes) {
      running.thread = first + lane;
      launch.thread = threads[lane];
      launch.thread->resume();
    }
    if (common_state(threads) != Thread::State::at_warp) return;
    std::array<void*, kLanes> operands{};
    std::ranges::transform(threads, operands.begin(), &Thread::operands);
    reinterpret_cast<void (*)(WarpOperands)>(const_cast<void*>(threads[0]->site))(operands);
  }
}

void run_block(std::span<Thread* const> threads, Order& order) {
  std::ranges::fill(running.shared, std::byte{0xFF});
  for (Thread* thread : threads) {
    thread->barriers = 0;
    thread->has_waited = false;
  }
  const std::vector<int> lanes = order.of(kLanes);
  do {
    for (const int warp : order.of(static_cast<int>(threads.size()) / kLanes))
      run_warp(threads.subspan(warp * kLanes, kLanes), warp * kLanes, lanes);
  } while (common_state(threads) != Thread::State::done);
}

}  // namespace

void fault(std::string_view what) {
  fmt::print(stderr, "emulated GPU: {} (last kernel: {})\n", what,
             launch.code != nullptr ? launch.code->name : "none");
  std::abort();
}

void run_grid(const Code& code, const void* arguments, cuda::Place grid, size_t shared_bytes,
              const Settings& settings) {
  static std::mutex mutex;
  static auto& threads = *new std::vector<Thread*>();
  const std::lock_guard lock(mutex);
  while (std::ssize(threads) < code.threads) threads.push_back(new Thread(run_thread));
  const std::string_view name = code.name;
  const std::string& faulty = settings.missing_barrier;
  launch = {&code, arguments, name.ends_with(fmt::format("{}{}E", faulty.size(), faulty))};
  std::vector<std::byte> shared(shared_bytes);
  Order order(settings);
  for (const int block : order.of(grid.x * grid.y * grid.z)) {
    running = {0,
               {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y},
               grid,
               settings.capability,
               shared};
    run_block(std::span(threads).first(code.threads), order);
  }
}

void sync_block(const char* file, int line) {
  Thread& thread = *launch.thread;
  if (thread.barriers++ == 0 && launch.misses_barrier) return;
  thread.site = file;
  thread.line = line;
  thread.pause(Thread::State::at_barrier);
}

void wait_for_previous_kernel() {
  launch.thread->has_waited = true;
}

void start_copy(cuda::Words* target, const cuda::Words* source, bool is_present) {
  *target = {~0U, ~0U, ~0U, ~0U};
  launch.thread->copies.push_back({target, is_present ? source : nullptr});
}

void wait_for_copies() {
  for (const auto [target, source] : launch.thread->copies)
    *target = source != nullptr ? *source : cuda::Words{};
  launch.thread->copies.clear();
}

void meet_warp(void* operands, void (*operation)(WarpOperands lanes)) {
  Thread& thread = *launch.thread;
  thread.site = reinterpret_cast<const void*>(operation);
  thread.line = 0;
  thread.operands = operands;
  thread.pause(Thread::State::at_warp);
}

}  // namespace kbit::emulator
