#include "convert/gguf/file_types.h"

#include <array>
#include <vector>

#include <fmt/format.h>

#include "base/error.h"
#include "base/strings.h"
#include "convert/gguf/architecture.h"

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

gguf::Type type_in_layer(gguf::Type usual, const ModuleSpec& module, const DecoderSpec& spec) {
  using enum gguf::Type;
  const auto [name, layer, expert] = module.id;
  const auto [attention, mlp, moe] = GgufLayer::of(spec, layer);
  const int layers = static_cast<int>(spec.layers.size());
  const bool is_fused =
      name == AttentionSpec::kQuery && module.rows > attention.shape.query_width();
  const bool has_values = name == AttentionSpec::kValue || is_fused;
  // With eight experts, attention is a small part of the file, and so gets more bits.
  if (moe != nullptr && moe->experts == 8) {
    if (has_values || name == AttentionSpec::kKey) return q8_0;
    if (name == AttentionSpec::kOutput && usual == q4_k) return q5_k;
  }
  if (usual != q4_k && usual != q5_k) return usual;
  if ((has_values || name == MlpSpec::kDown || name == MoeSpec::kExpertDown) &&
      deserves_more_bits(layer, layers)) {
    return q6_k;
  }
  // A 70B model's V projections are small too, because of grouped-query attention.
  const bool is_70b = layers == 80 && attention.shape.kv_heads < attention.shape.heads;
  return has_values && is_70b ? q5_k : usual;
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

gguf::Type GgufFileType::type_of(const ModuleSpec& module, const DecoderSpec& spec,
                                 bool is_head) const {
  if (module.kind == ModuleKind::norm || module.is_router ||
      module.id.name == ModuleName::position_embedding)
    return gguf::Type::f32;
  if (!is_quantized()) return usual;
  gguf::Type type = module.id.layer >= 0 ? type_in_layer(usual, module, spec) : usual;
  if (is_head && usual != gguf::Type::q8_0) type = gguf::Type::q6_k;
  while (module.cols % gguf::block_size(type) != 0) type = fallback_for(type);
  return type;
}

}  // namespace kbit
