// Models over several ranks, which are threads here, against the same model on one.
#include <cmath>
#include <numeric>
#include <optional>

#include "backend/gpu.h"
#include "dist/host_group.h"
#include "engine/tiny_engine.h"
#include "model/adapter/peft_adapter.h"
#include "model/loading/module_reader.h"
#include "model/loading/sharding.h"
#include "nn/blocks/attention.h"
#include "nn/blocks/moe.h"
#include "quant/slicing.h"
#include "runtime/ranks/driver.h"
#include "runtime/ranks/worker.h"
#include "support/thread_ranks.h"
#include "train/rounds.h"

namespace kbit {
namespace {

struct Topology {
  std::string changes = "{}";
  int ranks = 1;
  int replicas = 1;
  std::string quant = "nf4";
  std::string device = "cpu";

  LoadPlan plan(int rank) const {
    LoadOptions options;
    options.quant = quant;
    options.compute_dtype = "float32";
    options.load_format = "dummy";
    // Dummy weights are the same only if they are read alike, as they are to be quantized.
    options.quantize_head = options.quantize_sensitive = true;
    LoadPlan whole = make_plan(test::tiny_architecture(changes), nullptr, QuantPolicy(options));
    assign_rank(whole, rank % ranks, ranks);
    return whole;
  }

  std::unique_ptr<Backend> backend(int rank) const {
    if (device == "cuda") return std::make_unique<cuda::CudaBackend>(rank, 1);
    return open_device(device, 1);
  }

  /// What `work` makes of rank 0's decoder.
  using Work = std::vector<float> (*)(Decoder&, Backend&, const LoadPlan&);
  std::vector<float> run(Work work) const {
    std::vector<float> result;
    test::on_ranks(ranks * replicas, [&](Transport& transport) {
      const LoadPlan own = plan(transport.rank());
      const std::unique_ptr<Backend> opened = backend(transport.rank());
      if (transport.rank() != 0) return ranks::run_worker(transport, own, *opened);
      Parameters parameters = load_parameters(own, *opened);
      if (transport.size() == 1) {
        Decoder alone(own.spec, std::move(parameters), std::make_shared<SingleRank>());
        result = work(alone, *opened, own);
      } else {
        ranks::DriverDecoder driver(transport, own, std::move(parameters), *opened);
        result = work(driver, *opened, own);
      }
    });
    return result;
  }
};

/// As a fraction of the range of `expected`.
double gap_between(const std::vector<float>& actual, const std::vector<float>& expected) {
  if (expected.empty() || actual.size() != expected.size()) return HUGE_VAL;
  double worst = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double gap = std::fabs(actual[i] - expected[i]);
    worst = std::isnan(gap) ? HUGE_VAL : std::max(worst, gap);
  }
  const auto [least, most] = std::ranges::minmax(expected);
  return worst / (most - least);
}

std::vector<float> logits_in_chunks(Decoder& decoder, Backend& backend, const LoadPlan& plan) {
  const std::vector<int> kv_blocks(StateGroups(plan.spec.states()).size(), 2);
  Engine engine(backend, decoder, plan.compute, {64, {kv_blocks, 1}, {19, 1}});
  std::vector<float> logits;
  engine.submit({.prompt = test::random_prompt(39, 1), .on_hidden = [&](int, const Tensor& hidden) {
                   for (const float x : backend.download<float>(decoder.logits(hidden)))
                     logits.push_back(x);
                 }});
  while (engine.busy()) engine.step();
  return logits;
}

/// Of all parameters of an adapter that has moved from its start, in micro-batches of one or two
/// rows.
template <bool IsPlain>
std::vector<float> adapter_gradients(Decoder& decoder, Backend& backend, const LoadPlan& plan) {
  LoraSettings settings{.r = 3};
  if (!IsPlain) {
    settings.use_dora = plan.spec.layers.back().find<MoeSpec>() == nullptr;
    settings.modules_to_save = {plan.modules.front().path, plan.modules.end()[-2].path};
  }
  const PeftAdapter adapter(AdapterPlan::fresh(plan, settings), plan, backend, true, 1);
  decoder.prepare(adapter.modules());
  Random random(2);
  for (const NamedParameter& parameter : adapter.parameters()) {
    std::vector<float> values = backend.download<float>(parameter.value.data);
    for (float& value : values) value += 0.01F * random.normal();
    backend.write(parameter.value.data, values.data());
  }
  decoder.prepare(adapter.modules());

  std::vector<train::Example> rows;
  for (const int length : {9, 5, 14}) {
    rows.push_back({test::random_prompt(length, length), std::vector<bool>(length, true)});
    rows.back().trained[0] = false;
  }
  const auto runner = ranks::make_micro_batch_runner(backend, decoder, plan.compute, {16, 2, 1});
  const std::vector<train::Group> groups{{{&rows[0]}}, {{&rows[1]}}, {{&rows[2]}}};
  std::vector<train::GroupPart> parts;
  parts.reserve(groups.size());
  for (size_t i = 0; i < groups.size(); ++i)
    parts.push_back(train::cut_group(*runner, groups[i], 1, 0, i).front());
  std::optional<Random> no_dropout;
  for (const train::Round& round : train::plan_rounds(*runner, parts, no_dropout)) {
    // Each row has a weight of its own, which must reach the replica that ran it.
    std::vector<train::OutputGradient> weights;
    for (const train::Outputs& outputs :
         runner->forward(round.work, {train::Pass::training, adapter.modules().get()}))
      weights.emplace_back(outputs.values.size(),
                           -8.0F / static_cast<float>(outputs.values.size()));
    runner->backward(weights);
  }
  runner->gather_gradients(*adapter.modules());
  std::vector<float> gradients;
  for (const NamedParameter& parameter : adapter.parameters()) {
    for (const float x : backend.download<float>(*parameter.value.gradient)) gradients.push_back(x);
  }
  return gradients;
}

TEST(Ranks, GiveTheLogitsOfOneInEveryFamily) {
  for (const auto& [name, changes] : test::tiny_variants()) {
    const std::vector<float> expected = Topology{changes}.run(logits_in_chunks);
    for (const int ranks : {2, 3, 4})
      EXPECT_LT(gap_between(Topology{changes, ranks}.run(logits_in_chunks), expected), 1e-5)
          << name << ranks;
  }
}

TEST(Ranks, GiveTheGradientsOfOneInEveryFamily) {
  for (const auto& [name, changes] : test::tiny_variants()) {
    for (const Topology::Work work : {adapter_gradients<true>, adapter_gradients<false>}) {
      const std::vector<float> expected = Topology{changes}.run(work);
      for (const auto& [ranks, replicas] : {std::pair{4, 1}, {1, 4}, {2, 2}}) {
        EXPECT_LT(gap_between(Topology{changes, ranks, replicas}.run(work), expected), 1e-5)
            << name << " on " << ranks << " x " << replicas;
      }
    }
  }
}

TEST(Ranks, RoundTheInputOfAnInt8LayerAsOneDoes) {
  const auto product = [](const char* device, int ranks) {
    const Topology topology{.ranks = ranks, .quant = "int8", .device = device};
    std::vector<float> result;
    test::on_ranks(ranks, [&](Transport& transport) {
      const LoadPlan plan = topology.plan(transport.rank());
      const auto backend = topology.backend(0);
      const auto group = make_group(transport, ranks, *backend);
      Parameters parameters = load_parameters(plan, *backend);
      parameters.ranks = group.get();
      // Values grow along a row, up to outliers, so no rank's own scale is the row's.
      const Range own = Shard(plan.spec, plan.rank, ranks).range_of({MlpSpec::kDown, 0});
      Random random(3);
      std::vector<float> inputs;
      for (int i = 0; i < 5 * 192; ++i) {
        const float value = random.normal() * static_cast<float>(i % 192) / 40;
        if (i % 192 >= own.first && i % 192 < own.end()) inputs.push_back(value);
      }
      Tape off;
      const Value y =
          Linear(parameters, {MlpSpec::kDown}, 0)({backend->upload(inputs, 5)}, {off}, {});
      group->all_reduce_sum(y.data);
      if (plan.rank == 0) result = backend->download<float>(y.data);
    });
    return result;
  };
  for (const char* device : {"cpu", "reference"}) {
    for (const int ranks : {2, 4})
      EXPECT_LT(gap_between(product(device, ranks), product(device, 1)), 1e-6) << device << ranks;
  }
}

TEST(Ranks, HoldSlicesThatMakeUpTheWholeBitForBit) {
  // Heads of 24 end inside blocks, and a width of 35 inside bytes.
  for (const char* changes : {R"({"model_type": "phi3", "architectures": null})",
                              R"({"head_dim": 24, "intermediate_size": 35})"}) {
    const Topology topology{changes, 4};
    const auto backend = topology.backend(0);
    ModuleReader reader(*backend);
    const LoadPlan first = topology.plan(0);
    for (const ModulePlan& module : first.modules) {
      if (module.spec.kind != ModuleKind::linear) continue;
      const quant::FourBitMatrix& whole = reader.four_bits(module).matrix;
      std::vector<float> expected(whole.rows * whole.cols);
      quant::dequantize(whole, 0, expected);
      const quant::FourBitSource source(whole);
      std::vector<float> joined(expected.size(), NAN);
      for (int rank = 0; rank < topology.ranks; ++rank) {
        for (const Slice& slice : slices_of(topology.plan(rank), module)) {
          const quant::SlicedMatrix part(source, slice.rows, slice.cols, slice.format.scheme);
          std::int64_t own = 0;
          for (const Range& run : slice.rows) {
            for (std::int64_t row = run.first; row < run.end(); ++row) {
              part.dequantize({own++, 1}, &joined[row * whole.cols + slice.cols.first]);
            }
          }
        }
      }
      EXPECT_TRUE(
          std::ranges::equal(std::as_bytes(std::span(joined)), std::as_bytes(std::span(expected))))
          << module.name;
    }
  }
}

TEST(Ranks, CutChatGlm3AtHeadsAndBlocks) {
  const Topology topology{
      R"({"hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 13696})", 4};
  const DecoderSpec spec = topology.plan(0).spec;
  const Shard third(spec, 2, 4);
  EXPECT_EQ(third.range_of({AttentionSpec::kQuery, 0}), (Range{2048, 1024}));
  EXPECT_EQ(third.range_of({AttentionSpec::kValue, 0}), (Range{128, 128}));
  EXPECT_EQ(third.range_of({MlpSpec::kDown, 0}), (Range{108 * 64, 53 * 64}));
}

using GpuRanks = test::OnEmulatedGpu;

TEST_F(GpuRanks, GiveTheReferencesLogitsAndGradientsOverNccl) {
  for (const char* name : {"gemma2", "mixtral"}) {
    const std::string& changes = test::tiny_variants().at(name);
    const Topology reference{.changes = changes, .device = "reference"};
    const Topology gpus{.changes = changes, .ranks = 2, .device = "cuda"};
    for (const Topology::Work work : {logits_in_chunks, adapter_gradients<true>})
      EXPECT_LT(gap_between(gpus.run(work), reference.run(work)), 1e-5) << name;
  }
  const Topology reference{.quant = "int8", .device = "reference"};
  const Topology gpus{.ranks = 2, .quant = "int8", .device = "cuda"};
  EXPECT_LT(gap_between(gpus.run(logits_in_chunks), reference.run(logits_in_chunks)), 0.01);
}

}  // namespace
}  // namespace kbit
