// Shards an adapter as its base model is sharded, and gathers the shards' gradients.
// Column-parallel layers shard B and replicate A. Row-parallel layers do the reverse.
#pragma once

#include "dist/message.h"
#include "model/loading/sharding.h"
#include "nn/adapter.h"

namespace kbit::ranks {

/// Serializes the part of `whole` that belongs to `shard`.
void put_shard(Message& message, const Adapter& whole, const Shard& shard);
/// Deserializes it into `local`, which is empty or an earlier shard of the same adapter, whose
/// memory is then reused.
void take_shard(Message& message, Backend& backend, Adapter& local);

enum class Gathered {
  /// A shard's gradients are added to the whole adapter's, and then cleared.
  gradients,
  /// The magnitudes that a new DoRA adapter has computed from its base weights.
  magnitudes,
};

Message pack_for_gather(const Adapter& local, Gathered what);
void apply_gathered(Message reply, Gathered what, const Adapter& whole, const Shard& shard);

}  // namespace kbit::ranks
