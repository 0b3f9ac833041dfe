// ChatGLM2, ChatGLM3 and GLM-4 in their original layout: the network of glm.cpp under other names.
#include "model/families/llama.h"
#include "model/families/rope_config.h"
#include "model/families/tokenizer_classes.h"

namespace kbit {
namespace {

Config with_chatglm_version(const Config& config, const Repository& repository) {
  if (config.positive("rope_ratio", 1) == 1) return config;
  return config.with_defaults(
      fmt::format(R"({{"chatglm_version": {}}})", chatglm_version(config, repository)));
}

DecoderSpec describe_chatglm(const Config& config) {
  // The first ChatGLM-6B is another network, and alone has this key.
  config.require("position_encoding_2d", "null");
  for (const char* key : {"pre_seq_len", "rope_scaling"}) config.require(key, "null");
  config.require("quantization_bit", "0");
  for (const char* key : {"multi_query_attention", "rmsnorm", "post_layer_norm", "original_rope"})
    config.require(key, "true");
  for (const char* key : {"add_bias_linear", "apply_residual_connection_post_layernorm"})
    config.require(key, "false");

  DecoderSpec spec = describe_without_rope(config);
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.qkv_bias = config.flag("add_qkv_bias");
  const int head_dim = spec.layers[0].find<AttentionSpec>()->shape.head_dim;
  if (head_dim % 4 != 0) throw config.bad_value("head_dim", "a multiple of 4");
  RopeSpec rope{.dims = head_dim / 2, .style = RopeStyle::interleaved};
  const float ratio = config.positive("rope_ratio", 1);
  if (config.get<int>("chatglm_version") == 2) {
    rope.scaling = LinearScaling{ratio};
  } else {
    rope.theta *= ratio;
  }
  use_rope(spec, rope);
  return spec;
}

}  // namespace

extern const Family kChatGlm{
    .model_type = "chatglm",
    .architectures = {"ChatGLMForConditionalGeneration", "ChatGLMModel"},
    .keys = {{"num_hidden_layers", "num_layers"},
             {"vocab_size", "padded_vocab_size"},
             {"intermediate_size", "ffn_hidden_size"},
             {"head_dim", "kv_channels"},
             {"num_key_value_heads", "multi_query_group_num"},
             {"rms_norm_eps", "layernorm_epsilon"},
             {"max_position_embeddings", "seq_length"}},
    .defaults = R"({"num_layers": 28, "padded_vocab_size": 65024, "ffn_hidden_size": 13696,
                    "kv_channels": 128, "multi_query_attention": false, "multi_query_group_num": 1,
                    "layernorm_epsilon": 1e-5})",
    .complete = with_chatglm_version,
    .describe = describe_chatglm,
    .names =
        {{ModuleName::embedding, "transformer.embedding.word_embeddings"},
         {AttentionSpec::kNorm, "transformer.encoder.layers.{0}.input_layernorm"},
         {AttentionSpec::kQuery, "transformer.encoder.layers.{0}.self_attention.query_key_value"},
         {AttentionSpec::kKey, "transformer.encoder.layers.{0}.self_attention.query_key_value"},
         {AttentionSpec::kValue, "transformer.encoder.layers.{0}.self_attention.query_key_value"},
         {AttentionSpec::kOutput, "transformer.encoder.layers.{0}.self_attention.dense"},
         {MlpSpec::kNorm, "transformer.encoder.layers.{0}.post_attention_layernorm"},
         {MlpSpec::kGate, "transformer.encoder.layers.{0}.mlp.dense_h_to_4h"},
         {MlpSpec::kUp, "transformer.encoder.layers.{0}.mlp.dense_h_to_4h"},
         {MlpSpec::kDown, "transformer.encoder.layers.{0}.mlp.dense_4h_to_h"},
         {ModuleName::final_norm, "transformer.encoder.final_layernorm"},
         {ModuleName::head, "transformer.output_layer"}},
    .gguf_architecture = "chatglm"};

}  // namespace kbit
