// The feed-forward block (MLP). With h = norm(x):
//
//   gated (SwiGLU, GeGLU):  x += down(activation(gate(h)) * up(h))
//   plain:                  x += down(activation(up(h)))
#pragma once

#include <memory>

#include "backend/backend.h"
#include "nn/block_spec.h"

namespace kbit {

struct MlpSpec final : BlockSpecOf<MlpSpec> {
  static constexpr ModuleName kNorm{10};
  static constexpr ModuleName kGate{11};
  static constexpr ModuleName kUp{12};
  static constexpr ModuleName kDown{13};
  static constexpr ModuleName kOutputNorm{18};

  /// The intermediate size.
  int width = 0;
  Activation activation = Activation::silu;
  bool gated = true;
  bool bias = false;

  /// Adds only the linear modules, under the given names. The MLP's input and output have `outer`
  /// values, or the hidden size if that is 0.
  void list_projections(ModuleList& list, ModuleName gate, ModuleName up, ModuleName down,
                        int outer = 0) const;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override { return {}; }
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int rank, int ranks) override;
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const MlpSpec&) const = default;
};

}  // namespace kbit
