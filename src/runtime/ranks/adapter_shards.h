// Cutting an adapter as its base is cut, and putting together what the ranks make of their shares.
#pragma once

#include "dist/message.h"
#include "nn/adapter.h"
#include "nn/shard.h"

namespace kbit::ranks {

void put_shard(Message& message, const Adapter& whole, const Shard& shard);
/// `local` is empty, or an earlier share of the same adapter, whose memory is used again.
void take_shard(Message& message, Backend& backend, Adapter& local);

enum class Gathered {
  /// They are added to the whole adapter's, and cleared.
  gradients,
  /// Those that a new DoRA adapter has taken from its base.
  magnitudes,
};

Message pack_for_gather(const Adapter& local, Gathered what);
void apply_gathered(Message reply, Gathered what, const Adapter& whole, const Shard& shard);

}  // namespace kbit::ranks
