// A draft model changes no token and no log-probability, and its own cache stays right.
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include <nlohmann/json.hpp>

#include "backend/gpu.h"
#include "engine/grammar/json_schema.h"
#include "engine/tiny_engine.h"
#include "support/support.h"
#include "text/tiny_tokenizers.h"

namespace kbit {
namespace {

/// Everything that a client sees of one token.
using SeenToken = std::tuple<TokenId, std::string, Finish, float>;
using SeenAnswers = std::map<RequestId, std::vector<SeenToken>>;

SeenAnswers seen_answers(test::TinyEngine& engine, const std::vector<Request>& requests) {
  for (const Request& request : requests) engine->submit(request);
  SeenAnswers answers;
  for (const auto& [id, events] : engine.drain()) {
    for (const Event& event : events) {
      answers[id].emplace_back(event.token, event.text, event.finish,
                               event.logprobs ? event.logprobs->logprob : 0);
    }
  }
  return answers;
}

/// Expects the same answers with and without speculation, and returns the fraction of their tokens
/// that were accepted draft tokens.
double drafted_fraction(const test::TinySetup& setup, const std::vector<Request>& requests) {
  test::TinySetup plain_setup = setup;
  plain_setup.speculative = false;
  plain_setup.draft.reset();
  test::TinyEngine plain(plain_setup);
  test::TinyEngine drafting(setup);
  const SeenAnswers expected = seen_answers(plain, requests);
  EXPECT_EQ(seen_answers(drafting, requests), expected);
  double tokens = 0;
  for (const auto& [id, answer] : expected) tokens += static_cast<double>(answer.size());
  return static_cast<double>(drafting->accepted_tokens()) / tokens;
}

Request sampled_request(int prompt_tokens, int max_tokens, std::uint64_t seed) {
  return {.prompt = test::random_prompt(prompt_tokens, seed),
          .max_tokens = max_tokens,
          .sampling = {.temperature = 0.2F, .seed = seed}};
}

TEST(DraftModel, ProposesTheSampledTokenAfterAnyRejection) {
  for (const char* name : {"llama", "gemma4", "qwen3_5", "granitemoehybrid", "lfm2"}) {
    const std::string& changes = test::tiny_variants().at(name);
    test::TinyEngine engine({.changes = changes});
    const Request request = sampled_request(45, 80, 1);
    std::vector<TokenId> text = request.prompt;
    engine->submit(request);
    for (const auto& [id, events] : engine.drain()) {
      for (const Event& event : events) text.push_back(event.token);
    }

    const auto drafter = engine.make_drafter({.changes = changes}, "auto");
    Sequence sequence{.tokens = request.prompt, .prompt_length = 45};
    const DraftRequest drafted{&sequence, 6, 200, request.sampling};
    for (Random random(0); sequence.length() + 20 < std::ssize(text);) {
      // So many draft tokens are right. Some of them come from another drafter.
      const int start = sequence.length();
      const auto right = static_cast<int>(random.below(7));
      for (int& depth = sequence.draft_tokens; depth < 6; ++depth) {
        if (random.below(4) > 0) {
          Proposal proposal;
          ASSERT_TRUE(drafter->prepare(drafted, 100)) << name;
          drafter->propose({&drafted, 1}, {&proposal, 1});
          EXPECT_TRUE(depth > right || proposal.token == text[start + depth]) << name << start;
        }
        sequence.tokens.push_back((text[start + depth] + (depth < right ? 0 : 1)) % 100);
      }
      sequence.draft_tokens = 0;
      sequence.tokens.assign(text.begin(), text.begin() + start + right + 1);
      drafter->commit(sequence);
    }
    drafter->release(sequence);
  }
}

TEST(DraftModel, ChangesNothingInABatchWithEveryKindOfSampling) {
  std::vector<Request> requests(4);
  for (int i = 0; i < 4; ++i) requests[i] = sampled_request(9 + 20 * i, 40 + 20 * i, i);
  requests[0].sampling = {};
  requests[1].sampling = {.repetition_penalty = 1.2F, .temperature = 1, .top_k = 20, .top_p = 0.9F};
  requests[2].logprobs = 2;
  requests[3].adjustments = {{{5, 0.5F}}, 0.2F, 0.1F};
  requests[3].logprobs = 0;
  for (const char* name : {"llama", "gemma2", "qwen3_5"}) {
    SCOPED_TRACE(name);
    const std::string& changes = test::tiny_variants().at(name);
    // Another quantization of the same weights is often right, but not always.
    EXPECT_GT(
        drafted_fraction(
            {.changes = changes, .speculative = true, .draft = test::TinyDraft{"int8", changes}},
            requests),
        0.2);
  }
}

TEST(DraftModel, ChangesNothingUnderPreemptionOrWhenItsOwnCacheIsFull) {
  const std::vector requests{sampled_request(40, 100, 0), sampled_request(50, 100, 1),
                             sampled_request(60, 100, 2)};
  EXPECT_GT(drafted_fraction({.limits = {10, 24}, .draft = test::TinyDraft{}}, requests), 0);
  EXPECT_GT(drafted_fraction({.draft = test::TinyDraft{.kv_blocks = 5}}, requests), 0);
}

TEST(DraftModel, StopsAtTheEndOfItsContext) {
  const double fraction =
      drafted_fraction({.draft = test::TinyDraft{.context = 60}}, {sampled_request(10, 100, 0)});
  EXPECT_GT(fraction, 0.3);
  EXPECT_LE(fraction, 0.51);
}

TEST(DraftModel, FollowsAModelPastItsSwitchLength) {
  const std::string changes = R"({"original_max_position_embeddings": 50, "head_dim": 4,
      "rope_scaling": {"type": "longrope", "short_factor": [1, 1], "long_factor": [3, 5],
      "original_max_position_embeddings": 50}})";
  EXPECT_GT(drafted_fraction({.changes = changes, .draft = test::TinyDraft{.changes = changes}},
                             {sampled_request(10, 100, 0)}),
            0.75);
}

TEST(DraftModel, MayPadItsVocabularyToAnotherSize) {
  std::vector requests{sampled_request(30, 40, 0), sampled_request(30, 40, 1)};
  requests[0].sampling.repetition_penalty = 1.1F;
  requests[1].adjustments.bias = {{99, 1}};
  for (const char* changes : {R"({"vocab_size": 64})", R"({"vocab_size": 160})"}) {
    for (Request& request : requests) request.sampling.temperature = 5;
    // At a high temperature the shared noise decides most tokens.
    EXPECT_GT(drafted_fraction({.draft = test::TinyDraft{.changes = changes}}, requests), 0.1);
  }
}

TEST(DraftModel, DraftsWithinAGrammarAndStopsAtAStopString) {
  const auto tokenizer = text::byte_level_file().build();
  const std::string changes = fmt::format(R"({{"vocab_size": {}}})", tokenizer->size());
  const auto rules = std::make_shared<grammar::Grammar>();
  const Json schema = Json::parse(R"({"type": "array", "minItems": 6, "maxItems": 6, "items":
      {"type": "object", "properties": {"name": {"enum": ["left", "right"]},
      "on": {"type": "boolean"}}, "required": ["name", "on"], "additionalProperties": false}})");
  rules->link(rules->call(grammar::Grammar::root().start, grammar::add_schema(*rules, schema)),
              grammar::Grammar::root().end());
  rules->prune();
  std::vector requests{sampled_request(9, 150, 0), sampled_request(9, 150, 1)};
  for (Request& request : requests) {
    request.tokenizer = tokenizer;
    request.grammar = rules;
    request.trie = std::make_shared<grammar::TokenTrie>(*tokenizer);
  }
  requests[1].stop = {"rue"};
  for (const bool looks_up : {false, true}) {
    EXPECT_GT(drafted_fraction({.changes = changes,
                                .speculative = looks_up,
                                .draft = test::TinyDraft{"int8", changes}},
                               requests),
              0.5);
  }
}

TEST(DraftModel, SharesCachedPrefixesOnlyWithinAScope) {
  test::TinyEngine engine;
  const auto drafter = engine.make_drafter({}, "auto");
  const auto prefilled = [&](std::uint64_t scope, bool uses_prefix_cache = true) {
    Sequence sequence{.tokens = test::random_prompt(120, 0),
                      .prompt_length = 120,
                      .uses_prefix_cache = uses_prefix_cache,
                      .cache_scope = scope};
    const int tokens = drafter->prepare({&sequence, 1, 200}, 200).value_or(-1);
    drafter->release(sequence);
    return tokens;
  };
  EXPECT_EQ(prefilled(1), 119);
  EXPECT_EQ(prefilled(1), 119 - 96);
  EXPECT_EQ(prefilled(2), 119);
  EXPECT_EQ(prefilled(1, false), 119);
}

TEST(DraftModel, StartsFromTheEndOfAPromptThatItMayNotPrefill) {
  test::TinyEngine engine;
  const auto drafter = engine.make_drafter({}, "auto");
  Sequence sequence{.tokens = test::random_prompt(300, 0), .prompt_length = 300};
  const DraftRequest request{&sequence, 1, 320};
  EXPECT_EQ(drafter->prepare(request, 5), std::nullopt);
  EXPECT_EQ(drafter->prepare(request, 20), 19);
  EXPECT_EQ(drafter->prepare(request, 60), 0);
  EXPECT_EQ(drafter->prepare(request, 100), 99);
  EXPECT_EQ(drafter->prepare(request, 300), 299);
}

TEST(DraftModel, FreesItsCacheWhenARequestIsCancelled) {
  test::TinyEngine engine({.draft = test::TinyDraft{.kv_blocks = 3}});
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    const std::int64_t before = engine->accepted_tokens();
    const RequestId id = engine->submit(sampled_request(40, 200, seed));
    for (int step = 0; step < 5; ++step) engine->step();
    engine->cancel(id);
    EXPECT_GT(engine->accepted_tokens(), before) << seed;
  }
}

using GpuDraftModel = test::OnGpu;

TEST_F(GpuDraftModel, ChangesNoTokenInFloat32) {
  std::vector requests{sampled_request(5, 8, 0), sampled_request(3, 12, 1)};
  requests[0].adjustments.frequency_penalty = 0.1F;
  const std::string& changes = test::tiny_variants().at("qwen3_5");
  EXPECT_GT(drafted_fraction({.compute = "float32",
                              .changes = changes,
                              .device = "cuda",
                              .draft = test::TinyDraft{"none", changes}},
                             requests),
            0.1);
}

}  // namespace
}  // namespace kbit
