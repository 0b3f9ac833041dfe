#include "engine/cache_manager.h"

#include <algorithm>
#include <list>
#include <set>
#include <utility>

#include "base/random.h"
#include "engine/scheduler.h"
#include "support/support.h"

namespace kbit {
namespace {

constexpr int kRecurrent = -1;

/// A layer for each window. 0 is full attention, and kRecurrent is a recurrent layer.
StateGroups groups_with(const std::vector<int>& windows) {
  std::vector<StateSpec> states;
  states.reserve(windows.size());
  for (const int window : windows)
    states.push_back(window == kRecurrent ? StateSpec(Recurrent{16}) : PagedKv{.window = window});
  return StateGroups(states);
}

/// `tokens` with `count` more, which differ for each `seed`.
std::vector<TokenId> extended(std::vector<TokenId> tokens, int count, std::uint64_t seed) {
  Random random(seed);
  for (int i = 0; i < count; ++i) tokens.push_back(static_cast<TokenId>(random.below(1000)));
  return tokens;
}

struct Served {
  int cached;
  /// The prompt and the answer.
  std::vector<TokenId> tokens;
  /// How many different blocks of the last group it held, which is what becomes resident.
  size_t blocks_touched;
  size_t slots_touched;
};

/// Prefills in chunks of 512, and then decodes.
Served serve_alone(CacheManager& cache, const std::vector<TokenId>& prompt, int answer = 1) {
  Sequence sequence{.tokens = prompt, .prompt_length = static_cast<int>(prompt.size())};
  const int cached = cache.match_prefix(sequence);
  std::set<BlockId> touched;
  std::set<BlockId> slots;
  while (sequence.length() < std::ssize(prompt) + answer) {
    const int tokens = std::min(512, sequence.remaining());
    EXPECT_TRUE(cache.reserve(sequence, tokens));
    if (cache.groups() > 0) {
      const std::vector<BlockId>& table = sequence.block_tables.back();
      touched.insert(table.begin() + sequence.computed / kKvBlockTokens, table.end());
    }
    for (const StateSave& save : sequence.recurrent.saves) slots.insert(save.slot);
    cache.commit(sequence, tokens);
    if (sequence.remaining() == 0) sequence.tokens.push_back(sequence.length());
  }
  cache.release(sequence);
  return {cached, sequence.tokens, touched.size(), slots.size()};
}

TEST(StateGroups, LayersThatNeedTheSameBlocksShareAGroup) {
  const StateGroups groups(std::vector<StateSpec>{PagedKv{.window = 65}, PagedKv{},
                                                  std::monostate{}, PagedKv{.window = 66},
                                                  PagedKv{.window = 34}});
  EXPECT_THAT(groups.group_of, testing::ElementsAre(0, 1, -1, 2, 0));
  EXPECT_THAT(groups.lookbacks, testing::ElementsAre(2, testing::Gt(1 << 20), 3));
  EXPECT_EQ(groups.slot_floats, 0);
}

TEST(CacheManager, AWindowTouchesAsManyBlocksAt20000TokensAsAt2000) {
  const auto touched = [](const std::vector<int>& windows, int prompt, int answer) {
    CacheManager cache(groups_with(windows), std::vector(windows.size(), 700));
    return serve_alone(cache, extended({}, prompt, 0), answer).blocks_touched;
  };
  for (const std::vector<int>& windows : {std::vector{64}, {0, 64}}) {
    EXPECT_EQ(touched(windows, 1999, 1), 35);
    EXPECT_EQ(touched(windows, 19'983, 1), 35);
    EXPECT_EQ(touched(windows, 10, 1990), 3);
    EXPECT_EQ(touched(windows, 10, 19'990), 3);
  }
  EXPECT_EQ(touched({0}, 19'999, 1), 625);
}

TEST(CacheManager, PrefixesStillHitUnderAWindow) {
  for (const std::vector<int>& windows : {std::vector{64}, {0, 64}}) {
    std::vector<int> pools(windows.size(), 1000);
    pools.back() = 70;
    CacheManager cache(groups_with(windows), pools);
    const std::vector<TokenId> system = extended({}, 5000, 0);
    const std::vector<TokenId> prompt = extended(system, 1000, 1);
    const Served first = serve_alone(cache, prompt, 3000);
    EXPECT_EQ(first.cached, 0);
    // The next turn of the chat, the same prompt again, and another ending.
    EXPECT_EQ(serve_alone(cache, extended(first.tokens, 20, 2)).cached, 8992);
    EXPECT_EQ(serve_alone(cache, prompt).cached, 5984);
    EXPECT_EQ(serve_alone(cache, extended(system, 30, 3)).cached, 4992);
  }
}

TEST(CacheManager, ABranchBeforeThePromptsTailHitsFromItsThirdRequest) {
  for (const std::vector<int>& windows : {std::vector{64}, {0, 64}}) {
    std::vector<int> pools(windows.size(), 1000);
    pools.back() = 70;
    CacheManager cache(groups_with(windows), pools);
    const std::vector<TokenId> system = extended({}, 500, 0);
    std::uint64_t seed = 0;
    for (const int cached : {0, 0, 480, 480, 480, 480})
      EXPECT_EQ(serve_alone(cache, extended(system, 3000, ++seed)).cached, cached);
  }
}

TEST(CacheManager, TheTrieForgetsPrefixesWhoseBlocksAreAllEvicted) {
  CacheManager cache(groups_with({64}), std::vector{35});
  for (std::uint64_t seed = 0; seed < 5; ++seed) serve_alone(cache, extended({}, 3215, seed));
  EXPECT_EQ(cache.prefix_cache().size(), 100);
}

TEST(CacheManager, UsageIsThatOfTheFullestPool) {
  CacheManager cache(groups_with({0, 33}), std::vector{40, 10});
  Sequence sequence{.tokens = extended({}, 320, 0)};
  cache.match_prefix(sequence);
  EXPECT_FALSE(cache.reserve(sequence, 321));
  EXPECT_EQ(cache.usage(), 0);
  ASSERT_TRUE(cache.reserve(sequence, 320));
  EXPECT_EQ(cache.usage(), 1);
  cache.commit(sequence, 320);
  EXPECT_EQ(cache.usage(), 0.25);
}

/// A recurrent layer alone, beside full attention, and beside a sliding window too.
const std::vector<std::vector<int>>& hybrid_windows() {
  static const std::vector<std::vector<int>> kWindows{
      {kRecurrent}, {kRecurrent, 0}, {0, kRecurrent, 64}};
  return kWindows;
}

CacheManager hybrid_cache(const std::vector<int>& windows, int slots) {
  const StateGroups groups = groups_with(windows);
  return {groups, {std::vector<int>(groups.size(), 1000), slots}};
}

TEST(Snapshots, LetEachTurnOfAChatSkipItsHistory) {
  for (const std::vector<int>& windows : hybrid_windows()) {
    for (const bool keeps_answers : {true, false}) {
      CacheManager cache = hybrid_cache(windows, 5);
      std::vector<TokenId> history;
      // The lengths vary, so that the block boundaries fall everywhere in the dropped suffix.
      for (int turn = 0; turn < 40; ++turn) {
        std::vector<TokenId> prompt = extended(history, 20 + turn, turn);
        const Served served = serve_alone(cache, extended(prompt, 4, 100), 3 * turn + 1);
        EXPECT_LE(served.cached, std::ssize(history));
        EXPECT_GT(served.cached, std::ssize(history) - (keeps_answers ? 33 : 44)) << turn;
        history = keeps_answers ? served.tokens : prompt;
      }
    }
  }
}

TEST(Snapshots, OutliveARunOfToolCallsWhoseReasoningIsThenDropped) {
  CacheManager cache = hybrid_cache({kRecurrent, 0}, 5);
  const std::vector<TokenId> question = extended({}, 500, 0);
  std::vector<TokenId> prompt = extended(question, 4, 1);
  for (int call = 0; call < 20; ++call)
    prompt = extended(serve_alone(cache, prompt, 100).tokens, 70, call);
  EXPECT_EQ(serve_alone(cache, extended(question, 900, 2)).cached, 480);
}

TEST(Snapshots, ServeARepeatedPromptAndASystemPromptFromItsThirdRequest) {
  for (const std::vector<int>& windows : hybrid_windows()) {
    CacheManager cache = hybrid_cache(windows, 5);
    const std::vector<TokenId> system = extended({}, 500, 0);
    std::uint64_t seed = 0;
    for (const int cached : {0, 0, 480, 480, 480, 480, 480, 480})
      EXPECT_EQ(serve_alone(cache, extended(system, 200, ++seed), 50).cached, cached);
    EXPECT_EQ(serve_alone(cache, extended(system, 200, seed)).cached, 672);
  }
}

TEST(Snapshots, AreEvictedLeastRecentlyUsedFirst) {
  CacheManager cache = hybrid_cache({kRecurrent, 0}, 4);
  const auto cached = [&](std::uint64_t seed) {
    return serve_alone(cache, extended({}, 90, seed)).cached;
  };
  for (const std::uint64_t seed : {0, 1, 2}) EXPECT_EQ(cached(seed), 0);
  EXPECT_EQ(cached(0), 64);
  EXPECT_EQ(cached(3), 0);
  for (const std::uint64_t seed : {0, 2, 3}) EXPECT_EQ(cached(seed), 64);
  EXPECT_EQ(cached(1), 0);
}

TEST(Snapshots, AreNotSharedBetweenAdaptersOrScopes) {
  CacheManager cache = hybrid_cache({kRecurrent}, 8);
  const std::vector<TokenId> prompt = extended({}, 90, 0);
  serve_alone(cache, prompt);
  for (Sequence sequence :
       {Sequence{.tokens = prompt, .adapter = 1}, Sequence{.tokens = prompt, .cache_scope = 1},
        Sequence{.tokens = prompt, .uses_prefix_cache = false}}) {
    EXPECT_EQ(cache.match_prefix(sequence), 0);
    cache.release(sequence);
  }
  EXPECT_EQ(serve_alone(cache, prompt).cached, 64);
}

TEST(Snapshots, TouchFourSlotsHoweverLongTheSequence) {
  CacheManager cache = hybrid_cache({kRecurrent}, 100);
  EXPECT_LE(serve_alone(cache, extended({}, 5000, 0), 5000).slots_touched, 4);
}

TEST(Snapshots, LetAPreemptedSequenceResumeFromItsLastFullBlock) {
  for (const std::vector<int>& windows : hybrid_windows()) {
    CacheManager cache = hybrid_cache(windows, 4);
    Sequence sequence{.tokens = extended({}, 1000, 0), .prompt_length = 1000};
    for (const int resumed : {0, 96, 192}) {
      EXPECT_EQ(cache.match_prefix(sequence), resumed);
      ASSERT_TRUE(cache.reserve(sequence, 100));
      cache.commit(sequence, 100);
      cache.release(sequence);
    }
  }
}

TEST(Snapshots, LetTheCompletionsOfOnePromptPrefillItOnce) {
  CacheManager cache = hybrid_cache({kRecurrent, 0}, 4);
  Scheduler scheduler({512, 8}, cache);
  std::list<Sequence> all(6, Sequence{.tokens = extended({}, 90, 0), .prompt_length = 90});
  for (Sequence& sequence : all) scheduler.add(sequence);
  std::vector<int> computed;
  for (int step = 0; step < 2; ++step) {
    for (const auto& [sequence, tokens] : scheduler.plan()) {
      computed.push_back(tokens);
      cache.commit(*sequence, tokens);
      sequence->tokens.push_back(0);
    }
  }
  EXPECT_THAT(computed, testing::ElementsAre(90, 1, 26, 26));
  // The slots bound the batch, and the last of them is the snapshot's.
  EXPECT_EQ(scheduler.plan().size(), 4);
  EXPECT_EQ(scheduler.preemptions(), 0);
}

TEST(Snapshots, LimitDraftsToLessThanHalfOfTheFreeSlots) {
  const Sequence sequence{.tokens = {1}};
  EXPECT_EQ(hybrid_cache({kRecurrent, 0}, 3).max_draft_tokens(sequence, 1), 0);
  EXPECT_EQ(hybrid_cache({kRecurrent, 0}, 24).max_draft_tokens(sequence, 1), 11);
  EXPECT_EQ(hybrid_cache({kRecurrent, 0}, 24).max_draft_tokens(sequence, 4), 2);
  EXPECT_EQ(hybrid_cache({0}, 0).max_draft_tokens(sequence, 1), 31);
}

/// Runs random requests on a mock cache. A KV entry or a recurrent state is a hash of the tokens up
/// to its own.
class MockServer {
 public:
  static constexpr int kContext = 300;

  MockServer(const std::vector<int>& windows, std::uint64_t seed)
      : random_(seed),
        windows_(windows),
        chunk_(1 + below(80)),
        switch_length_(seed % 3 == 0 ? 150 : kContext),
        pools_(tight_pools()),
        states_(1 + seed % 4 * (seed % 5)),
        cache_(groups_with(windows), {pools_, static_cast<int>(states_.size())}, switch_length_),
        scheduler_({chunk_, 4}, cache_) {
    for (const int blocks : pools_) slots_.emplace_back(blocks * kKvBlockTokens);
    std::erase(windows_, kRecurrent);
  }

  /// Returns how many tokens were cache hits, and the number of preemptions.
  std::pair<int, std::int64_t> run() {
    for (int steps = 0; sequences_.size() < 16 || !scheduler_.idle(); ++steps) {
      if (sequences_.size() < 16 && (scheduler_.idle() || below(10) == 0)) add_request();
      step();
      if (steps == 50'000) ADD_FAILURE() << "the requests never end";
      if (testing::Test::HasFailure()) return {};
    }
    EXPECT_EQ(cache_.usage(), 0);
    int cached = 0;
    for (const Sequence& sequence : sequences_) cached += std::max(0, sequence.cached);
    return {cached, scheduler_.preemptions()};
  }

 private:
  int below(int limit) { return static_cast<int>(random_.below(limit)); }

  std::vector<int> tight_pools() {
    std::vector<int> pools = groups_with(windows_).lookbacks;
    for (int& size : pools) size = peak_kv_blocks(size, kContext, chunk_) + below(3) * below(8);
    return pools;
  }

  /// The prompt is the start of an earlier sequence with a new ending.
  void add_request() {
    std::vector<TokenId> start;
    if (!sequences_.empty()) {
      const int back = below(std::min(3, static_cast<int>(sequences_.size())));
      start = std::next(sequences_.rbegin(), back)->tokens;
      start.resize(std::min<size_t>(start.size(), below(220)));
    }
    const int added = 1 + below(60);
    Sequence& sequence =
        sequences_.emplace_back(Sequence{.tokens = extended(start, added, below(1000)),
                                         .uses_prefix_cache = below(10) != 0,
                                         .adapter = below(8) == 0 ? 1U : 0U});
    sequence.prompt_length = sequence.length();
    scheduler_.add(sequence);
  }

  void step() {
    // A lone sequence always has the token budget for its draft.
    if (scheduler_.running() == 1 && scheduler_.waiting() == 0) {
      for (Sequence& sequence : sequences_) {
        if (sequence.computed == 0 || sequence.remaining() != 1 || cache_.is_stale(sequence))
          continue;
        sequence.draft_tokens = std::min({below(32), cache_.max_draft_tokens(sequence, 1),
                                          chunk_ - 1, kContext - 1 - sequence.length()});
        sequence.tokens = extended(sequence.tokens, sequence.draft_tokens, below(1000));
      }
    }
    const std::span<const Chunk> chunks = scheduler_.plan();
    // As in the kernels, every write of a pass comes before its reads.
    for (const bool writes : {true, false}) {
      for (const Chunk& chunk : chunks) attend(chunk, writes);
    }
    if (cache_.has_slots()) scan(chunks);
    for (const auto& [sequence, tokens] : chunks) {
      if (below(300) == 0) {
        // The pass was interrupted before it reached every layer.
        for (const StateSave& save : sequence->recurrent.saves) states_[save.slot] = 0;
        scheduler_.remove(*sequence);
        continue;
      }
      const int rejected = below(1 + std::exchange(sequence->draft_tokens, 0));
      sequence->tokens.resize(sequence->length() - rejected);
      cache_.commit(*sequence, tokens - rejected);
      if (sequence->remaining() == 0) sequence->tokens.push_back(below(2));
      if (sequence->length() == kContext || below(100) == 0) scheduler_.remove(*sequence);
    }
  }

  /// The hash before a sequence's first token.
  std::uint64_t root_hash(const Sequence& sequence) const {
    return 2 * sequence.adapter + (sequence.length() > switch_length_ ? 1 : 0);
  }

  /// Runs the recurrence, and checks the rules of RecurrentState.
  void scan(std::span<const Chunk> chunks) {
    std::set<BlockId> written;
    for (const auto& [sequence, tokens] : chunks) {
      const RecurrentCursor& cursor = sequence->recurrent;
      ASSERT_EQ(cursor.slot == kNoSlot, sequence->computed == 0);
      std::vector<std::uint64_t> hashes{root_hash(*sequence)};
      for (int p = 0; p < sequence->computed + tokens; ++p)
        hashes.push_back(mix_bits(mix_bits(hashes.back()) + sequence->tokens[p]));
      if (cursor.slot != kNoSlot) {
        ASSERT_EQ(states_.at(cursor.slot), hashes[sequence->computed]);
      }
      for (const StateSave& save : cursor.saves) {
        ASSERT_GT(save.length, sequence->computed);
        ASSERT_TRUE(written.insert(save.slot).second);
        for (const Chunk& other : chunks)
          ASSERT_TRUE(other.sequence == sequence || other.sequence->recurrent.slot != save.slot);
        states_.at(save.slot) = hashes.at(save.length);
      }
    }
  }

  void attend(const Chunk& chunk, bool writes) {
    const Sequence& sequence = *chunk.sequence;
    for (size_t group = 0; group < windows_.size(); ++group) {
      const int first_seen = windows_[group] == 0 ? 0 : sequence.computed + 1 - windows_[group];
      std::uint64_t hash = root_hash(sequence);
      for (int p = 0; p < sequence.computed + chunk.tokens; ++p) {
        hash = mix_bits(mix_bits(hash) + sequence.tokens[p]);
        if (p < (writes ? sequence.computed : first_seen)) continue;
        const BlockId block = sequence.block_tables[group].at(p / kKvBlockTokens);
        std::uint64_t& slot = slots_[group].at(block * kKvBlockTokens + p % kKvBlockTokens);
        if (writes) slot = hash;
        if (slot != hash) FAIL() << "position " << p << " of group " << group << " is wrong";
      }
    }
  }

  Random random_;
  std::vector<int> windows_;
  int chunk_;
  int switch_length_;
  std::vector<int> pools_;
  std::vector<std::uint64_t> states_;
  CacheManager cache_;
  Scheduler scheduler_;
  std::vector<std::vector<std::uint64_t>> slots_;
  std::list<Sequence> sequences_;
};

// Whatever is shared, freed, evicted, preempted, cancelled or rolled back, a sequence must find its
// own history within its window, every request must end, and no block may leak.
TEST(CacheManager, EverySequenceSeesItsOwnHistoryUnderPressure) {
  for (const std::vector<int>& windows : {std::vector{0}, {64}, {1}, {33, 0}, {9, 0, 130}}) {
    int cached = 0;
    std::int64_t preemptions = 0;
    for (std::uint64_t seed = 0; seed < 60; ++seed) {
      const auto [hits, preempted] = MockServer(windows, seed).run();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", window " << windows[0];
      cached += hits;
      preemptions += preempted;
    }
    EXPECT_GT(cached, 0);
    EXPECT_GT(preemptions, 0);
  }
}

TEST(CacheManager, EverySequenceGoesOnFromItsOwnRecurrentStateUnderPressure) {
  for (const std::vector<int>& windows : hybrid_windows()) {
    int cached = 0;
    std::int64_t preemptions = 0;
    for (std::uint64_t seed = 0; seed < 40; ++seed) {
      const auto [hits, preempted] = MockServer(windows, seed).run();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", layers " << windows.size();
      cached += hits;
      preemptions += preempted;
    }
    EXPECT_GT(cached, 0);
    EXPECT_TRUE(preemptions > 0 || windows.size() == 1);
  }
}

}  // namespace
}  // namespace kbit
