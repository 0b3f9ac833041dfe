#include "doctor/model_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include <nlohmann/json.hpp>

#include "backend/reference/reference_backend.h"
#include "base/random.h"
#include "model/adapter/peft_adapter.h"
#include "model/loading/loader.h"
#include "runtime/micro_batch_runner.h"
#include "train/optim/optimizer.h"

namespace kbit {
namespace {

/// A model with seeded weights and inputs. The tokens are fixed rather than sampled, so that back
/// ends that round differently still compute the same thing.
class ModelTrial {
 public:
  /// Vectors that are compared one by one, so that a single wrong row is not averaged away.
  using Results = std::vector<std::vector<float>>;

  ModelTrial(Backend& backend, const std::string& compute_dtype)
      : backend_(backend),
        plan_(plan_for(compute_dtype)),
        decoder_(plan_.spec, load_parameters(plan_, backend), std::make_shared<SingleRank>()),
        cache_(backend, plan_.spec, plan_.compute, std::vector{kSequences * kSequenceBlocks}),
        builder_(backend, kMaxTokens, kSequences, kSequenceBlocks) {}

  /// Long enough for a GEMM, and two tokens short of a new KV cache block.
  Results prefill() { return steps(1, {4 * kKvBlockTokens - 2, 0, 0}); }
  /// A GPU runs the first step eagerly, captures the second as a CUDA graph, and then replays it.
  Results decode() { return steps(4, {1, 0, 0}); }
  /// Two prompts join the sequence that is decoding, and then all three decode.
  Results batch() {
    Results results = steps(1, {1, 11, 4});
    for (std::vector<float>& row : steps(3, {1, 1, 1})) results.push_back(std::move(row));
    return results;
  }

  /// The loss, every gradient, and every parameter's change in the optimizer's step.
  Results training_step() {
    const PeftAdapter adapter(AdapterPlan::fresh(plan_, {}), plan_, backend_, true, 0);
    // The parameters are randomized, since a new adapter's B is zero, and so is the gradient of A.
    Results starts;
    for (const NamedParameter& parameter : adapter.parameters()) {
      const Tensor& data = parameter.value.data;
      std::vector<float>& start = starts.emplace_back(data.rows() * data.cols());
      for (float& value : start) value = 0.02F * random_.normal();
      backend_.write(data, start.data());
    }
    decoder_.prepare(adapter.modules());

    const std::array rows{example(35), example(9)};
    train::MicroBatchRunner runner(backend_, decoder_, plan_.compute, {kMaxTokens, 2, 1});
    const train::ReplicaWork work{{{&rows[0]}, {&rows[1]}}, 0};
    const std::vector<train::Outputs> outputs =
        runner.forward({&work, 1}, {.pass = train::Pass::training,
                                    .adapter = adapter.modules().get(),
                                    .constant_gradient = -1});
    Results results{{static_cast<float>(-outputs[0].sum() - outputs[1].sum())}};
    for (const NamedParameter& parameter : adapter.parameters())
      results.push_back(backend_.download<float>(*parameter.value.gradient));

    // SGD is used because Adam's first step is the gradient's sign, which rounding may flip.
    OptimizerOptions sgd;
    sgd.optim = "sgd";
    train::Optimizer optimizer(backend_, train::OptimizerConfig(sgd), adapter.parameters(), {});
    optimizer.step(1, 1, optimizer.gradient_norm());
    for (size_t i = 0; i < starts.size(); ++i) {
      std::vector<float>& change =
          results.emplace_back(backend_.download<float>(adapter.parameters()[i].value.data));
      std::ranges::transform(change, starts[i], change.begin(), std::minus());
    }
    return results;
  }

 private:
  static constexpr int kSequences = 3;
  static constexpr int kSequenceBlocks = 5;
  static constexpr int kMaxTokens = 4 * kKvBlockTokens;

  static LoadPlan plan_for(const std::string& compute_dtype) {
    const Json config = Json::parse(R"({
      "model_type": "llama", "vocab_size": 200, "hidden_size": 128, "intermediate_size": 192,
      "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
      "max_position_embeddings": 256, "torch_dtype": "bfloat16"})");
    LoadOptions options;
    options.compute_dtype = compute_dtype;
    options.load_format = "dummy";
    return make_plan(Architecture(Config(config, "config.json")), nullptr, QuantPolicy(options));
  }

  void extend(std::vector<TokenId>& ids, int count) {
    for (int i = 0; i < count; ++i)
      ids.push_back(static_cast<TokenId>(random_.below(plan_.spec.vocab_size)));
  }

  train::Example example(int length) {
    train::Example row;
    extend(row.ids, length);
    row.trained.assign(length, true);
    row.trained[0] = false;
    return row;
  }

  /// Each step adds `counts[s]` tokens to sequence s, as the engine would. It gives a row of logits
  /// for each of those sequences, and the logit of the token that greedy decoding chose from it.
  Results steps(int repeats, const std::array<int, kSequences>& counts) {
    Results results;
    for (int step = 0; step < repeats; ++step) {
      std::vector<SampleRequest> draws;
      for (int s = 0; s < kSequences; ++s) {
        if (counts[s] == 0) continue;
        std::vector<TokenId>& ids = sequences_[s];
        const auto position = static_cast<int>(ids.size());
        extend(ids, counts[s]);
        std::vector<std::int32_t> blocks;
        for (int block = 0; block * kKvBlockTokens < std::ssize(ids); ++block)
          blocks.push_back(block * kSequences + s);
        builder_.add(ids, position, counts[s], {&blocks, 1}, 1);
        draws.push_back({.history = ids});
      }
      if (std::ranges::max(counts) == 1) backend_.begin_step();
      const Tensor hidden = decoder_.forward(builder_.build(), cache_);
      const auto tokens = backend_.download<TokenId>(decoder_.select_tokens(hidden, draws));
      const auto logits = backend_.download<float>(decoder_.logits(hidden));
      const int width = plan_.spec.vocab_size;
      auto row = logits.begin();
      for (const TokenId token : tokens) {
        const bool is_token = token >= 0 && token < width;
        results.emplace_back(row, row + width);
        results.push_back({is_token ? row[token] : std::numeric_limits<float>::quiet_NaN()});
        row += width;
      }
    }
    return results;
  }

  Backend& backend_;
  LoadPlan plan_;
  Decoder decoder_;
  DecoderCache cache_;
  BatchBuilder builder_;
  Random random_{1};
  std::array<std::vector<TokenId>, kSequences> sequences_;
};

/// The largest ‖actual − expected‖ / ‖expected‖ of any vector.
double worst_relative_error(const ModelTrial::Results& actual,
                            const ModelTrial::Results& expected) {
  double worst = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    double wrong = 0;
    double whole = 0;
    for (size_t j = 0; j < expected[i].size(); ++j) {
      wrong += std::pow(actual.at(i).at(j) - expected[i][j], 2);
      whole += std::pow(expected[i][j], 2);
    }
    const double ratio = std::sqrt(wrong / whole);
    worst = std::isnan(ratio) ? HUGE_VAL : std::max(worst, ratio);
  }
  return worst;
}

}  // namespace

std::vector<KernelCheck> check_model(Backend& backend) {
  ReferenceBackend plain;
  ModelTrial reference(plain, "float32");
  ModelTrial fast(backend, "auto");
  ModelTrial exact(backend, "float32");
  std::vector<KernelCheck> checks;
  for (const auto& part : {std::pair{"prefill", &ModelTrial::prefill},
                           {"graph replay", &ModelTrial::decode},
                           {"batch", &ModelTrial::batch},
                           {"training step", &ModelTrial::training_step}}) {
    const ModelTrial::Results expected = (reference.*part.second)();
    const auto compare = [&](ModelTrial& trial, std::string title, double limit) {
      const double difference = worst_relative_error((trial.*part.second)(), expected);
      checks.push_back(
          {backend.info().isa, std::move(title), difference <= limit, difference, limit});
    };
    compare(fast, fmt::format("whole model, {}", part.first), 0.05);
    compare(exact, fmt::format("whole model, {} in float32", part.first), 1e-4);
  }
  return checks;
}

}  // namespace kbit
