// llama.cpp's model architectures, and the GGUF metadata keys that describe a model to it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/gguf/writer.h"
#include "model/loading/plan.h"
#include "nn/blocks/attention.h"
#include "nn/blocks/moe.h"

namespace kbit {

/// The one kind of layer that can be exported: attention, then an MLP or a mixture of experts.
struct GgufLayer {
  /// Throws if the layer consists of other blocks.
  static GgufLayer of(const DecoderSpec& spec, int layer);

  const AttentionSpec& attention;
  /// In a mixture of experts, one expert.
  const MlpSpec& mlp;
  /// Null in a dense layer.
  const MoeSpec* moe;
};

/// What llama.cpp's code for an architecture fixes, and what it leaves to the file.
struct GgufArchitecture {
  /// The architecture that computes the same function as `plan`. Throws if there is none.
  static const GgufArchitecture& of(const LoadPlan& plan);

  /// The factor to fold into a layer's queries, where no GGUF key sets the attention scale.
  float query_factor(const DecoderSpec& spec, int layer) const;
  /// The longest context in which llama.cpp computes what the model does.
  int exact_context(const DecoderSpec& spec) const;
  /// Adds the hyperparameters to `metadata`.
  void describe(const DecoderSpec& spec, int context, gguf::Metadata& metadata) const;
  /// Warnings of where llama.cpp or Ollama will differ from kbit, for a file that declares
  /// `context`.
  std::vector<std::string> warnings(const DecoderSpec& spec, int context) const;

  std::string_view name;
  RopeStyle rope_style = RopeStyle::neox;
  Activation activation = Activation::silu;
  /// Whether fused QKV and gate-up matrices stay fused.
  bool keeps_fused = false;
  /// Whether heads × head_dim may differ from the hidden size.
  bool allows_any_head_dim = true;
  /// Whether the attention's output and the MLP may have biases.
  bool allows_output_bias = false;
  enum class Head { tied_or_own, tied, own } head = Head::tied_or_own;
  bool has_llama3_rope = false;
  bool has_long_rope = false;
  /// Whether the file sets multipliers for the embeddings, the attention scores, the blocks'
  /// outputs and the logits.
  bool has_multipliers = false;
  /// Unless 0, the last of every so many layers has no RoPE.
  int nope_period = 0;
  /// Unless 0, layers use sliding-window attention by default, except the last of every so many.
  int window_period = 0;
  /// Whether llama.cpp softcaps attention scores and logits even if the file gives no softcap.
  bool always_softcaps = false;
  // llama.cpp infers these features from the number of layers. Each field is that number, or 0.
  int layers_scaled_by_width = 0;
  int layers_with_alibi = 0;
  /// The only number of layers at which llama.cpp applies RoPE. 0 means any.
  int layers_with_rope = 0;
  /// Whether Ollama runs the architecture with its own engine rather than llama.cpp.
  bool has_ollama_implementation = false;
};

}  // namespace kbit
