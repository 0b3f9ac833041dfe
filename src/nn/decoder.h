#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "nn/adapter.h"
#include "nn/layer.h"
#include "ops/head_loss.h"

namespace kbit {

/// The settings of a forward pass in training.
struct Training {
  Tape& tape;
  std::optional<std::uint64_t> dropout_seed;
  /// Activation checkpointing: this many layers, from the first, save only their input and run
  /// again in the backward pass.
  int checkpointed_layers = 0;
  /// Whether those inputs wait in host memory.
  bool offloads_inputs = false;
};

struct TokenScore {
  float loss;
  /// 1 if the model ranks the target first, and otherwise 0.
  float hit;
};

struct LogprobOptions {
  /// The logits are divided by it.
  float temperature = 1;
  /// Whether to compute each row's entropy and mean logit too.
  bool has_statistics = false;
  /// The gradient of every log-probability, if it is known before the pass.
  std::optional<float> constant_gradient;
};

struct TargetLogprobs {
  /// [rows, 1]. It needs no gradient if LogprobOptions::constant_gradient has seeded the backward
  /// pass.
  Value values;
  /// As Backend::cross_entropy writes them.
  Tensor scores;
};

/// The decoder that every family runs on. Under tensor parallelism it is one rank's shard, and all
/// ranks must make the same calls. Rank 0 overrides the virtual methods to have the others repeat
/// them.
class Decoder {
 public:
  Decoder(DecoderSpec spec, Parameters parameters, std::shared_ptr<Group> ranks);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  const DecoderSpec& spec() const { return spec_; }
  const Parameters& parameters() const { return parameters_; }

  /// Makes `adapter` ready for batches to name. The decoder keeps no adapter of its own. A
  /// trainable adapter must be prepared again whenever its values have changed. Under tensor
  /// parallelism a frozen one is left with only this rank's shard.
  virtual void prepare(const std::shared_ptr<Adapter>& adapter);

  /// Adds the batch to the KV cache, and returns the hidden states of its `outputs`, ready for the
  /// LM head.
  virtual Tensor forward(const Batch& batch, DecoderCache& cache);
  /// The forward pass on a tape, whose backward pass must run while the batch and the cache exist.
  Value forward(const Batch& batch, DecoderCache& cache, const Training& training);

  /// The bytes of the LM head that pruned argmax skips. See Backend::pruned_bytes.
  std::uint64_t pruned_bytes(const Backend& backend, std::int64_t requests,
                             const Adapter* adapter) const;

  // These apply the LM head. Only `logits` holds all the logits at once. `adapters` gives the
  // adapter of each row, as in Batch.
  virtual Tensor logits(const Tensor& hidden, std::span<const AdapterSegment> adapters = {}) const;
  Tensor select_tokens(const Tensor& hidden, std::span<const SampleRequest> requests,
                       std::span<const AdapterSegment> adapters = {}) const;
  /// Gives one TokenScore in each row.
  virtual Tensor token_losses(const Tensor& hidden, const Tensor& targets,
                              const Adapter* adapter) const;
  /// The log-probability of each row's target, on the tape.
  TargetLogprobs token_logprobs(const Value& hidden, const Tensor& targets, const Adapter* adapter,
                                const Training& training, const LogprobOptions& options) const;
  /// Gives each row's divergence from a teacher, and its entropy, as Backend::divergence does. If
  /// the tape is on, this seeds the gradients of `weight` times the divergences' sum.
  Tensor token_divergences(const Value& hidden, const ops::TeacherLogits& teacher,
                           const DivergenceParams& params, const Adapter* adapter,
                           const Training& training, float weight) const;
  /// Applies a score head, on the tape. Under tensor parallelism, all ranks must give the result
  /// the same gradient, which counts once.
  Value score_logits(const Value& hidden, const Adapter* adapter, const Training& training) const;
  /// The most rows whose logits `token_losses` and `token_logprobs` hold at once.
  static std::int64_t loss_chunk_rows(const DecoderSpec& spec, const Backend& backend);

 private:
  Value all_logits(const Value& hidden, const Mode& mode) const;
  /// Chooses between the fused loss and the one that materializes the logits.
  ops::HeadLossResult head_losses(const Value& hidden, const Mode& mode, ops::HeadLoss loss) const;
  Value run_layer(int index, const Value& x, const ForwardContext& context, const Mode& mode) const;

  DecoderSpec spec_;
  Parameters parameters_;
  std::shared_ptr<Group> ranks_;
  std::vector<Rope> ropes_;
  std::vector<Tensor> rope_tables_;
  std::vector<Value> side_values_;
  InputEmbedding embedding_;
  std::vector<Layer> layers_;
  int last_writer_ = spec_.last_state_writer();
  bool shares_kv_ = false;
  Normalization norm_;
  Linear head_;
};

}  // namespace kbit
