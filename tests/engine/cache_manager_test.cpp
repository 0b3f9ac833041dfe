#include "engine/cache_manager.h"

#include <algorithm>
#include <array>
#include <list>
#include <set>

#include "base/random.h"
#include "engine/scheduler.h"
#include "support/support.h"

namespace kbit {
namespace {

/// A layer for each window. 0 is full attention.
StateGroups groups_with(const std::vector<int>& windows) {
  std::vector<StateSpec> states;
  states.reserve(windows.size());
  for (const int window : windows) states.emplace_back(PagedKv{.window = window});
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
};

/// Prefills in chunks of 512, and then decodes.
Served serve_alone(CacheManager& cache, const std::vector<TokenId>& prompt, int answer = 1) {
  Sequence sequence{.tokens = prompt};
  const int cached = cache.match_prefix(sequence);
  std::set<BlockId> touched;
  while (sequence.length() < std::ssize(prompt) + answer) {
    const int tokens = std::min(512, sequence.remaining());
    EXPECT_TRUE(cache.reserve(sequence, tokens));
    const std::vector<BlockId>& table = sequence.block_tables.back();
    touched.insert(table.begin() + sequence.computed / kKvBlockTokens, table.end());
    cache.commit(sequence, tokens);
    if (sequence.remaining() == 0) sequence.tokens.push_back(sequence.length());
  }
  cache.release(sequence);
  return {cached, sequence.tokens, touched.size()};
}

TEST(StateGroups, LayersThatNeedTheSameBlocksShareAGroup) {
  const StateGroups groups(std::vector<StateSpec>{PagedKv{.window = 65}, PagedKv{},
                                                  std::monostate{}, PagedKv{.window = 66},
                                                  PagedKv{.window = 34}});
  EXPECT_THAT(groups.group_of, testing::ElementsAre(0, 1, -1, 2, 0));
  EXPECT_THAT(groups.lookbacks, testing::ElementsAre(2, testing::Gt(1 << 20), 3));
  EXPECT_FALSE(groups.has_recurrent);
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
  CacheManager cache(groups_with({64}), std::array{35});
  for (std::uint64_t seed = 0; seed < 5; ++seed) serve_alone(cache, extended({}, 3215, seed));
  EXPECT_EQ(cache.prefix_cache().size(), 100);
}

TEST(CacheManager, UsageIsThatOfTheFullestPool) {
  CacheManager cache(groups_with({0, 33}), std::array{40, 10});
  Sequence sequence{.tokens = extended({}, 320, 0)};
  cache.match_prefix(sequence);
  EXPECT_FALSE(cache.reserve(sequence, 321));
  EXPECT_EQ(cache.usage(), 0);
  ASSERT_TRUE(cache.reserve(sequence, 320));
  EXPECT_EQ(cache.usage(), 1);
  cache.commit(sequence, 320);
  EXPECT_EQ(cache.usage(), 0.25);
}

TEST(CacheManager, ARecurrentStateGetsNoPrefixHitAndNoDraftTokens) {
  for (const bool is_hybrid : {false, true}) {
    std::vector<StateSpec> states{PagedKv{}};
    if (is_hybrid) states.emplace_back(Recurrent{16});
    CacheManager cache(StateGroups(states), std::array{10});
    const std::vector<TokenId> prompt = extended({}, 100, 0);
    serve_alone(cache, prompt);
    EXPECT_EQ(serve_alone(cache, prompt).cached, is_hybrid ? 0 : 96);
    EXPECT_EQ(cache.max_draft_tokens({.tokens = prompt}, 1), is_hybrid ? 0 : 31);
  }
}

/// Runs random requests on a mock KV cache, whose slots hold a hash of the tokens up to their own.
class MockServer {
 public:
  static constexpr int kContext = 300;

  MockServer(const std::vector<int>& windows, std::uint64_t seed)
      : random_(seed),
        windows_(windows),
        chunk_(1 + below(80)),
        switch_length_(seed % 3 == 0 ? 150 : kContext),
        pools_(tight_pools()),
        cache_(groups_with(windows), pools_, switch_length_),
        scheduler_({chunk_, 4}, cache_) {
    for (const int blocks : pools_) slots_.emplace_back(blocks * kKvBlockTokens);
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
    scheduler_.add(
        sequences_.emplace_back(Sequence{.tokens = extended(start, 1 + below(60), below(1000)),
                                         .adapter = below(8) == 0 ? 1U : 0U}));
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
    for (const auto& [sequence, tokens] : chunks) {
      const int rejected = below(1 + std::exchange(sequence->draft_tokens, 0));
      sequence->tokens.resize(sequence->length() - rejected);
      cache_.commit(*sequence, tokens - rejected);
      if (sequence->remaining() == 0) sequence->tokens.push_back(below(2));
      if (sequence->length() == kContext || below(100) == 0) scheduler_.remove(*sequence);
    }
  }

  void attend(const Chunk& chunk, bool writes) {
    const Sequence& sequence = *chunk.sequence;
    for (size_t group = 0; group < windows_.size(); ++group) {
      const int first_seen = windows_[group] == 0 ? 0 : sequence.computed + 1 - windows_[group];
      std::uint64_t hash = 2 * sequence.adapter + (sequence.length() > switch_length_ ? 1 : 0);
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
    for (std::uint64_t seed = 0; seed < 20; ++seed) {
      const auto [hits, preempted] = MockServer(windows, seed).run();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", window " << windows[0];
      cached += hits;
      preemptions += preempted;
    }
    EXPECT_GT(cached, 0);
    EXPECT_GT(preemptions, 0);
  }
}

}  // namespace
}  // namespace kbit
