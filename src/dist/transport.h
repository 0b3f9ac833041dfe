#pragma once

#include <cstddef>
#include <span>

#include "dist/message.h"

namespace kbit {

/// One send or receive of host memory. Both sides know its size.
struct Transfer {
  int peer;
  void* data;
  size_t bytes;
};

/// Point-to-point transfers between all the ranks of a run, in order for each pair. One thread uses
/// it at a time.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Starts all the transfers, and waits for them. Throws RankLost rather than wait for ever.
  virtual void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) = 0;
  /// Marks this rank as out of lockstep with the others, which ends the run.
  virtual void abandon() = 0;

  /// Sends `message` to ranks [first, end).
  void send(Message& message, int first, int end);
  void send(Message& message, int peer) { send(message, peer, peer + 1); }
  Message receive(int peer);
};

}  // namespace kbit
