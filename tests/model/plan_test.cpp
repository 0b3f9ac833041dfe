#include "model/plan.h"

#include "backend/devices.h"
#include "model/memory_plan.h"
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
      tensor = {.dtype = DType::float16, .shape = {module.rows, module.cols}, .path = "shard"};
      if (module.kind == ModuleKind::norm) tensor.shape = {module.cols};
    }
  }

  LoadPlan plan(const std::string& changes = "{}") const {
    return make_plan(Architecture(Config(test::tiny_config(changes), "config.json")), tensors,
                     Policy(options));
  }

  MemoryPlan memory(std::uint64_t budget) const {
    return plan_memory(plan(), *open_device("cpu", 1), options, {budget, "the test"});
  }

  TensorIndex tensors;
  LoadOptions options;
};

TEST_F(Plans, QuantizeLinearLayersAndNothingElse) {
  const LoadPlan made = plan();
  std::map<std::string, Storage> storage;
  for (const ModulePlan& module : made.modules) storage[module.name] = module.format.storage;
  EXPECT_EQ(storage.at("model.layers.1.mlp.down_proj"), Storage::nf4);
  EXPECT_EQ(storage.at("model.layers.1.input_layernorm"), Storage::float32);
  EXPECT_EQ(storage.at("model.embed_tokens"), Storage::bfloat16);
  EXPECT_EQ(storage.at("lm_head"), Storage::bfloat16);
  EXPECT_TRUE(made.double_quant);
  EXPECT_EQ(made.parameters(), 272000);
}

TEST_F(Plans, TheTypeComesFromTheOptionThenTheConfigThenTheTensors) {
  EXPECT_EQ(plan(R"({"torch_dtype": null})").dtype, DType::float16);
  EXPECT_FALSE(plan().stays_mapped(plan().modules.front()));
  options.dtype = "float32";
  EXPECT_EQ(plan().dtype, DType::float32);
  EXPECT_TRUE(plan().stays_mapped(plan().modules.front()));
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
  tensors["score.weight"] = {};
  EXPECT_THAT(plan().unused, testing::ElementsAre("score.weight"));
  tensors["lm_head.weight"].dtype = DType::int8;
  EXPECT_THAT(test::error_of([&] { plan(); }), HasSubstr("lm_head.weight in shard is int8"));
}

TEST_F(Plans, OptionsAreCheckedOnce) {
  options.quant = "q4";
  EXPECT_THAT(test::error_of([&] { plan(); }), AllOf(HasSubstr("q4"), HasSubstr("nf4")));
  options.quant = "none";
  EXPECT_FALSE(plan().double_quant);
  options.double_quant = true;
  EXPECT_THAT(test::error_of([&] { plan(); }), HasSubstr("--double-quant"));
}

TEST_F(Plans, TheContextShrinksToFitUnlessItWasAskedFor) {
  EXPECT_EQ(memory(1 << 30).context, 320);
  EXPECT_THAT(test::error_of([&] { memory(1 << 20); }), HasSubstr("1.05 MB (the test)"));
  std::uint64_t budget = 60'000'000;
  while (memory(budget).context == 320) budget -= 10'000;
  EXPECT_EQ(memory(budget).context, 320 - kPageTokens);
  EXPECT_EQ(memory(budget).cache_pages, 9);
  options.max_model_len = 300;
  EXPECT_THAT(test::error_of([&] { memory(budget); }), HasSubstr("--max-model-len to 288"));
}

}  // namespace
}  // namespace kbit
