#include "engine/scheduler.h"

#include <array>
#include <list>
#include <numeric>

#include "support/support.h"

namespace kbit {
namespace {

Sequence counting_from(TokenId first, int length) {
  Sequence sequence{.tokens = std::vector<TokenId>(length)};
  std::iota(sequence.tokens.begin(), sequence.tokens.end(), first);
  return sequence;
}

/// A scheduler over a KV cache with one group, of full attention.
struct PlainScheduler {
  explicit PlainScheduler(const SchedulerLimits& limits, std::optional<int> switch_length = {})
      : cache(StateGroups(std::vector<StateSpec>{PagedKv{}}), std::vector{20}, switch_length),
        scheduler(limits, cache) {}

  Scheduler* operator->() { return &scheduler; }

  CacheManager cache;
  Scheduler scheduler;
};

/// Runs one step, in which each sequence that has computed all its tokens gains one.
std::vector<int> step_sizes(PlainScheduler& scheduler) {
  std::vector<int> sizes;
  for (const Chunk& chunk : scheduler->plan()) {
    scheduler.cache.commit(*chunk.sequence, chunk.tokens);
    sizes.push_back(chunk.tokens);
    if (chunk.sequence->remaining() == 0) chunk.sequence->tokens.push_back(0);
  }
  return sizes;
}

TEST(Scheduler, ChunksAreSortedByAdapterAndAdaptersWaitTheirTurn) {
  PlainScheduler scheduler({.batch_tokens = 50, .batch_sequences = 8, .adapters = 2});
  std::list<Sequence> all;
  for (const std::uint64_t adapter : {9, 5, 9, 0, 7, 5}) {
    all.push_back(counting_from(0, static_cast<int>(all.size()) + 2));
    all.back().adapter = adapter;
    scheduler->add(all.back());
  }
  // The last could run, but must not overtake the one that waits.
  EXPECT_EQ(step_sizes(scheduler), (std::vector{5, 3, 2, 4}));
  scheduler->remove(*std::next(all.begin()));
  EXPECT_EQ(step_sizes(scheduler), (std::vector{1, 6, 1, 1}));
  EXPECT_EQ(scheduler->waiting(), 1);
}

TEST(Scheduler, ChunkedPrefillRunsBesideDecode) {
  PlainScheduler scheduler({.batch_tokens = 50, .batch_sequences = 2});
  Sequence a = counting_from(0, 10);
  Sequence b = counting_from(100, 100);
  Sequence c = counting_from(300, 5);
  for (Sequence* sequence : {&a, &b, &c}) scheduler->add(*sequence);
  EXPECT_EQ(step_sizes(scheduler), (std::vector{10, 40}));
  EXPECT_EQ(step_sizes(scheduler), (std::vector{1, 49}));
  EXPECT_EQ(step_sizes(scheduler), (std::vector{1, 11}));
  scheduler->remove(a);
  EXPECT_EQ(step_sizes(scheduler), (std::vector{1, 5}));
}

TEST(Scheduler, CrossingTheSwitchLengthStartsAfreshAndSharesNoBlocksWithShorterSequences) {
  PlainScheduler scheduler({.batch_tokens = 500, .batch_sequences = 1}, 70);
  Sequence growing = counting_from(0, 69);
  scheduler->add(growing);
  for (const int tokens : {69, 1, 71, 1}) EXPECT_EQ(step_sizes(scheduler), std::vector{tokens});
  scheduler->remove(growing);
  for (const auto& [first, length, computed] :
       {std::array{0, 70, 6}, {0, 80, 16}, {500, 70, 70}, {500, 71, 71}}) {
    Sequence sequence = counting_from(first, length);
    scheduler->add(sequence);
    EXPECT_EQ(step_sizes(scheduler), std::vector{computed});
    scheduler->remove(sequence);
  }
}

TEST(Scheduler, OnlyWholeMatchingBlocksAreReusedAndNeverTheLastToken) {
  PlainScheduler scheduler({.batch_tokens = 500, .batch_sequences = 1});
  const auto tokens_computed = [&](Sequence sequence) {
    scheduler->add(sequence);
    const int tokens = step_sizes(scheduler).at(0);
    scheduler->remove(sequence);
    return tokens;
  };
  EXPECT_EQ(tokens_computed(counting_from(0, 100)), 100);
  EXPECT_EQ(tokens_computed(counting_from(0, 100)), 4);
  EXPECT_EQ(tokens_computed(counting_from(0, 96)), 32);
  EXPECT_EQ(tokens_computed(counting_from(32, 68)), 68);
  Sequence changed = counting_from(0, 100);
  changed.tokens[40] = 7;
  EXPECT_EQ(tokens_computed(changed), 68);
  changed.uses_prefix_cache = false;
  EXPECT_EQ(tokens_computed(changed), 100);
}

}  // namespace
}  // namespace kbit
