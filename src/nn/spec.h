// A decoder described as data. Families fill this in; nothing else asks which family it runs.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "nn/rotary.h"

namespace kbit {

struct AttentionSpec {
  AttentionShape shape;
  /// Multiplies the scores.
  float scale = 1;
  bool qkv_bias = false;
  bool output_bias = false;
  /// An index into DecoderSpec::rotaries.
  int rotary = 0;
};

struct MlpSpec {
  int width = 0;
  Activation activation = Activation::silu;
  bool bias = false;
};

struct LayerSpec {
  AttentionSpec attention;
  MlpSpec mlp;
};

struct DecoderSpec {
  int vocab_size = 0;
  int hidden_size = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  /// Whether the head may use the embedding's weights.
  bool tied_head = false;
  std::vector<RotarySpec> rotaries;
  std::vector<LayerSpec> layers;
};

/// What a module does in the decoder.
enum class Role {
  embedding,
  attention_norm,
  query,
  key,
  value,
  attention_output,
  mlp_norm,
  gate,
  up,
  down,
  final_norm,
  head,
};

struct ModuleId {
  Role role;
  /// -1 outside the layers.
  int layer = -1;

  auto operator<=>(const ModuleId&) const = default;
};

enum class ModuleKind { table, norm, linear };

struct ModuleSpec {
  ModuleId id;
  ModuleKind kind;
  /// The weight's shape. A norm has one row.
  std::int64_t rows;
  std::int64_t cols;
  bool has_bias = false;
};

/// Every module that the decoder needs, in the order that a forward pass uses them.
std::vector<ModuleSpec> modules_of(const DecoderSpec& spec);

}  // namespace kbit
