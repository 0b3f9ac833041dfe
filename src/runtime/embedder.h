#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kbit/embedding.h"
#include "model/embedding_config.h"
#include "runtime/input_encoder.h"

namespace kbit {

/// The steps before and after the engine in embedding a text, under one call's EmbedOptions.
class Embedder {
 public:
  /// What it needs of a model. The references must outlive it.
  struct Source {
    const EmbeddingConfig& config;
    const text::Tokenizer& tokenizer;
    const std::optional<text::ChatFormat>& chat;
    int context;
    int hidden_size;
  };

  /// Throws if the options are invalid, or if neither they nor the config say how to pool.
  Embedder(const Source& model, const EmbedOptions& options);

  const InputEncoder& encoder() const { return encoder_; }
  const Pooling& pooling() const { return pooling_; }
  int dimensions() const { return dimensions_; }
  /// Cuts and normalizes the engine's pooled vector.
  std::vector<float> finish(std::vector<float> pooled) const;

 private:
  InputEncoder encoder_;
  Pooling pooling_;
  /// The number of leading dimensions whose length becomes 1. 0 is no normalization.
  int normalized_dimensions_ = 0;
  int dimensions_ = 0;
};

}  // namespace kbit
