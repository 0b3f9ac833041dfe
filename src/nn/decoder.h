#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "nn/adapter.h"
#include "nn/layers.h"

namespace kbit {

/// The one decoder that every family runs on.
class Decoder {
 public:
  Decoder(DecoderSpec spec, const Parameters& parameters, std::shared_ptr<Group> ranks);

  const DecoderSpec& spec() const { return spec_; }

  /// Applies `adapter`, which may be null, from now on.
  void use(std::shared_ptr<Adapter> adapter);
  /// Must be called after the adapter's values have changed.
  void refresh();

  /// Adds the batch to the cache, and returns the hidden states of its `outputs`, ready for the
  /// head.
  Tensor forward(const Batch& batch, Cache& cache);

  // Three uses of the head. Only the first makes all the logits at once.
  Tensor logits(const Tensor& hidden) const;
  Tensor select_tokens(const Tensor& hidden, std::span<const Draw> draws) const;
  Tensor token_losses(const Tensor& hidden, const Tensor& targets) const;

 private:
  struct Layer {
    Attention attention;
    std::variant<Mlp, Experts> mlp;
  };

  Tensor embed(const Batch& batch) const;

  DecoderSpec spec_;
  std::shared_ptr<Group> ranks_;
  Tensor embedding_;
  Tensor position_embedding_;
  std::vector<Rotary> rotaries_;
  std::vector<Tensor> rotary_tables_;
  std::vector<Layer> layers_;
  Norm norm_;
  Head head_;
};

}  // namespace kbit
