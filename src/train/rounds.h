// Cuts groups into micro-batches, and deals those to the data-parallel replicas.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/random.h"
#include "runtime/micro_batch_runner.h"
#include "train/objective.h"

namespace kbit::train {

/// Consecutive sequences of a group that go into one micro-batch. Usually that is the whole group.
struct GroupPart {
  /// The indices of the batch, and of the group in that batch.
  size_t batch = 0;
  size_t group = 0;
  /// The index of the first of `sequences` in the group.
  size_t first = 0;
  std::span<const Sequence> sequences;
  std::int64_t tokens = 0;
};

/// Cuts a group into the fewest parts that fit a micro-batch and have at most `max_rows` sequences.
std::vector<GroupPart> cut_group(const MicroBatchRunner& runner, const Group& group,
                                 size_t max_rows, size_t batch_index, size_t group_index);

/// A micro-batch for each replica.
struct Round {
  std::vector<ReplicaWork> work;
  /// The parts of all replicas, in the order of the runner's outputs.
  std::vector<GroupPart> parts;
};

/// A single replica takes the parts in order, and never mixes batches. Several divide them longest
/// first, so that each has about as many tokens. `seeds` gives the dropout seeds, if it is present.
std::vector<Round> plan_rounds(const MicroBatchRunner& runner, std::vector<GroupPart> parts,
                               std::optional<Random>& seeds);

}  // namespace kbit::train
