// A GGUF LoRA, as llama.cpp's converter and `kbit export --adapter-only` write it, in PEFT's terms.
//
// The file has NAME.lora_a and NAME.lora_b for each adapted tensor of the GGUF model, and the
// update is alpha / rank · B · A. A module that is several tensors there gets their updates side by
// side, as one of a higher rank, unless they have the same A.
#pragma once

#include <map>
#include <vector>

#include "formats/gguf/reader.h"
#include "formats/repository.h"
#include "model/adapter/adapter_tensor.h"
#include "model/adapter/lora_config.h"
#include "model/gguf/layout.h"

namespace kbit {

bool is_gguf_lora(const Repository& repository);

class GgufLora {
 public:
  /// `sites` are those of `model`, with stacked experts. Throws if the file is for another model.
  /// `file` must outlive this object.
  GgufLora(const gguf::Reader& file, const LoadPlan& model, const std::vector<Site>& sites);

  const LoraConfig& config() const { return config_; }
  /// The values for one of the tensors that `config()` asks for.
  StoredTensor stored(const AdapterTensor& tensor) const;

 private:
  /// The update of one tensor of the GGUF model.
  struct Part {
    const GgufTensor* tensor;
    const gguf::MappedTensor* a;
    const gguf::MappedTensor* b;
    int rank;
    /// Where the part starts in the site's rank, and where its module starts in the site's rows.
    int first_rank = 0;
    std::int64_t first_row = 0;
  };

  Part read_part(const GgufTensor& tensor) const;
  /// Adds the part to its site's, and gives their rank.
  int add_part(const Site& site, Part part);
  std::vector<float> values_of_a(const AdapterTensor& tensor) const;
  std::vector<float> values_of_b(const AdapterTensor& tensor) const;

  const gguf::Reader& file_;
  GgufLayout layout_;
  float alpha_;
  LoraConfig config_;
  /// By the id of the site's module.
  std::map<ModuleId, std::vector<Part>> parts_;
};

}  // namespace kbit
