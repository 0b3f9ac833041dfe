// Layers that read another layer's KV cache run only on the rows whose hidden states are wanted.
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "backend/devices.h"
#include "backend/gpu.h"
#include "model/loading/loader.h"
#include "model/loading/memory_plan.h"
#include "nn/blocks/per_layer_embedding.h"
#include "nn/decoder.h"
#include "support/support.h"
#include "support/tiny_model.h"

namespace kbit {
namespace {

LoadPlan shared_kv_plan(const std::string& compute) {
  LoadOptions options;
  options.compute_dtype = compute;
  options.load_format = "dummy";
  return make_plan(test::tiny_architecture(test::tiny_variants().at("gemma4")), nullptr,
                   QuantPolicy(options));
}

/// The hidden states at the `wanted` positions of each of three sequences in one batch.
std::vector<float> hidden_states_at(Backend& backend, const LoadPlan& plan, bool whole_sequences,
                                    int length, const std::vector<std::vector<int>>& wanted) {
  Decoder decoder(plan.spec, load_parameters(plan, backend), std::make_shared<SingleRank>());
  const int groups = whole_sequences ? 1 : StateGroups(plan.spec.states()).size();
  DecoderCache cache = whole_sequences
                           ? DecoderCache::for_whole_sequences(backend, plan.spec, plan.compute, 6)
                           : DecoderCache(backend, plan.spec, plan.compute, std::vector(groups, 6));
  BatchBuilder builder(backend, 3 * length, 3, 2, groups);
  for (int i = 0; i < 3; ++i) {
    std::vector<TokenId> ids(length);
    std::iota(ids.begin(), ids.end(), 20 * i);
    const std::vector<std::vector<std::int32_t>> tables(groups, {2 * i, 2 * i + 1});
    builder.add(ids, 0, length, tables, 0);
    for (const int position : wanted[i]) builder.add_output(position);
  }
  return backend.download<float>(decoder.forward(builder.build(), cache));
}

void expect_the_rows_of_a_full_pass(Backend& backend, const LoadPlan& plan, int length,
                                    float tolerance) {
  const int last = length - 1;
  std::vector<int> every(length);
  std::iota(every.begin(), every.end(), 0);
  const std::vector<float> all =
      hidden_states_at(backend, plan, false, length, {every, every, every});
  for (const std::vector<std::vector<int>>& wanted :
       {std::vector<std::vector<int>>{{0, last - 2, last - 1}, {0}, {last}},
        {{}, {last - 1, last}, {}}}) {
    std::vector<float> expected;
    for (int i = 0; i < 3; ++i) {
      for (const int position : wanted[i]) {
        const auto row = all.begin() + (i * length + position) * plan.spec.hidden_size;
        expected.insert(expected.end(), row, row + plan.spec.hidden_size);
      }
    }
    for (const bool whole_sequences : {false, true}) {
      EXPECT_THAT(hidden_states_at(backend, plan, whole_sequences, length, wanted),
                  testing::Pointwise(testing::FloatNear(tolerance), expected));
    }
  }
  EXPECT_TRUE(hidden_states_at(backend, plan, false, 1, {{}, {}, {}}).empty());
}

TEST(SharedKvLayers, GiveTheSameBitsOnTheOutputRowsAlone) {
  for (const char* compute : {"auto", "float32"})
    expect_the_rows_of_a_full_pass(*open_device("cpu", 2), shared_kv_plan(compute), 34, 0);
}

using GpuSharedKvLayers = test::OnGpu;

TEST_F(GpuSharedKvLayers, GiveTheSameResultsOnTheOutputRowsAlone) {
  cuda::CudaBackend backend(0, 1);
  expect_the_rows_of_a_full_pass(backend, shared_kv_plan("float32"), 4, 1e-4F);
}

TEST_F(GpuSharedKvLayers, LeaveThePerLayerEmbeddingsOnTheHost) {
  cuda::CudaBackend backend(0, 1);
  const LoadPlan plan = shared_kv_plan("auto");
  const ModuleId table{PerLayerEmbeddingSpec::kTable, 0};
  EXPECT_EQ(resident_bytes(plan, plan.module_with(table), backend), 0);
  EXPECT_FALSE(load_parameters(plan, backend).embeddings.at(table));
}

}  // namespace
}  // namespace kbit
