// Per-layer embeddings (PLE), as in Gemma 3n and 4: a second embedding gives each of L layers an
// input of its own, of P values. With x the token embeddings, of H values, layer i's input is
//
//   p[i] = (sqrt(P) * table[token][i] + norm(projection(x)[i] / sqrt(H))) / sqrt(2)
//
// and that layer later adds it to the residual stream through a gate:
//
//   x += output_norm(output(activation(gate(x)) * p[i]))
//
// The matrices are small, so under tensor parallelism every rank holds them whole.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "nn/block_spec.h"

namespace kbit {

/// Computes p, [tokens, L * P], as a side value, and leaves the residual stream as it is. It must
/// be the first block of the first layer.
struct PerLayerEmbeddingSpec final : BlockSpecOf<PerLayerEmbeddingSpec> {
  static constexpr ModuleName kTable{121};
  static constexpr ModuleName kProjection{122};
  static constexpr ModuleName kNorm{123};

  /// The rows of the table, which are at least as many as the vocabulary's.
  int tokens = 0;
  /// P in the formula.
  int width = 0;
  /// An index into ForwardContext::side_values.
  int side_value = 0;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override { return {}; }
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int /*rank*/, int /*ranks*/) override {}
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const PerLayerEmbeddingSpec&) const = default;
};

/// Adds its layer's part of p to the residual stream.
struct PerLayerInputSpec final : BlockSpecOf<PerLayerInputSpec> {
  static constexpr ModuleName kGate{124};
  static constexpr ModuleName kOutput{125};
  static constexpr ModuleName kOutputNorm{126};

  /// These two are those of the PerLayerEmbeddingSpec.
  int width = 0;
  int side_value = 0;
  Activation activation = Activation::gelu;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override { return {}; }
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int /*rank*/, int /*ranks*/) override {}
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const PerLayerInputSpec&) const = default;
};

}  // namespace kbit
