#pragma once

#include <vector>

#include "nn/linear.h"

namespace kbit {

/// The experts of an MoE layer as one operation, which has a backward pass and takes adapters.
/// Where neither is needed, it is two grouped matmuls. Its fallback gathers each expert's tokens
/// and runs that expert's linear layers on them.
class GroupedMlp {
 public:
  /// `up` and `down` have an entry for each expert.
  GroupedMlp(std::vector<Linear> up, std::vector<Linear> down, Activation activation, bool gated);

  /// `experts` is [tokens, top_k]. The result has a row for each of its entries.
  Value operator()(const Value& x, const Tensor& experts, const Mode& mode) const;

 private:
  bool is_adapted(const Mode& mode) const;
  Value expert_by_expert(const Value& x, const Tensor& experts, const Mode& mode) const;

  std::vector<Linear> up_;
  std::vector<Linear> down_;
  Activation activation_;
  bool gated_;
  std::vector<std::vector<Weights>> up_groups_;
  std::vector<std::vector<Weights>> down_groups_;
  /// False if the experts are sharded and only some are int8: see ops::with_shared_int8_scale.
  bool have_same_shapes_ = true;
};

}  // namespace kbit
