#include "model/loading/plan.h"

#include "backend/devices.h"
#include "model/loading/memory_plan.h"
#include "support/support.h"
#include "support/tiny_model.h"

namespace kbit {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class Plans : public testing::Test {
 protected:
  Plans() {
    const Architecture architecture(Config(test::tiny_config(), "config.json"));
    for (const ModuleSpec& module : modules_of(architecture.spec)) {
      StoredTensor& tensor = tensors[architecture.family.name_of(module.id) + ".weight"];
      tensor = {.dtype = DType::float16,
                .shape = {module.rows, module.cols},
                .path = SharedPath("shard")};
      if (module.kind == ModuleKind::norm) tensor.shape = {module.cols};
    }
  }

  LoadPlan plan(const std::string& changes = "{}") const {
    return make_plan(Architecture(Config(test::tiny_config(changes), "config.json")), &tensors,
                     QuantPolicy(options));
  }

  std::map<std::string, std::string> storage(const std::string& changes = "{}") const {
    std::map<std::string, std::string> names;
    for (const ModulePlan& module : plan(changes).modules)
      names[module.name] = name_of(module.storage);
    return names;
  }

  MemoryPlan memory(std::uint64_t budget) const {
    const auto backend = open_device("cpu", 1);
    return plan_memory(plan(), *backend, options, {budget, "the test"});
  }

  TensorIndex tensors;
  LoadOptions options;
};

TEST_F(Plans, QuantizeLinearLayersAndNothingElse) {
  EXPECT_EQ(storage().at("model.layers.1.mlp.down_proj"), "nf4");
  EXPECT_EQ(storage().at("model.layers.1.input_layernorm"), "bfloat16");
  EXPECT_EQ(storage().at("model.embed_tokens"), "bfloat16");
  EXPECT_EQ(storage().at("lm_head"), "bfloat16");
  EXPECT_TRUE(plan().modules[2].nested);
  EXPECT_TRUE(plan().modules.back().format.may_quantize);
  EXPECT_EQ(plan().parameters(), 272000);
}

TEST_F(Plans, NamesMatchByWholePartsAndAreNeverIgnored) {
  options.skip_modules = {"model.layers.1.mlp", "proj", "layers.0.self_attn.k_proj.weight"};
  options.keep_in_fp32 = {"lm_head"};
  EXPECT_EQ(storage().at("model.layers.1.mlp.up_proj"), "bfloat16");
  EXPECT_EQ(storage().at("model.layers.0.self_attn.k_proj"), "bfloat16");
  EXPECT_EQ(storage().at("model.layers.0.mlp.up_proj"), "nf4");
  EXPECT_EQ(storage().at("lm_head"), "float32");
  EXPECT_FALSE(plan().modules.back().format.may_quantize);
  EXPECT_THAT(plan().warnings, testing::ElementsAre(HasSubstr("'proj' in --skip-modules")));
  options.quantize_head = true;
  EXPECT_THAT(test::error_of([&] { plan(); }), HasSubstr("--keep-in-fp32 lists lm_head"));
}

TEST_F(Plans, AQuantizationConfigBringsItsOwnDefaultsAndMustAgreeWithTheOptions) {
  options.quantization_config = R"({"load_in_4bit": true})";
  EXPECT_EQ(storage().at("model.layers.0.mlp.up_proj"), "fp4");
  EXPECT_FALSE(plan().modules[2].nested);
  EXPECT_EQ(plan().compute, Compute::float32);
  options.compute_dtype = "auto";
  EXPECT_EQ(plan().compute, Compute::fast);
  options.quant = "int8";
  EXPECT_THAT(test::error_of([&] { plan(); }), HasSubstr("--quant int8 contradicts"));
  options.quantization_config = R"({"load_in_8bit": true, "llm_int8_treshold": 2})";
  EXPECT_THAT(test::error_of([&] { plan(); }), HasSubstr("did you mean llm_int8_threshold"));
}

TEST_F(Plans, TheTypeComesFromTheOptionThenTheConfigThenTheTensors) {
  EXPECT_EQ(plan(R"({"torch_dtype": null})").dtype.value, DType::float16);
  EXPECT_FALSE(plan().modules.front().stays_mapped());
  options.dtype = "float32";
  EXPECT_EQ(plan().dtype.value, DType::float32);
  EXPECT_TRUE(plan().modules.front().stays_mapped());
}

TEST_F(Plans, ATiedPairMayBeSavedUnderEitherNameOrBoth) {
  const std::string tied = R"({"tie_word_embeddings": true})";
  EXPECT_EQ(plan(tied).parameters(), 272000);
  const TensorIndex both = tensors;
  for (const char* absent : {"lm_head.weight", "model.embed_tokens.weight"}) {
    tensors = both;
    tensors.erase(absent);
    EXPECT_EQ(plan(tied).parameters(), 272000 - 100 * 128);
    EXPECT_THAT(test::error_of([&] { plan(); }), HasSubstr(absent));
  }
}

TEST_F(Plans, TensorsThatDoNotFitTheConfigAreNamed) {
  EXPECT_THAT(test::error_of([&] { plan(R"({"intermediate_size": 64})"); }),
              AllOf(HasSubstr("gate_proj"), HasSubstr("[192, 128]"), HasSubstr("[64, 128]")));
  EXPECT_THAT(test::error_of([&] { plan(R"({"mlp_bias": true})"); }), HasSubstr("gate_proj.bias"));
  tensors["model.rotary_emb.inv_freq"] = {};
  EXPECT_THAT(plan().warnings, testing::IsEmpty());
  tensors["score.weight"] = {};
  EXPECT_THAT(test::error_of([&] { plan(); }), HasSubstr("tensors score.weight;"));
  tensors["lm_head.weight"].dtype = DType::int8;
  EXPECT_THAT(test::error_of([&] { plan(); }), HasSubstr("lm_head.weight in shard is int8"));
}

TEST_F(Plans, OptionsAreCheckedOnce) {
  options.quant = "q4";
  EXPECT_THAT(test::error_of([&] { plan(); }), AllOf(HasSubstr("q4"), HasSubstr("nf4")));
  options.quant = "none";
  EXPECT_FALSE(plan().quantization);
  options.double_quant = true;
  EXPECT_THAT(test::error_of([&] { plan(); }), HasSubstr("--double-quant"));
}

TEST_F(Plans, TheContextShrinksToFit) {
  EXPECT_EQ(memory(1 << 30).estimate.fitting_context, 320);
  EXPECT_EQ(memory(1 << 20).estimate.fitting_context, 0);
  std::uint64_t budget = 30'000'000;
  while (memory(budget).estimate.fitting_context == 320) budget -= 10'000;
  EXPECT_EQ(memory(budget).estimate.fitting_context, 320 - kKvBlockTokens);
  EXPECT_EQ(memory(budget).cache.kv_blocks, std::vector{9});
}

TEST(ModuleSelectors, MatchRunsOfWholeComponents) {
  ModuleSelectors selectors;
  selectors.add({"layers.1", "experts", "up_proj.weight", "proj", "layers.1"}, "--skip-modules");
  const auto match = [&](std::string_view module) {
    const ModuleSelectors::Selector* found = selectors.find(module);
    return found != nullptr ? found->name : "";
  };
  EXPECT_EQ(match("model.layers.1.mlp.experts.0.up_proj"), "layers.1");
  EXPECT_EQ(match("model.layers.10.mlp.experts.0.up_proj"), "experts");
  EXPECT_EQ(match("model.layers.10.mlp.shared_experts.up_proj"), "up_proj.weight");
  EXPECT_EQ(match("model.layers.10.mlp.shared_experts.down_proj"), "");
  const auto unmatched = selectors.unmatched({"model.layers.1.mlp.experts.0.up_proj"});
  ASSERT_EQ(unmatched.size(), 1U);
  EXPECT_EQ(unmatched[0].name, "proj");
}

}  // namespace
}  // namespace kbit
