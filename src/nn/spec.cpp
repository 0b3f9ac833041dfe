#include "nn/spec.h"

#include <algorithm>
#include <utility>

namespace kbit {

float NormSpec::epsilon_of(ModuleName name) const {
  return overrides.contains(name) ? overrides.at(name).epsilon.value_or(epsilon) : epsilon;
}

float NormSpec::weight_offset_of(ModuleName name) const {
  return overrides.contains(name) ? overrides.at(name).weight_offset.value_or(weight_offset)
                                  : weight_offset;
}

bool NormSpec::is_absent(ModuleName name) const {
  return overrides.contains(name) && overrides.at(name).absent;
}

BlockCost LayerSpec::cost(const DecoderSpec& decoder) const {
  BlockCost total;
  for (const AnyBlockSpec& block : blocks) {
    total += block->cost(decoder);
    // Each block saves its input before and after the norm, and the input of its output norm.
    total.saved += std::int64_t{decoder.norm.on_outputs ? 3 : 2} * decoder.hidden_size;
  }
  return total;
}

std::vector<StateSpec> DecoderSpec::states() const {
  std::vector<StateSpec> found;
  for (const LayerSpec& layer : layers) {
    for (const AnyBlockSpec& block : layer.blocks) {
      if (block->has_state()) found.push_back(block->state());
    }
  }
  return found;
}

int DecoderSpec::first_state(int layer) const {
  int count = 0;
  for (int earlier = 0; earlier < layer; ++earlier) {
    for (const AnyBlockSpec& block : layers[earlier].blocks) count += block->has_state() ? 1 : 0;
  }
  return count;
}

int DecoderSpec::last_state_writer() const {
  const auto writes = [](const AnyBlockSpec& block) { return block->writes_state(); };
  int layer = static_cast<int>(layers.size()) - 1;
  while (layer > 0 && std::ranges::none_of(layers[layer].blocks, writes)) --layer;
  return layer;
}

std::int64_t DecoderSpec::side_width() const {
  std::int64_t width = 0;
  for (const LayerSpec& layer : layers) width += layer.cost(*this).side_values;
  return width;
}

DecoderSpec DecoderSpec::shard(int rank, int ranks) const {
  DecoderSpec own = *this;
  for (LayerSpec& layer : own.layers) {
    for (AnyBlockSpec& block : layer.blocks) block->shard(rank, ranks);
  }
  for (int each = 0; each < ranks && ranks > 1 && head.labels == 0; ++each)
    own.head.vocab_shards.push_back(Partition{vocab_size}.range(each, ranks).count);
  return own;
}

std::optional<int> DecoderSpec::switch_length() const {
  for (const RopeSpec& rope : ropes) {
    if (const auto* scaling = std::get_if<LongRopeScaling>(&rope.scaling))
      return scaling->original_context;
  }
  return std::nullopt;
}

std::vector<ModuleSpec> modules_of(const DecoderSpec& spec) {
  ModuleList list{spec};
  const auto add_embedding = [&](ModuleName name, int rows) {
    list.modules.push_back({{name}, ModuleKind::embedding, rows, spec.hidden_size});
  };
  add_embedding(ModuleName::embedding, spec.vocab_size);
  if (spec.learned_positions) add_embedding(ModuleName::position_embedding, spec.max_positions);
  for (list.layer = 0; list.layer < std::ssize(spec.layers); ++list.layer) {
    for (const AnyBlockSpec& block : spec.layers[list.layer].blocks) block->list_modules(list);
    if (spec.layers[list.layer].scales_output)
      list.raw(LayerSpec::kOutputScale, 1).is_buffer = true;
  }
  list.layer = -1;
  list.norm(ModuleName::final_norm, spec.hidden_size);
  if (spec.head.labels != 0) {
    list.replicated(ModuleName::head, spec.head.labels, spec.hidden_size, false);
  } else {
    list.column_parallel({{ModuleName::head, {spec.vocab_size}}}, false);
  }
  return std::move(list.modules);
}

}  // namespace kbit
