#pragma once

#include "backend/cpu/matmul.h"

namespace kbit::cpu {

/// The LoRA updates of one batch. The constructor computes scale · x · Aᵀ, and `apply` adds its
/// product with Bᵀ.
class LoraUpdates final : public TileUpdates {
 public:
  /// `x` is normalized already.
  LoraUpdates(Machine& machine, const Tensor& x, std::span<const LoraSegment> updates);

  void prefetch(int part, const MatmulArgs& args) const override;
  void apply(int part, const MatmulArgs& args) const override;

 private:
  template <class Visitor>
  void for_each_expand(int part, const MatmulArgs& args, const Visitor& visit) const;

  const Kernels& kernels_;
  std::span<const LoraSegment> updates_;
  /// Where each update's [rows, rank] starts in `middles_`.
  Scratch<std::int64_t> starts_;
  Scratch<float> middles_;
};

}  // namespace kbit::cpu
