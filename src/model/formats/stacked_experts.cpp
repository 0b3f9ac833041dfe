#include "model/formats/stacked_experts.h"

#include <fmt/format.h>

namespace kbit {

TensorIndex unstack_experts(TensorIndex tensors, const Family& family, const DecoderSpec& spec) {
  for (int layer = 0; layer < std::ssize(spec.layers); ++layer) {
    const MlpSpec& mlp = spec.layers[layer].mlp;
    if (!mlp.experts) continue;
    const auto unstack = [&](std::string_view stack, const std::vector<Role>& roles,
                             std::int64_t rows, std::int64_t cols) {
      const std::string name = fmt::format("model.layers.{}.mlp.experts.{}", layer, stack);
      if (!tensors.contains(name)) return;
      StoredTensor view = TensorClaims(tensors).claim_weight(
          name, {mlp.experts->count, std::ssize(roles) * rows, cols});
      tensors.erase(name);
      const size_t size = rows * cols * size_of(view.dtype);
      const std::byte* next = view.bytes.data();
      view.shape = {rows, cols};
      for (int expert = 0; expert < mlp.experts->count; ++expert) {
        for (const Role role : roles) {
          view.bytes = {std::exchange(next, next + size), size};
          tensors[family.name_of({role, layer, expert}) + ".weight"] = view;
        }
      }
    };
    unstack("gate_up_proj", {Role::expert_gate, Role::expert_up}, mlp.width, spec.hidden_size);
    unstack("down_proj", {Role::expert_down}, spec.hidden_size, mlp.width);
  }
  return tensors;
}

}  // namespace kbit
