// Layers of other blocks than any family has yet are planned, loaded and run like the usual ones.
#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backend/devices.h"
#include "model/gguf/layout.h"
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
  DecoderCache cache(backend, plan.spec, plan.compute, std::vector<int>(groups, 1));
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
  EXPECT_THAT(test::error_of([&] { const GgufLayout layout(plan); }),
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
            EXPECT_EQ(found->rows, total_count(slice.rows)) << module.name;
            EXPECT_EQ(found->cols, slice.cols.count) << module.name;
          }
        }
      }
    }
  }
}

/// A block that only declares a state.
struct StateOnlySpec final : BlockSpecOf<StateOnlySpec> {
  explicit StateOnlySpec(const StateSpec& own) : declared(own) {}

  StateSpec state() const override { return declared; }
  void list_modules(ModuleList& /*list*/) const override {}
  BlockCost cost(const DecoderSpec& /*decoder*/) const override { return {}; }
  void shard(int /*rank*/, int /*ranks*/) override {}
  std::unique_ptr<Block> build(const BuildContext& /*context*/) const override { return nullptr; }
  bool operator==(const StateOnlySpec& /*other*/) const { return true; }

  StateSpec declared;
};

TEST(DecoderCache, GivesEachRecurrentStateItsOwnColumnsOfTheBatchsSlots) {
  const auto backend = open_device("cpu", 1);
  DecoderSpec spec;
  spec.layers = {{{StateOnlySpec(Recurrent{20})}}, {{StateOnlySpec(Recurrent{16})}}};
  const DecoderCache cache(*backend, spec, Compute::fast, CacheSize({}, 3));
  BatchBuilder builder(*backend, 8, 2, 1, 0);
  const std::vector<TokenId> ids(9);
  builder.add(ids, 0, 2, {}, 0);
  builder.add_state(kNoSlot, std::vector<StateSave>{{2, 0}});
  builder.add(ids, 6, 3, {}, 0);
  builder.add_state(1, std::vector<StateSave>{{7, 2}, {9, 1}});
  const RecurrentState state = cache.recurrent(spec.first_state(1), builder.build());
  EXPECT_THAT(backend->download<int>(state.sequences), testing::ElementsAre(0, 2, -1, 2, 3, 1));
  EXPECT_THAT(backend->download<int>(state.saves), testing::ElementsAre(-1, 0, 2, -1, 1));
  EXPECT_EQ(state.first, 32);
  EXPECT_EQ(state.slots.bytes(), 3 * 48 * sizeof(float));
}

TEST(DecoderCache, StartsEachWholeSequenceFromZeroAndSavesNothing) {
  const auto backend = open_device("cpu", 1);
  DecoderSpec spec;
  spec.layers = {{{StateOnlySpec(Recurrent{16})}}};
  const auto cache = DecoderCache::for_whole_sequences(*backend, spec, Compute::fast, 2);
  BatchBuilder builder(*backend, 8, 2, 1);
  for (const int count : {2, 3}) builder.add_whole(std::vector<TokenId>(count), count);
  const RecurrentState state = cache.recurrent(0, builder.build());
  EXPECT_THAT(backend->download<int>(state.sequences), testing::ElementsAre(0, 2, -1, 2, 3, -1));
  EXPECT_EQ(backend->download<int>(state.saves), std::vector<int>(5, kNoSlot));
  EXPECT_FALSE(state.slots);
}

TEST(DecoderCache, GivesASharedKvItsSourcesStorageAndBlockTables) {
  const auto backend = open_device("cpu", 1);
  DecoderSpec spec = plan_of_blocks("gemma2", false).spec;
  const auto bytes = DecoderCache::block_bytes(*backend, spec, Compute::fast);
  for (const int source : {1, 0}) spec.layers.push_back({{StateOnlySpec(SharedKv{source})}});
  EXPECT_EQ(DecoderCache::block_bytes(*backend, spec, Compute::fast), bytes);
  DecoderCache cache(*backend, spec, Compute::fast, std::vector{1, 1});
  BatchBuilder builder(*backend, 1, 1, 1, 2);
  builder.add(std::vector<TokenId>{5}, 0, 1, std::vector<std::vector<std::int32_t>>(2, {0}), 0);
  const Batch batch = builder.build();
  EXPECT_NE(&cache.layer(0), &cache.layer(1));
  for (const auto& [reader, source] : {std::pair{2, 1}, {3, 0}}) {
    EXPECT_EQ(&cache.layer(reader), &cache.layer(source));
    EXPECT_EQ(backend->download<int>(cache.layout(reader, batch).sequences),
              backend->download<int>(cache.layout(source, batch).sequences));
  }
}

TEST(KvCacheSizer, DividesTheBudgetBetweenSlotsAndKvBlocks) {
  const auto backend = open_device("cpu", 1);
  constexpr std::uint64_t kSlot = 4'000'000;
  for (const bool has_attention : {true, false}) {
    LoadPlan plan = plan_of_blocks("llama", false);
    if (!has_attention) plan.spec.layers.clear();
    plan.spec.layers.push_back({{StateOnlySpec(Recurrent{kSlot / sizeof(float)})}});
    plan.spec.max_positions = 8192;
    LoadOptions options;
    const auto planned = [&](std::uint64_t budget) {
      return plan_memory(plan, *backend, options, {budget, "a test"});
    };
    const MemoryPlan ample = planned(10'000'000'000);
    EXPECT_EQ(ample.cache.state_slots, options.max_num_seqs + 8);
    EXPECT_EQ(ample.estimate.states, 5 * kSlot);
    EXPECT_EQ(ample.estimate.cache > 0, has_attention);
    EXPECT_TRUE(planned(ample.estimate.total).estimate.fits());
    EXPECT_FALSE(planned(ample.estimate.total - 1).estimate.fits());

    const KvCacheSizer sizer = cache_sizer(plan, *backend, options);
    const std::uint64_t others = 10'000'000'000 - ample.cache_room;
    EXPECT_EQ(planned(others + kSlot - 1).estimate.fitting_context, 0);
    for (std::uint64_t room = kSlot + 100'000; room < 200 * kSlot; room += room / 3) {
      const MemoryPlan memory = planned(others + room);
      EXPECT_GT(memory.estimate.fitting_context, 0);
      EXPECT_GE(memory.cache.state_slots, std::clamp<int>(room / 4 / kSlot, 1, 24));
      EXPECT_LE(sizer.bytes(memory.cache), room);
    }

    MemoryPlan resized = ample;
    options.kv_cache_memory_bytes = 20 * kSlot;
    resize_cache(resized, sizer, options);
    EXPECT_EQ(resized.cache.state_slots, has_attention ? 10 : 20);
    options.kv_cache_memory_bytes = kSlot - 1;
    EXPECT_THAT(test::error_of([&] { resize_cache(resized, sizer, options); }),
                testing::HasSubstr("0 tokens beside recurrent states of 4"));
    options.reserve_for_requests = true;
    EXPECT_EQ(planned(10'000'000'000).cache.state_slots, 4 * options.max_num_seqs + 8);
  }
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
