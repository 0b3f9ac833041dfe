// A module is a weight with an optional bias, as in PyTorch. Blocks declare their modules, and the
// planner, the loader, the quantization policy and the adapters work from those declarations.
#pragma once

#include <compare>
#include <cstdint>

#include "nn/sharding.h"

namespace kbit {

/// Identifies a module within its layer. The named ones belong to the decoder itself. Each block
/// defines constants for its own, with numbers that no other block uses. The numbers seed dropout,
/// so changing one would change the result of every resumed run.
enum class ModuleName : int {
  none = -1,
  embedding = 0,
  position_embedding = 1,
  final_norm = 19,
  head = 20
};

struct ModuleId {
  ModuleName name;
  /// -1 for a module outside the layers.
  int layer = -1;
  /// -1 for a module that is not part of an expert.
  int expert = -1;

  /// Projections of one input have consecutive names. Gives the one `offset` places from this.
  ModuleId sibling(int offset) const {
    return {static_cast<ModuleName>(static_cast<int>(name) + offset), layer, expert};
  }
  auto operator<=>(const ModuleId&) const = default;
};

enum class ModuleKind {
  embedding,
  norm,
  linear,
  /// A bare vector such as `A_log` or attention sinks, whose tensor has no `.weight` in its name.
  raw,
  /// A depthwise convolution, stored as [channels, 1, taps].
  convolution,
};

struct ModuleSpec {
  ModuleId id;
  ModuleKind kind;
  /// The weight's shape: [outputs, inputs] for a linear module, and [channels, taps] for a
  /// convolution. A norm and a raw tensor have one row.
  std::int64_t rows;
  std::int64_t cols;
  bool has_bias = false;
  Sharding sharding;
  /// Linear modules that read the same input, such as Q, K and V, form a group. This is the
  /// module's place in its group, and the size of the group.
  int group_index = 0;
  int group_size = 1;
  /// For an expert's module: the number of experts in its block, and how many each token uses.
  int experts = 0;
  int top_k = 0;
  /// For a sharded norm: the number of equal runs of channels that are normalized separately.
  int norm_groups = 0;
  /// Unless 0, the module is MLA's up projection, in which each head has this many rows for its key
  /// and then those for its value. It is also loaded as AbsorbedHeads.
  int absorbed_key_dim = 0;
  /// An MoE router that transformers holds as a bare parameter. It is never quantized, since a
  /// small error could select another expert.
  bool is_router = false;
  /// A tiny linear module whose errors matter much, such as a gate with one row for each head. It
  /// is quantized only with --quantize-sensitive, which an explicit quantization config implies.
  bool is_sensitive = false;
  /// A buffer in PyTorch's sense: it is stored, but does not count as a parameter.
  bool is_buffer = false;
  /// Whether PEFT adapts the module when a config has no `target_modules`.
  bool is_default_lora_target = false;
  /// An embedding that is not worth a GPU's memory. Its rows are looked up on the host.
  bool stays_on_host = false;

  /// Whether the weight is stored with one axis.
  bool is_vector() const { return kind == ModuleKind::norm || kind == ModuleKind::raw; }
  /// Whether the module is linear or an embedding, which is what LoRA can adapt.
  bool is_matrix() const { return kind == ModuleKind::linear || kind == ModuleKind::embedding; }
  /// The size of the bias, or 0.
  std::int64_t biases() const {
    if (!has_bias) return 0;
    return is_vector() ? cols : rows;
  }
  /// The fraction of all tokens that pass through the module, on average.
  double active_fraction() const { return experts == 0 ? 1 : static_cast<double>(top_k) / experts; }
};

}  // namespace kbit
