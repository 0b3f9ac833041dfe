#include "model/gguf/architecture.h"

#include <algorithm>
#include <cstdint>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/error.h"
#include "model/gguf/configs.h"
#include "model/gguf/layout.h"
#include "nn/blocks/attention.h"
#include "nn/blocks/mamba2.h"
#include "nn/blocks/moe.h"

namespace kbit {
namespace {

template <class Spec>
bool has_block_of(const DecoderSpec& spec) {
  return std::ranges::any_of(spec.layers,
                             [](const LayerSpec& layer) { return layer.find<Spec>() != nullptr; });
}

/// llama.cpp gives Baichuan RoPE only if it has 32 layers.
std::string_view instead_of_baichuan(const DecoderSpec& spec) {
  return !spec.ropes.empty() && spec.layers.size() != 32 ? "llama" : "";
}

std::string_view instead_of_granite_hybrid(const DecoderSpec& spec) {
  if (has_block_of<Mamba2Spec>(spec)) return {};
  return has_block_of<MoeSpec>(spec) ? "granitemoe" : "granite";
}

std::string_view instead_of_nemotron_h(const DecoderSpec& spec) {
  return has_block_of<MoeSpec>(spec) ? "nemotron_h_moe" : "";
}

void finish_granite(GgufLayout& layout) {
  // Granite uses this key as the switch for RoPE.
  if (layout.spec.ropes.empty()) layout.keys.add("rope.scaling.finetuned", false);
}

void finish_granite_moe(GgufLayout& layout) {
  layout.architecture.require(!layout.spec.ropes.empty(), "experts with neither Mamba nor RoPE");
}

void finish_granite_hybrid(GgufLayout& layout) {
  finish_granite(layout);
  for (const LayerSpec& layer : layout.spec.layers) {
    const auto* mamba = layer.find<Mamba2Spec>();
    layout.architecture.require(
        mamba == nullptr || mamba->shape.value_width() == 2L * layout.spec.hidden_size,
        "a mamba_expand other than 2");
  }
}

void finish_nemotron_h(GgufLayout& layout) {
  layout.keys.add("attention.layer_norm_epsilon", layout.spec.norm.epsilon);
}

void finish_qwen3_next(GgufLayout& layout) {
  std::vector<bool> recurrent;
  recurrent.reserve(layout.layers.size());
  for (const GgufLayerShape& layer : layout.layers) recurrent.push_back(layer.is_recurrent);
  const std::int64_t interval = std::ranges::find(recurrent, false) - recurrent.begin() + 1;
  layout.keys.add_size("full_attention_interval", interval);
  if (!all_but_every_nth(recurrent, interval))
    layout.keys.add("attention.recurrent_layers", recurrent);
}

/// M-RoPE deals the pairs in turn to time, height and width, which are equal for text. A pair that
/// is left to the fourth section would not rotate.
void finish_qwen3_5(GgufLayout& layout) {
  finish_qwen3_next(layout);
  const int pairs = layout.spec.ropes.front().dims / 2;
  layout.keys.add("rope.dimension_sections",
                  std::vector<std::int32_t>{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
}

void finish_gemma4(GgufLayout& layout) {
  const std::vector<GgufLayerShape>& layers = layout.layers;
  const auto shared = std::ranges::count_if(
      layers, [](const GgufLayerShape& layer) { return layer.attention->kv_source.has_value(); });
  const auto unshared = static_cast<int>(std::ssize(layers) - shared);
  for (const GgufLayerShape& layer : layers) {
    const GgufHeads& heads = *layer.attention;
    if (heads.kv_source) {
      layout.architecture.require(
          heads.kv_source == layout.spec.first_state(unshared - (heads.window != 0 ? 2 : 1)),
          "shared KV layers that do not follow a sliding layer and then a full one");
    }
    if (heads.window == 0) continue;
    layout.keys.add_size("attention.key_length_swa", heads.key_length);
    layout.keys.add_size("attention.value_length_swa", heads.value_length);
  }
  layout.keys.add_size("attention.shared_kv_layers", shared);
  if (!layout.keys.contains("embedding_length_per_layer_input"))
    layout.keys.add_size("embedding_length_per_layer_input", 0);
  // llama.cpp's default is 30.
  if (layout.spec.head.softcap == 0) layout.keys.add("final_logit_softcapping", 0.0F);
}

void finish_lfm3(GgufLayout& layout) {
  for (const LayerSpec& layer : layout.spec.layers) {
    const auto* attention = layer.find<AttentionSpec>();
    layout.architecture.require(attention == nullptr || attention->gate == OutputGate::per_head,
                                "use_attention_gate turned off");
  }
}

/// Ollama reads the query scaling under a key of its own. It takes the two mscale keys to mean that
/// RoPE has a magnitude of 1.
void finish_mistral3(GgufLayout& layout) {
  const RopeSpec& rope = layout.spec.ropes.front();
  layout.keys.add("rope.scaling_beta", rope.query_growth);
  if (rope.magnitude != 1) return;
  layout.keys.add("rope.scaling.mscale", 1.0F);
  layout.keys.add("rope.scaling.mscale_all_dim", 1.0F);
}

void finish_muse_glimmer(GgufLayout& layout) {
  layout.architecture.require(layout.spec.norm.epsilon_of(MlpSpec::kOutputNorm) == 1e-8F,
                              "a post_norm_eps other than 1e-8");
}

/// llama.cpp requires the bias of the attention's output, which is zero if the model has none.
void finish_gpt_oss(GgufLayout& layout) {
  for (GgufTensor& tensor : layout.tensors)
    tensor.spec.has_bias |= tensor.spec.id.name == AttentionSpec::kOutput;
}

/// llama.cpp takes these sizes for DeepSeek-V2-Lite and its like, and then ignores q_lora_rank. Its
/// LM head takes no LoRA.
void finish_deepseek2(GgufLayout& layout) {
  const size_t layers = layout.layers.size();
  const bool is_lite =
      layers == 26 || layers == 27 || (layers == 48 && layout.spec.vocab_size == 128256);
  for (GgufTensor& tensor : layout.tensors) {
    layout.architecture.require(!is_lite || !tensor.name.ends_with("attn_q_a.weight"),
                                fmt::format("a q_lora_rank in {} layers", layers));
    if (tensor.spec.id.name == ModuleName::head) tensor.takes_lora = false;
  }
}

const std::vector<GgufArchitecture>& gguf_architectures() {
  using Head = GgufArchitecture::Head;
  using Multipliers = GgufArchitecture::Multipliers;
  using Experts = GgufArchitecture::Experts;
  using RopeDivisors = GgufArchitecture::RopeDivisors;
  using SlidingRope = GgufArchitecture::SlidingRope;
  const GgufName mlp_norm_after_attention{MlpSpec::kNorm, "blk.{}.post_attention_norm.weight"};
  const GgufName mlp_norm_alone{MlpSpec::kNorm, "blk.{}.attn_norm.weight"};
  // clang-format off
  static const std::vector<GgufArchitecture> kAll{
      {.name = "baichuan", .read_config = gguf_configs::baichuan,
       .allows_any_head_dim = false, .head = Head::own,
       .rope_style = RopeStyle::interleaved, .layers_with_alibi = 40,
       .instead = instead_of_baichuan},
      {.name = "chatglm", .read_config = gguf_configs::chatglm,
       .keeps_fused = true, .allows_any_head_dim = false,
       .rope_style = RopeStyle::interleaved},
      {.name = "deepseek2", .read_config = gguf_configs::deepseek2,
       .experts = Experts::after_dense_layers, .needs_shared_expert = true,
       .rope_style = RopeStyle::interleaved, .finish = finish_deepseek2},
      {.name = "gemma2", .read_config = gguf_configs::gemma2,
       .activation = Activation::gelu, .always_softcaps = true,
       .head = Head::tied, .window_period = 2, .layers_scaled_by_width = 46},
      {.name = "gemma3", .read_config = gguf_configs::gemma3,
       .activation = Activation::gelu, .sliding_rope = SlidingRope::own_base,
       .window_period = 6, .layers_scaled_by_width = 62, .ollama_lacks_yarn = true},
      {.name = "gemma4", .read_config = gguf_configs::gemma4,
       .lists_layer_sizes = true, .activation = Activation::gelu,
       .has_unscaled_scores = true, .rope_divisors = RopeDivisors::required,
       .sliding_rope = SlidingRope::own_base, .lists_windows = true, .prefers_merges = true,
       .has_ollama_template = true, .finish = finish_gemma4},
      {.name = "glm4", .read_config = gguf_configs::glm4,
       .keeps_fused = true, .rope_style = RopeStyle::interleaved},
      {.name = "glm4moe", .read_config = gguf_configs::glm4_moe,
       .names = {mlp_norm_after_attention},
       .experts = Experts::after_dense_layers},
      {.name = "gpt-oss", .read_config = gguf_configs::gpt_oss,
       .names = {mlp_norm_after_attention}, .allows_output_bias = true,
       .head = Head::own, .experts = Experts::all, .expects_untruncated_yarn = true,
       .window_period = 2, .finish = finish_gpt_oss},
      {.name = "gpt2", .read_config = gguf_configs::gpt2,
       .activation = Activation::gelu, .keeps_fused = true,
       .allows_any_head_dim = false, .allows_output_bias = true},
      {.name = "granite", .read_config = gguf_configs::granite,
       .allows_output_bias = true, .multipliers = Multipliers::all,
       .rope_style = RopeStyle::interleaved, .finish = finish_granite},
      {.name = "granitehybrid", .read_config = gguf_configs::granite,
       .is_hybrid = true, .lists_layer_sizes = true,
       .allows_output_bias = true, .multipliers = Multipliers::all,
       .rope_style = RopeStyle::interleaved, .instead = instead_of_granite_hybrid,
       .finish = finish_granite_hybrid},
      {.name = "granitemoe", .read_config = gguf_configs::granite,
       .allows_output_bias = true, .multipliers = Multipliers::all,
       .experts = Experts::all, .rope_style = RopeStyle::interleaved, .finish = finish_granite_moe},
      {.name = "lfm2", .read_config = gguf_configs::lfm2,
       .names = {{ModuleName::final_norm, "token_embd_norm.weight"}},
       .is_hybrid = true, .lists_layer_sizes = true, .allows_any_head_dim = false},
      {.name = "lfm3", .read_config = gguf_configs::lfm3,
       .is_hybrid = true, .lists_layer_sizes = true,
       .rope_divisors = RopeDivisors::required, .sliding_rope = SlidingRope::own_base,
       .lists_windows = true, .finish = finish_lfm3},
      {.name = "llama", .read_config = gguf_configs::llama,
       .allows_output_bias = true, .rope_style = RopeStyle::interleaved,
       .rope_divisors = RopeDivisors::optional, .has_long_rope = true},
      {.name = "mistral3", .read_config = gguf_configs::mistral3,
       .allows_output_bias = true, .rope_style = RopeStyle::interleaved,
       .rope_divisors = RopeDivisors::optional, .has_query_scaling = true,
       .finish = finish_mistral3},
      {.name = "muse-glimmer", .read_config = gguf_configs::muse_glimmer,
       .head = Head::own, .multipliers = Multipliers::logits,
       .rope_style = RopeStyle::interleaved, .sliding_rope = SlidingRope::own_base,
       .has_nope_full_layers = true, .window_period = 4, .finish = finish_muse_glimmer},
      {.name = "nemotron_h", .read_config = gguf_configs::nemotron_h,
       .names = {mlp_norm_alone}, .one_block_a_layer = true,
       .is_hybrid = true, .lists_layer_sizes = true, .activation = Activation::relu2,
       .allows_output_bias = true, .rope_style = RopeStyle::interleaved,
       .has_ollama_template = true, .instead = instead_of_nemotron_h, .finish = finish_nemotron_h},
      {.name = "nemotron_h_moe", .read_config = gguf_configs::nemotron_h,
       .names = {mlp_norm_alone}, .one_block_a_layer = true,
       .is_hybrid = true, .lists_layer_sizes = true, .activation = Activation::relu2,
       .allows_output_bias = true, .experts = Experts::all, .needs_shared_expert = true,
       .rope_style = RopeStyle::interleaved, .has_ollama_template = true,
       .finish = finish_nemotron_h},
      {.name = "olmo2", .read_config = gguf_configs::olmo2,
       .allows_any_head_dim = false, .head = Head::own,
       .sliding_rope = SlidingRope::unscaled, .window_period = 4},
      {.name = "phi3", .read_config = gguf_configs::phi3,
       .keeps_fused = true, .allows_any_head_dim = false, .has_long_rope = true},
      {.name = "qwen2", .multimodal_name = "qwen2vl", .read_config = gguf_configs::qwen2,
       .allows_any_head_dim = false},
      {.name = "qwen3", .multimodal_name = "qwen3vl", .read_config = gguf_configs::qwen3,
       .ollama_lacks_yarn = true},
      {.name = "qwen35", .read_config = gguf_configs::qwen3_5,
       .names = {mlp_norm_after_attention}, .is_hybrid = true,
       .finish = finish_qwen3_5},
      {.name = "qwen35moe", .read_config = gguf_configs::qwen3_5,
       .names = {mlp_norm_after_attention}, .is_hybrid = true,
       .experts = Experts::all, .needs_shared_expert = true, .finish = finish_qwen3_5},
      {.name = "qwen3moe", .multimodal_name = "qwen3vlmoe", .read_config = gguf_configs::qwen3,
       .experts = Experts::all, .ollama_lacks_yarn = true},
      {.name = "qwen3next", .read_config = gguf_configs::qwen3_next,
       .names = {mlp_norm_after_attention}, .is_hybrid = true,
       .experts = Experts::all, .needs_shared_expert = true, .finish = finish_qwen3_next},
      {.name = "smollm3", .read_config = gguf_configs::smollm3,
       .rope_style = RopeStyle::interleaved, .nope_period = 4},
  };
  // clang-format on
  return kAll;
}

}  // namespace

const GgufArchitecture& GgufArchitecture::of(const Family& family, const DecoderSpec& spec) {
  const std::vector<GgufArchitecture>& all = gguf_architectures();
  const auto named = [&](std::string_view wanted) -> const GgufArchitecture& {
    const auto found = std::ranges::find(all, wanted, &GgufArchitecture::name);
    if (found != all.end()) return *found;
    throw error("llama.cpp does not run {} models", family.model_type).cure("{}", kMergeInstead);
  };
  const GgufArchitecture& usual = named(family.gguf_architecture);
  const std::string_view other = usual.instead != nullptr ? usual.instead(spec) : "";
  return other.empty() ? usual : named(other);
}

const GgufArchitecture& GgufArchitecture::of(const gguf::Reader& file) {
  const auto wanted = file.keys().get<std::string_view>("general.architecture");
  std::vector<std::string_view> known;
  for (const GgufArchitecture& each : gguf_architectures()) {
    if (wanted == each.name || (wanted == each.multimodal_name && !wanted.empty())) return each;
    known.push_back(each.name);
  }
  throw error("the architecture '{:.80}' in {} is not supported", wanted, file.path().string())
      .cure("choose a model of a supported one: {}", fmt::join(known, ", "));
}

void GgufArchitecture::require(bool holds, std::string_view feature) const {
  if (holds) return;
  throw error("the model has {}, which llama.cpp's {} architecture cannot run", feature, name)
      .cure("{}", kMergeInstead);
}

}  // namespace kbit
