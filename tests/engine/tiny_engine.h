#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/cuda/offload/offload_backend.h"
#include "backend/devices.h"
#include "engine/engine.h"
#include "engine/speculative/model_drafter.h"
#include "model/loading/loader.h"
#include "model/loading/placement.h"
#include "support/tiny_model.h"

namespace kbit::test {

struct TinyLimits {
  int kv_blocks = 64;
  int batch_tokens = 512;
  int batch_sequences = 8;
  /// Unless 0, sliding-window layers have a pool of this size.
  int window_blocks = 0;
  int state_slots = 32;
};

/// A draft model. With the target's settings, it has the target's weights.
struct TinyDraft {
  std::string quant = "nf4";
  std::string changes = "{}";
  int kv_blocks = 64;
  int context = 320;
};

struct TinySetup {
  std::string isa = cpu::available_isas().front();
  std::string quant = "nf4";
  std::string compute = "auto";
  int threads = 1;
  TinyLimits limits;
  /// For `tiny_config`.
  std::string changes = "{}";
  /// If set, it takes the place of `isa`.
  std::string device;
  /// Whether to use prompt lookup.
  bool speculative = false;
  std::optional<TinyDraft> draft;
  Placement placement;
};

/// A decoder whose every forward pass moves a fake clock, so that speculation is deterministic.
class TimedDecoder final : public Decoder {
 public:
  TimedDecoder(const LoadPlan& plan, Backend& backend, double& now, double pass_seconds)
      : Decoder(plan.spec, load_parameters(plan, backend), std::make_shared<SingleRank>()),
        now_(now),
        pass_seconds_(pass_seconds) {}

  using Decoder::forward;
  Tensor forward(const Batch& batch, DecoderCache& cache) override {
    now_ += pass_seconds_;
    return Decoder::forward(batch, cache);
  }

 private:
  double& now_;
  double pass_seconds_;
};

/// An engine over a tiny model whose random weights are the same every time.
class TinyEngine {
 public:
  explicit TinyEngine(const TinySetup& setup = {})
      : plan_(plan_for(setup.quant, setup.compute, setup.changes, setup.placement)),
        backend_(backend_for(setup)),
        decoder_(plan_, *backend_, now_, 1),
        engine_(*backend_, decoder_, plan_.compute, limits_for(setup, plan_.spec),
                {.prompt_lookup = setup.speculative,
                 .draft_model = setup.draft ? make_drafter(*setup.draft, setup.compute) : nullptr,
                 .clock = [this] { return now_; }}) {}

  Engine* operator->() { return &engine_; }
  Backend& backend() { return *backend_; }
  Decoder& decoder() { return decoder_; }

  std::unique_ptr<Drafter> make_drafter(const TinyDraft& draft, const std::string& compute) {
    constexpr double kCost = 0.01;
    const LoadPlan plan = plan_for(draft.quant, compute, draft.changes);
    const CacheSize cache(std::vector<int>(StateGroups(plan.spec.states()).size(), draft.kv_blocks),
                          48);
    return std::make_unique<ModelDrafter>(
        *backend_, std::make_unique<TimedDecoder>(plan, *backend_, now_, kCost), nullptr,
        ModelDrafter::Settings{plan.compute, cache, draft.context, plan_.spec.vocab_size, kCost});
  }

  /// A request that appends the logits of its prompt to `logits`.
  Request scoring(std::vector<TokenId> prompt, std::vector<float>& logits) {
    return {.prompt = std::move(prompt), .on_hidden = [this, &logits](int, const Tensor& hidden) {
              const auto rows = backend_->download<float>(decoder_.logits(hidden));
              logits.insert(logits.end(), rows.begin(), rows.end());
            }};
  }

  /// Runs all requests to their ends.
  std::map<RequestId, std::vector<Event>> drain() {
    std::map<RequestId, std::vector<Event>> events;
    while (engine_.busy()) {
      for (const Event& event : engine_.step()) events[event.request].push_back(event);
    }
    return events;
  }

 private:
  static std::unique_ptr<Backend> backend_for(const TinySetup& setup) {
    if (setup.device == "cuda") return std::make_unique<cuda::OffloadBackend>(0, 1);
    if (!setup.device.empty()) return open_device(setup.device, 1);
    return std::make_unique<cpu::CpuBackend>(setup.isa, setup.threads);
  }

  static EngineLimits limits_for(const TinySetup& setup, const DecoderSpec& spec) {
    const TinyLimits& limits = setup.limits;
    std::vector<int> pools = StateGroups(spec.states()).lookbacks;
    for (int& size : pools) {
      const bool has_window = size < spec.max_positions;
      size = has_window && limits.window_blocks != 0 ? limits.window_blocks : limits.kv_blocks;
    }
    return {spec.max_positions,
            {pools, limits.state_slots},
            {limits.batch_tokens, limits.batch_sequences}};
  }

  static LoadPlan plan_for(const std::string& quant, const std::string& compute,
                           const std::string& changes, const Placement& placement = {}) {
    LoadOptions options;
    options.quant = quant;
    options.compute_dtype = compute;
    options.load_format = "dummy";
    LoadPlan plan = make_plan(tiny_architecture(changes), nullptr, QuantPolicy(options));
    place(plan, placement);
    return plan;
  }

  double now_ = 0;
  LoadPlan plan_;
  std::unique_ptr<Backend> backend_;
  TimedDecoder decoder_;
  Engine engine_;
};

inline std::vector<TokenId> random_prompt(int length, std::uint64_t seed) {
  Random random(seed);
  std::vector<TokenId> prompt(length);
  for (TokenId& id : prompt) id = static_cast<TokenId>(random.below(100));
  return prompt;
}

}  // namespace kbit::test
