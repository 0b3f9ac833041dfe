// Gated DeltaNet (Yang et al. 2024), a linear attention whose state has a fixed size. With
// h = norm(x), and the scan that backend/recurrent.h describes, under the delta rule:
//
//   o = scan(silu(conv(qkv(h))), b(h), a(h))
//   x += output(head_norm(o) * silu(z(h)))
//
// Under tensor parallelism a rank holds whole key heads, with their value heads.
#pragma once

#include <memory>

#include "backend/recurrent.h"
#include "nn/block_spec.h"

namespace kbit {

struct GatedDeltaNetSpec final : BlockSpecOf<GatedDeltaNetSpec> {
  static constexpr ModuleName kNorm{60};
  static constexpr ModuleName kQkv{61};
  /// z, which gates the output.
  static constexpr ModuleName kOutputGate{62};
  /// b and a, which give each head's write strength β and time step Δ.
  static constexpr ModuleName kBeta{63};
  static constexpr ModuleName kStep{64};
  static constexpr ModuleName kConv{65};
  static constexpr ModuleName kLogRate{66};
  static constexpr ModuleName kStepBias{67};
  static constexpr ModuleName kHeadNorm{68};
  static constexpr ModuleName kOutput{69};
  static constexpr ModuleName kOutputNorm{70};

  ScanShape shape;
  /// The size of the convolution's kernel.
  int taps = 0;
  /// If set, kQkv also yields z and kBeta also yields a, so that there is no kOutputGate or kStep.
  /// Their rows are then sorted by key head: q, k, v and z of each, and b and a of each.
  bool interleaved = false;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override;
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int rank, int ranks) override;
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const GatedDeltaNetSpec&) const = default;
};

}  // namespace kbit
