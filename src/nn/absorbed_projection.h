// MLA's up projection, absorbed into the queries and the results, so that attention can run on the
// latents l. With Wk and Wv a head's key rows and value rows of the matrix:
//
//   q · (Wk l) = (Wkᵀ q) · l          Σ p (Wv l) = Wv (Σ p l)
//
// An adapter enters both products. Its bias adds the same to all scores of a query, which the
// softmax ignores, and since Σ p = 1 it is added to a result once. There is no backward pass.
#pragma once

#include <cstdint>
#include <memory>

#include "base/range.h"
#include "nn/mode.h"
#include "nn/parameters.h"

namespace kbit {

class AbsorbedProjection {
 public:
  /// The module must have a ModuleSpec::absorbed_key_dim.
  AbsorbedProjection(const Parameters& parameters, ModuleId id);

  /// Wkᵀ q for each head: [tokens, heads * key size] to [tokens, heads * latent size].
  Value to_latent(const Value& queries, const Mode& mode) const;
  /// Wv y for each head: [tokens, heads * latent size] to [tokens, heads * value size].
  Value from_latent(const Value& results, const Mode& mode) const;

 private:
  enum class Direction { to_latent, from_latent };

  /// The rows that the direction uses, among those of one head.
  Range rows_for(Direction direction) const;
  /// The product with the frozen matrix, or with the weight that the adapter has in its place.
  Tensor base(const Tensor& x, Direction direction, const ModuleAdapter* adapter) const;
  /// Multiplies each head of `x` by its rows of `matrix`, which has the up projection's rows.
  void multiply_heads(const Tensor& x, const Tensor& matrix, Direction direction, const Tensor& y,
                      Into into) const;
  /// The direction's part of a row that has a value for each output of the up projection.
  Tensor part_of(const Tensor& row, Direction direction) const;
  /// `x` times DoRA's factors, if the adapter has those.
  Tensor rescaled(const Tensor& x, const Lora& lora, Direction direction) const;
  Tensor head_numbers(Backend& backend, std::int64_t tokens) const;

  ModuleId id_;
  AbsorbedHeads weights_;
  std::shared_ptr<Tensor> head_numbers_;
  std::int64_t heads_;
  std::int64_t key_dim_;
  std::int64_t value_dim_;
  std::int64_t latent_dim_;
};

}  // namespace kbit
