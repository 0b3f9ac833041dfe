// Models that are split between a GPU and the host, against the CPU.
#include "model/loading/placement.h"

#include <cmath>
#include <string>
#include <tuple>
#include <vector>

#include "backend/conformance/checks.h"
#include "backend/gpu.h"
#include "engine/tiny_engine.h"
#include "model/adapter/peft_adapter.h"
#include "runtime/micro_batch_runner.h"

namespace kbit {
namespace {

using GpuPlacement = test::OnGpu;

constexpr std::int64_t kStreamedRows = cuda::OffloadBackend::kMinStreamedRows;

/// The L2 norm of the difference, relative to that of `expected`.
double placement_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  if (actual.size() != expected.size()) return HUGE_VAL;
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::isnan(difference) ? HUGE_VAL : std::sqrt(difference / size);
}

/// A gated group's results for a few rows and for many, and its input gradient.
std::vector<std::vector<float>> offloaded_matmuls(Backend& backend, const MatrixFormat& format) {
  using conformance::random_tensor;
  Random random(1);
  std::vector<Weights> group;
  for (int i = 0; i < 2; ++i) {
    const auto values = conformance::random_normal(random, format.rows * format.cols, 0.1F);
    group.push_back({conformance::make_matrix(backend, format, values),
                     random_tensor(backend, random, 1, format.rows)});
  }
  const Norm norm{random_tensor(backend, random, 1, format.cols), 1e-5F};
  std::vector<std::vector<float>> results;
  for (const std::int64_t rows : {std::int64_t{3}, kStreamedRows}) {
    const Tensor x = random_tensor(backend, random, rows, format.cols);
    results.push_back(backend.download<float>(backend.linear(
        x, group,
        {&norm, Activation::silu, true, 0, random_tensor(backend, random, rows, format.rows)})));
  }
  const Tensor dx = random_tensor(backend, random, 2, format.cols);
  backend.linear_backward(random_tensor(backend, random, 2, 2 * format.rows), group, dx, Into::add);
  results.push_back(backend.download<float>(dx));
  results.push_back(backend.download<float>(backend.squared_row_norms(*group[0].matrix)));
  return results;
}

TEST_F(GpuPlacement, MultipliesByEveryLayoutOfTheHost) {
  cuda::OffloadBackend gpu(0, 1);
  const std::unique_ptr<Backend> reference = open_device("reference", 1);
  const auto check = [&](const std::string& name, MatrixFormat format, double limit) {
    const auto expected = offloaded_matmuls(*reference, format);
    format.is_offloaded = true;
    const auto actual = offloaded_matmuls(gpu, format);
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_LT(placement_error(actual[i], expected[i]), limit) << name << ", result " << i;
  };
  for (const auto& [name, scheme] : conformance::checkpoint_schemes())
    check(name, {.rows = 40, .cols = 512, .scheme = scheme, .compute = Compute::fast}, 0.03);
  // These shapes end inside a panel and inside a block.
  for (const Compute compute : {Compute::fast, Compute::float32}) {
    const double limit = compute == Compute::fast ? 0.03 : 1e-5;
    check("NF4", {.rows = 40, .cols = 128, .scheme = conformance::kNf4, .compute = compute}, limit);
    check("FP4", {.rows = 9, .cols = 96, .scheme = {Codes::fp4, 4, 32}, .compute = compute}, limit);
    check("int8", {.rows = 9, .cols = 72, .scheme = conformance::kLlmInt8, .compute = compute},
          0.03);
    for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16})
      check("dense", {.rows = 9, .cols = 70, .dtype = dtype, .compute = compute}, limit);
  }
}

/// The results of a grouped matmul with biases, and its gradients with LoRA on some experts.
std::vector<std::vector<float>> offloaded_experts(Backend& backend, bool is_offloaded) {
  using conformance::random_tensor;
  constexpr int kExperts = 4;
  const MatrixFormat format{
      .rows = 32, .cols = 4096, .scheme = conformance::kNf4, .is_offloaded = is_offloaded};
  Random random(2);
  std::vector<std::vector<Weights>> groups;
  std::vector<ExpertLora> loras(kExperts);
  std::vector<Tensor> gradients;
  for (int expert = 0; expert < kExperts; ++expert) {
    const auto values = conformance::random_normal(random, format.rows * format.cols);
    groups.push_back({{conformance::make_matrix(backend, format, values),
                       random_tensor(backend, random, 1, format.rows)}});
    if (expert == 0) continue;
    const auto a = [&] { return random_tensor(backend, random, 2, format.cols); };
    const auto b = [&] { return random_tensor(backend, random, format.rows, 2); };
    loras[expert] = {.a = a(), .b = b(), .a_gradient = a(), .b_gradient = b()};
    gradients.insert(gradients.end(), {loras[expert].a_gradient, loras[expert].b_gradient});
  }
  std::vector<std::vector<float>> results;
  for (const std::int64_t tokens : {std::int64_t{2}, kStreamedRows * kExperts / 2}) {
    // No token chooses expert 1.
    std::vector<std::int32_t> chosen(2 * tokens);
    for (std::int32_t& expert : chosen) expert = static_cast<int>(2 + random.below(3)) % kExperts;
    const Tensor choices = backend.upload(chosen).reshaped(tokens, 2);
    const Tensor x = random_tensor(backend, random, tokens, format.cols);
    const Tensor y = backend.grouped_linear(x, choices, groups, {});
    results.push_back(backend.download<float>(y));
    const GroupedLora update{loras};
    results.push_back(backend.download<float>(
        backend.grouped_linear_backward(y, choices, groups, {&update, 1}, x, tokens)));
  }
  results.push_back(conformance::joined(gradients));
  return results;
}

TEST_F(GpuPlacement, StreamsExpertsInChunks) {
  // An emulated card of this size takes two of these experts at a time.
  const test::ScopedVariable memory("KBIT_EMULATED_MEMORY", "40");
  const auto expected = offloaded_experts(*open_device("reference", 1), false);
  for (const bool may_pin : {true, false}) {
    const test::ScopedVariable pinning("KBIT_EMULATED_NO_PINNING",
                                       may_pin ? std::nullopt : std::optional<std::string>("1"));
    cuda::OffloadBackend gpu(0, 1, cuda::Pooling::off);
    const auto actual = offloaded_experts(gpu, true);
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_LT(placement_error(actual[i], expected[i]), 1e-5) << "result " << i;
  }
}

/// Dense, hybrid and MoE models, with a layer on the host, and with only the experts there.
std::vector<std::pair<std::string, Placement>> split_models() {
  return {{"llama", {1, 0}}, {"qwen3_5", {2, 0}}, {"qwen3_moe", {0, 2}}};
}

/// The emulated device is slow, so it gets models of half the usual width.
std::string small_variant(const std::string& name) {
  Json changes = Json::parse(test::tiny_variants().at(name));
  if (test::has_real_gpu()) return changes.dump();
  changes.merge_patch({{"hidden_size", 64}, {"intermediate_size", 64}});
  changes.merge_patch({{"num_attention_heads", 2}, {"num_key_value_heads", 1}});
  if (name == "qwen3_5")
    changes.merge_patch({{"linear_num_key_heads", 2}, {"linear_num_value_heads", 4}});
  return changes.dump();
}

/// With two of four experts for each token, so many tokens stream them.
constexpr int kStreamedTokens = 2 * kStreamedRows;

TEST_F(GpuPlacement, GivesTheLogitsOfTheCpu) {
  for (const auto& [name, placement] : split_models()) {
    // The last chunk is a few tokens, which the CPU multiplies.
    test::TinySetup setup{.compute = "float32",
                          .limits = {.batch_tokens = kStreamedTokens, .batch_sequences = 1},
                          .changes = small_variant(name)};
    const auto logits_of = [&setup] {
      test::TinyEngine engine(setup);
      std::vector<float> logits;
      engine->submit(engine.scoring(test::random_prompt(kStreamedTokens + 3, 1), logits));
      engine.drain();
      return logits;
    };
    const std::vector<float> expected = logits_of();
    setup.device = "cuda";
    setup.placement = placement;
    EXPECT_LT(placement_error(logits_of(), expected), 1e-5) << name;
    setup.compute = "auto";
    // Rounding may send a token to another expert.
    EXPECT_LT(placement_error(logits_of(), expected), name.ends_with("moe") ? 0.1 : 0.03) << name;
  }
}

/// All gradients of a LoRA adapter. The first layer is checkpointed, with its input on the host.
std::vector<float> placed_gradients(Backend& backend, const std::string& name,
                                    const std::string& compute, const Placement& placement) {
  LoadOptions options;
  options.compute_dtype = compute;
  options.load_format = "dummy";
  LoadPlan plan =
      make_plan(test::tiny_architecture(small_variant(name)), nullptr, QuantPolicy(options));
  place(plan, placement);
  Decoder decoder(plan.spec, load_parameters(plan, backend), std::make_shared<SingleRank>());
  const PeftAdapter adapter(AdapterPlan::fresh(plan, {.r = 2}), plan, backend, true, 0);
  Random random(3);
  std::vector<Tensor> gradients;
  for (const NamedParameter& parameter : adapter.parameters()) {
    const Tensor& data = parameter.value.data;
    backend.write(data,
                  conformance::random_normal(random, data.rows() * data.cols(), 0.02F).data());
    gradients.push_back(*parameter.value.gradient);
  }
  decoder.prepare(adapter.modules());
  train::Example row;
  row.ids = test::random_prompt(kStreamedTokens + 1, 4);
  row.trained.assign(row.ids.size(), true);
  row.trained[0] = false;
  train::MicroBatchRunner runner(backend, decoder, plan.compute,
                                 {kStreamedTokens + 1, 1, 1, placement.is_split()});
  const train::ReplicaWork work{{{&row}}, 0};
  runner.forward(
      {&work, 1},
      {.pass = train::Pass::training, .adapter = adapter.modules().get(), .constant_gradient = -1});
  return conformance::joined(gradients);
}

TEST_F(GpuPlacement, GivesTheGradientsOfTheCpu) {
  const std::unique_ptr<Backend> host = open_device("cpu", 1);
  cuda::OffloadBackend gpu(0, 1);
  for (const auto& [name, placement] : split_models()) {
    const std::vector<float> expected = placed_gradients(*host, name, "float32", {});
    EXPECT_LT(placement_error(placed_gradients(gpu, name, "float32", placement), expected), 1e-4)
        << name;
    if (name.ends_with("moe")) continue;
    EXPECT_LT(placement_error(placed_gradients(gpu, name, "auto", placement), expected), 0.05)
        << name;
  }
}

TEST_F(GpuPlacement, ReplaysTheGraphsBetweenTheCpusMatmuls) {
  // The embedding ends a graph, and so does each matmul on the host: four in a dense layer, and two
  // for a layer's experts.
  const std::vector<std::tuple<std::string, Placement, int>> cases{{"llama", {1, 0}, 6},
                                                                   {"qwen3_moe", {0, 2}, 6}};
  for (const auto& [name, placement, graphs] : cases) {
    test::TinyEngine engine(
        {.changes = small_variant(name), .device = "cuda", .placement = placement});
    const cuda::Stream& stream = static_cast<cuda::CudaBackend&>(engine.backend()).stream();
    engine->submit({.prompt = test::random_prompt(28, 1), .max_tokens = 10});
    // The first step is the prompt's, and the pools may still grow in the second.
    for (int step = 0; step < 3; ++step) engine->step();
    const std::int64_t before = stream.graph_launches();
    engine.drain();
    EXPECT_EQ(stream.graph_launches() - before, 7 * graphs) << name;
  }
}

TEST_F(GpuPlacement, DecodesTheTokensOfTheCpu) {
  const auto tokens_of = [](const test::TinySetup& setup) {
    test::TinyEngine engine(setup);
    for (int i = 0; i < 2; ++i)
      engine->submit({.prompt = test::random_prompt(3 + i, i), .max_tokens = 6});
    std::vector<TokenId> tokens;
    for (const auto& [request, events] : engine.drain()) {
      for (const Event& event : events) tokens.push_back(event.token);
    }
    return tokens;
  };
  for (const auto& [name, placement] : split_models()) {
    test::TinySetup setup{.compute = "float32", .changes = small_variant(name)};
    const std::vector<TokenId> expected = tokens_of(setup);
    setup.device = "cuda";
    setup.placement = placement;
    EXPECT_EQ(tokens_of(setup), expected) << name;
  }
}

}  // namespace
}  // namespace kbit
