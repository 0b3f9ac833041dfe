// transformers 5 holds the experts of an MoE block as two 3-D parameters, or stacks: `gate_up_proj`
// (`up_proj` without a gate) and `down_proj`. kbit has a module for each matrix of each expert.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "nn/module_spec.h"

namespace kbit {

/// How a family's checkpoints and adapters hold the experts. Stacks are read in every family.
struct ExpertFormat {
  /// Whether unquantized experts are saved as stacks, rather than as a tensor for each matrix.
  bool saves_stacked = false;
  /// Whether transformers loads a tensor for each matrix even so.
  bool also_loads_unstacked = false;
  /// Whether a stack is [experts, inputs, outputs] rather than [experts, outputs, inputs].
  bool transposed = false;
  /// Unless empty, what checkpoints have in place of `experts.gate_up_proj` and
  /// `experts.down_proj`.
  std::string_view stored_up;
  std::string_view stored_down;
  /// Whether PEFT applies `target_modules` to the stacks and the router, which it does for the
  /// families whose experts were modules in transformers 4. Otherwise only `target_parameters`
  /// does.
  bool peft_targets_by_module_name = false;
  /// The block's name in Family::names, and the name that transformers 5 has changed it to.
  std::pair<std::string_view, std::string_view> renamed_block;
  /// What some checkpoints append to the router's path. transformers cannot read those, so the
  /// suffix is dropped on loading.
  std::string_view router_suffix;

  /// The path of a module of the block, in transformers 5.
  std::string current_path(std::string path) const;
  /// The name in checkpoints of the stack that starts with the module `first`, which has this path.
  std::string stored_stack(const ModuleSpec& first, std::string_view path) const;
};

/// The part of the path of an expert's module that comes before `.experts.`.
std::string_view moe_block_path(std::string_view path);
/// The parameter name of the stack that starts with the module `first`, which has this path.
std::string stack_path(const ModuleSpec& first, std::string_view path);

}  // namespace kbit
