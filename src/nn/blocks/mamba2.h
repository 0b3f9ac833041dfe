// Mamba-2 (Dao and Gu 2024), a selective state space model (SSM). With the scan that
// backend/recurrent.h describes, whose queries, keys and values are C, B and u:
//
//   z, u, B, C, dt = input(norm(x))
//   o = scan(silu(conv(C, B, u)), dt)
//   x += output(gated_norm(o * silu(z)))
//
// The heads form groups. A group shares one B and one C, and the gated norm treats it by itself.
// Under tensor parallelism the ranks that divide a group's heads each compute its B and C.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>

#include "backend/recurrent.h"
#include "nn/block_spec.h"

namespace kbit {

struct Mamba2Spec final : BlockSpecOf<Mamba2Spec> {
  static constexpr ModuleName kNorm{75};
  static constexpr ModuleName kInput{76};
  /// Its channels are stored in the order u, B, C.
  static constexpr ModuleName kConv{77};
  static constexpr ModuleName kLogRate{78};
  static constexpr ModuleName kStepBias{79};
  static constexpr ModuleName kSkip{80};
  static constexpr ModuleName kGatedNorm{81};
  static constexpr ModuleName kOutput{82};
  static constexpr ModuleName kOutputNorm{83};

  /// `key_heads` is the number of groups, `key_dim` the state size and `value_dim` the head size.
  ScanShape shape;
  /// The size of the convolution's kernel.
  int taps = 0;
  bool conv_bias = false;
  bool projection_bias = false;
  /// The bounds of the time step.
  float min_step = 0;
  float max_step = std::numeric_limits<float>::infinity();
  /// Where ranks divide a group, the gated norm works on the values of all ranks. This counts those
  /// of the other ranks.
  std::int64_t foreign_values = 0;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override;
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int rank, int ranks) override;
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const Mamba2Spec&) const = default;
};

}  // namespace kbit
