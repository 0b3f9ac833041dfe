#pragma once

#include "backend/cpu/products.h"

namespace kbit::cpu {

/// The updates of one call of `multi_lora_linear`, taken as far as their ranks.
class LowRankUpdates final : public TileUpdates {
 public:
  /// `x` is normalized already.
  LowRankUpdates(Machine& machine, const Tensor& x, std::span<const LoraSegment> updates);

  void prefetch(int part, const Product& product) const override;
  void apply(int part, const Product& product) const override;

 private:
  template <class Visitor>
  void for_each_share(int part, const Product& product, const Visitor& visit) const;

  const Kernels& kernels_;
  std::span<const LoraSegment> updates_;
  /// Where each update's [rows, rank] starts in `middles_`.
  Scratch<std::int64_t> starts_;
  Scratch<float> middles_;
};

}  // namespace kbit::cpu
