#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "engine/engine.h"

namespace kbit {

struct Histogram {
  explicit Histogram(std::vector<double> upper_bounds)
      : bounds(std::move(upper_bounds)), counts(bounds.size() + 1) {}

  void observe(double value);

  std::vector<double> bounds;
  /// One bucket for each bound, and one for the values above them all.
  std::vector<std::int64_t> counts;
  double sum = 0;
};

/// Serving metrics. They count sequences, of which a request has one for each choice.
struct EngineStats {
  int running = 0;
  int waiting = 0;
  /// The size of the largest KV block pool.
  int kv_blocks = 0;
  /// As CacheManager::usage. Blocks that are only in the prefix cache count as free.
  double kv_cache_usage = 0;
  std::int64_t preemptions = 0;
  std::int64_t prompt_tokens = 0;
  std::int64_t cached_tokens = 0;
  std::int64_t generated_tokens = 0;
  /// The drafts of speculative decoding, their tokens, and the accepted ones at each position.
  std::int64_t drafts = 0;
  std::int64_t draft_tokens = 0;
  std::array<std::int64_t, kMaxDraftTokens> accepted_tokens{};
  /// Finished sequences by vLLM's finish reasons: stop, length, abort and error.
  std::map<std::string, std::int64_t> finished{
      {"stop", 0}, {"length", 0}, {"abort", 0}, {"error", 0}};
  Histogram first_token_seconds{
      {0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160}};
  Histogram token_seconds{{0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 5, 10}};
  Histogram total_seconds{{0.1, 0.3, 1, 2.5, 5, 10, 20, 40, 60, 120, 240, 480, 960}};
  Histogram prompt_lengths{{1, 10, 50, 200, 500, 1000, 2000, 5000, 10000, 50000}};
  Histogram completion_lengths{{1, 10, 50, 200, 500, 1000, 2000, 5000, 10000, 50000}};
};

/// Runs the engine loop on its own thread, and takes requests from any other thread.
class Dispatcher {
 public:
  /// Called by one thread at a time, with the index of the event's request. It must not block.
  using Listener = std::function<void(size_t index, const Event& event)>;
  using Ticket = std::uint64_t;

  /// At most `capacity` sequences run or wait.
  Dispatcher(Engine& engine, int blocks, int capacity);
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;
  ~Dispatcher();

  int capacity() const { return capacity_; }
  /// Queues all of the requests or none. Returns nothing if the queue is full, and throws an Error
  /// if a request is invalid. Pooling requests take a single place in the queue, however many they
  /// are, and reach the engine a few at a time.
  std::optional<Ticket> submit(std::vector<Request> requests, Listener listener);
  /// Aborts the ticket's requests, unless they have finished.
  void cancel(Ticket ticket);
  /// Runs `make` on the engine's thread between two steps, and waits. Only that thread may use
  /// device memory, so it also frees the adapter once nobody else holds it.
  std::shared_ptr<const EngineAdapter> add_adapter(const std::function<EngineAdapter()>& make);
  /// Wakes the engine's thread, which frees the adapters that nobody holds.
  void free_unused_adapters() {
    post([] {});
  }

  EngineStats stats() const;
  /// The exception of a failed step, or null. After one, every request fails.
  std::exception_ptr failure() const;
  /// Sets `failure()` to `cause`, and notifies all listeners from this thread, since the engine's
  /// may be stuck. A listener may get the failure twice, or after its last event.
  void fail_all(std::exception_ptr cause);

 private:
  struct TrackedSequence {
    Ticket ticket;
    size_t index;
    std::shared_ptr<Listener> listener;
    std::int64_t prompt_length;
    Stopwatch age;
    std::int64_t tokens = 0;
    /// The sequence's age at its last event. Negative before the first.
    double last_seconds = -1;
    bool is_pooled = false;
  };

  /// A ticket's pooling requests. Those from `next.index` on have yet to reach the engine.
  struct Backlog {
    TrackedSequence next;
    std::vector<Request> requests;
  };

  void post(std::function<void()> command);
  void engine_loop();
  void run_guarded(const std::function<void()>& work);
  void step();
  /// Submits requests from the backlogs in turn, until the next steps have enough work.
  void drain_backlogs();
  void notify(const TrackedSequence& sequence, const Event& event);
  void abort_if(const std::function<bool(const TrackedSequence&)>& matches, const char* reason);
  // The next two functions need `mutex_`.
  void count(TrackedSequence& sequence, const Event& event);
  void count_kv_blocks();

  Engine& engine_;
  const int capacity_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::function<void()>> commands_;
  Ticket next_ticket_ = 0;
  /// Sequences that were accepted and have not ended. A backlog counts as one.
  int active_sequences_ = 0;
  EngineStats stats_;
  std::exception_ptr failure_;

  /// Held while a listener is called. It is locked before `mutex_`.
  std::mutex listeners_mutex_;
  std::vector<std::weak_ptr<Listener>> listeners_;

  // Only the engine's thread uses the remaining members.
  bool is_stopping_ = false;
  std::map<RequestId, TrackedSequence> sequences_;
  std::deque<Backlog> backlogs_;
  std::vector<std::shared_ptr<const EngineAdapter>> adapters_;

  std::thread thread_;
};

}  // namespace kbit
