// Snapshots, preemption and speculative decoding change no bit of a hybrid model's logits.
#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/random.h"
#include "engine/tiny_engine.h"
#include "support/support.h"

namespace kbit {
namespace {

/// The tiny variants that have recurrent layers, and one that has no other.
std::map<std::string, std::string> recurrent_variants() {
  std::map<std::string, std::string> found{{"no attention", R"({"model_type": "lfm2",
      "architectures": null, "layer_types": ["conv", "conv"], "conv_L_cache": 16})"}};
  for (const auto& [name, changes] : test::tiny_variants()) {
    const Architecture architecture(Config(test::tiny_config(changes), "config.json"));
    if (StateGroups(architecture.spec.states()).slot_floats > 0) found[name] = changes;
  }
  EXPECT_GT(found.size(), 1);
  return found;
}

struct ScoredAnswer {
  std::vector<TokenId> tokens;
  /// Those of the prompt if it is scored, and then the answer's.
  std::vector<float> logprobs;

  bool operator==(const ScoredAnswer&) const = default;
};

ScoredAnswer scored_answer(const std::vector<Event>& events) {
  ScoredAnswer answer;
  for (const Event& event : events) {
    answer.tokens.push_back(event.token);
    for (const TokenLogprobs& each : event.prompt_logprobs) answer.logprobs.push_back(each.logprob);
    if (event.logprobs) answer.logprobs.push_back(event.logprobs->logprob);
  }
  return answer;
}

std::vector<Event> run_alone(test::TinyEngine& engine, const Request& request) {
  const RequestId id = engine->submit(request);
  return engine.drain().at(id);
}

ScoredAnswer answer_cold(test::TinyEngine& engine, Request request) {
  request.use_prefix_cache = request.use_speculation = false;
  return scored_answer(run_alone(engine, request));
}

TEST(RecurrentStates, GiveTheSameBitsBatchedPreemptedAndFromSnapshots) {
  for (const auto& [name, changes] : recurrent_variants()) {
    SCOPED_TRACE(name);
    test::TinyEngine cold({.compute = "float32", .changes = changes});
    std::vector<Request> requests;
    std::vector<ScoredAnswer> expected;
    for (std::uint64_t i = 0; i < 5; ++i) {
      // All share their first 70 tokens.
      requests.push_back({.prompt = test::random_prompt(70, 0),
                          .max_tokens = 100,
                          .sampling = {.temperature = 1, .seed = i},
                          .logprobs = 0,
                          .scores_prompt = i == 2});
      requests.back().prompt.resize(85 + i * 7, static_cast<TokenId>(i));
      expected.push_back(answer_cold(cold, requests.back()));
    }
    for (const int slots : {1, 3, 12}) {
      test::TinyEngine crowded({.compute = "float32",
                                .threads = 2,
                                .limits = {10, 20 + 3 * slots, 8, 0, slots},
                                .changes = changes});
      for (const Request& request : requests) crowded->submit(request);
      const auto answers = crowded.drain();
      for (const auto& [id, events] : answers)
        EXPECT_EQ(scored_answer(events), expected.at(id)) << slots << " slots, request " << id;
      if (slots < 12) continue;
      EXPECT_GE(answers.at(1).front().cached_tokens, 64);
      EXPECT_TRUE(crowded->scheduler().preemptions() > 0 || crowded->cache_manager().groups() == 0);
    }
  }
}

/// The logits of `text`, from steps whose drafts have some right tokens and then some wrong ones.
std::vector<float> logits_with_drafts(test::TinyEngine& engine, std::span<const TokenId> text) {
  Decoder& decoder = engine.decoder();
  const StateGroups groups(decoder.spec().states());
  const CacheSize size(std::vector<int>(groups.size(), 8), 16);
  DecoderCache cache(engine.backend(), decoder.spec(), Compute::float32, size);
  CacheManager manager(groups, size);
  BatchBuilder builder(engine.backend(), 16, 1, 8, groups.size());
  Sequence sequence{.tokens = {text[0]}};
  manager.match_prefix(sequence);
  Random random(0);
  std::vector<float> logits;
  while (sequence.computed < std::ssize(text)) {
    const int kept = std::min(1 + static_cast<int>(random.below(5)),
                              static_cast<int>(text.size()) - sequence.computed);
    sequence.draft_tokens = kept - 1 + static_cast<int>(random.below(4));
    sequence.tokens.assign(text.begin(), text.begin() + sequence.computed + kept);
    sequence.tokens.resize(sequence.computed + 1 + sequence.draft_tokens, 7);
    const int tokens = sequence.remaining();
    EXPECT_TRUE(manager.reserve(sequence, tokens));
    builder.add(sequence.tokens, sequence.computed, tokens, sequence.block_tables, tokens);
    builder.add_state(sequence.recurrent.slot, sequence.recurrent.saves);
    const Tensor hidden = decoder.forward(builder.build(), cache);
    const auto rows = engine.backend().download<float>(decoder.logits(hidden.slice(0, kept)));
    logits.insert(logits.end(), rows.begin(), rows.end());
    manager.commit(sequence, kept);
  }
  return logits;
}

TEST(RecurrentStates, GoOnFromTheLastAcceptedDraftTokenBitForBit) {
  const std::vector<TokenId> text = test::random_prompt(150, 0);
  for (const auto& [name, changes] : recurrent_variants()) {
    test::TinyEngine engine({.compute = "float32", .changes = changes});
    std::vector<float> expected;
    run_alone(engine, engine.scoring(text, expected));
    EXPECT_TRUE(logits_with_drafts(engine, text) == expected) << name;
  }
}

// The states that speculation left are compared through a second request, which starts from the
// snapshot in the first one's answer.
TEST(RecurrentStates, GiveTheSameBitsAfterSpeculativeDecoding) {
  std::int64_t accepted = 0;
  for (const auto& [name, changes] : recurrent_variants()) {
    SCOPED_TRACE(name);
    test::TinyEngine engine({.compute = "float32", .changes = changes, .speculative = true});
    // A penalty below 1 makes the answer repeat itself, so that many drafts are accepted.
    Request request{.prompt = test::random_prompt(9, 0),
                    .max_tokens = 280,
                    .sampling = {.repetition_penalty = 0.01F}};
    const ScoredAnswer first = scored_answer(run_alone(engine, request));
    EXPECT_EQ(first, answer_cold(engine, request));
    accepted += engine->accepted_tokens();

    request.prompt.insert(request.prompt.end(), first.tokens.begin(), first.tokens.end());
    request.max_tokens = 3;
    request.logprobs = 0;
    const std::vector<Event> second = run_alone(engine, request);
    EXPECT_EQ(second.front().cached_tokens, 288);
    EXPECT_EQ(scored_answer(second), answer_cold(engine, request));
  }
  EXPECT_GT(accepted, 0);
}

}  // namespace
}  // namespace kbit
