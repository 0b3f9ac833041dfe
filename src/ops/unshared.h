// Shared prefixes in the operations that mix tokens: attention, convolutions and scans.
//
// A training batch may hold a prompt once for all its completions. Row-wise operations need not
// know that. The others gather whole sequences, a part of the batch at a time:
//
//   batch          P a b c
//   whole          P a P b  |  P c       two parts, neither with more rows than the batch may have
//   own rows       P a . b  |  . c       the results that go back to the batch
//
// The backward pass gathers its input again, so that nothing is saved twice, and the gradients of
// all copies of P add up.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "backend/backend.h"
#include "backend/recurrent.h"

namespace kbit::ops {

/// Consecutive sequences of a batch, each with its own copy of its prefix.
struct UnsharedPart {
  /// Copies the whole sequences' rows from a tensor with a row for each token of the batch.
  Tensor gather(const Tensor& x) const { return x.backend().gather_rows(x, sources); }
  /// The gradient of a result on the whole sequences. It is zero in the copies of a prefix.
  Tensor spread(const Tensor& dy) const;
  /// The backward pass of `gather`. If `dx` is absent, it starts as `rows` rows of zeros.
  void add_gradient(const Tensor& d_whole, std::int64_t rows, Tensor& dx) const;

  /// [whole rows, 1]: the row of the batch that each is a copy of.
  Tensor sources;
  /// [own rows, 1]: where the batch's rows from `first_row` on are among the whole rows.
  Tensor own_rows;
  std::int64_t first_row = 0;
  /// These two describe the whole rows.
  BatchLayout layout;
  RecurrentState state;
};

/// Runs a forward operation on each part, and returns its results for the rows of the batch.
Tensor mix_unshared(std::span<const UnsharedPart> parts,
                    const std::function<Tensor(const UnsharedPart&)>& mix);

}  // namespace kbit::ops
