// A model in llama.cpp's terms: its architecture, its hyperparameters and its tensors.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model/gguf/layer.h"
#include "model/loading/plan.h"

namespace kbit {

inline constexpr int kMaxGgufLayers = 512;
/// With this key, llama.cpp itself scales MLA's attention scores as YaRN's `mscale_all_dim` says.
inline constexpr std::string_view kYarnLogMultiplierKey = "rope.scaling.yarn_log_multiplier";

struct GgufLayout {
  /// A layout for reading lacks the hyperparameters and RoPE's tensors, which the file has already.
  enum class Use { writing, reading };

  /// Needs no weights. Throws if llama.cpp would compute another function than `plan` does.
  explicit GgufLayout(const LoadPlan& plan, Use use = Use::writing);

  /// The attention of the first layer that has no sliding window, or else of the first that has
  /// any.
  const GgufHeads& main_heads() const;
  /// The size of the sliding window, or 0.
  int window() const;
  /// Whether each layer has a sliding window.
  std::vector<bool> sliding_layers() const;
  /// The longest context in which llama.cpp computes what the model does.
  int exact_context() const;
  /// Adds the hyperparameters to `metadata`.
  void describe(int context, gguf::Metadata& metadata) const;
  /// Warnings of where llama.cpp or Ollama will differ from kbit, for a file that declares
  /// `context`.
  std::vector<std::string> warnings(int context) const;

  const GgufArchitecture& architecture;
  DecoderSpec spec;
  std::vector<GgufLayerShape> layers;
  GgufKeys keys;
  /// The tensors in the order of the file, which has them layer by layer.
  std::vector<GgufTensor> tensors;
};

/// Whether all of `flags` are set but the last of every `period`.
bool all_but_every_nth(const std::vector<bool>& flags, std::int64_t period);

}  // namespace kbit
