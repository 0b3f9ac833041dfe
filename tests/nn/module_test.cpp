// Raw tensors, convolutions, fused projections and sharded norms, on one rank and on several.
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#include "backend/devices.h"
#include "base/random.h"
#include "dist/host_group.h"
#include "model/loading/loader.h"
#include "model/loading/module_reader.h"
#include "model/loading/sharding.h"
#include "nn/block.h"
#include "nn/blocks/attention.h"
#include "nn/blocks/mlp.h"
#include "support/support.h"
#include "support/thread_ranks.h"
#include "support/tiny_model.h"

namespace kbit {
namespace {

/// Declares one module of each kind, and is never built. It borrows names that have paths in Llama.
struct MixerSpec final : BlockSpecOf<MixerSpec> {
  static constexpr ModuleName kInput = AttentionSpec::kQuery;
  static constexpr ModuleName kGate = MlpSpec::kGate;
  static constexpr ModuleName kConv = AttentionSpec::kKey;
  static constexpr ModuleName kRates = AttentionSpec::kValue;
  static constexpr ModuleName kScalar = MlpSpec::kUp;
  static constexpr ModuleName kNorm = AttentionSpec::kQueryNorm;
  static constexpr ModuleName kOddNorm = MlpSpec::kNorm;
  static constexpr ModuleName kAbsentNorm = AttentionSpec::kNorm;
  /// Four heads, and one group of values that every rank holds.
  static constexpr Partition kHeads{.size = 48, .heads = 4, .groups = 4};
  static constexpr Partition kCommon{.size = 10, .heads = 1, .groups = 1};

  Partition normalized = kHeads;
  int norm_groups = 1;

  void list_modules(ModuleList& list) const override {
    list.fused_projection(kInput, {kHeads, kCommon, kHeads}, true);
    list.replicated(kGate, 1, list.decoder.hidden_size, false).is_sensitive = true;
    list.convolution(kConv, {kHeads, kCommon}, 3, true);
    list.sharded_raw(kRates, {.size = 4, .heads = 4, .groups = 4});
    list.raw(kScalar, 1).is_buffer = true;
    list.sharded_norm(kNorm, normalized, norm_groups);
    list.norm(kOddNorm, 6);
    list.norm(kAbsentNorm, 6);
  }
  StateSpec state() const override { return {}; }
  BlockCost cost(const DecoderSpec& /*decoder*/) const override { return {}; }
  void shard(int /*rank*/, int /*ranks*/) override {}
  std::unique_ptr<Block> build(const BuildContext& /*context*/) const override { return nullptr; }
  bool operator==(const MixerSpec& /*other*/) const { return true; }
};

/// Gives each module values that depend only on its name, however they are read.
class SeededReader final : public ModuleReader {
 public:
  using ModuleReader::ModuleReader;

  static std::vector<float> values(ModuleName name, std::int64_t count) {
    Random random(static_cast<int>(name));
    std::vector<float> result(count);
    for (float& value : result) value = random.normal();
    return result;
  }
  std::unique_ptr<WeightSource> stored_weight(const ModulePlan& module) override {
    return source(module.spec.id.name, module.spec.rows, module.spec.cols, weight_);
  }
  std::unique_ptr<WeightSource> bias(const ModulePlan& module) override {
    return source(module.spec.id.name, 1, module.spec.biases(), bias_);
  }

 private:
  static std::unique_ptr<WeightSource> source(ModuleName name, std::int64_t rows, std::int64_t cols,
                                              std::vector<float>& held) {
    held = values(name, rows * cols);
    return std::make_unique<MemorySource>(
        HostMatrix{reinterpret_cast<const std::byte*>(held.data()), DType::float32, rows, cols});
  }

  std::vector<float> weight_;
  std::vector<float> bias_;
};

/// The plan of a model whose only block is `mixer`. Its hidden size ends inside a 4-bit block.
LoadPlan mixer_plan(LoadOptions options = {}, const MixerSpec& mixer = {}) {
  Architecture architecture(Config(test::tiny_config(R"({"hidden_size": 96})"), "config.json"));
  architecture.spec.layers = {{{mixer}}};
  architecture.spec.norm.overrides = {{MixerSpec::kOddNorm, {.epsilon = 0.5F, .weight_offset = 1}},
                                      {MixerSpec::kAbsentNorm, {.absent = true}}};
  options.dtype = "float32";
  options.compute_dtype = "float32";
  return make_plan(architecture, nullptr, QuantPolicy(options));
}

/// One rank's shard of the mixer's modules.
struct LoadedMixer {
  LoadedMixer(LoadPlan whole, int rank, int ranks) : plan(std::move(whole)) {
    assign_rank(plan, rank, ranks);
    SeededReader reader(*backend);
    for (const ModulePlan& module : plan.modules) {
      if (module.spec.id.layer == 0) load_module(plan, module, reader, *backend, parameters);
    }
  }
  BuildContext context(Group& ranks) const { return {plan.spec, parameters, ranks, 0, 0}; }
  std::vector<float> read(const Tensor& tensor) const { return backend->download<float>(tensor); }

  std::unique_ptr<Backend> backend = open_device("cpu", 1);
  LoadPlan plan;
  Parameters parameters;
};

/// The given columns of each row of `values`.
std::vector<float> columns_of(const std::vector<float>& values, std::int64_t cols,
                              const std::vector<Range>& ranges) {
  std::vector<float> chosen;
  for (auto row = values.begin(); row != values.end(); row += cols) {
    for (const Range& range : ranges)
      chosen.insert(chosen.end(), row + range.first, row + range.end());
  }
  return chosen;
}

auto is_close_to(const std::vector<float>& expected) {
  return testing::Pointwise(testing::FloatNear(1e-4F), expected);
}

TEST(Modules, HaveTheirStoredShapesAndCountAsInTransformers) {
  const LoadPlan plan = mixer_plan();
  const ModulePlan& conv = plan.module_with({MixerSpec::kConv, 0});
  EXPECT_EQ(conv.weight_name(), conv.path + ".weight");
  EXPECT_THAT(conv.stored_shape(), testing::ElementsAre(58, 1, 3));
  const ModulePlan& rates = plan.module_with({MixerSpec::kRates, 0});
  EXPECT_EQ(rates.weight_name(), rates.path);
  EXPECT_THAT(rates.stored_shape(), testing::ElementsAre(4));
  constexpr int kOutsideLayers = (2 * 100 + 1) * 96;
  EXPECT_EQ(plan.parameters(), kOutsideLayers + 106 * 97 + 96 + 58 * 4 + 4 + 48 + 6);
}

TEST(Modules, ThatAreSensitiveAreQuantizedOnlyOnRequest) {
  const auto storage = [](const LoadOptions& options) {
    return mixer_plan(options).module_with({MixerSpec::kGate, 0}).storage;
  };
  LoadOptions options;
  EXPECT_FALSE(is_quantized(storage(options)));
  options.quantization_config = R"({"load_in_4bit": true, "bnb_4bit_quant_type": "nf4"})";
  EXPECT_EQ(storage(options), Storage::nf4);
  // An adapter records these options, and must get the same base from them.
  EXPECT_EQ(storage(QuantPolicy(options).weight_options(mixer_plan(options).quantization)),
            Storage::nf4);
}

TEST(Modules, TakeTheSettingsOfTheirOwnNorm) {
  const LoadedMixer mixer(mixer_plan(), 0, 1);
  SingleRank ranks;
  const Norm odd = mixer.context(ranks).norm(MixerSpec::kOddNorm).frozen();
  EXPECT_EQ(odd.epsilon, 0.5F);
  EXPECT_EQ(mixer.read(odd.weight)[0], 1 + SeededReader::values(MixerSpec::kOddNorm, 1)[0]);
  EXPECT_FALSE(mixer.context(ranks).norm(MixerSpec::kAbsentNorm));
}

TEST(Modules, GiveEachRankItsPartOfEverySection) {
  SingleRank alone;
  for (const char* quant : {"none", "nf4", "int8"}) {
    LoadOptions options;
    options.quant = quant;
    const auto project = [&](const LoadedMixer& mixer) {
      Tape off;
      const Value x{mixer.backend->upload(SeededReader::values({}, 2 * 96), 2)};
      return mixer.read(mixer.context(alone).linear({MixerSpec::kInput})(x, {off}, {}).data);
    };
    const LoadedMixer whole(mixer_plan(options), 0, 1);
    const LoadedMixer last(mixer_plan(options), 2, 3);
    EXPECT_THAT(project(last),
                is_close_to(columns_of(project(whole), 106, {{36, 12}, {48, 10}, {94, 12}})))
        << quant;

    const ConvParams all = whole.context(alone).convolution(MixerSpec::kConv);
    const ConvParams own = last.context(alone).convolution(MixerSpec::kConv);
    EXPECT_EQ(whole.read(all.weight)[58], SeededReader::values(MixerSpec::kConv, 2)[1]);
    EXPECT_EQ(last.read(own.weight), columns_of(whole.read(all.weight), 58, {{36, 22}}));
    EXPECT_EQ(last.read(own.bias), columns_of(whole.read(all.bias), 58, {{36, 22}}));
    EXPECT_THAT(last.read(last.context(alone).raw(MixerSpec::kRates)),
                testing::ElementsAre(SeededReader::values(MixerSpec::kRates, 4)[3]));
  }
}

/// The grouped RMSNorm of rows of 48 values, by its formula.
std::vector<float> normalized_by_hand(std::vector<float> x, int group_size) {
  const std::vector<float> weight = SeededReader::values(MixerSpec::kNorm, 48);
  for (size_t first = 0; first < x.size(); first += group_size) {
    float squares = 0;
    for (size_t i = first; i < first + group_size; ++i) squares += x[i] * x[i];
    for (size_t i = first; i < first + group_size; ++i)
      x[i] *= weight[i % 48] / std::sqrt(squares / static_cast<float>(group_size) + 1e-6F);
  }
  return x;
}

TEST(ShardedNorms, NormalizeWholeGroupsOnAnyNumberOfRanks) {
  const std::vector<float> x = SeededReader::values({}, 3 * 48);
  // With two heads, the third and fourth ranks hold copies.
  for (const int heads : {4, 2}) {
    for (const int groups : {1, 2, 4}) {
      MixerSpec spec;
      spec.normalized = {.size = 48, .heads = heads, .groups = heads};
      spec.norm_groups = groups;
      const std::vector<float> expected = normalized_by_hand(x, 48 / groups);
      for (const int size : {1, 2, 3, 4}) {
        test::on_ranks(size, [&](Transport& transport) {
          const LoadedMixer mixer(mixer_plan({}, spec), transport.rank(), size);
          HostGroup ranks(transport, 0, size);
          const Range own = spec.normalized.range(transport.rank(), size);
          Tape off;
          const Value y = mixer.context(ranks).sharded_norm(MixerSpec::kNorm)(
              {mixer.backend->upload(columns_of(x, 48, {own}), 3)}, {off});
          EXPECT_THAT(mixer.read(y.data), is_close_to(columns_of(expected, 48, {own})))
              << heads << " heads, " << groups << " groups, " << size << " ranks";
        });
      }
    }
  }
}

}  // namespace
}  // namespace kbit
