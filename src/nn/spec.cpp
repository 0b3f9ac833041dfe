#include "nn/spec.h"

namespace kbit {

std::vector<ModuleSpec> modules_of(const DecoderSpec& spec) {
  using enum ModuleKind;
  const std::int64_t hidden = spec.hidden_size;
  std::vector<ModuleSpec> modules{{{Role::embedding}, table, spec.vocab_size, hidden}};
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    const auto& [attention, mlp] = spec.layers[i];
    const std::int64_t queries = attention.shape.query_width();
    const std::int64_t keys = attention.shape.kv_width();
    modules.insert(modules.end(),
                   {{{Role::attention_norm, i}, norm, 1, hidden},
                    {{Role::query, i}, linear, queries, hidden, attention.qkv_bias},
                    {{Role::key, i}, linear, keys, hidden, attention.qkv_bias},
                    {{Role::value, i}, linear, keys, hidden, attention.qkv_bias},
                    {{Role::attention_output, i}, linear, hidden, queries, attention.output_bias},
                    {{Role::mlp_norm, i}, norm, 1, hidden},
                    {{Role::gate, i}, linear, mlp.width, hidden, mlp.bias},
                    {{Role::up, i}, linear, mlp.width, hidden, mlp.bias},
                    {{Role::down, i}, linear, hidden, mlp.width, mlp.bias}});
  }
  modules.push_back({{Role::final_norm}, norm, 1, hidden});
  modules.push_back({{Role::head}, linear, spec.vocab_size, hidden});
  return modules;
}

}  // namespace kbit
