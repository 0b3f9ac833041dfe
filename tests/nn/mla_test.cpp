// MLA's compressed form, which inference uses, against the expanded form of training.
#include "nn/blocks/mla.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/conformance/checks.h"
#include "backend/devices.h"
#include "engine/tiny_engine.h"
#include "model/loading/loader.h"
#include "model/loading/memory_plan.h"
#include "nn/decoder.h"
#include "support/support.h"
#include "support/tiny_model.h"

namespace kbit {
namespace {

enum class KvUpChange { none, lora, dora_with_bias, whole_weight };

LoadPlan mla_plan(const std::string& quant, const std::string& compute) {
  LoadOptions options;
  options.quant = quant;
  options.compute_dtype = compute;
  options.load_format = "dummy";
  const Config config(test::tiny_config(test::tiny_variants().at("deepseek_v3")), "config.json");
  return make_plan(Architecture(config), nullptr, QuantPolicy(options));
}

/// A tiny model with a frozen adapter on its up projections.
class MlaModel {
 public:
  static constexpr int kTokens = 60;

  MlaModel(const std::string& quant, const std::string& compute, KvUpChange change)
      : plan_(mla_plan(quant, compute)),
        decoder_(plan_.spec, load_parameters(plan_, *backend_), std::make_shared<SingleRank>()) {
    Random random(1);
    const auto value = [&](std::int64_t rows, std::int64_t cols, float spread) {
      return Value{conformance::random_tensor(*backend_, random, rows, cols, spread)};
    };
    for (const ModuleSpec& module : modules_of(plan_.spec)) {
      if (module.id.name != MlaSpec::kKvUp || change == KvUpChange::none) continue;
      ModuleAdapter& own = (*adapter_)[module.id];
      if (change == KvUpChange::whole_weight) {
        own.weight = value(module.rows, module.cols, 0.3F);
        continue;
      }
      own.lora = Lora{.a = value(3, module.cols, 0.3F), .b = value(module.rows, 3, 1), .scale = 2};
      if (change == KvUpChange::lora) continue;
      own.lora->magnitude = value(1, module.rows, 3);
      own.lora->bias = value(1, module.rows, 0.1F);
    }
    decoder_.prepare(adapter_);
  }

  std::vector<float> expanded() {
    auto cache = DecoderCache::for_whole_sequences(*backend_, plan_.spec, plan_.compute, 2);
    BatchBuilder builder(*backend_, kTokens, 1, 2);
    builder.add_whole(ids_, kTokens, kTokens);
    return hidden(builder.build(), cache, kTokens);
  }

  /// `in_company` puts a sequence without the adapter into each batch.
  std::vector<float> compressed(int chunk, bool in_company = false) {
    DecoderCache cache(*backend_, plan_.spec, plan_.compute, std::vector{4});
    BatchBuilder builder(*backend_, 2 * kTokens, 2, 2);
    const std::vector<std::vector<std::int32_t>> tables{{0, 1}, {2, 3}};
    std::vector<float> all;
    for (int first = 0; first < kTokens; first += chunk) {
      builder.add(ids_, first, chunk, {tables.data(), 1}, chunk);
      if (in_company) builder.add(ids_, first, chunk, {&tables[1], 1}, chunk);
      const std::vector<float> rows = hidden(builder.build(), cache, chunk);
      all.insert(all.end(), rows.begin(), rows.end());
    }
    return all;
  }

 private:
  /// The hidden states of the batch's first rows, which have the adapter.
  std::vector<float> hidden(Batch batch, DecoderCache& cache, int rows) {
    std::vector<AdapterSegment> segments;
    append_rows(segments, adapter_.get(), rows);
    append_rows(segments, nullptr, batch.ids.rows() - rows);
    batch.adapters = batch.output_adapters = segments;
    return backend_->download<float>(decoder_.forward(batch, cache).slice(0, rows));
  }

  LoadPlan plan_;
  std::unique_ptr<Backend> backend_ = open_device("cpu", 2);
  Decoder decoder_;
  std::shared_ptr<Adapter> adapter_ = std::make_shared<Adapter>();
  std::vector<TokenId> ids_ = test::random_prompt(kTokens, 0);
};

double median_distance(std::vector<float> a, const std::vector<float>& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] = std::abs(a[i] - b[i]);
  std::ranges::sort(a);
  return a[a.size() / 2];
}

TEST(Mla, AbsorbsEveryKindOfAdapterIntoBothProducts) {
  const std::vector<float> base = MlaModel("nf4", "float32", KvUpChange::none).expanded();
  for (const KvUpChange change :
       {KvUpChange::lora, KvUpChange::dora_with_bias, KvUpChange::whole_weight}) {
    MlaModel model("nf4", "float32", change);
    const std::vector<float> expected = model.expanded();
    EXPECT_GT(median_distance(expected, base), 0.1);
    const std::vector<float> whole = model.compressed(MlaModel::kTokens);
    EXPECT_THAT(whole, testing::Pointwise(testing::FloatNear(2e-4F), expected));
    EXPECT_TRUE(model.compressed(1) == whole);
    EXPECT_TRUE(model.compressed(6, true) == whole);
  }
}

// Unquantized dummy weights differ each time that they are read, so tests/parity covers those.
TEST(Mla, AbsorbsEveryQuantizationInEveryArithmetic) {
  for (const char* quant : {"nf4", "fp4", "int8"}) {
    const std::vector<float> exact = MlaModel(quant, "float32", KvUpChange::none).expanded();
    for (const char* compute : {"auto", "bfloat16"}) {
      MlaModel model(quant, compute, KvUpChange::none);
      // Absorbing may add only a little to the rounding errors of the other matmuls.
      EXPECT_LT(median_distance(model.compressed(30), exact),
                1.5 * median_distance(model.expanded(), exact) + 1e-3)
          << quant << ", " << compute;
    }
  }
}

TEST(Mla, PlansTheMemoryOfTheAbsorbedHeads) {
  const auto backend = open_device("cpu", 1);
  const LoadPlan plan = mla_plan("nf4", "auto");
  const Parameters parameters = load_parameters(plan, *backend);
  const ModuleId id{MlaSpec::kKvUp, 0};
  std::uint64_t bytes = backend->packed_bytes(parameters.matrices.at(id).matrix->format());
  const auto& [keys, values] = parameters.absorbed.at(id);
  for (size_t head = 0; head < keys.size(); ++head) {
    EXPECT_TRUE(is_held_as_int8(keys[head][0].matrix->format(), *backend));
    EXPECT_EQ(values[head][0].matrix->format().scheme.codes, Codes::nf4);
    for (const Weights& part : {keys[head][0], values[head][0]})
      bytes += backend->packed_bytes(part.matrix->format());
  }
  const auto module =
      std::ranges::find(plan.modules, id, [](const ModulePlan& other) { return other.spec.id; });
  EXPECT_EQ(resident_bytes(plan, *module, *backend), bytes);
}

}  // namespace
}  // namespace kbit
