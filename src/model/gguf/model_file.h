// A GGUF file as a model: its config, and its tensors under transformers' names and in
// transformers' order of rows and columns.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/gguf/reader.h"
#include "model/config.h"
#include "model/formats/tensor_claims.h"
#include "model/gguf/layout.h"

namespace kbit {

/// In a TensorIndex, a module that stays quantized has this in place of ".weight". The entry's
/// `gathered` is a GgufModuleRows.
inline constexpr std::string_view kGgufBlocksSuffix = ".gguf_blocks";

/// Throws if the file has a key that changes the network in a way that kbit lacks.
Config read_gguf_config(const gguf::Reader& file);

class GgufModelFile {
 public:
  /// Matches the file's tensors with the modules that its keys describe. Throws if one is missing,
  /// has another shape, or is left over. `file` must outlive this object.
  explicit GgufModelFile(const gguf::Reader& file);

  const gguf::Reader& reader() const { return file_; }
  /// The value of `general.architecture`, which may be the architecture's `multimodal_name`.
  std::string_view architecture_name() const {
    return file_.keys().get<std::string_view>("general.architecture");
  }
  /// A plan without tensors.
  const LoadPlan& plan() const { return plan_; }
  const GgufLayout& layout() const { return layout_; }
  /// The stored rows of one of the layout's tensors that belong to `tensor.sources[source]`.
  gguf::MappedTensor rows_of(const GgufTensor& tensor, size_t source) const;
  /// The tensors that belong to no module: RoPE's factors, and those that kbit does not run.
  const std::vector<const gguf::MappedTensor*>& other_tensors() const { return others_; }

  TensorIndex tensors() const;

 private:
  /// The rows of source i start at row `first + i * stride` of a tensor in the file.
  struct Place {
    const gguf::MappedTensor* tensor;
    std::int64_t first;
    std::int64_t stride;
  };

  void adopt_file_variants();
  void find_places(const GgufTensor& tensor, bool of_bias);
  void sort_other_tensors();
  std::vector<float> bias_of(const GgufTensor& tensor, size_t source) const;

  const gguf::Reader& file_;
  LoadPlan plan_;
  GgufLayout layout_;
  /// By the names that the layout gives to weights and biases.
  std::map<std::string, Place> places_;
  std::vector<const gguf::MappedTensor*> others_;
};

}  // namespace kbit
