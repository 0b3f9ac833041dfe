#include <algorithm>
#include <cstring>

#include "engine/tiny_engine.h"
#include "support/support.h"

namespace kbit {
namespace {

using test::random_prompt;
using test::TinyEngine;
using testing::HasSubstr;

std::vector<TokenId> tokens_of(const std::vector<Event>& events) {
  std::vector<TokenId> tokens(events.size());
  std::ranges::transform(events, tokens.begin(), &Event::token);
  return tokens;
}

class Invariance : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(, Invariance, testing::ValuesIn(cpu::available_isas()),
                         [](const auto& test) { return std::to_string(test.index); });

TEST_P(Invariance, LogitsAreTheSameBitsAloneInABatchInChunksAndOnAnyThreads) {
  SCOPED_TRACE(GetParam());
  struct Way {
    int threads;
    int batch_tokens;
    bool in_company;
  };
  // Past one segment of the KV cache, and for the real instruction sets past two.
  const int length = cpu::is_emulation(GetParam()) ? 134 : 300;
  for (const auto& [quant, compute] : {std::pair{"nf4", "auto"},
                                       {"nf4", "float32"},
                                       {"none", "auto"},
                                       {"int8", "auto"},
                                       {"fp4", "bfloat16"}}) {
    std::vector<float> first;
    for (const Way way : {Way{1, 512, false},
                          {2, 512, true},
                          {3, 1, false},
                          {2, 3, false},
                          {1, 4, false},
                          {3, 23, true}}) {
      TinyEngine engine({GetParam(), quant, compute, way.threads, {64, way.batch_tokens, 8}});
      std::vector<float> logits;
      if (way.in_company) engine->submit({.prompt = random_prompt(7, 1), .max_tokens = 9});
      engine->submit(engine.scoring(random_prompt(length, 0), logits));
      if (way.in_company) engine->submit({.prompt = random_prompt(5, 2), .max_tokens = 2});
      engine.drain();
      ASSERT_EQ(logits.size(), length * 100);
      if (first.empty()) first = logits;
      EXPECT_EQ(std::memcmp(logits.data(), first.data(), first.size() * sizeof(float)), 0)
          << quant << ", " << compute << ", chunks of " << way.batch_tokens;
    }
    EXPECT_NE(first[0], first[100]);
  }
}

TEST(Families, GiveTheSameBitsAloneInABatchInChunksAndOnAnyThreads) {
  for (const auto& [name, changes] : test::tiny_variants()) {
    std::vector<float> first;
    for (const auto& [threads, batch_tokens] : {std::pair{1, 512}, {3, 1}, {2, 4}, {2, 37}}) {
      TinyEngine engine({.threads = threads, .limits = {64, batch_tokens, 8}, .changes = changes});
      std::vector<float> logits;
      if (threads == 2) engine->submit({.prompt = random_prompt(7, 1), .max_tokens = 30});
      engine->submit(engine.scoring(random_prompt(300, 0), logits));
      engine.drain();
      ASSERT_EQ(logits.size(), 300 * 100);
      if (first.empty()) first = logits;
      EXPECT_TRUE(logits == first) << name << ", chunks of " << batch_tokens;
    }
  }
}

TEST(Engine, GreedyDecodingFollowsTheLogitsOfAFullPass) {
  TinyEngine engine;
  std::vector<TokenId> ids = random_prompt(20, 0);
  const RequestId id = engine->submit({.prompt = ids, .max_tokens = 130});
  for (const TokenId token : tokens_of(engine.drain()[id])) ids.push_back(token);
  ASSERT_EQ(ids.size(), 150);
  std::vector<float> logits;
  engine->submit(engine.scoring(ids, logits));
  engine.drain();
  for (size_t i = 20; i < ids.size(); ++i) {
    const float* row = &logits[(i - 1) * 100];
    EXPECT_EQ(std::max_element(row, row + 100) - row, ids[i]);
  }
}

TEST(Engine, SampledAnswersSurviveBatchingPreemptionAndThePrefixCache) {
  std::vector<Request> requests;
  std::vector<std::vector<TokenId>> alone;
  for (std::uint64_t i = 0; i < 6; ++i) {
    // All share their first 70 tokens.
    requests.push_back({.prompt = random_prompt(70, 0),
                        .max_tokens = 90,
                        .sampling = {.temperature = 0.05F, .top_k = 20, .seed = i}});
    requests.back().prompt.resize(70 + i * 5, 3);
    TinyEngine cold;
    const RequestId id = cold->submit(requests.back());
    alone.push_back(tokens_of(cold.drain()[id]));
  }
  EXPECT_NE(alone[0], alone[1]);

  TinyEngine crowded({.threads = 2, .limits = {10, 50, 8}});
  for (const Request& request : requests) crowded->submit(request);
  for (const auto& [id, events] : crowded.drain()) EXPECT_EQ(tokens_of(events), alone.at(id));
}

TEST(Engine, EndsAtAnEndTokenTheLimitOrTheContext) {
  TinyEngine engine;
  const auto run = [&](Request request) {
    const RequestId id = engine->submit(std::move(request));
    return engine.drain()[id];
  };
  Request request{.prompt = {1, 2}, .max_tokens = 5, .sampling = {.temperature = 9}};
  const std::vector<Event> unstopped = run(request);
  ASSERT_EQ(unstopped.size(), 5);
  EXPECT_EQ(unstopped.back().finish, Finish::length);

  request.end_ids = {-5, unstopped[2].token};
  EXPECT_EQ(run(request).size(), 3);
  EXPECT_EQ(run(request).back().finish, Finish::stop);

  const std::vector<Event> full = run({.prompt = random_prompt(316, 0), .max_tokens = INT32_MAX});
  EXPECT_EQ(full.size(), 4);
  EXPECT_EQ(full.back().finish, Finish::length);
}

TEST(Engine, ABadOrCancelledRequestLeavesTheOthersAlone) {
  TinyEngine engine;
  const RequestId good = engine->submit({.prompt = {1}, .max_tokens = 3});
  const RequestId cancelled = engine->submit({.prompt = {2}, .max_tokens = 300});
  const auto refusal = [&](const std::vector<TokenId>& prompt) {
    return test::error_of([&] { engine->submit({.prompt = prompt, .max_tokens = 1}); });
  };
  EXPECT_THAT(refusal({}), HasSubstr("no tokens"));
  EXPECT_THAT(refusal({100}), HasSubstr("id 100 is outside"));
  EXPECT_THAT(refusal(random_prompt(320, 0)), HasSubstr("320 tokens, but the context holds 320"));
  EXPECT_EQ(engine->step().size(), 2);
  engine->cancel(cancelled);
  const auto events = engine.drain();
  EXPECT_EQ(events.size(), 1);
  EXPECT_EQ(events.at(good).size(), 2);
}

}  // namespace
}  // namespace kbit
