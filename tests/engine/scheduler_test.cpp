#include "engine/scheduler.h"

#include <list>
#include <numeric>

#include "base/random.h"
#include "support/support.h"

namespace kbit {
namespace {

Sequence counting_from(TokenId first, int length) {
  Sequence sequence{.tokens = std::vector<TokenId>(length)};
  std::iota(sequence.tokens.begin(), sequence.tokens.end(), first);
  return sequence;
}

/// Runs one step, in which each sequence that has read all its tokens gains one.
std::vector<int> step_sizes(Scheduler& scheduler) {
  const std::span<const Chunk> chunks = scheduler.plan();
  scheduler.commit();
  std::vector<int> sizes;
  for (const Chunk& chunk : chunks) {
    sizes.push_back(chunk.tokens);
    if (chunk.sequence->remaining() == 0) chunk.sequence->tokens.push_back(0);
  }
  return sizes;
}

TEST(Scheduler, AdaptersLieTogetherAndWaitTheirTurn) {
  Scheduler scheduler({.kv_blocks = 20, .batch_tokens = 50, .batch_sequences = 8, .adapters = 2});
  std::list<Sequence> all;
  for (const std::uint64_t adapter : {9, 5, 9, 0, 7, 5}) {
    all.push_back(counting_from(0, static_cast<int>(all.size()) + 2));
    all.back().adapter = adapter;
    scheduler.add(all.back());
  }
  // The last could run, but must not overtake the one that waits.
  EXPECT_EQ(step_sizes(scheduler), (std::vector{5, 3, 2, 4}));
  scheduler.remove(*std::next(all.begin()));
  EXPECT_EQ(step_sizes(scheduler), (std::vector{1, 6, 1, 1}));
  EXPECT_EQ(scheduler.waiting(), 1);
}

TEST(Scheduler, ALongPromptGoesInChunksBesideDecoding) {
  Scheduler scheduler({.kv_blocks = 20, .batch_tokens = 50, .batch_sequences = 2});
  Sequence a = counting_from(0, 10);
  Sequence b = counting_from(100, 100);
  Sequence c = counting_from(300, 5);
  for (Sequence* sequence : {&a, &b, &c}) scheduler.add(*sequence);
  EXPECT_EQ(step_sizes(scheduler), (std::vector{10, 40}));
  EXPECT_EQ(step_sizes(scheduler), (std::vector{1, 49}));
  EXPECT_EQ(step_sizes(scheduler), (std::vector{1, 11}));
  scheduler.remove(a);
  EXPECT_EQ(step_sizes(scheduler), (std::vector{1, 5}));
}

TEST(Scheduler, CrossingTheSwitchLengthStartsAfreshAndSharesNoBlocksWithShorterSequences) {
  Scheduler scheduler({.kv_blocks = 20, .batch_tokens = 500, .batch_sequences = 1}, 70);
  Sequence growing = counting_from(0, 69);
  scheduler.add(growing);
  for (const int tokens : {69, 1, 71, 1}) EXPECT_EQ(step_sizes(scheduler), std::vector{tokens});
  scheduler.remove(growing);
  for (const auto& [first, length, computed] :
       {std::array{0, 70, 6}, {0, 80, 16}, {500, 70, 70}, {500, 71, 71}}) {
    Sequence sequence = counting_from(first, length);
    scheduler.add(sequence);
    EXPECT_EQ(step_sizes(scheduler), std::vector{computed});
    scheduler.remove(sequence);
  }
}

TEST(Scheduler, OnlyWholeMatchingBlocksAreReusedAndNeverTheLastToken) {
  Scheduler scheduler({.kv_blocks = 20, .batch_tokens = 500, .batch_sequences = 1});
  const auto tokens_computed = [&](Sequence sequence) {
    scheduler.add(sequence);
    const int tokens = step_sizes(scheduler).at(0);
    scheduler.remove(sequence);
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

// A stand-in for the cache holds a hash of all tokens up to each slot. Whatever is shared, evicted
// or preempted, a sequence must find its own hashes, every request must end, and no block may leak.
TEST(Scheduler, EverySequenceSeesItsOwnHistoryUnderPressure) {
  constexpr int kBlocks = 9;
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    Random random(seed);
    Scheduler scheduler({kBlocks, 1 + static_cast<int>(random.below(80)), 4});
    std::vector<std::uint64_t> cache(size_t{kBlocks} * kKvBlockTokens);
    std::list<Sequence> sequences;
    for (int i = 0; i < 12; ++i) {
      scheduler.add(sequences.emplace_back(counting_from(static_cast<TokenId>(random.below(3)),
                                                         1 + static_cast<int>(random.below(130)))));
    }
    for (int steps = 0; !scheduler.idle(); ++steps) {
      ASSERT_LT(steps, 20000);
      const std::span<const Chunk> chunks = scheduler.plan();
      for (const auto& [sequence, tokens] : chunks) {
        std::uint64_t hash = 0;
        for (int p = 0; p < sequence->computed + tokens; ++p) {
          hash = mix_bits(hash + sequence->tokens[p]);
          auto& slot = cache.at(sequence->block_table.at(p / kKvBlockTokens) * kKvBlockTokens +
                                p % kKvBlockTokens);
          if (p >= sequence->computed) slot = hash;
          ASSERT_EQ(slot, hash);
        }
      }
      scheduler.commit();
      for (const auto& [sequence, tokens] : chunks) {
        if (sequence->remaining() > 0) continue;
        sequence->tokens.push_back(static_cast<TokenId>(random.below(2)));
        if (sequence->tokens.size() > 150) scheduler.remove(*sequence);
      }
    }
    EXPECT_EQ(scheduler.available_blocks(), kBlocks);
  }
}

}  // namespace
}  // namespace kbit
