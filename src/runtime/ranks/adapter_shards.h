// Cutting an adapter as its base is cut, and putting together what the ranks make of their shares.
#pragma once

#include "dist/message.h"
#include "nn/adapter.h"
#include "nn/shard.h"

namespace kbit::ranks {

void put_share(Message& message, const Adapter& whole, const Shard& shard);
/// `share` is empty, or an earlier share of the same adapter, whose memory is used again.
void take_share(Message& message, Backend& backend, Adapter& share);

enum class Report {
  /// They are added to the whole adapter's, and cleared.
  gradients,
  /// Those that a new DoRA adapter has taken from its base.
  magnitudes,
};

Message report_on(const Adapter& share, Report what);
void apply_report(Message report, Report what, const Adapter& whole, const Shard& shard);

}  // namespace kbit::ranks
