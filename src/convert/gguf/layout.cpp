#include "convert/gguf/layout.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>

namespace kbit {
namespace {

std::string gguf_name(ModuleId id, bool is_fused) {
  static const std::map<ModuleName, std::string_view> kNames{
      {ModuleName::embedding, "token_embd"},
      {ModuleName::position_embedding, "position_embd"},
      {AttentionSpec::kNorm, "attn_norm"},
      {AttentionSpec::kQuery, "attn_q"},
      {AttentionSpec::kKey, "attn_k"},
      {AttentionSpec::kValue, "attn_v"},
      {AttentionSpec::kQueryNorm, "attn_q_norm"},
      {AttentionSpec::kKeyNorm, "attn_k_norm"},
      {AttentionSpec::kOutput, "attn_output"},
      {AttentionSpec::kOutputNorm, "post_attention_norm"},
      {MlpSpec::kNorm, "ffn_norm"},
      {MlpSpec::kGate, "ffn_gate"},
      {MlpSpec::kUp, "ffn_up"},
      {MlpSpec::kDown, "ffn_down"},
      {MoeSpec::kRouter, "ffn_gate_inp"},
      {MoeSpec::kExpertGate, "ffn_gate_exps"},
      {MoeSpec::kExpertUp, "ffn_up_exps"},
      {MoeSpec::kExpertDown, "ffn_down_exps"},
      {MlpSpec::kOutputNorm, "post_ffw_norm"},
      {ModuleName::final_norm, "output_norm"},
      {ModuleName::head, "output"},
  };
  std::string_view name = kNames.at(id.name);
  if (is_fused) name = id.name == AttentionSpec::kQuery ? "attn_qkv" : "ffn_up";
  return id.layer < 0 ? std::string(name) : fmt::format("blk.{}.{}", id.layer, name);
}

/// Sets the slice's query scaling and RoPE permutation. `part` is the part of a fused module that
/// the slice starts with.
void adapt_attention(GgufSlice& slice, const ModuleSpec& part, const DecoderSpec& spec,
                     const GgufArchitecture& architecture) {
  const auto [name, layer, expert] = part.id;
  if (layer < 0) return;
  const AttentionSpec& attention = GgufLayer::of(spec, layer).attention;
  if (name ==
      (attention.qk_norm != QkNorm::none ? AttentionSpec::kQueryNorm : AttentionSpec::kQuery)) {
    slice.factor = architecture.query_factor(spec, layer);
    slice.scaled_rows = part.rows;
  }
  // NoPE layers are reordered too, so that an adapter fits a base from llama.cpp's converter.
  if ((name == AttentionSpec::kQuery || name == AttentionSpec::kKey) && !spec.ropes.empty() &&
      spec.ropes[attention.rope.value_or(0)].style != architecture.rope_style) {
    KBIT_CHECK(architecture.rope_style == RopeStyle::interleaved && slice.rows == part.rows &&
               spec.ropes[attention.rope.value_or(0)].dims == attention.shape.head_dim);
    slice.head_dim = attention.shape.head_dim;
  }
}

}  // namespace

void GgufSlice::reorder(std::span<std::byte> bytes, size_t row_bytes) const {
  if (head_dim == 0) return;
  std::vector<std::byte> head(head_dim * row_bytes);
  for (; !bytes.empty(); bytes = bytes.subspan(head.size())) {
    std::copy_n(bytes.begin(), head.size(), head.begin());
    for (int row = 0; row < head_dim; ++row) {
      const int source = row / 2 + row % 2 * (head_dim / 2);
      std::copy_n(&head[source * row_bytes], row_bytes, &bytes[row * row_bytes]);
    }
  }
}

std::vector<std::int64_t> GgufModule::shape() const {
  if (spec.kind == ModuleKind::norm) return {spec.cols};
  if (spec.id.expert < 0) return {spec.rows, spec.cols};
  return {std::ssize(slices), spec.rows, spec.cols};
}

std::vector<GgufModule> gguf_layout(const LoadPlan& plan, const GgufArchitecture& architecture) {
  std::vector<GgufModule> layout;
  std::map<std::string, size_t> places;
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.id.name == ModuleName::head && plan.saves_tied() &&
        !plan.spec.head.normalize_rows && architecture.head != GgufArchitecture::Head::own) {
      continue;
    }
    const bool is_fused = module.parts.size() > 1 && architecture.keeps_fused;
    std::int64_t first_row = 0;
    for (const ModuleSpec& part :
         std::span(module.parts).first(is_fused ? 1 : module.parts.size())) {
      ModuleSpec spec = is_fused ? module.spec : part;
      spec.has_bias = module.spec.has_bias;
      GgufSlice slice{module.spec.id, first_row, spec.rows};
      adapt_attention(slice, part, plan.spec, architecture);
      first_row += part.rows;

      const auto [place, is_new] = places.try_emplace(gguf_name(part.id, is_fused), layout.size());
      if (is_new) layout.push_back({place->first, spec});
      layout[place->second].slices.push_back(slice);
    }
  }
  return layout;
}

}  // namespace kbit
