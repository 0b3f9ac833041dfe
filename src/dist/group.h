#pragma once

#include "backend/tensor.h"

namespace kbit {

/// A tensor-parallel process group. All of its ranks call the same collectives with the same
/// shapes.
class Group {
 public:
  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Replaces `x` by its sum over all ranks.
  virtual void all_reduce_sum(const Tensor& x) = 0;
  /// `parts` has one row per rank, and each rank has filled its own. Fills in the other rows.
  virtual void all_gather(const Tensor& parts);
};

/// The group of a model without tensor parallelism.
class SingleRank final : public Group {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void all_reduce_sum(const Tensor& /*x*/) override {}
};

}  // namespace kbit
