#pragma once

#include <map>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "model/loading/plan.h"
#include "nn/blocks/attention.h"

namespace kbit::test {

/// The config of a two-layer Llama, with `changes` merged in. A null removes a key.
inline Json tiny_config(const std::string& changes = "{}") {
  Json config = Json::parse(R"({
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 100,
    "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 320,
    "tie_word_embeddings": false, "torch_dtype": "bfloat16"})");
  config.merge_patch(Json::parse(changes));
  return config;
}

/// The architecture of that config, to be loaded with dummy weights.
inline Architecture tiny_architecture(const std::string& changes) {
  Architecture architecture(Config(tiny_config(changes), "config.json"));
  // Dummy norm weights are 1. That would make these families magnify any rounding error, bfloat16's
  // too, far more than Llama does.
  NormSpec& norm = architecture.spec.norm;
  const std::string_view type = architecture.family.model_type;
  // Gemma 4 does not scale its attention scores, so the key norm supplies 1 / sqrt(64).
  if (type == "gemma4_text") norm.overrides[AttentionSpec::kKeyNorm].weight_offset = -0.875F;
  // Qwen3.5's norms multiply by 1 + w, which would double every block's input.
  if (type == "qwen3_5_text") norm.weight_offset = 0;
  // LFM's convolution block is cubic in its input.
  if (type == "lfm2") norm.weight_offset = -0.5F;
  return architecture;
}

/// Changes that make it another family. Between them they use every kind of operation.
inline const std::map<std::string, std::string>& tiny_variants() {
  static const std::map<std::string, std::string> kVariants{
      {"llama", R"({"attention_bias": true})"},
      {"deepseek_v3", R"({"model_type": "deepseek_v3", "architectures": null, "q_lora_rank": 64,
          "kv_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 8, "v_head_dim": 32,
          "num_key_value_heads": 4})"},
      {"gemma2", R"({"model_type": "gemma2", "architectures": null, "head_dim": 24,
          "sliding_window": 9, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1,
          "query_pre_attn_scalar": 1})"},
      {"gemma4", R"({"model_type": "gemma4_text", "architectures": null, "num_hidden_layers": 4,
          "layer_types": ["sliding_attention", "full_attention", "sliding_attention",
          "full_attention"], "num_kv_shared_layers": 2, "head_dim": 32, "global_head_dim": 64,
          "attention_k_eq_v": true, "num_global_key_value_heads": 1, "sliding_window": 9,
          "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 100})"},
      {"gpt2", R"({"model_type": "gpt2", "architectures": null, "n_embd": 128, "n_layer": 2,
          "n_head": 4, "num_key_value_heads": null})"},
      {"glm", R"({"model_type": "glm", "architectures": null, "head_dim": 32})"},
      {"baichuan", R"({"model_type": "baichuan", "architectures": null, "alibi": true,
          "normalize_head": true})"},
      {"glm4_moe", R"({"model_type": "glm4_moe", "architectures": null, "n_routed_experts": 4,
          "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 2})"},
      {"qwen3_5", R"({"model_type": "qwen3_5_text", "architectures": null, "head_dim": 32,
          "full_attention_interval": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
          "linear_key_head_dim": 16, "linear_value_head_dim": 16})"},
      {"granitemoehybrid", R"({"model_type": "granitemoehybrid", "architectures": null,
          "layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 16,
          "num_local_experts": 0, "shared_intermediate_size": 192})"},
      {"lfm2", R"({"model_type": "lfm2", "architectures": null, "full_attn_idxs": [0],
          "block_auto_adjust_ff_dim": false, "conv_bias": true})"},
      {"mixtral", R"({"model_type": "mixtral", "architectures": null, "num_local_experts": 3,
          "sliding_window": 140})"},
      {"qwen3_moe", R"({"model_type": "qwen3_moe", "architectures": null, "num_experts": 4,
          "num_experts_per_tok": 2, "moe_intermediate_size": 64})"}};
  return kVariants;
}

}  // namespace kbit::test
