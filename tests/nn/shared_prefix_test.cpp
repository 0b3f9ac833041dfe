// Batches that hold each prompt once, against those that repeat it.
#include "nn/shared_prefix.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backend/devices.h"
#include "backend/gpu.h"
#include "base/random.h"
#include "model/loading/loader.h"
#include "nn/decoder.h"
#include "support/support.h"
#include "support/tiny_model.h"

namespace kbit {
namespace {

/// Every kind of block, and attention with sinks.
std::map<std::string, std::string> prefix_variants() {
  std::map<std::string, std::string> variants = test::tiny_variants();
  variants["gpt_oss"] = R"({"model_type": "gpt_oss", "architectures": null, "head_dim": 32,
      "num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 9})";
  return variants;
}

struct PrefixPass {
  std::int64_t rows = 0;
  size_t parts = 0;
  std::vector<float> hidden;
  std::vector<float> gradients;
};

/// A tiny model with LoRA on its linear layers, and a batch of three groups: four completions of a
/// prompt of `prompt_tokens`, a sequence by itself, and a pair.
class PrefixTrial {
 public:
  PrefixTrial(Backend& backend, const std::string& changes, const std::string& compute,
              int prompt_tokens)
      : backend_(backend),
        plan_(plan_of(changes, compute)),
        decoder_(plan_.spec, load_parameters(plan_, backend), std::make_shared<SingleRank>()),
        groups_{group_of(prompt_tokens, {3, 7, 1, 2}), group_of(2, {2}), group_of(3, {2, 1})} {
    for (const ModulePlan& module : plan_.modules) {
      const ModuleSpec& spec = module.spec;
      if (!spec.is_matrix() || spec.kind == ModuleKind::embedding || spec.id.layer < 0) continue;
      ModuleAdapter& own = (*adapter_)[spec.id];
      own.parts = static_cast<int>(module.parts.size());
      own.lora = Lora{.a = parameter(2, spec.cols), .b = parameter(spec.rows, 2), .scale = 1};
    }
    decoder_.prepare(adapter_);
  }

  PrefixPass run(bool shares, Tape tape, int checkpointed_layers = 0) {
    constexpr int kSequences = 7;
    // With sharing there is room for the long prompt twice, so the batch has several parts.
    const int tokens = (shares ? 2 : 4) * groups_[0].prompt_tokens + 24;
    BatchBuilder builder(backend_, tokens, kSequences, tokens / kKvBlockTokens + 1);
    DecoderCache cache = DecoderCache::for_whole_sequences(backend_, plan_.spec, plan_.compute,
                                                           tokens / kKvBlockTokens + kSequences);
    for (const Completions& group : groups_) add(builder, group, shares);
    Batch batch = builder.build();
    const AdapterSegment rows{adapter_.get(), 0, batch.ids.rows()};
    const AdapterSegment outputs{adapter_.get(), 0, batch.outputs.rows()};
    batch.adapters = {&rows, 1};
    batch.output_adapters = {&outputs, 1};
    const Value hidden = decoder_.forward(batch, cache, {tape, {}, checkpointed_layers});
    PrefixPass pass{batch.ids.rows(), batch.unshared.size(), backend_.download<float>(hidden.data)};
    if (!tape.is_on()) return pass;

    for (const Value& value : parameters_) backend_.clear(*value.gradient);
    Random random(5);
    std::vector<float> dy(pass.hidden.size());
    for (float& value : dy) value = random.normal();
    GradientSlot(hidden).add(backend_.upload(dy, hidden.data.rows()));
    tape.backward();
    for (const Value& value : parameters_) {
      for (const float x : backend_.download<float>(*value.gradient)) pass.gradients.push_back(x);
    }
    return pass;
  }

  Tape tape() const { return Tape(plan_.compute); }

 private:
  struct Completions {
    int prompt_tokens;
    std::vector<std::vector<TokenId>> sequences;
  };

  static LoadPlan plan_of(const std::string& changes, const std::string& compute) {
    LoadOptions options;
    options.compute_dtype = compute;
    options.load_format = "dummy";
    return make_plan(test::tiny_architecture(changes), nullptr, QuantPolicy(options));
  }

  Completions group_of(int prompt_tokens, const std::vector<int>& lengths) {
    const auto extended = [&](std::vector<TokenId> ids, int count) {
      for (int i = 0; i < count; ++i) ids.push_back(static_cast<TokenId>(random_.bits() % 100));
      return ids;
    };
    const std::vector<TokenId> prompt = extended({}, prompt_tokens);
    Completions group{prompt_tokens};
    for (const int length : lengths) group.sequences.push_back(extended(prompt, length));
    return group;
  }

  void add(BatchBuilder& builder, const Completions& group, bool shares) const {
    const std::vector<TokenId>& trunk = group.sequences[0];
    const int first_output = group.prompt_tokens - 1;
    for (const std::vector<TokenId>& ids : group.sequences) {
      const int count = static_cast<int>(ids.size()) - 1;
      if (shares && &ids != &trunk) {
        builder.add_branch(ids, shared_prefix_length(plan_.spec, trunk, ids, first_output), count);
      } else {
        builder.add_whole(ids, count);
      }
      for (int position = first_output; position < count; ++position) builder.add_output(position);
    }
  }

  Value parameter(std::int64_t rows, std::int64_t cols) {
    std::vector<float> values(rows * cols);
    for (float& value : values) value = 0.1F * random_.normal();
    return parameters_.emplace_back(Value{backend_.upload(values, rows),
                                          std::make_shared<Tensor>(backend_.upload(values, rows))});
  }

  Backend& backend_;
  LoadPlan plan_;
  Decoder decoder_;
  Random random_{3};
  std::vector<Completions> groups_;
  std::shared_ptr<Adapter> adapter_ = std::make_shared<Adapter>();
  std::vector<Value> parameters_;
};

double relative_distance(const std::vector<float>& actual, const std::vector<float>& expected) {
  EXPECT_EQ(actual.size(), expected.size());
  double squared_error = 0;
  double squared_length = 0;
  for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    squared_error += std::pow(actual[i] - expected[i], 2);
    squared_length += std::pow(expected[i], 2);
  }
  return std::sqrt(squared_error / squared_length);
}

/// Returns the pass with sharing.
PrefixPass expect_sharing_to_match(PrefixTrial& trial, double tolerance) {
  const PrefixPass repeated = trial.run(false, trial.tape());
  PrefixPass shared = trial.run(true, trial.tape());
  EXPECT_EQ(repeated.parts, 0);
  EXPECT_LT(relative_distance(shared.hidden, repeated.hidden), tolerance);
  EXPECT_LT(relative_distance(shared.gradients, repeated.gradients), tolerance);
  return shared;
}

TEST(SharedPrefixes, GiveTheResultsAndGradientsOfRepeatedPrompts) {
  const auto cpu = open_device("cpu", 2);
  for (const auto& [name, changes] : prefix_variants()) {
    for (const std::string compute : {"float32", "auto"}) {
      SCOPED_TRACE(name + ", " + compute);
      PrefixTrial trial(*cpu, changes, compute, 150);
      const PrefixPass shared = expect_sharing_to_match(trial, compute == "auto" ? 0.05 : 2e-5);
      EXPECT_EQ(shared.rows, (149 + 3 + 7 + 1 + 2) + (1 + 2) + (2 + 2 + 1));
      EXPECT_EQ(shared.parts, 2);
      EXPECT_TRUE(trial.run(true, trial.tape(), 100).gradients == shared.gradients);
      EXPECT_TRUE(trial.run(true, {}).hidden == trial.run(false, {}).hidden);
    }
  }
}

TEST(SharedPrefixes, WorkOnTheReferenceBackend) {
  const auto reference = open_device("reference", 1);
  for (const char* name : {"gemma4", "qwen3_5"}) {
    SCOPED_TRACE(name);
    PrefixTrial trial(*reference, test::tiny_variants().at(name), "float32", 4);
    expect_sharing_to_match(trial, 2e-5);
  }
}

TEST(SharedPrefixes, EndWhereLongRopeChangesItsFrequencies) {
  const std::string changes = R"({"model_type": "phi3", "architectures": null,
      "original_max_position_embeddings": 24, "partial_rotary_factor": 0.125, "pad_token_id": 0,
      "rope_scaling": {"type": "longrope", "short_factor": [1, 1], "long_factor": [4, 9]}})";
  const auto cpu = open_device("cpu", 1);
  PrefixTrial trial(*cpu, changes, "float32", 20);
  // Only the completion of seven tokens outgrows the original context.
  EXPECT_EQ(expect_sharing_to_match(trial, 2e-5).rows, (2 * 19 + 13) + 3 + 5);
}

using GpuSharedPrefixes = test::OnGpu;

TEST_F(GpuSharedPrefixes, GiveTheResultsAndGradientsOfRepeatedPrompts) {
  cuda::CudaBackend gpu(0, 1);
  for (const char* name : {"qwen3_5", "lfm2"}) {
    SCOPED_TRACE(name);
    PrefixTrial trial(gpu, test::tiny_variants().at(name), "float32", 4);
    expect_sharing_to_match(trial, 2e-5);
  }
}

TEST_F(GpuSharedPrefixes, SkipTheRepeatedQueries) {
  cuda::CudaBackend gpu(0, 1);
  // With eight query heads for a KV head, a block of the kernels has the queries of eight tokens.
  for (const std::string window : {"null", "5"}) {
    PrefixTrial trial(gpu,
                      R"({"model_type": "mistral", "architectures": null, "num_hidden_layers": 1,
                          "num_attention_heads": 8, "num_key_value_heads": 1, "sliding_window": )" +
                          window + "}",
                      "auto", window == "5" ? 75 : 20);
    expect_sharing_to_match(trial, 0.02);
  }
}

}  // namespace
}  // namespace kbit
