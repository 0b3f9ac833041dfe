// Whole models on a GPU, against the reference.
#include <cmath>
#include <map>
#include <string>

#include "backend/gpu.h"
#include "engine/tiny_engine.h"

namespace kbit {
namespace {

using GpuEngine = test::OnGpu;

/// As a fraction of the logits' range.
double logit_error(test::TinySetup setup, int tokens) {
  const auto logits_on = [&](const char* device) {
    setup.device = device;
    test::TinyEngine engine(setup);
    std::vector<float> logits;
    engine->submit(engine.scoring(test::random_prompt(tokens, 1), logits));
    engine.drain();
    return logits;
  };
  const std::vector<float> actual = logits_on("cuda");
  setup.compute = "float32";
  const std::vector<float> expected = logits_on("reference");
  double worst = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double error = std::fabs(actual.at(i) - expected[i]);
    if (!(error <= worst)) worst = std::isnan(error) ? HUGE_VAL : error;
  }
  const auto [least, most] = std::ranges::minmax(expected);
  return worst / (most - least);
}

TEST_F(GpuEngine, GivesTheReferencesLogitsInEveryFamily) {
  for (const auto& [name, changes] : test::tiny_variants()) {
    // The last chunk is a few tokens.
    const test::TinyLimits limits{.kv_blocks = 64, .batch_tokens = 37, .batch_sequences = 1};
    EXPECT_LT(logit_error({.compute = "float32", .limits = limits, .changes = changes}, 40), 1e-5)
        << name;
    // Rounding may send a token to another expert.
    const bool routes = changes.find("experts") != std::string::npos;
    EXPECT_LT(logit_error({.limits = limits, .changes = changes}, 40), routes ? 0.1 : 0.01) << name;
  }
}

TEST_F(GpuEngine, GivesTheReferencesLogitsInEveryFormat) {
  for (const char* quant : {"nf4", "fp4", "int8", "none"})
    EXPECT_LT(logit_error({.quant = quant}, 110), 0.01) << quant;
}

TEST_F(GpuEngine, ServesABatchAsTheReferenceDoesAndReplaysItsSteps) {
  const auto answers = [](test::TinyEngine& engine) {
    for (int i = 0; i < 5; ++i) {
      engine->submit({.prompt = test::random_prompt(3 + 7 * i, i),
                      .max_tokens = 8 + i,
                      .sampling = {.repetition_penalty = i == 2 ? 1.3F : 1,
                                   .temperature = i % 2 == 0 ? 0 : 0.8F,
                                   .top_p = 0.9F,
                                   .seed = 7}});
    }
    std::vector<TokenId> tokens;
    for (const auto& [request, events] : engine.drain()) {
      for (const Event& event : events) tokens.push_back(event.token);
    }
    return tokens;
  };
  const test::TinyLimits limits{.kv_blocks = 10, .batch_tokens = 16, .batch_sequences = 4};
  test::TinyEngine reference({.compute = "float32", .limits = limits, .device = "reference"});
  test::TinyEngine gpu({.compute = "float32", .limits = limits, .device = "cuda"});
  EXPECT_EQ(answers(gpu), answers(reference));
  EXPECT_GT(static_cast<cuda::CudaBackend&>(gpu.backend()).stream().graph_launches(), 0);
}

TEST_F(GpuEngine, TakesSevenLaunchesForALlamaLayerInDecode) {
  const auto launches_in_a_step = [](int layers) {
    test::TinyEngine engine(
        {.changes = R"({"num_hidden_layers": )" + std::to_string(layers) + "}", .device = "cuda"});
    const cuda::Stream& stream = static_cast<cuda::CudaBackend&>(engine.backend()).stream();
    engine->submit({.prompt = test::random_prompt(5, 1), .max_tokens = 4});
    engine->step();
    const std::int64_t before = stream.launches();
    engine->step();
    return stream.launches() - before;
  };
  EXPECT_THAT(launches_in_a_step(2) - launches_in_a_step(1),
              testing::AllOf(testing::Ge(5), testing::Le(7)));
}

TEST_F(GpuEngine, ReplaysOneGraphWhileASequenceCrossesKvBlocks) {
  // Gemma 4 looks up its per-layer embeddings on the host, between two graphs.
  const std::map<std::string, int> graphs_in_a_step{{"llama", 1},       {"mixtral", 1},
                                                    {"qwen3_5", 1},     {"granitemoehybrid", 1},
                                                    {"deepseek_v3", 1}, {"gemma4", 2}};
  for (const auto& [name, graphs] : graphs_in_a_step) {
    test::TinyEngine engine({.changes = test::tiny_variants().at(name), .device = "cuda"});
    engine->submit({.prompt = test::random_prompt(28, 1), .max_tokens = 10});
    engine.drain();
    // The first token is the prompt's, and the second shows the step for the first time.
    EXPECT_EQ(static_cast<cuda::CudaBackend&>(engine.backend()).stream().graph_launches(),
              8 * graphs)
        << name;
  }
}

}  // namespace
}  // namespace kbit
