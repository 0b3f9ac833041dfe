// What the files in blocks/ work on. Each of them maps one kind of block to GGUF: it names the
// block's tensors, sets their transforms, adds its metadata keys, and refuses what llama.cpp lacks.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/gguf/writer.h"
#include "model/gguf/architecture.h"
#include "model/gguf/tensor.h"

namespace kbit {

/// Only kbit writes this key. It says that the rows which make MLA's latents have been scaled, so
/// that their norms act as if they had this epsilon.
inline constexpr std::string_view kFoldedEpsilonKey = "attention.folded_latent_epsilon";

/// The metadata keys that have the architecture's name as their prefix, in the order of the file.
class GgufKeys {
 public:
  explicit GgufKeys(const GgufArchitecture& architecture) : architecture_(architecture) {}

  /// A key may be added again, as by the same block in each layer. Throws if its value then
  /// differs.
  void add(std::string_view key, const gguf::Value& value);
  /// Adds a size, which GGUF stores as unsigned.
  void add_size(std::string_view key, std::int64_t size) {
    add(key, static_cast<std::uint32_t>(size));
  }
  void add(const GgufKeys& others);
  bool contains(std::string_view key) const;
  void write_to(gguf::Metadata& metadata) const;

 private:
  const GgufArchitecture& architecture_;
  std::vector<std::pair<std::string, gguf::Value>> entries_;
};

/// An attention block as llama.cpp sees it.
struct GgufHeads {
  int heads = 0;
  int kv_heads = 0;
  int key_length = 0;
  int value_length = 0;
  /// These are as in AttentionSpec.
  float scale = 1;
  float softcap = 0;
  int window = 0;
  std::optional<int> rope;
  std::optional<int> kv_source;
};

/// What the keys that all architectures share need to know of a layer.
struct GgufLayerShape {
  int window() const { return attention ? attention->window : 0; }

  std::optional<GgufHeads> attention;
  bool is_recurrent = false;
  /// The width of the MLP, or else of an expert, or else 0.
  int mlp_width = 0;
  bool has_experts = false;
};

struct GgufLayer {
  /// Names the tensors of those modules that the layer has.
  void name(std::span<const GgufName> names);
  /// The module's tensor, which must exist.
  GgufTensor& tensor(ModuleName module);
  /// The module's tensor, or null.
  GgufTensor* find(ModuleName module);
  /// Adds a second tensor that is read from the same module as `first`.
  GgufTensor& split_off(const GgufTensor& first, std::string_view pattern);
  void add_constant(std::string_view pattern, std::vector<float> values);

  const GgufArchitecture& architecture;
  const DecoderSpec& decoder;
  GgufKeys& keys;
  /// -1 for the modules outside the layers.
  int index;
  /// At first these are the layer's modules as they are, without names.
  std::deque<GgufTensor> tensors;
  GgufLayerShape shape;
};

}  // namespace kbit
