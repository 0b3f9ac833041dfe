#include <algorithm>
#include <cmath>

#include "backend/devices.h"
#include "convert/merge/updates.h"
#include "model/adapter/matching.h"
#include "model/adapter/peft_adapter.h"
#include "nn/blocks/attention.h"
#include "nn/blocks/moe.h"
#include "support/support.h"
#include "support/tiny_model.h"

namespace kbit {
namespace {

using testing::Contains;
using testing::ElementsAre;

constexpr const char* kQuery = "model.layers.1.self_attn.q_proj";
constexpr const char* kTinyMixtral =
    R"({"model_type": "mixtral", "architectures": null, "num_local_experts": 4})";

LoraConfig lora_config(const std::string& json) {
  return LoraConfig::read(Config(Json::parse(json), "adapter_config.json"));
}

bool is_target(const std::string& json, std::string_view path = kQuery) {
  const LoraConfig config = lora_config(json);
  return TargetRules(config).targets_module(path);
}

LoadPlan dummy_plan(const std::string& changes = "{}") {
  return make_plan(Architecture(Config(test::tiny_config(changes), "config.json")), nullptr,
                   QuantPolicy(LoadOptions()));
}

std::vector<float> values_of(const PeftAdapter& adapter) {
  std::vector<float> all;
  for (const NamedParameter& parameter : adapter.parameters()) {
    const Tensor& data = parameter.value.data;
    for (const float value : data.backend().download<float>(data)) all.push_back(value);
  }
  return all;
}

TEST(Targets, AListMatchesWholePartsAtTheEnd) {
  EXPECT_TRUE(is_target(R"({"target_modules": ["q_proj"]})"));
  EXPECT_TRUE(is_target(R"({"target_modules": ["1.self_attn.q_proj"]})"));
  EXPECT_FALSE(is_target(R"({"target_modules": ["proj", "self_attn", ".*q_proj"]})"));
}

TEST(Targets, AStringMatchesTheWholePath) {
  EXPECT_TRUE(is_target(R"({"target_modules": "model|.*[qv]_proj"})"));
  EXPECT_FALSE(is_target(R"({"target_modules": "model|q_proj"})"));
  EXPECT_THAT(test::error_of([] { is_target(R"({"target_modules": "(q"})"); }),
              testing::HasSubstr("in target_modules, the regular expression '(q'"));
}

TEST(Targets, ExclusionAndSavingWin) {
  EXPECT_FALSE(is_target(R"({"target_modules": ".*", "exclude_modules": ["q_proj"]})"));
  EXPECT_FALSE(is_target(R"({"target_modules": ".*", "exclude_modules": ".*\\.1\\..*"})"));
  EXPECT_TRUE(is_target(R"({"target_modules": ".*", "exclude_modules": "q_proj"})"));
  EXPECT_FALSE(is_target(R"({"target_modules": ".*", "modules_to_save": ["self_attn"]})"));
}

TEST(Targets, LayersApplyToShortNamesOnly) {
  EXPECT_TRUE(is_target(R"({"target_modules": ["q_proj"], "layers_to_transform": 1})"));
  EXPECT_TRUE(is_target(R"({"target_modules": ["q_proj"], "layers_to_transform": []})"));
  EXPECT_FALSE(is_target(R"({"target_modules": ["q_proj"], "layers_to_transform": 0})"));
  EXPECT_FALSE(is_target(R"({"target_modules": ["wte"], "layers_to_transform": 0})", "model.wte"));
  EXPECT_TRUE(is_target(R"({"target_modules": ["model.layers.1.self_attn.q_proj"],
                            "layers_to_transform": 0})"));
}

TEST(Targets, TheLayerIsTheNumberAfterThePattern) {
  const std::string start = R"({"target_modules": ["w1"], "layers_to_transform": 3)";
  constexpr const char* kExpert = "model.layers.1.moe.experts.3.w1";
  EXPECT_FALSE(is_target(start + "}", kExpert));
  EXPECT_FALSE(is_target(start + R"(, "layers_pattern": "perts"})", kExpert));
  EXPECT_TRUE(is_target(start + R"(, "layers_pattern": ["h", "experts"]})", kExpert));
}

TEST(Targets, TheFirstPatternWinsAndRankAndAlphaAreIndependent) {
  const LoraConfig config = lora_config(R"({"r": 8, "lora_alpha": 16,
      "rank_pattern": {"proj": 1, "[qk]_proj": 4, "q_proj": 2},
      "alpha_pattern": {"^model.layers.1.self_attn.[kv]_proj": 2}})");
  const TargetRules rules(config);
  EXPECT_EQ(rules.rank(kQuery), 4);
  EXPECT_EQ(rules.scale(kQuery), 4);
  EXPECT_EQ(rules.scale("model.layers.1.self_attn.k_proj"), 0.5);
  EXPECT_EQ(rules.scale("model.layers.1.self_attn.v_proj"), 0.25);
  EXPECT_THAT(rules.unmatched_patterns({kQuery}),
              ElementsAre("proj", config.alpha_pattern[0].first));
}

TEST(FreshAdapters, AllLinearOnExpertsIsWhatPeftMakes) {
  const AdapterPlan plan = AdapterPlan::fresh(dummy_plan(kTinyMixtral), {.r = 2, .alpha = 3});
  const Json json = plan.config.to_json();
  EXPECT_EQ(json["target_modules"].dump(), R"(["q_proj","k_proj","v_proj","o_proj"])");
  EXPECT_EQ(json["target_parameters"].dump(), R"(["gate.weight","gate_up_proj","down_proj"])");
  EXPECT_EQ(json["rank_pattern"].dump(), R"({".*\\.gate_up_proj":4})");
  EXPECT_EQ(json["alpha_pattern"].dump(), R"({".*\\.gate_up_proj":6})");
  EXPECT_THAT(plan.parameter_sizes(), Contains(4 * 2 * 192 * 4));
  const Updates updates(&plan);
  EXPECT_TRUE(updates.changes_weight({MoeSpec::kExpertUp, 1, 3}));
  EXPECT_FALSE(updates.changes_weight({MlpSpec::kNorm, 1}));
  EXPECT_FALSE(updates.changes_weight({ModuleName::head}));
}

TEST(FreshAdapters, MistakesAreNamed) {
  const auto expect = [](const LoraSettings& settings, const char* text, const char* model = "{}") {
    EXPECT_THAT(test::error_of([&] { AdapterPlan::fresh(dummy_plan(model), settings); }),
                testing::HasSubstr(text));
  };
  expect({.target_modules = {"q_proj", "qkv_proj"}}, "'qkv_proj' in target_modules");
  expect({.target_modules = {"mlp"}}, "'mlp' in target_modules");
  expect({.target_modules = {".*norm"}}, "'.*norm' in target_modules");
  expect({.modules_to_save = {"score"}}, "'score' in modules_to_save");
  expect({.target_modules = {"lm_head"}, .modules_to_save = {"lm_head"}}, "nothing for LoRA");
  expect({.rank_pattern = {{"proj", 2}}}, "pattern proj matches none");
  expect({.r = 0}, "--lora-r is 0");
  expect({.dropout = 1}, "--lora-dropout is 1");
  expect({.use_dora = true}, "--use-dora on experts", kTinyMixtral);
  expect({.target_modules = {"w1"}}, "w1 and w3 only w1", kTinyMixtral);
  expect({.modules_to_save = {"experts"}}, "modules_to_save takes in the experts", kTinyMixtral);
}

TEST(FreshAdapters, StartAsPeftsDo) {
  const auto backend = open_device("reference", 1);
  const LoadPlan model = dummy_plan();
  const AdapterPlan plan =
      AdapterPlan::fresh(model, {.target_modules = {"embed_tokens", "q_proj"}});
  const PeftAdapter adapter(plan, model, *backend, true, 1);
  const auto largest = [&](const Value& value) {
    return std::ranges::max(backend->download<float>(value.data));
  };
  const Lora& query = *adapter.modules()->at({AttentionSpec::kQuery, 1}).lora;
  EXPECT_NEAR(largest(query.a), 1 / std::sqrt(128.0), 1e-3);
  EXPECT_EQ(largest(query.b), 0);
  const Lora& table = *adapter.modules()->at({ModuleName::embedding}).lora;
  EXPECT_EQ(largest(table.a), 0);
  EXPECT_GT(largest(table.b), 2);
}

TEST(SavedAdapters, AreRestoredWholeOrNotAtAll) {
  const auto backend = open_device("reference", 1);
  const LoadPlan model = dummy_plan(kTinyMixtral);
  const auto make = [&](const LoraSettings& settings, int seed) {
    return PeftAdapter(AdapterPlan::fresh(model, settings), model, *backend, true, seed);
  };
  const PeftAdapter saved = make({}, 1);
  const Tensor& b = saved.modules()->at({MoeSpec::kExpertDown, 1, 2}).lora->b.data;
  backend->write(b, values_of(saved).data());
  const test::TempFolder folder;
  saved.save(folder.path(), {"base"});

  PeftAdapter same = make({}, 2);
  EXPECT_NE(values_of(same), values_of(saved));
  same.restore(folder.path());
  EXPECT_EQ(values_of(same), values_of(saved));

  PeftAdapter other = make({.rank_pattern = {{"1.self_attn.v_proj", 3}}}, 2);
  const std::vector<float> before = values_of(other);
  EXPECT_THAT(test::error_of([&] { other.restore(folder.path()); }),
              testing::HasSubstr("layers.1.self_attn.v_proj.lora_A"));
  EXPECT_EQ(values_of(other), before);
}

}  // namespace
}  // namespace kbit
