// The networks that llama.cpp runs, and the keys that describe one to it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/gguf/writer.h"
#include "model/loading/plan.h"

namespace kbit {

/// What llama.cpp's code for an architecture fixes, and what it leaves to the file.
struct GgufArchitecture {
  /// The one that computes what `plan` does. Throws if there is none.
  static const GgufArchitecture& of(const LoadPlan& plan);

  /// What the queries of a layer must be multiplied by, since no key sets the scale of scores.
  float query_factor(const DecoderSpec& spec, int layer) const;
  /// The longest context in which llama.cpp computes what the model does.
  int exact_context(const DecoderSpec& spec) const;
  /// Adds the sizes and settings.
  void describe(const DecoderSpec& spec, int context, gguf::Metadata& metadata) const;
  /// Where llama.cpp or Ollama will compute something else, in a file that declares `context`.
  std::vector<std::string> warnings(const DecoderSpec& spec, int context) const;

  std::string_view name;
  RopeStyle rope_style = RopeStyle::neox;
  Activation activation = Activation::silu;
  /// Whether a matrix that holds several modules stays whole.
  bool keeps_fused = false;
  /// Whether the heads together may be wider or narrower than the residual stream.
  bool allows_any_head_dim = true;
  /// Whether the attention's output and the MLP may have biases.
  bool allows_output_bias = false;
  enum class Head { tied_or_own, tied, own } head = Head::tied_or_own;
  bool has_llama3_rope = false;
  bool has_long_rope = false;
  /// Unless 0, it has windows, by default in all layers but each last one of so many.
  int window_period = 0;
  /// Whether it caps scores and logits, even where the file gives no softcap.
  bool always_softcaps = false;
  // It takes these from the number of layers. 0 means never.
  int layers_scaled_by_width = 0;
  int layers_with_alibi = 0;
  /// 0 means any.
  int layers_with_rope = 0;
  /// Whether Ollama runs it with code of its own, not llama.cpp's.
  bool has_ollama_implementation = false;
};

}  // namespace kbit
