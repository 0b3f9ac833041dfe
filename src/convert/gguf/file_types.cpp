#include "convert/gguf/file_types.h"

#include <algorithm>
#include <array>
#include <vector>

#include <fmt/format.h>

#include "base/error.h"
#include "base/strings.h"
#include "nn/blocks/moe.h"

namespace kbit {
namespace {

constexpr auto kGgufFileTypes = std::to_array<GgufFileType>({
    {"f32", 0, gguf::Type::f32},
    {"f16", 1, gguf::Type::f16},
    {"bf16", 32, gguf::Type::bf16},
    {"q8_0", 7, gguf::Type::q8_0},
    {"q6_k", 18, gguf::Type::q6_k},
    {"q5_k_m", 17, gguf::Type::q5_k},
    {"q4_k_m", 15, gguf::Type::q4_k},
    {"q4_0", 2, gguf::Type::q4_0},
});

/// The first and the last eighth of the layers, and every third one between.
bool deserves_more_bits(int layer, int layers) {
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

bool holds_attention_values(const GgufTensor& tensor) {
  return tensor.name.ends_with(".attn_v.weight") || tensor.name.ends_with(".attn_qkv.weight");
}

/// Chooses a quantized type for each matrix in turn. Like llama-quantize, it goes by the names.
class GgufMix {
 public:
  GgufMix(gguf::Type usual, const GgufLayout& layout)
      : usual_(usual),
        layers_(static_cast<int>(layout.layers.size())),
        all_values_(
            static_cast<int>(std::ranges::count_if(layout.tensors, holds_attention_values))),
        is_tied_(layout.tensors.back().spec.id.name != ModuleName::head),
        is_70b_(layers_ == 80 && layout.main_heads().kv_heads < layout.main_heads().heads) {
    for (const GgufTensor& tensor : layout.tensors)
      experts_ = std::max(experts_, tensor.spec.experts);
  }

  gguf::Type next(const GgufTensor& tensor) {
    using enum gguf::Type;
    const std::string_view name = tensor.name;
    if (name == "per_layer_model_proj.weight") return f16;
    if (name == "output.weight" || (is_tied_ && name.ends_with("token_embd.weight")))
      return usual_ == q8_0 ? q8_0 : q6_k;
    const bool has_values = holds_attention_values(tensor);
    // With eight experts, attention is a small part of the file, and so gets more bits.
    if (experts_ == 8) {
      if (has_values || name.ends_with(".attn_k.weight")) return q8_0;
      if (name.ends_with(".attn_output.weight") && usual_ == q4_k) return q5_k;
    }
    if (usual_ != q4_k && usual_ != q5_k) return usual_;
    if (has_values) {
      if (deserves_more_bits(values_++, all_values_)) return q6_k;
      // A 70B model's V projections are small too, because of grouped-query attention.
      return is_70b_ ? q5_k : usual_;
    }
    if (name.find(".ffn_down") == std::string_view::npos) return usual_;
    const int place = experts_ > 1 ? tensor.spec.id.layer : downs_++;
    return deserves_more_bits(place, layers_) ? q6_k : usual_;
  }

 private:
  gguf::Type usual_;
  int layers_;
  int all_values_;
  bool is_tied_;
  bool is_70b_;
  int experts_ = 0;
  /// The numbers of value projections and of down projections so far.
  int values_ = 0;
  int downs_ = 0;
};

bool stays_in_f32(const GgufTensor& tensor) {
  const ModuleSpec& spec = tensor.spec;
  return !spec.is_matrix() || spec.rows == 1 || spec.id.name == MoeSpec::kRouter ||
         spec.id.name == ModuleName::position_embedding;
}

/// A type with smaller blocks and no fewer bits.
gguf::Type fallback_for(gguf::Type type) {
  using enum gguf::Type;
  if (type == q4_k) return q5_0;
  if (type == q5_k) return q5_1;
  return type == q6_k ? q8_0 : f16;
}

}  // namespace

const GgufFileType& GgufFileType::named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const GgufFileType& type : kGgufFileTypes) {
    if (type.name == ascii_lower(name)) return type;
    names.push_back(type.name);
  }
  throw error("--type '{}' is not supported", name)
      .cure("choose one of {}", fmt::join(names, ", "));
}

std::vector<gguf::Type> GgufFileType::types_of(const GgufLayout& layout) const {
  GgufMix mix(usual, layout);
  std::vector<gguf::Type> types;
  for (const GgufTensor& tensor : layout.tensors) {
    gguf::Type type = stays_in_f32(tensor) ? gguf::Type::f32 : usual;
    if (gguf::block_size(type) > 1) type = mix.next(tensor);
    while (tensor.shape().back() % gguf::block_size(type) != 0) type = fallback_for(type);
    types.push_back(type);
  }
  return types;
}

}  // namespace kbit
