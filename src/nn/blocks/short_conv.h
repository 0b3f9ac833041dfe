// The gated short convolution of LFM2: a depthwise causal convolution between two gates, with no
// activation. Its state is the convolution's last inputs.
//
//   b, c, u = input(norm(x))
//   x += output(c * conv(b * u))
#pragma once

#include <memory>

#include "nn/block_spec.h"

namespace kbit {

struct ShortConvSpec final : BlockSpecOf<ShortConvSpec> {
  static constexpr ModuleName kNorm{90};
  static constexpr ModuleName kInput{91};
  static constexpr ModuleName kConv{92};
  static constexpr ModuleName kOutput{93};
  static constexpr ModuleName kOutputNorm{94};

  int channels = 0;
  /// The size of the convolution's kernel.
  int taps = 0;
  /// Whether the convolution and both projections have biases.
  bool bias = false;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override;
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int rank, int ranks) override;
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const ShortConvSpec&) const = default;
};

}  // namespace kbit
