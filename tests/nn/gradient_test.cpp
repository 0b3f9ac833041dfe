// The tape's gradients against finite differences, through whole decoders.
#include <cmath>
#include <functional>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/devices.h"
#include "backend/gpu.h"
#include "backend/ops/host_math.h"
#include "base/random.h"
#include "model/loading/loader.h"
#include "nn/decoder.h"
#include "support/support.h"
#include "support/tiny_model.h"

namespace kbit {
namespace {

enum class Kind { lora, dora, whole_modules };

struct Trial {
  std::string changes = "{}";
  Kind kind = Kind::lora;
  std::string device = "cpu";
  std::string compute = "float32";
  int threads = 2;
};

LoadPlan plan_for(const Trial& setup) {
  LoadOptions options;
  options.compute_dtype = setup.compute;
  options.load_format = "dummy";
  return make_plan(test::tiny_architecture(setup.changes), nullptr, QuantPolicy(options));
}

/// A tiny model with an adapter on every module that can take one of that kind.
class TrainerContext {
 public:
  explicit TrainerContext(const Trial& setup)
      : plan_(plan_for(setup)),
        backend_(setup.device == "cuda" ? std::make_unique<cuda::CudaBackend>(0, 1)
                                        : open_device(setup.device, setup.threads)),
        decoder_(plan_.spec, load_parameters(plan_, *backend_), std::make_shared<SingleRank>()),
        cache_(DecoderCache::for_whole_sequences(*backend_, plan_.spec, plan_.compute, 2)) {
    for (const ModulePlan& module : plan_.modules) adapt(module, setup.kind);
    decoder_.prepare(adapter_);
  }

  double loss(Tape& tape, int checkpointed_layers = 0) {
    const std::vector<TokenId> ids{5, 17, 3, 99, 42, 5, 8, 61, 23, 77, 12, 30, 54, 2};
    BatchBuilder builder(*backend_, 32, 2, 1);
    builder.add_whole(ids, 14, 3);
    builder.add_whole(std::span(ids).subspan(4), 3, 1);
    Batch batch = builder.build();
    const AdapterSegment tokens{adapter_.get(), 0, batch.ids.rows()};
    const AdapterSegment outputs{adapter_.get(), 0, batch.outputs.rows()};
    batch.adapters = {&tokens, 1};
    batch.output_adapters = {&outputs, 1};
    const Training training{tape, 7, checkpointed_layers};
    const Value hidden = decoder_.forward(batch, cache_, training);
    // The weights differ, and arrive only after the forward pass, as in DPO.
    const std::vector<float> weights{-1, -0.5F, 0.75F, -1.25F};
    const Value logprobs = decoder_
                               .token_logprobs(hidden, backend_->upload(std::vector{1, 50, 9, 5}),
                                               adapter_.get(), training, {.temperature = 0.8F})
                               .values;
    const std::vector<float> values = backend_->download<float>(logprobs.data);
    GradientSlot(logprobs).add(backend_->upload(weights, 4));
    tape.backward();
    double sum = 0;
    for (size_t i = 0; i < values.size(); ++i) sum += weights[i] * values[i];
    return sum;
  }

  /// Those of all parameters, one after the other.
  std::vector<float> gradients(int checkpointed_layers = 0) {
    for (const auto& [name, value] : parameters) backend_->clear(*value.gradient);
    Tape tape(plan_.compute);
    loss(tape, checkpointed_layers);
    std::vector<float> all;
    for (const auto& [name, value] : parameters) {
      for (const float x : backend_->download<float>(*value.gradient)) all.push_back(x);
    }
    return all;
  }

  /// The length of a parameter's gradient, and the loss's slope in that direction. DoRA's lengths
  /// count as constants, so they are not refreshed.
  std::pair<double, double> slopes(const Value& value) {
    const std::vector<float> start = backend_->download<float>(value.data);
    const std::vector<float> gradient = backend_->download<float>(*value.gradient);
    const double length =
        std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0));
    const auto loss_at = [&](double distance) {
      std::vector<float> moved = start;
      for (size_t i = 0; i < moved.size(); ++i)
        moved[i] += static_cast<float>(distance * (length > 0 ? gradient[i] / length : 1));
      backend_->write(value.data, moved.data());
      Tape off;
      return loss(off);
    };
    // Where the loss is steep it also bends soon, so the step is shorter there.
    const double step = std::min(1e-3, 3e-3 / length);
    const double slope = (loss_at(step) - loss_at(-step)) / (2 * step);
    backend_->write(value.data, start.data());
    return {length, slope};
  }

  /// The last logits of one prompt for each entry of `uses_adapter`, from a single batch.
  std::vector<float> logits(const std::vector<bool>& uses_adapter) {
    const std::vector<TokenId> ids{5, 17, 3, 99, 42};
    BatchBuilder builder(*backend_, 32, 2, 1);
    std::vector<AdapterSegment> tokens;
    std::vector<AdapterSegment> outputs;
    for (const bool is_adapted : uses_adapter) {
      builder.add_whole(ids, 5, 1);
      append_rows(tokens, is_adapted ? adapter_.get() : nullptr, 5);
      append_rows(outputs, is_adapted ? adapter_.get() : nullptr, 1);
    }
    Batch batch = builder.build();
    batch.adapters = tokens;
    batch.output_adapters = outputs;
    return backend_->download<float>(decoder_.logits(decoder_.forward(batch, cache_), outputs));
  }

  std::vector<std::pair<std::string, Value>> parameters;

 private:
  void adapt(const ModulePlan& module, Kind kind) {
    const auto parameter = [&](std::string_view part, std::int64_t rows, std::int64_t cols,
                               float mean = 0) {
      std::vector<float> values(rows * cols);
      // Larger weights would make a capped score nearly a step function.
      const float spread = part == ".weight" && !module.spec.is_router ? 0.02F : 0.1F;
      for (float& value : values) value = mean + spread * random_.normal();
      const Value value{backend_->upload(values, rows),
                        std::make_shared<Tensor>(backend_->upload(values, rows))};
      return parameters.emplace_back(module.name + std::string(part), value).second;
    };
    const ModuleSpec& spec = module.spec;
    const bool is_norm = spec.kind == ModuleKind::norm;
    if (is_norm ? kind != Kind::whole_modules : !spec.is_matrix()) return;
    ModuleAdapter& own = (*adapter_)[spec.id];
    own.parts = static_cast<int>(module.parts.size());
    if (kind == Kind::whole_modules) {
      own.weight = parameter(".weight", spec.rows, spec.cols, is_norm ? 1 : 0);
      if (spec.has_bias) own.bias = parameter(".bias", 1, spec.biases());
      return;
    }
    const bool is_table = spec.kind == ModuleKind::embedding;
    const std::int64_t outputs = is_table ? spec.cols : spec.rows;
    own.lora = Lora{.a = parameter(".a", 3, is_table ? spec.rows : spec.cols),
                    .b = parameter(".b", outputs, 3),
                    .scale = 2,
                    .dropout = spec.id.layer == 0 ? 0.25F : 0};
    if (kind == Kind::dora) own.lora->magnitude = parameter(".magnitude", 1, outputs, 1);
  }

  LoadPlan plan_;
  std::unique_ptr<Backend> backend_;
  Decoder decoder_;
  DecoderCache cache_;
  std::shared_ptr<Adapter> adapter_ = std::make_shared<Adapter>();
  Random random_{3};
};

void expect_finite_differences(const Trial& setup) {
  TrainerContext trainee(setup);
  trainee.gradients();
  double longest = 0;
  for (const auto& [name, value] : trainee.parameters) {
    const auto [length, slope] = trainee.slopes(value);
    // The losses are float32, which alone leaves about 1e-3.
    EXPECT_NEAR(length, slope, 3e-3 + 3e-3 * length) << name << " in " << setup.changes;
    longest = std::max(longest, length);
  }
  EXPECT_GT(longest, 1);
}

TEST(Gradients, OfLoraMatchFiniteDifferences) {
  for (const auto& [name, changes] : test::tiny_variants()) expect_finite_differences({changes});
}

TEST(Gradients, OfDoraMatchFiniteDifferences) {
  for (const char* name : {"llama", "gpt2", "mixtral", "qwen3_5"})
    expect_finite_differences({test::tiny_variants().at(name), Kind::dora});
}

TEST(Gradients, OfWholeModulesMatchFiniteDifferences) {
  for (const char* name : {"gemma2", "gemma4", "gpt2", "granitemoehybrid", "qwen3_5", "qwen3_moe"})
    expect_finite_differences({test::tiny_variants().at(name), Kind::whole_modules});
}

TEST(Adapters, ApplyOnlyToTheRowsThatNameThem) {
  for (const Kind kind : {Kind::lora, Kind::dora, Kind::whole_modules}) {
    for (const char* name : {"llama", "gemma4", "gpt2", "qwen3_5", "qwen3_moe"}) {
      TrainerContext trainee({test::tiny_variants().at(name), kind});
      std::vector<float> separate = trainee.logits({true});
      const std::vector<float> base = trainee.logits({false});
      EXPECT_TRUE(separate != base) << name;
      separate.insert(separate.end(), base.begin(), base.end());
      EXPECT_TRUE(trainee.logits({true, false}) == separate) << name;
    }
  }
}

double cosine(const std::vector<float>& a, const std::vector<float>& b) {
  const auto dot = [](const auto& x, const auto& y) {
    // Products in float32 would have errors as large as the differences that the tests look for.
    return std::inner_product(x.begin(), x.end(), y.begin(), 0.0, std::plus<double>(),
                              std::multiplies<double>());
  };
  return dot(a, b) / std::sqrt(dot(a, a) * dot(b, b));
}

TEST(Gradients, AreTheSameOnEveryPath) {
  for (const auto& [name, changes] : test::tiny_variants()) {
    const std::vector<float> exact = TrainerContext({changes}).gradients();
    EXPECT_NEAR(
        cosine(exact, TrainerContext({.changes = changes, .device = "reference"}).gradients()), 1,
        1e-8)
        << name;
    TrainerContext fast({.changes = changes, .compute = "auto"});
    const std::vector<float> rounded = fast.gradients();
    EXPECT_GT(cosine(exact, rounded), 0.99) << name;
    for (const int layers : {2, 3, 100})
      EXPECT_TRUE(fast.gradients(layers) == rounded) << name << ", recomputed up to " << layers;
    EXPECT_TRUE(TrainerContext({.changes = changes, .compute = "auto", .threads = 3}).gradients() ==
                rounded)
        << name;
  }
}

TEST(Gradients, OfAFrozenHeadAreMadeWithoutWholeRowsOfLogits) {
  static const cpu::Kernels kPlain = cpu::kernels_for(cpu::available_isas().front());
  static std::int64_t widest = 0;
  cpu::Kernels watched = kPlain;
  watched.exponentiate = [](float* x, std::int64_t count, float top) {
    widest = std::max(widest, count);
    return kPlain.exponentiate(x, count, top);
  };
  const auto widest_softmax = [&](const std::string& compute) {
    cpu::CpuBackend backend("watched", watched, 1);
    const LoadPlan plan = plan_for({.changes = R"({"vocab_size": 1000})", .compute = compute});
    const Decoder decoder(plan.spec, load_parameters(plan, backend),
                          std::make_shared<SingleRank>());
    Tape tape(plan.compute);
    const Value hidden{backend.upload(std::vector<float>(plan.spec.hidden_size, 1), 1),
                       std::make_shared<Tensor>()};
    widest = 0;
    decoder.token_logprobs(hidden, backend.upload(std::vector{7}), nullptr, {tape}, {});
    return widest;
  };
  EXPECT_EQ(widest_softmax("auto"), cpu::kKBlock);
  EXPECT_EQ(widest_softmax("float32"), 1000);
}

TEST(TargetLogprobs, OfAFrozenHeadFollowItsLogitsAtAnyTemperature) {
  constexpr int kRows = 3;
  constexpr int kVocabulary = 700;
  constexpr float kTemperature = 0.7F;
  const std::vector<TokenId> targets{5, 699, 300};
  const std::vector<float> weights{0.5F, 0, -2};
  const auto gradient_under = [&](const std::string& compute) {
    const std::unique_ptr<Backend> backend = open_device("cpu", 1);
    const LoadPlan plan = plan_for({.changes = R"({"vocab_size": 700})", .compute = compute});
    const Decoder decoder(plan.spec, load_parameters(plan, *backend),
                          std::make_shared<SingleRank>());
    Random random(2);
    std::vector<float> x(kRows * plan.spec.hidden_size);
    for (float& value : x) value = 5 * random.normal();
    const Value hidden{backend->upload(x, kRows), std::make_shared<Tensor>()};
    const auto run = [&](Tape& tape) {
      return decoder.token_logprobs(hidden, backend->upload(targets), nullptr, {tape},
                                    {.temperature = kTemperature, .has_statistics = true});
    };
    Tape tape(plan.compute);
    Tape paused = tape.paused();
    const TargetLogprobs result = run(tape);
    const std::vector<float> scores = backend->download<float>(result.scores);
    EXPECT_EQ(backend->download<float>(run(paused).scores), scores);

    const std::vector<float> logits = backend->download<float>(decoder.logits(hidden.data));
    for (int row = 0; row < kRows; ++row) {
      std::vector<double> z(&logits[row * kVocabulary], &logits[row * kVocabulary] + kVocabulary);
      for (double& value : z) value /= kTemperature;
      const std::vector<double> p = host_math::softmax(z);
      double entropy = 0;
      for (const double probability : p) entropy -= probability * std::log(probability);
      EXPECT_NEAR(backend->download<float>(result.values.data)[row], std::log(p[targets[row]]),
                  1e-3);
      EXPECT_NEAR(scores[4 * row + 2], entropy, 1e-3);
      EXPECT_NEAR(scores[4 * row + 3], std::reduce(z.begin(), z.end()) / kVocabulary, 1e-4);
      EXPECT_LT(entropy, std::log(kVocabulary) - 0.1);
    }
    GradientSlot(result.values).add(backend->upload(weights, kRows));
    tape.backward();
    return backend->download<float>(*hidden.gradient);
  };
  // The float32 head is unfused, and the finite differences check that path's temperature.
  const std::vector<float> exact = gradient_under("float32");
  const std::vector<float> fused = gradient_under("auto");
  double error = 0;
  for (size_t i = 0; i < exact.size(); ++i) error += std::pow(fused[i] - exact[i], 2);
  EXPECT_LT(error, 1e-3 * std::inner_product(exact.begin(), exact.end(), exact.begin(), 0.0));
}

using GpuGradients = test::OnGpu;

TEST_F(GpuGradients, AreThoseOfTheReference) {
  const auto compare = [](const std::string& name, Kind kind) {
    const std::string& changes = test::tiny_variants().at(name);
    const std::vector<float> exact = TrainerContext({changes, kind, "reference"}).gradients();
    EXPECT_NEAR(cosine(exact, TrainerContext({changes, kind, "cuda"}).gradients()), 1, 1e-8)
        << name;
    EXPECT_GT(cosine(exact, TrainerContext({changes, kind, "cuda", "auto"}).gradients(1)), 0.995)
        << name;
  };
  for (const auto& [name, changes] : test::tiny_variants()) compare(name, Kind::lora);
  compare("llama", Kind::dora);
  compare("gpt2", Kind::whole_modules);
}

}  // namespace
}  // namespace kbit
