// A decoder described as data. Families fill this in; nothing else asks which family it runs.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "nn/block_spec.h"
#include "nn/rope.h"
#include "nn/state.h"

namespace kbit {

struct LayerSpec {
  static constexpr ModuleName kOutputScale{120};

  /// Each block adds its output to the residual stream, in this order.
  std::vector<AnyBlockSpec> blocks;
  /// Whether the layer ends by multiplying the whole stream by the stored scalar kOutputScale.
  bool scales_output = false;

  /// The layer's block of one kind, or null.
  template <class Spec>
  const Spec* find() const {
    for (const AnyBlockSpec& block : blocks) {
      if (const Spec* found = block.as<Spec>()) return found;
    }
    return nullptr;
  }
  /// The cost of all its blocks, including the copies of the residual stream that they save.
  BlockCost cost(const DecoderSpec& decoder) const;

  bool operator==(const LayerSpec&) const = default;
};

/// How the norms of one ModuleName differ from the model's others.
struct NormOverride {
  std::optional<float> epsilon;
  std::optional<float> weight_offset;
  /// Whether the model lacks this norm, as OLMo 3's blocks lack theirs on the input.
  bool absent = false;

  bool operator==(const NormOverride&) const = default;
};

/// The settings of a model's norms.
struct NormSpec {
  float epsilon = 0;
  /// LayerNorm, which subtracts the mean and has a bias, instead of RMSNorm.
  bool layer_norm = false;
  /// Added to the stored weights. Gemma's norms multiply by 1 + w.
  float weight_offset = 0;
  /// Whether blocks normalize their outputs as well as their inputs (sandwich norm).
  bool on_outputs = false;
  std::map<ModuleName, NormOverride> overrides;

  /// The settings of the norms of one name, with their overrides applied.
  float epsilon_of(ModuleName name) const;
  float weight_offset_of(ModuleName name) const;
  bool is_absent(ModuleName name) const;

  bool operator==(const NormSpec&) const = default;
};

/// The LM head, or the score head that a classifier has in its place.
struct HeadSpec {
  /// Whether the head may use the embedding's weights.
  bool tied = false;
  /// Whether each row of the weight is scaled to a length of 1 (Baichuan 2's NormHead).
  bool normalize_rows = false;
  /// Multiplies the logits. It is applied to the head's input, so that fused kernels need not know.
  float scale = 1;
  /// Unless 0, the softcap on the logits.
  float softcap = 0;
  /// Under tensor parallelism, the size of each rank's shard of the vocabulary. Otherwise empty.
  std::vector<std::int64_t> vocab_shards;
  /// Unless 0, this is a score head with so many outputs. Every rank then holds all of it.
  int labels = 0;

  bool operator==(const HeadSpec&) const = default;
};

struct DecoderSpec {
  int vocab_size = 0;
  int hidden_size = 0;
  int max_positions = 0;
  /// Whether the token embeddings go through an RMSNorm without a weight.
  bool normalizes_embeddings = false;
  /// Multiplies the token embeddings.
  float embedding_scale = 1;
  /// Multiplies each block's output before it is added to the residual stream.
  float residual_scale = 1;
  /// Whether learned position embeddings are added to the token embeddings.
  bool learned_positions = false;
  NormSpec norm;
  HeadSpec head;
  /// The RoPE variants in use. Blocks refer to them by index, so that they share their tables.
  std::vector<RopeSpec> ropes;
  std::vector<LayerSpec> layers;
  /// The number of ForwardContext::side_values.
  int side_values = 0;

  /// All blocks of one kind, in the order of the layers.
  template <class Spec>
  std::vector<std::reference_wrapper<Spec>> blocks() {
    std::vector<std::reference_wrapper<Spec>> found;
    for (LayerSpec& layer : layers) {
      for (AnyBlockSpec& block : layer.blocks) {
        if (Spec* spec = block.as<Spec>()) found.emplace_back(*spec);
      }
    }
    return found;
  }
  /// The state of each block that has one, in the order of the layers.
  std::vector<StateSpec> states() const;
  /// The index in `states` of a layer's first state.
  int first_state(int layer) const;
  /// The last layer that writes a state. Later ones run only on the tokens whose logits are wanted.
  int last_state_writer() const;
  /// The number of logits that the head gives for a token.
  int head_outputs() const { return head.labels != 0 ? head.labels : vocab_size; }
  /// The size of all side values together, for one token.
  std::int64_t side_width() const;
  /// The decoder that one tensor-parallel rank runs.
  DecoderSpec shard(int rank, int ranks) const;
  /// The length past which LongRoPE changes its frequencies, so that a sequence's KV cache must be
  /// computed again.
  std::optional<int> switch_length() const;

  bool operator==(const DecoderSpec&) const = default;
};

/// Every module of the decoder, in the order in which a forward pass uses them.
std::vector<ModuleSpec> modules_of(const DecoderSpec& spec);

}  // namespace kbit
