#include "engine/speculative/draft_policy.h"
#include "engine/speculative/prompt_lookup.h"
#include "engine/tiny_engine.h"
#include "support/support.h"

namespace kbit {
namespace {

TEST(PromptLookup, TakesTheLatestOfTheLongestMatchesAndRepeatsItsEnd) {
  const auto look_up = [](const std::vector<TokenId>& tokens) {
    const Draft found = look_up_ngram(tokens);
    return std::vector<int>{found.matched, found.tokens[0], found.tokens[1], found.tokens[2]};
  };
  EXPECT_EQ(look_up({1})[0], 0);
  EXPECT_EQ(look_up({1, 2, 3})[0], 0);
  EXPECT_THAT(look_up({1, 2, 7, 8, 9, 2, 5, 1, 2}), testing::ElementsAre(2, 7, 8, 9));
  EXPECT_THAT(look_up({2, 7, 2, 8, 9, 2}), testing::ElementsAre(1, 8, 9, 2));
  EXPECT_THAT(look_up({4, 5, 4, 5}), testing::ElementsAre(2, 4, 5, 4));
}

/// The time of plain decoding over that with the policy, where a draft token adds `cost` of a step
/// and `chance(step)` of them are accepted.
template <class Chance>
double simulated_gain(double cost, const Chance& chance) {
  DraftPolicy policy;
  Random random(0);
  double seconds = 0;
  int tokens = 0;
  for (int step = 0; step < 4000; ++step) {
    const int matched = 1 + static_cast<int>(random.below(kMaxNgram));
    const int draft_tokens = policy.draft_length(matched, 1);
    int right = 0;
    for (;; ++right) {
      const bool is_right = static_cast<double>(random.below(1000)) < 1000 * chance(step);
      policy.record_lookup(std::min(matched + right, kMaxNgram), is_right);
      if (!is_right || right == draft_tokens) break;
    }
    policy.record_step(1, draft_tokens, right, 1 + draft_tokens * cost);
    seconds += 1 + draft_tokens * cost;
    tokens += 1 + right;
  }
  return tokens / seconds;
}

TEST(DraftPolicy, NeverLosesThreePercentAndGainsWhereDraftsAreAccepted) {
  for (const double cost : {0.02, 0.2, 0.5, 1.0, 3.0}) {
    for (const double chance : {0.0, 0.1, 0.3, 0.6, 0.9})
      EXPECT_GT(simulated_gain(cost, [&](int) { return chance; }), 0.97) << cost << ", " << chance;
    EXPECT_GT(simulated_gain(cost, [](int step) { return step / 7 % 2 == 0 ? 0.9 : 0; }), 0.97);
  }
  EXPECT_GT(simulated_gain(0.1, [](int) { return 0.9; }), 2);
}

TEST(DraftPolicy, RecoversFromAStalledStep) {
  DraftPolicy policy;
  policy.record_step(1, 0, 0, 1);
  policy.record_step(1, 1, 0, 1e6);
  for (int step = 0; step < 400; ++step) policy.record_step(1, 0, 0, 1);
  EXPECT_GT(policy.draft_length(kMaxNgram, 1), 0);
}

/// Three answers that overlap in time, and how many draft tokens they accepted.
std::pair<std::vector<std::vector<TokenId>>, std::int64_t> answers_of(
    const test::TinySetup& setup, const SamplingParams& sampling) {
  test::TinyEngine engine(setup);
  for (int i = 0; i < 3; ++i) {
    engine->submit({.prompt = test::random_prompt(9 + i, i),
                    .max_tokens = 90 * (i + 1),
                    .sampling = sampling});
  }
  std::vector<std::vector<TokenId>> answers;
  for (const auto& [id, events] : engine.drain()) {
    answers.emplace_back();
    for (const Event& event : events) answers.back().push_back(event.token);
  }
  return {answers, engine->accepted_tokens()};
}

TEST(SpeculativeDecoding, ChangesNoToken) {
  const std::string switching = R"({"max_position_embeddings": 320,
      "original_max_position_embeddings": 200, "head_dim": 4, "rope_scaling": {"type": "longrope",
      "short_factor": [1, 1], "long_factor": [3, 5], "original_max_position_embeddings": 200}})";
  std::int64_t accepted = 0;
  for (const std::string& changes :
       {std::string("{}"), test::tiny_variants().at("mixtral"), switching}) {
    for (const int blocks : {64, 20}) {
      SamplingParams sampling;
      sampling.temperature = blocks == 64 ? 0 : 0.01F;
      sampling.repetition_penalty = blocks == 64 ? 1 : 1.02F;
      sampling.seed = 1;
      test::TinySetup setup{.limits = {blocks, 512, 8}, .changes = changes};
      const auto plain = answers_of(setup, sampling);
      setup.speculative = true;
      const auto speculative = answers_of(setup, sampling);
      EXPECT_EQ(speculative.first, plain.first) << changes;
      EXPECT_EQ(plain.second, 0);
      accepted += speculative.second;
    }
  }
  EXPECT_GT(accepted, 0);
}

}  // namespace
}  // namespace kbit
