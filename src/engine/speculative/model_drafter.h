#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/cache_manager.h"
#include "engine/speculative/drafter.h"
#include "nn/decoder.h"
#include "nn/decoder_cache.h"

namespace kbit {

/// Drafts with a smaller model that has the target's tokenizer. It samples with the request's own
/// settings and noise, so its token is the target's wherever their logits are close.
///
/// It has its own KV cache and prefix cache, and catches up on a sequence only when asked. If it
/// may not prefill all of a long sequence, it starts from the last tokens, and reads more later.
class ModelDrafter final : public Drafter {
 public:
  /// The most tokens in one of its forward passes.
  static constexpr int kBatchTokens = 256;

  struct Settings {
    CacheFormat format;
    CacheSize cache;
    /// It does not draft for a longer sequence.
    int context;
    /// The two models may pad their embeddings to different sizes.
    int target_vocab_size;
    /// See Drafter::relative_cost.
    double relative_cost;
  };

  /// `adapter` is the draft model's own, and may be null.
  ModelDrafter(Backend& backend, std::unique_ptr<Decoder> decoder,
               std::shared_ptr<const Adapter> adapter, const Settings& settings);

  double relative_cost() const override { return settings_.relative_cost; }
  std::optional<int> prepare(const DraftRequest& request, int max_tokens) override;
  void propose(std::span<const DraftRequest> requests, std::span<Proposal> proposals) override;
  void commit(const Sequence& sequence) override;
  void release(const Sequence& sequence) override;

 private:
  /// The draft model's copy of a target's sequence. Token i is the target's `skipped + i`, except
  /// that the first, which may be BOS, always stays.
  struct Mirror : Sequence {
    int skipped = 0;
    /// From the step's first pass until `commit`, the cache is reserved up to `reserved` tokens,
    /// of which `certain` are no draft tokens, and `drafted` have been through the model.
    /// Otherwise `reserved` is 0.
    int reserved = 0;
    int certain = 0;
    int drafted = 0;
  };

  /// Appends the target's tokens up to `end` that the mirror lacks.
  void follow(Mirror& mirror, const Sequence& target, int end) const;
  void restart(Mirror& mirror, const DraftRequest& request, int skipped);
  /// Computes all tokens but the last, and returns their number. 0 if the cache has no room.
  int prefill(Mirror& mirror);
  bool reserve_draft(Mirror& mirror, const DraftRequest& request, int sequences);
  /// Adds the tokens that the draft model has not seen to the batch, and asks for the last logits.
  void add_to_batch(Mirror& mirror);
  Tensor forward(int tokens, int outputs);
  Proposal sample(const DraftRequest& request, const Tensor& logits);
  /// Applies the request's penalties, bias and grammar to `logits_`. False if it has none that the
  /// device's sampler cannot apply.
  bool edit_logits(const DraftRequest& request, SamplingParams& sampling);

  Backend& backend_;
  std::unique_ptr<Decoder> decoder_;
  std::shared_ptr<const Adapter> adapter_;
  Settings settings_;
  DecoderCache cache_;
  CacheManager cache_manager_;
  BatchBuilder builder_;
  std::map<const Sequence*, Mirror> mirrors_;
  /// One row, padded with minus infinity to both vocabularies.
  std::vector<float> logits_;
  /// The text of the draft so far, for a grammar.
  std::string draft_bytes_;
};

}  // namespace kbit
