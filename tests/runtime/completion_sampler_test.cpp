#include "runtime/completion_sampler.h"

#include "engine/tiny_engine.h"
#include "support/support.h"

namespace kbit {
namespace {

constexpr float kSamplerTemperature = 0.7F;

struct SamplerRun {
  std::vector<SampledCompletion> completions;
  std::int64_t cached_tokens = 0;
};

/// Samples four completions of up to 12 tokens for each of three prompts of 90.
SamplerRun run_sampler(test::TinyEngine& model, int kv_blocks, int sequences) {
  const size_t groups = StateGroups(model.decoder().spec().states()).size();
  std::vector<SamplerPrompt> prompts;
  prompts.reserve(3);
  for (std::uint64_t i = 0; i < 3; ++i)
    prompts.push_back({test::random_prompt(90, i), {1, 2, 3, 4}});
  CompletionSampler sampler(
      model.backend(), model.decoder(), std::make_shared<Adapter>(),
      {.compute = Compute::float32,
       .limits = {102, {std::vector<int>(groups, kv_blocks), sequences + 4}, {256, sequences}},
       .sampling = {.temperature = kSamplerTemperature, .top_k = 20},
       .max_tokens = 12,
       .end_ids = {0, 10, 20, 30, 40, 50, 60, 70}},
      prompts);
  EXPECT_EQ(sampler.advance(1000), 12);
  return {std::move(sampler.completions()), sampler.cached_tokens()};
}

class CompletionSamplerTest : public testing::TestWithParam<std::string> {
 protected:
  test::TinyEngine model{{.compute = "float32", .changes = test::tiny_variants().at(GetParam())}};
};

INSTANTIATE_TEST_SUITE_P(, CompletionSamplerTest, testing::Values("llama", "gemma2", "qwen3_5"),
                         [](const auto& test) { return test.param; });

TEST_P(CompletionSamplerTest, PrefillsTheFullBlocksOfEachPromptOnce) {
  EXPECT_EQ(run_sampler(model, 64, 12).cached_tokens, 3 * 3 * 64);
  EXPECT_EQ(run_sampler(model, 64, 4).cached_tokens, 3 * 3 * 64);
}

TEST_P(CompletionSamplerTest, GivesTheSameBitsInACacheForOneSequence) {
  const SamplerRun roomy = run_sampler(model, 64, 12);
  const SamplerRun tight = run_sampler(model, 4, 5);
  for (size_t i = 0; i < roomy.completions.size(); ++i) {
    EXPECT_EQ(tight.completions[i].ids, roomy.completions[i].ids);
    EXPECT_EQ(tight.completions[i].logprobs, roomy.completions[i].logprobs);
  }
}

TEST_P(CompletionSamplerTest, ReportsTemperedLogprobsOverTheWholeVocabulary) {
  const SampledCompletion completion = run_sampler(model, 64, 12).completions.at(5);
  std::vector<TokenId> ids = test::random_prompt(90, 1);
  ids.insert(ids.end(), completion.ids.begin(), completion.ids.end());
  std::vector<float> logits;
  model->submit(model.scoring(ids, logits));
  model.drain();
  for (float& logit : logits) logit /= kSamplerTemperature;
  for (size_t i = 0; i < completion.ids.size(); ++i) {
    const std::span<const float> row = std::span(logits).subspan((89 + i) * 100, 100);
    EXPECT_NEAR(completion.logprobs[i], logprobs_of(row, completion.ids[i], 0).logprob, 1e-4);
  }
}

}  // namespace
}  // namespace kbit
