// Layers of other blocks than any family has yet are planned, loaded and run like the usual ones.
#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "backend/devices.h"
#include "convert/gguf/architecture.h"
#include "model/loading/loader.h"
#include "model/loading/memory_plan.h"
#include "model/loading/sharding.h"
#include "nn/blocks/moe.h"
#include "nn/decoder.h"
#include "support/support.h"
#include "support/tiny_model.h"

namespace kbit {
namespace {

/// With `one_block_a_layer`, the same blocks each make a layer of their own.
LoadPlan plan_of_blocks(const std::string& variant, bool one_block_a_layer) {
  Architecture architecture(
      Config(test::tiny_config(test::tiny_variants().at(variant)), "config.json"));
  if (one_block_a_layer) {
    std::vector<LayerSpec> layers;
    for (const LayerSpec& layer : architecture.spec.layers) {
      for (const AnyBlockSpec& block : layer.blocks) layers.push_back({{block}});
    }
    architecture.spec.layers = layers;
  }
  LoadOptions options;
  options.load_format = "dummy";
  return make_plan(architecture, nullptr, QuantPolicy(options));
}

/// Dummy weights depend only on the order of the modules.
std::vector<float> logits_of_blocks(const LoadPlan& plan, Backend& backend) {
  Decoder decoder(plan.spec, load_parameters(plan, backend), std::make_shared<SingleRank>());
  const int groups = StateGroups(plan.spec.states()).size();
  DecoderCache cache(backend, plan.spec, plan.compute, std::vector(groups, 1));
  BatchBuilder builder(backend, 8, 1, 1, groups);
  const std::vector<TokenId> ids{5, 17, 3, 99, 42, 8};
  const std::vector<std::vector<std::int32_t>> tables(groups, {0});
  // The second chunk reads what the first left in each block's KV cache.
  builder.add(ids, 0, 3, tables, 0);
  decoder.forward(builder.build(), cache);
  builder.add(ids, 3, 3, tables, 2);
  return backend.download<float>(decoder.logits(decoder.forward(builder.build(), cache)));
}

TEST(Blocks, GiveTheSameResultsHoweverTheyAreGroupedIntoLayers) {
  const auto backend = open_device("cpu", 1);
  for (const char* variant : {"llama", "gemma2", "mixtral"}) {
    const LoadPlan usual = plan_of_blocks(variant, false);
    const LoadPlan split = plan_of_blocks(variant, true);
    ASSERT_EQ(split.spec.layers.size(), 4);
    EXPECT_EQ(split.spec.states().size(), 2);
    EXPECT_EQ(logits_of_blocks(split, *backend), logits_of_blocks(usual, *backend)) << variant;
    const auto total = [&](const LoadPlan& plan) {
      return plan_memory(plan, *backend, {}, {1U << 30, "a test"}).estimate.total;
    };
    EXPECT_EQ(total(split), total(usual)) << variant;
  }
}

TEST(Blocks, ThatLlamaCppLacksAreRefusedByGgufExport) {
  const LoadPlan plan = plan_of_blocks("llama", true);
  EXPECT_THAT(test::error_of([&] { GgufArchitecture::of(plan); }),
              testing::HasSubstr("layer 0 is not attention followed by an MLP"));
}

TEST(Blocks, ShardThemselvesAsTheirModulesDeclare) {
  for (const auto& [variant, changes] : test::tiny_variants()) {
    LoadPlan plan = plan_of_blocks(variant, false);
    for (const int ranks : {2, 3, 4}) {
      for (int rank = 0; rank < ranks; ++rank) {
        assign_rank(plan, rank, ranks);
        const std::vector<ModuleSpec> own = modules_of(plan.own_spec());
        for (const ModulePlan& module : plan.modules) {
          if (module.spec.id.layer < 0) continue;
          for (const Slice& slice : slices_of(plan, module)) {
            const auto found = std::ranges::find(own, slice.id, &ModuleSpec::id);
            ASSERT_NE(found, own.end());
            EXPECT_EQ(found->rows, slice.rows.count) << module.name;
            EXPECT_EQ(found->cols, slice.cols.count) << module.name;
          }
        }
      }
    }
  }
}

struct RecurrentSpec final : BlockSpecOf<RecurrentSpec> {
  StateSpec state() const override { return Recurrent{16}; }
  void list_modules(ModuleList& /*list*/) const override {}
  BlockCost cost(const DecoderSpec& /*decoder*/) const override { return {}; }
  void shard(int /*rank*/, int /*ranks*/) override {}
  std::unique_ptr<Block> build(const BuildContext& /*context*/) const override { return nullptr; }
  bool operator==(const RecurrentSpec& /*other*/) const { return true; }
};

TEST(Blocks, WithARecurrentStateAreRefusedByTheCache) {
  const auto backend = open_device("cpu", 1);
  DecoderSpec spec = plan_of_blocks("llama", false).spec;
  spec.layers[1].blocks.emplace_back(RecurrentSpec());
  EXPECT_THAT(test::error_of([&] { return DecoderCache(*backend, spec, Compute::fast, {1}); }),
              testing::HasSubstr("recurrent layers"));
}

TEST(Blocks, AreCopiedAndComparedByValue) {
  const DecoderSpec original = plan_of_blocks("mixtral", false).spec;
  DecoderSpec copy = original;
  EXPECT_EQ(copy, original);
  copy.blocks<MoeSpec>().back().get().expert.bias = true;
  EXPECT_NE(copy, original);
  EXPECT_NE(original.layers[0].blocks[0], original.layers[0].blocks[1]);
}

}  // namespace
}  // namespace kbit
