// What gated DeltaNet and Mamba-2 have in common: scan(silu(causal_conv(qkv)), gates). A sequence's
// state holds the scan's matrices, followed by the convolution's last inputs.
#pragma once

#include <cstdint>

#include "backend/recurrent.h"
#include "nn/block.h"

namespace kbit {

class ConvScan {
 public:
  ConvScan(const BuildContext& context, ConvParams conv, ScanParams scan);

  /// Returns [tokens, value width]. Move `qkv` in, so that it is freed before the scan.
  Value operator()(Value qkv, const Value& gates, const ForwardContext& context,
                   const Mode& mode) const;

  static Recurrent state(const ScanShape& shape, int taps);
  static BlockCost cost(const ScanShape& shape, bool delta_rule);

 private:
  int state_;
  ConvParams conv_;
  ScanParams scan_;
};

}  // namespace kbit
