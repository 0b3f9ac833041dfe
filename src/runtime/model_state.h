// The implementation of the public classes Tokenizer and Model.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "formats/repository.h"
#include "kbit/model.h"
#include "model/embedding_config.h"
#include "model/generation_config.h"
#include "runtime/opened_model.h"
#include "text/chat/chat_format.h"

namespace kbit {

struct Tokenizer::State {
  State(const Repository& repository, const TokenizerOptions& options);

  /// Throws if the model has no chat template.
  const text::ChatFormat& require_chat() const;

  std::string name;
  std::shared_ptr<const text::Tokenizer> tokenizer;
  std::optional<text::ChatFormat> chat;
};

/// Counts the memory of each adapter for as long as anything holds it.
class AdapterMemory {
 public:
  void add(const std::shared_ptr<const EngineAdapter>& adapter, std::uint64_t bytes) {
    sizes_.emplace_back(adapter, bytes);
  }
  std::uint64_t total();

 private:
  std::vector<std::pair<std::weak_ptr<const EngineAdapter>, std::uint64_t>> sizes_;
};

struct Model::State {
  /// Settings for a server, which loads its own tokenizers.
  struct Serving {
    int max_loras;
  };

  /// The state that all Models on one base have in common.
  struct Shared {
    /// Held during each call that uses the device. It is recursive so that a call from a callback
    /// fails rather than deadlocks.
    std::recursive_mutex mutex;
    /// The adapters that were added after loading.
    AdapterMemory added;
  };

  explicit State(OpenedModel& opened, std::optional<Serving> serving = {});
  /// Shares the base of `other`.
  State(const State& other, const OpenedModel& opened);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  /// Runs prompts as one batch. `on_text` gets the text pieces of all of them.
  std::vector<Generation> generate(std::span<const std::string> prompts,
                                   const GenerateOptions& settings, const TextCallback& on_text);
  /// Works like `generate`, on the prompts that the chat format makes of `conversations`.
  std::vector<Generation> chat(std::span<const Conversation> conversations,
                               const GenerateOptions& settings, const TextCallback& on_text);
  /// Prefills `ids` as one sequence, and passes their hidden states to `on_hidden` in chunks.
  void prefill(std::span<const TokenId> ids,
               const std::function<void(int position, const Tensor& hidden)>& on_hidden);
  /// Loads another model as it is stored, with float32 compute, in the memory that this one leaves.
  std::unique_ptr<State> load_to_compare(const std::string& model, std::int64_t context) const;
  // These implement the methods of Model with the same names.
  std::vector<float> logits(std::span<const TokenId> ids);
  Evaluation evaluate(std::string_view text, const EvalOptions& options);
  BenchResult bench(const BenchOptions& options);
  std::vector<std::vector<float>> embed(std::span<const std::string> texts,
                                        const EmbedOptions& options);
  /// These two tokenize as a classifier was trained.
  std::vector<TokenId> ids_to_classify(std::string_view text) const;
  std::vector<TokenId> ids_to_classify(const Conversation& conversation) const;
  /// Classifies whole sequences, which may end in pad tokens.
  std::vector<Classification> classify(std::span<const std::vector<TokenId>> sequences);
  /// Throws if the model is a language model.
  const ScoreHead& require_score_head() const;
  /// Throws if the model has no tokenizer.
  const Tokenizer& require_tokenizer() const;
  const std::shared_ptr<const text::Tokenizer>& text_tokenizer() const {
    return require_tokenizer().state_->tokenizer;
  }
  /// Throws if the model has no chat template.
  const text::ChatFormat& require_chat() const {
    return require_tokenizer().state_->require_chat();
  }
  Tensor hidden_states(std::span<const TokenId> ids);
  std::vector<float> logits_of(const Tensor& hidden) const;

  /// This member comes first, since its back end must outlive all tensors.
  std::optional<OpenedModel> source;
  GenerationConfig generation;
  std::once_flag generation_noted;
  EmbeddingConfig embedding;
  std::optional<Tokenizer> tokenizer;
  /// The token trie for constrained decoding, which is built on first use.
  std::once_flag trie_built;
  std::shared_ptr<const grammar::TokenTrie> trie;
  ModelInfo info;
  EngineLimits limits{};
  /// The memory budget that the weights and the KV cache leave.
  std::uint64_t spare_bytes = 0;
  /// If a GPU has left weights on the host, what remains of the host's budget.
  std::optional<std::uint64_t> spare_host_bytes;
  /// The number of active weights per token in the layers that prefill runs.
  double layer_weights = 0;
  /// The bytes of all matrices, grouped by the fraction of tokens that use them.
  std::map<double, std::uint64_t> bytes_by_token_fraction;

  std::shared_ptr<Backend> backend;
  std::shared_ptr<Decoder> decoder;
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Shared> shared = std::make_shared<Shared>();
  /// The Model's adapter, or null.
  std::shared_ptr<const EngineAdapter> adapter;
  const Adapter* adapter_modules() const { return adapter ? adapter->modules.get() : nullptr; }
};

/// Reads a frozen adapter onto the device, and prepares it for the requests of `decoder`.
std::shared_ptr<const EngineAdapter> load_frozen_adapter(const AdapterPlan& adapter,
                                                         const LoadPlan& plan, Backend& backend,
                                                         Decoder& decoder);

/// Exclusive use of the engine for one call. Its requests are cancelled when it ends, however it
/// ends.
class EngineCall {
 public:
  /// Waits for the engine. The requests will use this model's adapter.
  explicit EngineCall(Model::State& model);
  explicit EngineCall(Model& model) : EngineCall(*model.state_) {}
  EngineCall(const EngineCall&) = delete;
  EngineCall& operator=(const EngineCall&) = delete;
  ~EngineCall();

  /// The opened model, for training or evaluation with a separate decoder on the same weights.
  /// `options` is overwritten with those that the model was loaded with.
  OpenedModel reopened(LoadOptions& options) const;
  /// Returns the request's index among those of this call.
  size_t submit(Request request);
  /// Which of the submitted requests an event belongs to.
  size_t index_of(const Event& event) const { return event.request - first_id_; }
  /// Throws if a request failed.
  std::span<const Event> step();
  bool busy() const { return engine_.busy(); }

 private:
  std::lock_guard<std::recursive_mutex> lock_;
  const Model::State& model_;
  Engine& engine_;
  /// The engine numbers its requests consecutively.
  RequestId first_id_ = 0;
  size_t submitted_ = 0;
};

/// The error for logits or losses that are infinite or NaN.
Error not_finite_error();

}  // namespace kbit
