#include "train/rounds.h"

#include <algorithm>
#include <functional>

namespace kbit::train {
namespace {

using GroupParts = std::vector<GroupPart>;

/// Packs `parts`, in order, into the fewest micro-batches.
std::vector<GroupParts> pack_micro_batches(const GroupParts& parts, const MicroBatchLimits& limits,
                                           bool mixes_batches) {
  std::vector<GroupParts> packed;
  std::int64_t tokens = 0;
  std::int64_t rows = 0;
  for (const GroupPart& part : parts) {
    tokens += part.tokens;
    rows += std::ssize(part.sequences);
    if (packed.empty() || tokens > limits.tokens || rows > limits.rows ||
        (!mixes_batches && part.batch != packed.back().back().batch)) {
      packed.emplace_back();
      tokens = part.tokens;
      rows = std::ssize(part.sequences);
    }
    packed.back().push_back(part);
  }
  return packed;
}

/// Gives each part, longest first, to the replica with the fewest tokens.
std::vector<GroupParts> divide_among_replicas(GroupParts parts, int replicas) {
  if (replicas == 1) return {parts};
  std::ranges::stable_sort(parts, std::greater(), &GroupPart::tokens);
  std::vector<GroupParts> divided(replicas);
  std::vector<std::int64_t> tokens(replicas);
  for (const GroupPart& part : parts) {
    const auto least = std::ranges::min_element(tokens);
    divided[least - tokens.begin()].push_back(part);
    *least += part.tokens;
  }
  return divided;
}

}  // namespace

std::vector<GroupPart> cut_group(const MicroBatchRunner& runner, const Group& group,
                                 size_t max_rows, size_t batch_index, size_t group_index) {
  max_rows = std::min<size_t>(max_rows, runner.limits().rows);
  GroupParts parts;
  for (size_t i = 0; i < group.size(); ++i) {
    const Example& row = *group[i].example;
    if (!parts.empty() && parts.back().sequences.size() < max_rows) {
      GroupPart& part = parts.back();
      const std::int64_t tokens = part.tokens + runner.tokens_of(row, *group[part.first].example);
      if (tokens <= runner.limits().tokens) {
        part.sequences = std::span(group).subspan(part.first, i + 1 - part.first);
        part.tokens = tokens;
        continue;
      }
    }
    parts.push_back({batch_index, group_index, i, {&group[i], 1}, std::ssize(row.ids)});
  }
  return parts;
}

std::vector<Round> plan_rounds(const MicroBatchRunner& runner, std::vector<GroupPart> parts,
                               std::optional<Random>& seeds) {
  const int replicas = runner.replicas();
  const std::vector<GroupParts> divided = divide_among_replicas(std::move(parts), replicas);
  std::vector<Round> rounds;
  for (int replica = 0; replica < replicas; ++replica) {
    const std::vector<GroupParts> own =
        pack_micro_batches(divided[replica], runner.limits(), replicas > 1);
    if (own.size() > rounds.size()) rounds.resize(own.size(), {std::vector<ReplicaWork>(replicas)});
    for (size_t i = 0; i < own.size(); ++i) {
      for (const GroupPart& part : own[i]) {
        rounds[i].parts.push_back(part);
        RowGroup& rows = rounds[i].work[replica].rows.emplace_back();
        for (const Sequence& sequence : part.sequences) rows.push_back(sequence.example);
      }
    }
  }
  if (!seeds) return rounds;
  // The order of the draws is part of what a resumed run repeats.
  for (Round& round : rounds) {
    for (int replica = replicas - 1; replica >= 0; --replica)
      round.work[replica].dropout_seed = seeds->bits();
  }
  return rounds;
}

}  // namespace kbit::train
