#include "model/formats/stacked_experts.h"

#include <string>
#include <utility>

namespace kbit {

TensorIndex unstack_experts(TensorIndex tensors, const Family& family, const DecoderSpec& spec) {
  for (const ModuleSpec& first : modules_of(spec)) {
    if (first.id.expert != 0 || first.group_index != 0) continue;
    const std::string name = stacked_path_of(first.id);
    if (!tensors.contains(name)) continue;
    StoredTensor view = TensorClaims(tensors).claim_weight(
        name, {first.experts, first.group_size * first.rows, first.cols});
    tensors.erase(name);
    const size_t size = first.rows * first.cols * size_of(view.dtype);
    const std::byte* next = view.bytes.data();
    view.shape = {first.rows, first.cols};
    for (ModuleId id = first.id; id.expert < first.experts; ++id.expert) {
      for (int part = 0; part < first.group_size; ++part) {
        view.bytes = {std::exchange(next, next + size), size};
        tensors[family.name_of(id.sibling(part)) + ".weight"] = view;
      }
    }
  }
  return tensors;
}

}  // namespace kbit
