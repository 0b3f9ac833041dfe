// llama.cpp's model architectures: what its code for each one fixes, and what it leaves to the
// file.
#pragma once

#include <string_view>
#include <vector>

#include "formats/gguf/reader.h"
#include "model/families/families.h"
#include "model/gguf/tensor.h"

namespace kbit {

class GgufConfigReader;
struct GgufLayout;

/// The cure for a model that GGUF cannot hold.
inline constexpr std::string_view kMergeInstead =
    "`kbit merge` writes a checkpoint that transformers and vLLM run";

struct GgufArchitecture {
  /// The architecture for a model of `family`. Throws if the family has none.
  static const GgufArchitecture& of(const Family& family, const DecoderSpec& spec);
  /// The architecture that a file names. Throws if it is not supported.
  static const GgufArchitecture& of(const gguf::Reader& file);

  /// Unless `holds`, throws an Error that names `feature` as something that the model has and this
  /// architecture lacks.
  void require(bool holds, std::string_view feature) const;
  bool has_windows() const { return window_period != 0 || lists_windows; }

  std::string_view name;
  /// What the converter calls the same network inside a multimodal model, if that differs.
  std::string_view multimodal_name;
  /// Completes the config of a file that is being read.
  void (*read_config)(GgufConfigReader& file) = nullptr;
  /// The tensors whose names differ from those that their blocks give them.
  std::vector<GgufName> names;

  // Layers.

  /// Whether a layer is a single block, instead of a token mixer followed by an MLP.
  bool one_block_a_layer = false;
  /// Whether some layers must be recurrent.
  bool is_hybrid = false;
  /// Whether the KV heads and the MLP's width are given for each layer, as 0 where it has none.
  bool lists_layer_sizes = false;
  Activation activation = Activation::silu;
  /// Whether fused QKV and gate-up matrices stay fused.
  bool keeps_fused = false;
  /// Whether heads × head_dim may differ from the hidden size.
  bool allows_any_head_dim = true;
  /// Whether the attention's output and the MLP may have biases.
  bool allows_output_bias = false;
  /// Whether attention scores are left unscaled, instead of being divided by sqrt(head_dim).
  bool has_unscaled_scores = false;
  /// Whether llama.cpp softcaps attention scores and logits even if the file gives no softcap.
  bool always_softcaps = false;
  enum class Head { tied_or_own, tied, own } head = Head::tied_or_own;
  /// What the file can multiply by a constant. `all` is the embeddings, the attention scores, the
  /// blocks' outputs and the logits.
  enum class Multipliers { none, logits, all } multipliers = Multipliers::none;

  // Mixtures of experts.

  /// Which MLPs are mixtures.
  enum class Experts { all_or_none, all, after_dense_layers } experts = Experts::all_or_none;
  bool needs_shared_expert = false;

  // Positions.

  RopeStyle rope_style = RopeStyle::neox;
  /// Whether the tensor `rope_freqs` divides the frequencies of the full-attention layers.
  enum class RopeDivisors { none, optional, required } rope_divisors = RopeDivisors::none;
  bool has_long_rope = false;
  /// Whether queries may grow with their position, as in Llama 4.
  bool has_query_scaling = false;
  /// Whether the architecture's published models have YaRN with `truncate` off. llama.cpp truncates
  /// all the same, so refusing that would refuse them all. It gets a warning instead.
  bool expects_untruncated_yarn = false;
  /// How the RoPE of sliding-window layers relates to that of the others: it is the same, it lacks
  /// the scaling, or it also has a base of its own.
  enum class SlidingRope { same, unscaled, own_base } sliding_rope = SlidingRope::same;
  /// Unless 0, the last of every so many layers has no RoPE.
  int nope_period = 0;
  /// Whether only the sliding-window layers have RoPE.
  bool has_nope_full_layers = false;
  /// Unless 0, layers use sliding-window attention by default, except the last of every so many.
  int window_period = 0;
  /// Whether there are sliding windows without such a default.
  bool lists_windows = false;

  // llama.cpp infers these features from the number of layers. Each field is that number, or 0.

  int layers_scaled_by_width = 0;
  int layers_with_alibi = 0;

  /// Whether a SentencePiece-style tokenizer is stored with its merges, as Gemma 4's is.
  bool prefers_merges = false;
  /// Whether Ollama runs the architecture with code of its own that lacks YaRN's attention factor.
  bool ollama_lacks_yarn = false;
  /// Whether Ollama writes prompts with code of its own, whatever the Modelfile's template says.
  bool has_ollama_template = false;

  /// Names the architecture that a model needs in place of this one, if any. May be null.
  std::string_view (*instead)(const DecoderSpec& spec) = nullptr;
  /// Adds the keys and makes the checks that only this architecture has. May be null.
  void (*finish)(GgufLayout& layout) = nullptr;
};

}  // namespace kbit
