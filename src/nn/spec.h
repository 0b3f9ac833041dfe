// A decoder described as data. Families fill this in; nothing else asks which family it runs.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "nn/rope.h"
#include "nn/state.h"

namespace kbit {

struct AttentionSpec {
  AttentionShape shape;
  /// These three are AttentionParams's.
  float scale = 1;
  float softcap = 0;
  int window = 0;
  bool alibi = false;
  bool qkv_bias = false;
  bool output_bias = false;
  /// Whether each query and key head is normalized before it turns.
  bool qk_norm = false;
  /// An index into DecoderSpec::ropes.
  std::optional<int> rope;
  /// The query heads that other ranks hold.
  int heads_before = 0;
  int heads_after = 0;

  bool operator==(const AttentionSpec&) const = default;
};

/// A mixture of MLPs, of which a router chooses some for each token.
struct ExpertsSpec {
  int count = 0;
  int top_k = 0;
  /// Whether the shares of the chosen ones are made to add up to 1.
  bool renormalize = true;

  bool operator==(const ExpertsSpec&) const = default;
};

struct MlpSpec {
  int width = 0;
  Activation activation = Activation::silu;
  bool gated = true;
  bool bias = false;
  std::optional<ExpertsSpec> experts;

  bool operator==(const MlpSpec&) const = default;
};

struct LayerSpec {
  AttentionSpec attention;
  MlpSpec mlp;

  bool operator==(const LayerSpec&) const = default;
};

struct NormSpec {
  float epsilon = 0;
  /// A layer norm, with a bias, rather than an RMS norm.
  bool layer_norm = false;
  /// Added to the stored weights.
  float weight_offset = 0;
  /// Whether attention and the MLP normalize their outputs as well as their inputs.
  bool on_outputs = false;

  bool operator==(const NormSpec&) const = default;
};

struct HeadSpec {
  /// Whether it may use the embedding's weights.
  bool tied = false;
  /// Whether its rows are scaled to a length of 1.
  bool unit_rows = false;
  /// As in LinearOptions.
  float softcap = 0;
  /// Under several ranks, how many tokens of the vocabulary each one has.
  std::vector<std::int64_t> shares;

  bool operator==(const HeadSpec&) const = default;
};

struct DecoderSpec {
  int vocab_size = 0;
  int hidden_size = 0;
  int max_positions = 0;
  float embedding_scale = 1;
  /// Whether a table of positions is added to the embeddings.
  bool learned_positions = false;
  NormSpec norm;
  HeadSpec head;
  std::vector<RopeSpec> ropes;
  std::vector<LayerSpec> layers;

  /// Past this many tokens, a sequence's earlier tokens change too and must be computed again.
  std::optional<int> switch_length() const;
  /// What each layer keeps in a DecoderCache.
  std::vector<StateSpec> states() const;

  bool operator==(const DecoderSpec&) const = default;
};

/// What a module does in the decoder.
enum class Role {
  embedding,
  position_embedding,
  attention_norm,
  query,
  key,
  value,
  query_norm,
  key_norm,
  attention_output,
  attention_output_norm,
  mlp_norm,
  gate,
  up,
  down,
  router,
  expert_gate,
  expert_up,
  expert_down,
  mlp_output_norm,
  final_norm,
  head,
};

struct ModuleId {
  Role role;
  /// -1 outside the layers, and outside the experts.
  int layer = -1;
  int expert = -1;

  auto operator<=>(const ModuleId&) const = default;
};

enum class ModuleKind { embedding, norm, linear };

struct ModuleSpec {
  ModuleId id;
  ModuleKind kind;
  /// The weight's shape. A norm has one row.
  std::int64_t rows;
  std::int64_t cols;
  bool has_bias = false;

  /// The size of its bias, or 0.
  std::int64_t biases() const {
    if (!has_bias) return 0;
    return kind == ModuleKind::norm ? cols : rows;
  }
};

/// Every module that the decoder needs, in the order that a forward pass uses them.
std::vector<ModuleSpec> modules_of(const DecoderSpec& spec);

}  // namespace kbit
