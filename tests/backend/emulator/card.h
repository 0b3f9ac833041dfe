// An emulated card: its settings, its memory and its streams. Variables set it up as it is opened:
//
//   KBIT_EMULATED_CAPABILITY       90, or another
//   KBIT_EMULATED_MEMORY           in MiB, 1024
//   KBIT_EMULATED_ORDER            of blocks, warps and lanes: forward, reverse or random
//   KBIT_EMULATED_NO_GRAPHS        if set, there is no memory for graphs
//   KBIT_EMULATED_NO_PINNING       if set, existing host memory cannot be pinned
//   KBIT_EMULATED_REPORT           a file that gets the most bytes that were in use on the card
//   KBIT_EMULATED_MISSING_BARRIER  a kernel's argument type; its threads skip their first barrier
//   KBIT_EMULATED_FAULT            old-driver; stale-graph, where replays of a long graph skip its
//                                  first node; or illegal-address, crash or hang, in any graph
//   KBIT_EMULATED_FAULTY_CARD      the one card that has the last four; by default, both
//   KBIT_EMULATED_ONLY_CARD        the one card that the process sees, as device 0
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <cuda_runtime_api.h>

namespace kbit::emulator {

struct Settings {
  int capability = 90;
  size_t memory_bytes = size_t{1024} << 20;
  std::string order = "forward";
  std::string missing_barrier;
  std::string fault;

  int most_shared_bytes() const { return (capability == 75 ? 64 : 99) << 10; }
};

/// The host cannot touch its memory, which is mapped only while a stream runs. Fresh memory holds
/// NaNs.
class Card {
 public:
  static constexpr int kCount = 2;
  static Card& number(int index);
  /// The calling thread's.
  static Card*& current();

  Card();
  Card(const Card&) = delete;
  Card& operator=(const Card&) = delete;

  /// Null if there is no room. Managed memory takes none.
  void* allocate(size_t bytes, bool is_managed);
  bool release(void* memory);
  /// Whether one allocation holds all of that.
  bool holds(const void* memory, size_t bytes) const;
  size_t free_bytes() const { return settings.memory_bytes - used_bytes_; }
  /// Runs a stream of this card until so many of its steps have started.
  void run(EmulatedStream& stream, size_t steps);

  Settings settings;
  /// As on a real card, a kernel's fault makes every later wait fail.
  bool has_faulted = false;
  std::vector<EmulatedStream*> streams;

 private:
  struct Allocation {
    size_t bytes;
    bool is_managed;
  };
  void protect(int access) const;

  std::byte* space_;
  std::map<const std::byte*, Allocation> allocations_;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

/// The documented rule that a call broke last, for the error strings.
const char*& broken_rule();

template <class Code>
Code refuse(Code code, const char* rule) {
  broken_rule() = rule;
  return code;
}

}  // namespace kbit::emulator

struct EmulatedGraph {
  std::vector<std::function<void()>> work;
  int launches = 0;
};

/// Nothing runs until the host waits for it, or for a stream that waits for it.
struct EmulatedStream {
  kbit::emulator::Card* card;
  std::deque<std::function<void()>> pending;
  /// The steps that have left `pending`.
  size_t started = 0;
  std::unique_ptr<EmulatedGraph> captured;

  bool is_current() const { return card == kbit::emulator::Card::current(); }
  void add(std::function<void()> work) {
    captured ? captured->work.push_back(std::move(work)) : pending.push_back(std::move(work));
  }
  size_t end() const { return started + pending.size(); }
  /// The card's memory must be mapped: see Card::run.
  void advance_to(size_t steps) {
    while (started < steps) {
      const std::function<void()> step = std::move(pending.front());
      pending.pop_front();
      ++started;
      step();
    }
  }
};

/// A place in a stream. It has no stream until it is recorded.
struct EmulatedEvent {
  EmulatedStream* stream = nullptr;
  size_t steps = 0;
};
