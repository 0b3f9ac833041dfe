#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <span>
#include <vector>

#include "nn/block.h"

namespace kbit {

/// The same linear layer of all experts of an MoE block, as one grouped matmul that has a backward
/// pass and takes LoRA adapters.
class GroupedLinear {
 public:
  /// The projections are those of `names` that the model has.
  GroupedLinear(const BuildContext& context, std::initializer_list<ModuleName> names, int experts);

  /// `choices` is [tokens, top_k], and the result has a row for each of its entries. `x` has a row
  /// for each entry or for each token.
  Value operator()(const Value& x, const Tensor& choices, const Mode& mode,
                   Activation activation = Activation::none, bool gated = false) const;

 private:
  /// What one adapter adds to the projections.
  struct Updates {
    std::span<const GroupedLora> all() const { return {terms.data(), count}; }

    std::array<GroupedLora, ops::kMaxProjections> terms{};
    size_t count = 0;
  };

  /// Gives nothing if the adapter does more than the grouped matmul can. It may be null.
  std::optional<Updates> updates_of(const Adapter* adapter, const Mode& mode) const;
  /// Runs each expert's own Linear. This serves calibration, which observes each expert's input,
  /// and adapters from before transformers stacked its experts, which may have DoRA or dropout.
  Value expert_by_expert(const Value& x, const Tensor& choices, const Mode& mode,
                         const Linear::Steps& steps) const;

  /// The projections of expert 0.
  std::vector<ModuleId> ids_;
  std::vector<Linear> experts_;
  std::vector<std::vector<Weights>> groups_;
  /// False if the experts are sharded and only some are int8: see ops::with_shared_int8_scale.
  bool have_same_shapes_ = true;
  /// Each segment's updates. They are kept between calls, so that a decode step allocates nothing.
  mutable std::vector<Updates> segment_updates_;
};

}  // namespace kbit
