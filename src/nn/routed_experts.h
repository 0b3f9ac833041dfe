#pragma once

#include "nn/block.h"
#include "nn/blocks/moe.h"
#include "nn/grouped_linear.h"

namespace kbit {

/// The router and the routed experts of an MoE layer, without its norms and its shared expert.
class RoutedExperts {
 public:
  RoutedExperts(const MoeSpec& spec, const BuildContext& context);

  /// Returns Σ p[e] * expert[e](x) + residual, where the router chooses p from `router_input`.
  /// `residual` may be absent. Under tensor parallelism this is one rank's term of the sum.
  Value operator()(const Value& x, const Value& router_input, const Value& residual,
                   const Mode& mode) const;

 private:
  /// A row for each entry of `choices`.
  Value outputs(const Value& x, const Tensor& choices, const Mode& mode) const;

  MoeSpec spec_;
  RouterTensors router_tensors_;
  Linear router_;
  Linear latent_down_;
  GroupedLinear up_;
  GroupedLinear down_;
  Linear latent_up_;
  Group* ranks_;
};

}  // namespace kbit
