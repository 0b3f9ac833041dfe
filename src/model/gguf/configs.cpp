// These functions use Llama's config keys wherever Family::keys can translate them.
#include "model/gguf/configs.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "model/families/layer_types.h"
#include "model/gguf/config_reader.h"
#include "model/gguf/layout.h"

namespace kbit::gguf_configs {
namespace {

constexpr std::string_view kKvHeads = "attention.head_count_kv";
constexpr std::string_view kMlpWidth = "feed_forward_length";
constexpr std::string_view kRopeDims = "rope.dimension_count";
constexpr std::string_view kSlidingBase = "rope.freq_base_swa";
constexpr std::string_view kExpertWidth = "expert_feed_forward_length";
constexpr std::string_view kSharedWidth = "expert_shared_feed_forward_length";

/// Reads the sizes of layers that all have the same heads and the same MLP.
void read_sizes(GgufConfigReader& file, std::string_view model_type) {
  file.require_size("attention.value_length", file.head_dim);
  file.config.update({{"model_type", model_type},
                      {"num_key_value_heads", file.common_size(kKvHeads, file.heads)},
                      {"head_dim", file.head_dim},
                      {"intermediate_size", file.common_size(kMlpWidth, 0)}});
}

void read_whole_head_rope(GgufConfigReader& file) {
  file.require_size(kRopeDims, file.head_dim);
  file.config["rope_parameters"] = file.rope(file.head_dim);
}

void read_partial_rope(GgufConfigReader& file) {
  const int dims = file.size(kRopeDims, file.head_dim);
  Json& rope = file.config["rope_parameters"] = file.rope(dims);
  if (rope["rope_type"] == "proportional" && dims != file.head_dim)
    throw file.unsupported(kRopeDims, "is a part of each head, of which rope_freqs stops a part");
  // transformers truncates the product of this fraction and the size of a head.
  double fraction = static_cast<double>(dims) / std::max(1, file.head_dim);
  if (fraction * file.head_dim < dims) fraction = std::nextafter(fraction, 1.0);
  rope.emplace("partial_rotary_factor", fraction);
}

/// M-RoPE's first three sections have equal positions in text. The fourth would not rotate.
void read_rope_sections(GgufConfigReader& file) {
  const std::string_view key = "rope.dimension_sections";
  const auto sections = file.find<std::vector<std::int64_t>>(key);
  if (sections && sections->size() > 3 && (*sections)[3] != 0)
    throw file.unsupported(key, "has a fourth section");
}

void read_attention_bias(GgufConfigReader& file) {
  file.config["attention_bias"] = file.has_tensor("attn_q.bias") ||
                                  file.has_tensor("attn_qkv.bias") ||
                                  file.has_tensor("attn_output.bias");
}

void read_biases(GgufConfigReader& file) {
  read_attention_bias(file);
  file.config["mlp_bias"] = file.has_tensor("ffn_up.bias") || file.has_tensor("ffn_down.bias");
}

/// A flag for each layer: the list in `key`, or else all but the last of every `period`.
std::vector<int> read_pattern(GgufConfigReader& file, std::string_view key, int period) {
  if (file.is_list(key)) return file.by_layer(key);
  period = file.size(key, period);
  std::vector<int> flags(file.layers);
  for (int i = 0; i < file.layers; ++i) flags[i] = period == 0 || (i + 1) % period != 0 ? 1 : 0;
  return flags;
}

/// Gives whether each layer has a sliding window.
std::vector<int> read_windows(GgufConfigReader& file, std::optional<int> usual_window) {
  const int window = file.size("attention.sliding_window", usual_window);
  std::vector<int> slides =
      read_pattern(file, "attention.sliding_window_pattern", file.architecture.window_period);
  if (window == 0) std::ranges::fill(slides, 0);
  file.config["sliding_window"] = window != 0 ? window : file.context;
  file.set_layer_types(slides, kSlidingAttention);
  return slides;
}

/// Gives the sliding-window layers an unscaled RoPE beside that of the others.
void read_ropes_by_layer_type(GgufConfigReader& file, double usual_sliding_base) {
  file.require_size(kRopeDims, file.head_dim);
  const Json sliding{{"rope_type", "default"},
                     {"rope_theta", file.number(kSlidingBase, usual_sliding_base)}};
  file.config["rope_parameters"] = {{"full_attention", file.rope(file.head_dim)},
                                    {"sliding_attention", sliding}};
}

void read_one_rope_for_all_layers(GgufConfigReader& file) {
  read_whole_head_rope(file);
  const auto base = file.config["rope_parameters"]["rope_theta"].get<double>();
  if (file.number(kSlidingBase, base) != base)
    throw file.unsupported(kSlidingBase, "differs from rope.freq_base");
}

Json softcap(GgufConfigReader& file, std::string_view key, double usual) {
  const double value = file.number(key, usual);
  return value != 0 ? Json(value) : Json();
}

void read_softmax_experts(GgufConfigReader& file, const char* count_key) {
  constexpr int kSoftmaxGating = 1;
  file.require_size("expert_gating_func", kSoftmaxGating);
  file.config[count_key] = file.size("expert_count");
  file.config["num_experts_per_tok"] = file.common_size("expert_used_count");
}

void read_qwen_experts(GgufConfigReader& file) {
  read_softmax_experts(file, "num_experts");
  const int dense = file.config["intermediate_size"].get<int>();
  const int top_k = std::max(1, file.config["num_experts_per_tok"].get<int>());
  const int width = file.common_size(kExpertWidth, dense / top_k);
  file.config["moe_intermediate_size"] = width;
  if (dense == 0) file.config["intermediate_size"] = width;
}

void read_sigmoid_experts(GgufConfigReader& file) {
  constexpr int kSigmoidGating = 2;
  const std::string_view gating = "expert_gating_func";
  // Only a sigmoid router has a selection bias.
  if (file.size(gating, file.has_tensor("exp_probs_b.bias") ? kSigmoidGating : 0) != kSigmoidGating)
    throw file.unsupported(gating, "is not sigmoid, as in DeepSeek-V2");
  const int groups = std::max(1, file.size("expert_group_count", 1));
  file.config.update({{"n_routed_experts", file.size("expert_count")},
                      {"num_experts_per_tok", file.common_size("expert_used_count")},
                      {"moe_intermediate_size", file.common_size(kExpertWidth)},
                      {"n_shared_experts", file.size("expert_shared_count", 1)},
                      {"n_group", groups},
                      {"topk_group", std::max(1, file.size("expert_group_used_count", groups))},
                      {"norm_topk_prob", file.find<bool>("expert_weights_norm").value_or(false)},
                      {"routed_scaling_factor", file.nonzero("expert_weights_scale", 1)}});
}

void read_deepseek_experts(GgufConfigReader& file) {
  read_sigmoid_experts(file);
  file.config["first_k_dense_replace"] = file.size("leading_dense_block_count", 0);
  // The number of shared experts gives their width too.
  file.ignore(kSharedWidth);
}

/// The sizes of a Mamba-2 or gated DeltaNet block.
struct Ssm {
  explicit Ssm(GgufConfigReader& file)
      : taps(file.size("ssm.conv_kernel")),
        heads(file.size("ssm.time_step_rank")),
        key_heads(file.size("ssm.group_count")),
        key_dim(file.size("ssm.state_size")),
        width(file.size("ssm.inner_size")),
        value_dim(width / std::max(1, heads)) {}

  int taps;
  int heads;
  int key_heads;
  int key_dim;
  int width;
  int value_dim;
};

/// Flags the layers that have no KV heads.
std::vector<int> recurrent_layers(GgufConfigReader& file) {
  std::vector<int> flags = file.by_layer(kKvHeads, file.heads);
  for (int& flag : flags) flag = flag == 0 ? 1 : 0;
  return flags;
}

/// No key gives the scale of the queries. llama.cpp knows the 27B models by their depth.
void read_gemma(GgufConfigReader& file, std::string_view model_type) {
  read_sizes(file, model_type);
  const bool is_27b = file.layers == file.architecture.layers_scaled_by_width;
  file.config["query_pre_attn_scalar"] = is_27b ? file.hidden_size / file.heads : file.head_dim;
}

void read_lfm(GgufConfigReader& file) {
  file.config["conv_L_cache"] = file.size("shortconv.l_cache");
  const std::vector<int> is_conv = recurrent_layers(file);
  for (int i = 0; i < file.layers; ++i) {
    if (is_conv[i] != 0) file.config["layer_types"][i] = "conv";
  }
}

void read_delta_net(GgufConfigReader& file) {
  read_partial_rope(file);
  read_rope_sections(file);
  const Ssm ssm(file);
  file.config.update({{"linear_conv_kernel_dim", ssm.taps},
                      {"linear_num_key_heads", ssm.key_heads},
                      {"linear_num_value_heads", ssm.heads},
                      {"linear_key_head_dim", ssm.key_dim},
                      {"linear_value_head_dim", ssm.value_dim}});
  const int interval = file.size("full_attention_interval", 4);
  file.set_layer_types(read_pattern(file, "attention.recurrent_layers", interval),
                       kLinearAttention);
  if (!file.has_tensor("ffn_gate_inp.weight")) return;
  read_qwen_experts(file);
  file.config["shared_expert_intermediate_size"] =
      file.size(kSharedWidth, file.config["intermediate_size"].get<int>());
}

void read_granite_hybrid(GgufConfigReader& file, bool has_rope) {
  Json& config = file.config;
  config["model_type"] = "granitemoehybrid";
  config["position_embedding_type"] = has_rope ? "rope" : "nope";
  config.update({{"num_local_experts", 0}, {"num_experts_per_tok", 0}});
  config["shared_intermediate_size"] = file.common_size(kMlpWidth);
  if (file.has_tensor("ffn_gate_inp.weight")) {
    read_softmax_experts(file, "num_local_experts");
    file.require_size(kExpertWidth, file.common_size(kMlpWidth));
    if (file.size(kSharedWidth, 0) == 0)
      throw file.unsupported(kSharedWidth, "gives no shared expert, as in Granite 3");
    config["shared_intermediate_size"] = file.size(kSharedWidth);
  }
  file.set_layer_types(recurrent_layers(file), kLinearAttention);
  if (!file.has_tensor("ssm_a")) return;
  const Ssm ssm(file);
  config.update({{"mamba_expand", ssm.width / std::max(1, file.hidden_size)},
                 {"mamba_n_heads", ssm.heads},
                 {"mamba_d_head", ssm.value_dim},
                 {"mamba_n_groups", ssm.key_heads},
                 {"mamba_d_state", ssm.key_dim},
                 {"mamba_d_conv", ssm.taps}});
}

}  // namespace

void baichuan(GgufConfigReader& file) {
  read_sizes(file, "baichuan");
  read_whole_head_rope(file);
  file.config["alibi"] = file.layers == file.architecture.layers_with_alibi;
  file.config["normalize_head"] = false;
}

// Only a model in ChatGLM's original layout has a fused QKV matrix.
void chatglm(GgufConfigReader& file) {
  const bool is_original = file.has_tensor("attn_qkv.weight");
  read_sizes(file, is_original ? "chatglm" : "glm");
  if (!is_original) {
    read_partial_rope(file);
    return read_attention_bias(file);
  }
  file.require_size(kRopeDims, file.head_dim / 2);
  Json rope = file.rope(file.head_dim / 2);
  const double ratio = rope["rope_theta"].get<double>() / 10000;
  // ChatGLM2 divides the positions by `rope_ratio`, and later versions multiply the base by it.
  const bool is_second = rope["rope_type"] == "linear" && ratio == 1;
  if (!is_second && rope["rope_type"] != "default")
    throw file.unsupported("rope.scaling.type", "scales ChatGLM's RoPE");
  file.config.update({{"multi_query_attention", true},
                      {"add_qkv_bias", file.has_tensor("attn_qkv.bias")},
                      {"rope_ratio", is_second ? rope["factor"].get<double>() : ratio},
                      {"chatglm_version", is_second ? 2 : 3}});
}

void deepseek2(GgufConfigReader& file) {
  // Older files have no keys for MLA's own heads, and give their sizes under the usual ones.
  const int query_dim = file.size("attention.key_length_mla", file.head_dim);
  const int value_dim =
      file.size("attention.value_length_mla", file.size("attention.value_length"));
  const int rope_dim = file.size(kRopeDims);
  const int query_rank = file.size("attention.q_lora_rank", 0);
  file.ignore(kKvHeads);
  file.ignore(kFoldedEpsilonKey);
  Json rope = file.rope(rope_dim);
  // Without this key, kbit's export has folded the same scaling into the queries.
  const double rate =
      10 * file.number(kYarnLogMultiplierKey, file.has("rope.scaling.attn_factor") ? 0.1 : 0);
  if (rope["rope_type"] == "yarn" && rate != 0)
    rope.update({{"mscale", rate}, {"mscale_all_dim", rate}});
  file.config.update({{"model_type", "deepseek_v3"},
                      {"num_key_value_heads", file.heads},
                      {"intermediate_size", file.common_size(kMlpWidth)},
                      {"q_lora_rank", query_rank != 0 ? Json(query_rank) : Json()},
                      {"kv_lora_rank", file.size("attention.kv_lora_rank")},
                      {"qk_nope_head_dim", query_dim - rope_dim},
                      {"qk_rope_head_dim", rope_dim},
                      {"v_head_dim", value_dim},
                      {"rope_parameters", rope}});
  read_deepseek_experts(file);
}

void gemma2(GgufConfigReader& file) {
  read_gemma(file, "gemma2");
  read_windows(file, 4096);
  read_one_rope_for_all_layers(file);
  file.config["attn_logit_softcapping"] = softcap(file, "attn_logit_softcapping", 50);
  file.config["final_logit_softcapping"] = softcap(file, "final_logit_softcapping", 30);
}

void gemma3(GgufConfigReader& file) {
  read_gemma(file, "gemma3_text");
  read_windows(file, 0);
  read_ropes_by_layer_type(file, 10000);
  file.config["final_logit_softcapping"] = softcap(file, "final_logit_softcapping", 0);
}

void gemma4(GgufConfigReader& file) {
  const std::vector<int> slides = read_windows(file, std::nullopt);
  const auto first_of = [&](int flag) {
    return static_cast<int>((std::ranges::find(slides, flag) - slides.begin()) % file.layers);
  };
  const std::vector<int> kv_heads = file.by_layer(kKvHeads, file.heads);
  const std::vector<int> widths = file.by_layer(kMlpWidth);
  const int sliding_dim = file.size("attention.key_length_swa");
  file.require_size("attention.value_length", file.head_dim);
  for (const char* key : {"attention.value_length_swa", "rope.dimension_count_swa"})
    file.require_size(key, sliding_dim);
  read_ropes_by_layer_type(file, 10000);
  const bool has_experts = file.has_tensor("ffn_gate_inp.weight");
  const bool has_values = file.has_tensor(first_of(0), "attn_v.weight") ||
                          file.has_tensor(first_of(0), "attn_qkv.weight");
  file.config.update(
      {{"model_type", "gemma4_text"},
       {"intermediate_size", widths.front()},
       {"use_double_wide_mlp", widths.back() != widths.front()},
       {"head_dim", sliding_dim},
       {"global_head_dim", file.head_dim},
       {"num_key_value_heads", kv_heads[first_of(1)]},
       {"num_global_key_value_heads", kv_heads[first_of(0)]},
       {"attention_k_eq_v", !has_values},
       {"num_kv_shared_layers", file.size("attention.shared_kv_layers", 0)},
       {"hidden_size_per_layer_input", file.size("embedding_length_per_layer_input")},
       {"vocab_size_per_layer_input", file.config["vocab_size"].get<std::int64_t>()},
       {"final_logit_softcapping", softcap(file, "final_logit_softcapping", 30)},
       {"enable_moe_block", has_experts}});
  if (!has_experts) return;
  read_softmax_experts(file, "num_experts");
  file.config["moe_intermediate_size"] = file.common_size(kExpertWidth);
}

void glm4(GgufConfigReader& file) {
  read_sizes(file, "glm4");
  read_partial_rope(file);
  read_attention_bias(file);
}

void glm4_moe(GgufConfigReader& file) {
  read_sizes(file, "glm4_moe");
  read_partial_rope(file);
  read_rope_sections(file);
  read_attention_bias(file);
  file.config["use_qk_norm"] = file.has_tensor("attn_q_norm.weight");
  read_deepseek_experts(file);
}

void gpt2(GgufConfigReader& file) {
  file.require_size(kKvHeads, file.heads);
  file.require_size("attention.value_length", file.head_dim);
  file.config.update({{"model_type", "gpt2"}, {"n_inner", file.common_size(kMlpWidth)}});
}

void gpt_oss(GgufConfigReader& file) {
  read_sizes(file, "gpt_oss");
  read_windows(file, std::nullopt);
  read_one_rope_for_all_layers(file);
  read_softmax_experts(file, "num_local_experts");
  file.config["intermediate_size"] = file.common_size(kExpertWidth);
  file.config["attention_bias"] =
      file.has_tensor("attn_q.bias") || file.has_tensor("attn_qkv.bias");
}

void granite(GgufConfigReader& file) {
  read_sizes(file, "granite");
  read_biases(file);
  file.config.update(
      {{"embedding_multiplier", file.nonzero("embedding_scale", 1)},
       {"attention_multiplier", file.nonzero("attention.scale", 1 / std::sqrt(file.head_dim))},
       {"residual_multiplier", file.nonzero("residual_scale", 1)},
       {"logits_scaling", file.nonzero("logit_scale", 1)}});
  const bool has_rope = file.find<bool>("rope.scaling.finetuned").value_or(true);
  has_rope ? read_whole_head_rope(file) : file.ignore("rope.");
  // The converter gives Granite 4 a shared expert's width even if that is its only MLP.
  if (!has_rope || file.has(kSharedWidth) || file.architecture.name != "granite")
    read_granite_hybrid(file, has_rope);
}

void lfm2(GgufConfigReader& file) {
  read_sizes(file, "lfm2");
  read_whole_head_rope(file);
  file.config["block_auto_adjust_ff_dim"] = false;
  file.set_layer_types(std::vector<int>(file.layers), {});
  read_lfm(file);
}

void lfm3(GgufConfigReader& file) {
  read_sizes(file, "lfm3");
  read_attention_bias(file);
  read_windows(file, std::nullopt);
  read_ropes_by_layer_type(file, 10000);
  file.config["norm_eps"] = file.config["rms_norm_eps"].get<double>();
  file.config["use_sandwich_norm"] = file.has_tensor("post_ffw_norm.weight");
  read_lfm(file);
}

void llama(GgufConfigReader& file) {
  const bool has_experts = file.has_tensor("ffn_gate_inp.weight");
  read_sizes(file, has_experts ? "mixtral" : "llama");
  read_whole_head_rope(file);
  if (!has_experts) return read_biases(file);
  read_softmax_experts(file, "num_local_experts");
  file.require_size(kExpertWidth, file.common_size(kMlpWidth));
}

void mistral3(GgufConfigReader& file) {
  read_sizes(file, "ministral3");
  read_whole_head_rope(file);
  Json& rope = file.config["rope_parameters"];
  rope["llama_4_scaling_beta"] = file.number("attention.temperature_scale", 0);
  rope.emplace("original_max_position_embeddings",
               file.size("rope.scaling.original_context_length", file.context));
  if (const double rate = file.number(kYarnLogMultiplierKey, 0); rate != 0)
    rope.update({{"mscale", 1.0}, {"mscale_all_dim", rate}});
}

// The converter stores the scale of the queries as the weight of a norm.
void muse_glimmer(GgufConfigReader& file) {
  read_sizes(file, "muse_glimmer_text");
  const std::vector<int> slides = read_windows(file, std::nullopt);
  read_one_rope_for_all_layers(file);
  const auto base = file.config["rope_parameters"]["rope_theta"].get<double>();
  for (const int flag : slides) file.config["layer_rope_theta"].push_back(flag != 0 ? base : 0);
  const std::vector<float> scale = file.values("blk.0.attn_q_norm.weight");
  file.config.update({{"qk_scale_factor", scale.empty() ? 1 : shortest_double(scale.front())},
                      {"output_multiplier", file.number("logit_scale")},
                      {"final_logit_softcapping", file.number("final_logit_softcapping", 30)}});
  file.wrapper = "muse_glimmer";
}

void nemotron_h(GgufConfigReader& file) {
  read_sizes(file, "nemotron_h");
  file.ignore("rope.");
  Json& config = file.config;
  config.erase("num_hidden_layers");
  config["mlp_bias"] = file.has_tensor("ffn_up.bias");
  const Ssm ssm(file);
  config.update({{"mamba_num_heads", ssm.heads},
                 {"mamba_head_dim", ssm.value_dim},
                 {"n_groups", ssm.key_heads},
                 {"ssm_state_size", ssm.key_dim},
                 {"conv_kernel", ssm.taps}});
  file.set_layer_types(recurrent_layers(file), kLinearAttention);
  const bool has_experts = file.has_tensor("ffn_gate_inp.weight");
  const std::vector<int> widths = file.by_layer(kMlpWidth, 0);
  for (int i = 0; i < file.layers; ++i) {
    if (widths[i] != 0) config["layer_types"][i] = has_experts ? "moe" : "mlp";
  }
  if (!has_experts) return;
  read_sigmoid_experts(file);
  config["moe_shared_expert_intermediate_size"] = file.size(kSharedWidth);
  if (const int size = file.size("moe_latent_size", 0); size != 0) config["moe_latent_size"] = size;
}

// OLMo 2 is Olmo 3 without sliding windows.
void olmo2(GgufConfigReader& file) {
  read_sizes(file, "olmo3");
  read_windows(file, 0);
  read_ropes_by_layer_type(file, file.number("rope.freq_base", 10000));
}

void phi3(GgufConfigReader& file) {
  read_sizes(file, "phi3");
  read_partial_rope(file);
  const int window = file.size("attention.sliding_window", 0);
  file.config["sliding_window"] = window != 0 ? Json(window) : Json();
  const std::string key = "original_max_position_embeddings";
  file.config[key] = file.config["rope_parameters"].value(key, file.context);
}

void qwen2(GgufConfigReader& file) {
  read_sizes(file, "qwen2");
  read_whole_head_rope(file);
  read_rope_sections(file);
}

void qwen3(GgufConfigReader& file) {
  const bool has_experts = file.has_tensor("ffn_gate_inp.weight");
  read_sizes(file, has_experts ? "qwen3_moe" : "qwen3");
  read_whole_head_rope(file);
  read_rope_sections(file);
  if (!has_experts) return;
  read_qwen_experts(file);
  file.require_size(kSharedWidth, 0);
  file.config["norm_topk_prob"] = true;
}

void qwen3_5(GgufConfigReader& file) {
  const bool has_experts = file.has_tensor("ffn_gate_inp.weight");
  read_sizes(file, has_experts ? "qwen3_5_moe_text" : "qwen3_5_text");
  read_delta_net(file);
}

void qwen3_next(GgufConfigReader& file) {
  read_sizes(file, "qwen3_next");
  read_delta_net(file);
}

void smollm3(GgufConfigReader& file) {
  read_sizes(file, "smollm3");
  read_whole_head_rope(file);
  file.config["no_rope_layers"] =
      read_pattern(file, "attention.rope_pattern", file.architecture.nope_period);
}

}  // namespace kbit::gguf_configs
