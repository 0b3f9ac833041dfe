#include <algorithm>
#include <cmath>
#include <limits>

#include "base/clock.h"
#include "base/message.h"
#include "base/random.h"
#include "runtime/model_state.h"
#include "runtime/profiling.h"

namespace kbit {
namespace {

void check_bench(const BenchOptions& options, const EngineLimits& limits) {
  const auto require = [](std::string_view option, int value, int least, int most) {
    if (value < least || value > most) {
      throw error("{} is {}", option, value).cure("set it between {} and {}", least, most);
    }
  };
  require(spell_options("--prompt-tokens"), options.prompt_tokens, 0, limits.context - 1);
  require(spell_options("--depth"), options.depth, 0, limits.context - 2);
  require(spell_options("--max-tokens"), options.max_tokens, 0,
          limits.context - std::max(1, options.depth) - 1);
  require(spell_options("--repetitions"), options.repetitions, 1, 10000);
  const int most = std::min(limits.batch.batch_sequences, limits.batch.batch_tokens);
  if (options.batch < 1 || options.batch > most) {
    throw error("--batch is {}", options.batch)
        .cure("set it between 1 and {}, or raise --max-num-seqs", most);
  }
  if (const int slots = limits.cache.state_slots; slots > 0 && options.batch > slots) {
    throw error("--batch is {}, but the recurrent states of only {} fit", options.batch, slots)
        .cure("lower it, or allow more memory");
  }
}

class Benchmark {
 public:
  Benchmark(Model::State& model, int batch)
      : model_(model), vocab_size_(model.info.vocab_size), batch_(batch) {}

  /// Prefill throughput in tokens/s, up to each sequence's first sampled token.
  double prefill(int tokens) {
    EngineCall call(model_);
    start(call, tokens, 1);
    const Stopwatch clock;
    while (call.busy()) call.step();
    return batch_ * tokens / clock.seconds();
  }

  /// Decode throughput in tokens/s over `steps` steps, after a prefill of `depth` tokens.
  double decode(int depth, int steps, const std::function<void()>& on_start = {}) {
    EngineCall call(model_);
    start(call, std::max(1, depth), std::numeric_limits<int>::max());
    const auto full_step = [&] { return std::ssize(call.step()) == batch_; };
    while (call.busy() && !full_step()) {
    }
    if (on_start) on_start();
    const Stopwatch clock;
    for (int step = 0; step < steps; ++step) {
      if (!full_step()) {
        throw error("{} sequences of {} tokens do not fit the context and the KV cache together",
                    batch_, depth + steps)
            .cure("lower --batch, --depth or --max-tokens");
      }
    }
    return batch_ * steps / clock.seconds();
  }

 private:
  void start(EngineCall& call, int prompt_tokens, int max_tokens) {
    for (int i = 0; i < batch_; ++i) {
      std::vector<TokenId> prompt(prompt_tokens);
      for (TokenId& id : prompt) id = static_cast<TokenId>(random_.below(vocab_size_));
      call.submit({.prompt = prompt,
                   .max_tokens = max_tokens,
                   .use_prefix_cache = false,
                   .use_speculation = false});
    }
  }

  Model::State& model_;
  int vocab_size_;
  int batch_;
  Random random_{0};
};

}  // namespace

BenchResult Model::State::bench(const BenchOptions& options) {
  check_bench(options, limits);
  const std::lock_guard lock(shared->mutex);
  BenchResult result{.operations_per_token = 2 * layer_weights};
  for (const auto& [fraction, bytes] : bytes_by_token_fraction) {
    // An expert's weights are read if any token of the batch is routed to it.
    result.bytes_per_step +=
        (1 - std::pow(1 - fraction, options.batch)) * static_cast<double>(bytes);
  }
  Benchmark benchmark(*this, options.batch);
  result.bytes_per_step -=
      static_cast<double>(decoder->pruned_bytes(*backend, options.batch, adapter_modules()));
  // Each phase starts with an untimed warm-up, which touches the memory that it uses.
  if (options.prompt_tokens > 0) {
    benchmark.prefill(options.prompt_tokens);
    for (int i = 0; i < options.repetitions; ++i) {
      result.prefill_tokens_per_second.push_back(benchmark.prefill(options.prompt_tokens));
    }
    result.dot_operations_per_second = backend->measure_dot_rate();
    if (options.profile) {
      ScopedProfile profiling(*backend);
      benchmark.prefill(options.prompt_tokens);
      result.prefill_profile = profiling.breakdown();
    }
  }
  if (options.max_tokens > 0) {
    // Bandwidth and decode speed are measured alternately, since both vary on a shared machine.
    std::vector<double> bandwidths;
    for (int i = 0; i < options.repetitions; ++i) {
      bandwidths.push_back(backend->measure_bandwidth());
      if (i == 0) benchmark.decode(0, 1);
      result.decode_tokens_per_second.push_back(
          benchmark.decode(options.depth, options.max_tokens));
    }
    std::ranges::sort(bandwidths);
    result.memory_bytes_per_second = bandwidths[bandwidths.size() / 2];
    if (options.profile) {
      std::optional<ScopedProfile> profiling;
      benchmark.decode(options.depth, options.max_tokens, [&] { profiling.emplace(*backend); });
      result.decode_profile = profiling->breakdown();
    }
  }
  return result;
}

}  // namespace kbit
