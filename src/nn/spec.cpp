#include "nn/spec.h"

namespace kbit {
namespace {

class ModuleList {
 public:
  explicit ModuleList(const DecoderSpec& spec) : spec_(spec), hidden_(spec.hidden_size) {}

  std::vector<ModuleSpec> make() {
    modules_.push_back({{Role::embedding}, ModuleKind::embedding, spec_.vocab_size, hidden_});
    if (spec_.learned_positions) {
      modules_.push_back(
          {{Role::position_embedding}, ModuleKind::embedding, spec_.max_positions, hidden_});
    }
    for (int layer = 0; layer < std::ssize(spec_.layers); ++layer) {
      add_attention(spec_.layers[layer].attention, layer);
      add_mlp(spec_.layers[layer].mlp, layer);
    }
    norm({Role::final_norm}, hidden_);
    linear({Role::head}, spec_.vocab_size, hidden_, false);
    return std::move(modules_);
  }

 private:
  void add_attention(const AttentionSpec& attention, int layer) {
    const AttentionShape& shape = attention.shape;
    norm({Role::attention_norm, layer}, hidden_);
    linear({Role::query, layer}, shape.query_width(), hidden_, attention.qkv_bias);
    linear({Role::key, layer}, shape.kv_width(), hidden_, attention.qkv_bias);
    linear({Role::value, layer}, shape.kv_width(), hidden_, attention.qkv_bias);
    if (attention.qk_norm) {
      norm({Role::query_norm, layer}, shape.head_dim);
      norm({Role::key_norm, layer}, shape.head_dim);
    }
    linear({Role::attention_output, layer}, hidden_, shape.query_width(), attention.output_bias);
    if (spec_.norm.on_outputs) norm({Role::attention_output_norm, layer}, hidden_);
  }

  void add_mlp(const MlpSpec& mlp, int layer) {
    norm({Role::mlp_norm, layer}, hidden_);
    if (mlp.experts) {
      linear({Role::router, layer}, mlp.experts->count, hidden_, false);
      for (int expert = 0; expert < mlp.experts->count; ++expert) {
        if (mlp.gated) linear({Role::expert_gate, layer, expert}, mlp.width, hidden_, mlp.bias);
        linear({Role::expert_up, layer, expert}, mlp.width, hidden_, mlp.bias);
        linear({Role::expert_down, layer, expert}, hidden_, mlp.width, mlp.bias);
      }
    } else {
      if (mlp.gated) linear({Role::gate, layer}, mlp.width, hidden_, mlp.bias);
      linear({Role::up, layer}, mlp.width, hidden_, mlp.bias);
      linear({Role::down, layer}, hidden_, mlp.width, mlp.bias);
    }
    if (spec_.norm.on_outputs) norm({Role::mlp_output_norm, layer}, hidden_);
  }

  void norm(ModuleId id, std::int64_t size) {
    modules_.push_back({id, ModuleKind::norm, 1, size, spec_.norm.layer_norm});
  }

  void linear(ModuleId id, std::int64_t outputs, std::int64_t inputs, bool bias) {
    modules_.push_back({id, ModuleKind::linear, outputs, inputs, bias});
  }

  const DecoderSpec& spec_;
  const std::int64_t hidden_;
  std::vector<ModuleSpec> modules_;
};

}  // namespace

std::optional<int> DecoderSpec::switch_length() const {
  for (const RopeSpec& rope : ropes) {
    if (const auto* scaling = std::get_if<LongRopeScaling>(&rope.scaling))
      return scaling->original_context;
  }
  return std::nullopt;
}

std::vector<StateSpec> DecoderSpec::states() const {
  std::vector<StateSpec> all;
  all.reserve(layers.size());
  for (const LayerSpec& layer : layers)
    all.emplace_back(PagedKv{layer.attention.shape, layer.attention.window});
  return all;
}

std::vector<ModuleSpec> modules_of(const DecoderSpec& spec) {
  return ModuleList(spec).make();
}

}  // namespace kbit
