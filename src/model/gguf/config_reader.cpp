#include "model/gguf/config_reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>

#include <fmt/format.h>

#include "model/families/layer_types.h"
#include "model/gguf/layout.h"
#include "model/gguf/module_rows.h"

namespace kbit {
namespace {

/// The starts of keys that do not change what a model computes from text. Some repeat another key
/// for Ollama. Old files of Qwen1.5 have `use_parallel_residual`, which only GPT-NeoX reads.
constexpr auto kIdleGgufKeys = std::to_array<std::string_view>({
    "attention.layer_norm_epsilon",
    "deepstack_mapping",
    "mm.tokens_per_image",
    "n_deepstack_layers",
    "rope.local.freq_base",
    "rope.scaling.finetuned",
    "rope.scaling.mscale",
    "rope.scaling_beta",
    "tensor_data_layout",
    "use_parallel_residual",
    "vision.",
    "vocab_size",
});

/// The type of most weights if no tensor is quantized, and otherwise bfloat16.
DType dtype_of_gguf(const gguf::Reader& reader) {
  std::map<DType, std::uint64_t> counts;
  for (const auto& [name, tensor] : reader.tensors()) {
    const std::optional<DType> dtype = gguf::float_type(tensor.type);
    if (!dtype) return DType::bfloat16;
    counts[*dtype] += tensor.bytes.size() / size_of(*dtype);
  }
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

}  // namespace

double shortest_double(float value) {
  return Json::parse(fmt::format("{}", value)).get<double>();
}

GgufConfigReader::GgufConfigReader(const gguf::Reader& reader)
    : architecture(GgufArchitecture::of(reader)),
      reader_(reader),
      prefix_(fmt::format("{}.", reader.keys().get<std::string_view>("general.architecture"))) {
  const int blocks = size("block_count");
  layers = blocks - size("nextn_predict_layers", 0);
  if (layers < 1 || blocks > kMaxGgufLayers) {
    throw unsupported("block_count",
                      fmt::format("gives {} layers, and not 1 to {}", layers, kMaxGgufLayers));
  }
  hidden_size = size("embedding_length");
  heads = common_size("attention.head_count");
  if (heads == 0) throw unsupported("attention.head_count", "is 0");
  head_dim = size("attention.key_length", hidden_size / heads);
  context = size("context_length");
  const gguf::MappedTensor* table = reader.find("token_embd.weight");
  if (table == nullptr) throw missing_gguf_tensor(reader, "token_embd.weight");

  config["dtype"] = name_of(dtype_of_gguf(reader));
  config["vocab_size"] = table->shape.front();
  config["hidden_size"] = hidden_size;
  config["num_hidden_layers"] = layers;
  config["num_attention_heads"] = heads;
  config["max_position_embeddings"] = context;
  const std::string_view epsilon = "attention.layer_norm_rms_epsilon";
  const std::string_view other_epsilon = "attention.layer_norm_epsilon";
  config["rms_norm_eps"] = number(has(epsilon) || !has(other_epsilon) ? epsilon : other_epsilon);
  config["tie_word_embeddings"] = reader.find("output.weight") == nullptr;
  read_token_ids();
}

// An absent id is null, since transformers' default may lie outside the vocabulary.
void GgufConfigReader::read_token_ids() {
  for (const auto& [ours, theirs] :
       {std::pair{"bos", "bos"}, std::pair{"eos", "eos"}, std::pair{"pad", "padding"}}) {
    const auto id =
        reader_.keys().find<std::int64_t>(fmt::format("tokenizer.ggml.{}_token_id", theirs));
    const bool is_valid = id && *id >= 0 && *id < config["vocab_size"].get<std::int64_t>();
    config[fmt::format("{}_token_id", ours)] = is_valid ? Json(*id) : Json();
  }
}

int GgufConfigReader::checked_size(std::string_view key, std::int64_t value) const {
  constexpr int kMost = 1 << 24;
  if (value >= 0 && value <= kMost) return static_cast<int>(value);
  throw reader_.keys().bad_value(prefixed(key),
                                 fmt::format("is {}, and not from 0 to {}", value, kMost));
}

int GgufConfigReader::size(std::string_view key, std::optional<int> fallback) {
  if (fallback && !has(key)) return *fallback;
  return checked_size(key, reader_.keys().get<std::int64_t>(take(key)));
}

double GgufConfigReader::number(std::string_view key, std::optional<double> fallback) {
  if (fallback && !has(key)) return *fallback;
  const auto value = reader_.keys().get<float>(take(key));
  if (!std::isfinite(value))
    throw reader_.keys().bad_value(prefixed(key), fmt::format("is {}", value));
  return shortest_double(value);
}

double GgufConfigReader::nonzero(std::string_view key, double fallback) {
  const double value = number(key, 0);
  return value != 0 ? value : fallback;
}

std::vector<int> GgufConfigReader::by_layer(std::string_view key, std::optional<int> fallback) {
  if (!is_list(key)) return std::vector<int>(layers, size(key, fallback));
  const auto listed = reader_.keys().get<std::vector<std::int64_t>>(take(key));
  if (std::ssize(listed) < layers) {
    throw reader_.keys().bad_value(
        prefixed(key), fmt::format("has {} values for {} layers", listed.size(), layers));
  }
  std::vector<int> sizes(layers);
  for (int i = 0; i < layers; ++i) sizes[i] = checked_size(key, listed[i]);
  return sizes;
}

int GgufConfigReader::common_size(std::string_view key, std::optional<int> fallback) {
  const std::vector<int> sizes = by_layer(key, fallback);
  const int most = std::ranges::max(sizes);
  for (const int each : sizes) {
    if (each != 0 && each != most)
      throw unsupported(key, fmt::format("is {} in some layers and {} in others", each, most));
  }
  return most;
}

void GgufConfigReader::require_size(std::string_view key, int supported) {
  const int value = size(key, supported);
  if (value != supported)
    throw unsupported(key, fmt::format("is {}, and not {}", value, supported));
}

Error GgufConfigReader::unsupported(std::string_view key, std::string_view problem) const {
  return error("in {}, {} {}, which kbit does not implement", reader_.path().string(),
               prefixed(key), problem)
      .cure("choose another model");
}

void GgufConfigReader::ignore(std::string_view start) {
  for (const std::string_view key : reader_.keys().starting_with(prefixed(start)))
    read_.emplace(key);
}

void GgufConfigReader::require_all_read() {
  require_size("attention.causal", 1);
  for (const char* key : {"pooling_type", "classifier_free_guidance"}) require_size(key, 0);
  for (const std::string_view start : kIdleGgufKeys) ignore(start);
  // The converter copies these keys from a config even if no layer uses them.
  if (!has_tensor("ffn_gate_inp.weight")) ignore("expert_");
  if (!has_tensor("ssm_a")) ignore("ssm.");
  if (!config.contains("sliding_window")) {
    const int window = size("attention.sliding_window", 0);
    if (window != 0 && window < context)
      throw unsupported("attention.sliding_window", fmt::format("is {}", window));
  }
  // The keys under `prism.hadamard` describe rotations of the activations.
  for (const std::string& start : {prefix_, std::string("prism.hadamard.")}) {
    for (const std::string_view key : reader_.keys().starting_with(start)) {
      if (read_.contains(key)) continue;
      throw error("{} has the key {:.200}, which kbit does not implement for this architecture",
                  reader_.path().string(), key)
          .cure("choose another model, or a file that llama.cpp's converter wrote");
    }
  }
}

bool GgufConfigReader::has_tensor(int layer, std::string_view name) const {
  return reader_.find(fmt::format("blk.{}.{}", layer, name)) != nullptr;
}

bool GgufConfigReader::has_tensor(std::string_view name) const {
  for (int layer = 0; layer < layers; ++layer) {
    if (has_tensor(layer, name)) return true;
  }
  return false;
}

std::vector<float> GgufConfigReader::values(std::string_view name) const {
  const gguf::MappedTensor* tensor = reader_.find(name);
  if (tensor == nullptr) return {};
  constexpr size_t kMostBytes = 1 << 16;
  std::vector<float> all;
  if (tensor->bytes.size() <= kMostBytes) all = gguf_values(*tensor);
  const auto is_positive = [](float value) { return value > 0 && std::isfinite(value); };
  if (!all.empty() && std::ranges::all_of(all, is_positive)) return all;
  throw error("tensor {} in {} is not a short list of numbers above zero", name,
              tensor->path.string())
      .cure("{}", gguf::kConvertAgain);
}

void GgufConfigReader::set_layer_types(const std::vector<int>& flags, std::string_view if_set) {
  Json& types = config["layer_types"] = Json::array();
  for (const int flag : flags) types.push_back(flag != 0 ? if_set : kFullAttention);
}

}  // namespace kbit
