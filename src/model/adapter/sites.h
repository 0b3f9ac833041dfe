// The places in a model where PEFT can attach an adapter.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/loading/plan.h"

namespace kbit {

/// What every name in an adapter's file starts with.
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

/// transformers once had a module for each matrix of each expert. It now has two parameters for all
/// the experts of a layer: `gate_up_proj` and `down_proj`.
enum class ExpertLayout { separate, stacked };

/// A module, or one stack of experts.
struct Site {
  std::string path;
  /// The name that `target_parameters` matches. Empty unless the site is a stack of experts or
  /// their router.
  std::string parameter;
  /// The module, with the rows of all its fused parts. For a stack, its first expert's.
  ModuleSpec spec;
  int parts = 1;
  /// The number of experts in a stack, or 0.
  int experts = 0;
  /// Whether its weight is stored as [inputs, outputs].
  bool transposed = false;

  /// The name that `rank_pattern` and `alpha_pattern` match.
  const std::string& key() const { return parameter.empty() ? path : parameter; }
};

/// Lists the sites, which leave out raw tensors and convolutions. A module with several aliases
/// gets the path that a saved adapter's `tensors` use.
std::vector<Site> sites_of(const LoadPlan& model, ExpertLayout layout, const TensorIndex& tensors);

/// The layout that a saved adapter was made for.
ExpertLayout layout_of_saved(const Family& family, bool targets_parameters,
                             const TensorIndex& tensors);

}  // namespace kbit
