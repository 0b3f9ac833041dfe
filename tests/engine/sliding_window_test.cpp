// Freeing the KV blocks behind a sliding window changes no result, on any back end.
#include <algorithm>
#include <numeric>

#include "backend/gpu.h"
#include "engine/tiny_engine.h"
#include "support/support.h"

namespace kbit {
namespace {

/// Every layer of Mistral has the window, and every other one of Gemma 2.
std::string windowed_config(const char* family) {
  return fmt::format(R"({{"model_type": "{}", "architectures": null, "head_dim": 32,
      "hidden_size": 64, "intermediate_size": 64, "sliding_window": 40}})",
                     family);
}

/// With these limits a window's pool is as small as it can be, so each block is used many times.
constexpr test::TinyLimits kTightWindow{
    .kv_blocks = 20, .batch_tokens = 23, .batch_sequences = 4, .window_blocks = 4};

/// Block table entries behind the window point far outside the cache, so reading one would crash.
void expect_freed_blocks_unread(Backend& backend, CacheFormat format) {
  constexpr int kBlocks = 8;
  const AttentionShape shape{.heads = 2, .kv_heads = 1, .head_dim = 32};
  const auto outputs = [&](int window, bool frees) {
    const auto cache = backend.make_kv_cache(shape, format.dtype(), kBlocks);
    std::vector<std::int32_t> table(kBlocks);
    std::iota(table.begin(), table.end(), 0);
    Random random(0);
    std::vector<float> all;
    int start = 0;
    for (const int tokens : {63, 1, 1, 30, 1, 33, 2, 61, 1}) {
      if (frees) std::fill_n(table.begin(), std::max(0, start + 1 - window) / 32, 1 << 28);
      std::vector<std::int32_t> positions(tokens);
      std::iota(positions.begin(), positions.end(), std::exchange(start, start + tokens));
      std::vector<float> qkv(tokens * shape.qkv_width());
      for (float& value : qkv) value = random.normal();
      const BatchLayout layout{backend.upload(positions),
                               backend.upload(std::vector{0, tokens, 0}).reshaped(1, 3),
                               backend.upload(table)};
      const auto y = backend.download<float>(backend.attention(
          backend.upload(qkv, tokens), *cache, layout, {.scale = 0.2F, .window = window}));
      all.insert(all.end(), y.begin(), y.end());
    }
    return all;
  };
  for (const int window : {1, 33, 64})
    EXPECT_TRUE(outputs(window, true) == outputs(window, false)) << "window " << window;
}

std::vector<float> prompt_logits(const test::TinySetup& setup, int tokens) {
  test::TinyEngine engine(setup);
  std::vector<float> logits;
  engine->submit(engine.scoring(test::random_prompt(tokens, 0), logits));
  engine.drain();
  EXPECT_EQ(logits.size(), tokens * 100);
  return logits;
}

TEST(SlidingWindow, AttentionReadsNoFreedBlock) {
  std::vector<std::unique_ptr<Backend>> backends;
  backends.push_back(open_device("reference", 1));
  for (const std::string& isa : cpu::available_isas())
    backends.push_back(std::make_unique<cpu::CpuBackend>(isa, 2));
  for (const auto& backend : backends) {
    for (const CacheFormat format :
         {CacheFormat(Compute::fast), {Compute::float32}, {Compute::fast, true}})
      expect_freed_blocks_unread(*backend, format);
  }
}

TEST(SlidingWindow, LogitsAreThoseOfOnePassThatFreesNothing) {
  for (const char* device : {"", "reference"}) {
    for (const char* family : {"mistral", "gemma2"}) {
      test::TinySetup setup{.changes = windowed_config(family), .device = device};
      const std::vector<float> expected = prompt_logits(setup, 300);
      setup.limits = kTightWindow;
      EXPECT_TRUE(prompt_logits(setup, 300) == expected) << family << " " << device;
    }
  }
}

TEST(SlidingWindow, AnswersSurvivePreemptionDraftsAndThePrefixCache) {
  // Log-probabilities show every bit.
  for (const bool speculative : {false, true}) {
    const auto request = [&](int i) {
      Request own{.prompt = test::random_prompt(100, 0), .max_tokens = 120};
      own.prompt.resize(100 + 5 * i, 3);
      own.logprobs = 0;
      return own;
    };
    const auto results = [](const std::vector<Event>& events) {
      std::vector<std::pair<TokenId, float>> all;
      all.reserve(events.size());
      for (const Event& event : events)
        all.emplace_back(event.token, event.logprobs ? event.logprobs->logprob : 0);
      return all;
    };
    std::int64_t accepted = 0;
    for (const char* family : {"mistral", "gemma2"}) {
      test::TinySetup setup{.changes = windowed_config(family)};
      test::TinyEngine roomy(setup);
      setup.limits = kTightWindow;
      setup.limits.window_blocks = 7;
      setup.speculative = speculative;
      test::TinyEngine crowded(setup);
      for (int i = 0; i < 3; ++i) {
        crowded->submit(request(i));
        Request cold = request(i);
        cold.use_prefix_cache = false;
        roomy->submit(cold);
      }
      const auto expected = roomy.drain();
      int cached = 0;
      for (const auto& [id, events] : crowded.drain()) {
        EXPECT_EQ(results(events), results(expected.at(id))) << family;
        cached += events[0].cached_tokens;
      }
      EXPECT_GT(cached, 0);
      EXPECT_GT(crowded->scheduler().preemptions(), 0);
      accepted += crowded->accepted_tokens();
    }
    EXPECT_EQ(accepted > 0, speculative);
  }
}

using GpuSlidingWindow = test::OnGpu;

TEST_F(GpuSlidingWindow, AttentionReadsNoFreedBlock) {
  cuda::CudaBackend backend(0, 1);
  for (const Compute compute : {Compute::fast, Compute::float32})
    expect_freed_blocks_unread(backend, compute);
}

TEST_F(GpuSlidingWindow, ReusingBlocksChangesNoLogit) {
  test::TinySetup setup{
      .limits = kTightWindow, .changes = windowed_config("gemma2"), .device = "cuda"};
  const std::vector<float> reused = prompt_logits(setup, 170);
  setup.limits.window_blocks = 20;
  EXPECT_TRUE(prompt_logits(setup, 170) == reused);
  setup.device = "reference";
  const std::vector<float> expected = prompt_logits(setup, 170);
  const auto [low, high] = std::ranges::minmax(expected);
  EXPECT_THAT(reused, testing::Pointwise(testing::FloatNear(0.01F * (high - low)), expected));
}

}  // namespace
}  // namespace kbit
