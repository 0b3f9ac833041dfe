#include "server/dispatcher.h"

#include <algorithm>
#include <future>
#include <utility>

namespace kbit {

void Histogram::observe(double value) {
  ++counts[std::ranges::lower_bound(bounds, value) - bounds.begin()];
  sum += value;
}

Dispatcher::Dispatcher(Engine& engine, int blocks, int capacity)
    : engine_(engine),
      capacity_(capacity),
      stats_{.kv_blocks = blocks},
      thread_([this] { engine_loop(); }) {}

Dispatcher::~Dispatcher() {
  post([this] { is_stopping_ = true; });
  thread_.join();
}

void Dispatcher::post(std::function<void()> command) {
  const std::lock_guard lock(mutex_);
  commands_.push_back(std::move(command));
  wake_.notify_one();
}

std::optional<Dispatcher::Ticket> Dispatcher::submit(std::vector<Request> requests,
                                                     Listener listener) {
  for (const Request& request : requests) engine_.check(request);
  const bool is_pooled = !requests.empty() && requests[0].pooling;
  const int places = is_pooled ? 1 : static_cast<int>(requests.size());
  Ticket ticket = 0;
  {
    const std::lock_guard lock(mutex_);
    if (active_sequences_ + places > capacity_) return {};
    active_sequences_ += places;
    ticket = next_ticket_++;
  }
  const auto shared = std::make_shared<Listener>(std::move(listener));
  {
    const std::lock_guard lock(listeners_mutex_);
    std::erase_if(listeners_, [](const auto& other) { return other.expired(); });
    listeners_.push_back(shared);
  }
  post([this, ticket, is_pooled, age = Stopwatch(), all = std::move(requests), shared]() mutable {
    if (is_pooled) {
      backlogs_.push_back(
          {{.ticket = ticket, .listener = shared, .age = age, .is_pooled = true}, std::move(all)});
      return;
    }
    for (size_t i = 0; i < all.size(); ++i) {
      const TrackedSequence sequence{ticket, i, shared, std::ssize(all[i].prompt), age};
      sequences_.emplace(engine_.submit(std::move(all[i])), sequence);
    }
  });
  return ticket;
}

void Dispatcher::cancel(Ticket ticket) {
  post([this, ticket] {
    abort_if([&](const TrackedSequence& sequence) { return sequence.ticket == ticket; }, "abort");
  });
}

std::shared_ptr<const EngineAdapter> Dispatcher::add_adapter(
    const std::function<EngineAdapter()>& make) {
  std::shared_ptr<const EngineAdapter> adapter;
  const auto job = std::make_shared<std::packaged_task<void()>>(
      [&] { adapter = adapters_.emplace_back(std::make_shared<EngineAdapter>(make())); });
  std::future<void> done = job->get_future();
  post([job] { (*job)(); });
  done.get();
  return adapter;
}

EngineStats Dispatcher::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  stats.waiting = std::max(0, active_sequences_ - stats.running);
  return stats;
}

std::exception_ptr Dispatcher::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Dispatcher::fail_all(std::exception_ptr cause) {
  {
    const std::lock_guard lock(mutex_);
    failure_ = std::move(cause);
  }
  const std::lock_guard lock(listeners_mutex_);
  for (const std::weak_ptr<Listener>& held : std::exchange(listeners_, {})) {
    if (const auto listener = held.lock()) (*listener)(0, {0, kNoToken, {}, Finish::failed});
  }
}

void Dispatcher::notify(const TrackedSequence& sequence, const Event& event) {
  const std::lock_guard lock(listeners_mutex_);
  (*sequence.listener)(sequence.index, event);
}

void Dispatcher::engine_loop() {
  std::vector<std::function<void()>> commands;
  while (!is_stopping_) {
    {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return !commands_.empty() || engine_.busy() || !backlogs_.empty(); });
      commands.swap(commands_);
    }
    for (const std::function<void()>& command : commands) run_guarded(command);
    commands.clear();
    if (!is_stopping_ && !failure()) run_guarded([this] { step(); });
    if (failure()) {
      for (const auto& [id, sequence] : sequences_)
        notify(sequence, {id, kNoToken, {}, Finish::failed});
      for (const Backlog& backlog : backlogs_)
        notify(backlog.next, {0, kNoToken, {}, Finish::failed});
      abort_if([](const TrackedSequence&) { return true; }, "error");
    }
    std::erase_if(adapters_, [](const auto& adapter) { return adapter.use_count() == 1; });
  }
  abort_if([](const TrackedSequence&) { return true; }, "abort");
}

void Dispatcher::run_guarded(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
}

void Dispatcher::drain_backlogs() {
  if (backlogs_.empty()) return;
  int pooled = 0;
  std::int64_t tokens = 0;
  for (const auto& [id, sequence] : sequences_) {
    if (!sequence.is_pooled) continue;
    ++pooled;
    tokens += sequence.prompt_length;
  }
  // Two steps' worth of tokens keeps the batches full. Beside other requests, smaller batches keep
  // their decoding fast.
  const SchedulerLimits& limits = engine_.scheduler().limits();
  const std::int64_t budget = pooled == std::ssize(sequences_)
                                  ? std::int64_t{2} * limits.batch_tokens
                                  : 1 + limits.batch_tokens / 4;
  for (; !backlogs_.empty() && tokens < budget && pooled < limits.batch_sequences; ++pooled) {
    Backlog& backlog = backlogs_.front();
    Request& request = backlog.requests[backlog.next.index];
    backlog.next.prompt_length = std::ssize(request.prompt);
    tokens += backlog.next.prompt_length;
    sequences_.emplace(engine_.submit(std::move(request)), backlog.next);
    if (++backlog.next.index < backlog.requests.size()) {
      backlogs_.push_back(std::move(backlog));
      const std::lock_guard lock(mutex_);
      ++active_sequences_;
    }
    backlogs_.pop_front();
  }
}

void Dispatcher::step() {
  drain_backlogs();
  const std::span<const Event> events = engine_.step();
  {
    // Metrics are updated first, so that a client that has its response finds it counted.
    const std::lock_guard lock(mutex_);
    for (const Event& event : events) count(sequences_.at(event.request), event);
    count_kv_blocks();
  }
  for (const Event& event : events) {
    const auto sequence = sequences_.find(event.request);
    notify(sequence->second, event);
    if (event.finish != Finish::none) sequences_.erase(sequence);
  }
}

void Dispatcher::abort_if(const std::function<bool(const TrackedSequence&)>& matches,
                          const char* reason) {
  const auto count = static_cast<int>(std::erase_if(sequences_, [&](const auto& entry) {
    if (!matches(entry.second)) return false;
    engine_.cancel(entry.first);
    return true;
  }));
  std::int64_t unsubmitted = 0;
  const auto backlogs = static_cast<int>(std::erase_if(backlogs_, [&](const Backlog& backlog) {
    if (!matches(backlog.next)) return false;
    unsubmitted += static_cast<std::int64_t>(backlog.requests.size() - backlog.next.index);
    return true;
  }));
  const std::lock_guard lock(mutex_);
  active_sequences_ -= count + backlogs;
  stats_.finished[reason] += count + unsubmitted;
  count_kv_blocks();
}

void Dispatcher::count(TrackedSequence& sequence, const Event& event) {
  const double seconds = sequence.age.seconds();
  if (const double last = std::exchange(sequence.last_seconds, seconds); last >= 0) {
    stats_.token_seconds.observe(seconds - last);
  } else {
    stats_.first_token_seconds.observe(seconds);
    stats_.prompt_tokens += sequence.prompt_length;
    stats_.cached_tokens += event.cached_tokens;
  }
  if (event.token != kNoToken) {
    ++sequence.tokens;
    ++stats_.generated_tokens;
  }
  stats_.drafts += event.draft_tokens > 0 ? 1 : 0;
  stats_.draft_tokens += event.draft_tokens;
  for (int i = 0; i < event.accepted_tokens; ++i) ++stats_.accepted_tokens[i];
  if (event.finish == Finish::none) return;
  --active_sequences_;
  const char* reason = event.finish == Finish::stop ? "stop" : "length";
  ++stats_.finished[event.finish == Finish::failed ? "error" : reason];
  stats_.total_seconds.observe(seconds);
  stats_.prompt_lengths.observe(static_cast<double>(sequence.prompt_length));
  stats_.completion_lengths.observe(static_cast<double>(sequence.tokens));
}

void Dispatcher::count_kv_blocks() {
  const Scheduler& scheduler = engine_.scheduler();
  stats_.running = scheduler.running();
  stats_.kv_cache_usage = engine_.cache_manager().usage();
  stats_.preemptions = scheduler.preemptions();
}

}  // namespace kbit
