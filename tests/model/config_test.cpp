#include <cmath>

#include "model/generation_config.h"
#include "model/loading/plan.h"
#include "nn/blocks/attention.h"
#include "support/support.h"
#include "support/tiny_model.h"

namespace kbit {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Architecture architecture_with(const std::string& changes) {
  return Architecture(Config(test::tiny_config(changes), "config.json"));
}

TEST(Configs, AbsentKeysTakeLlamasDefaults) {
  const DecoderSpec spec =
      architecture_with(R"({"num_key_value_heads": null, "max_position_embeddings": null})").spec;
  EXPECT_EQ(spec.layers.at(1).find<AttentionSpec>()->shape.kv_heads, 4);
  EXPECT_EQ(spec.layers.at(1).find<AttentionSpec>()->shape.head_dim, 32);
  EXPECT_EQ(spec.max_positions, 2048);
  EXPECT_EQ(spec.norm.epsilon, 1e-6F);
  EXPECT_EQ(spec.ropes.at(0).theta, 10000);
}

TEST(Configs, BothGenerationsOfKeysMeanTheSame) {
  const std::string scaling = R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
      "high_freq_factor": 4, "original_max_position_embeddings": 64)";
  const Architecture old_keys =
      architecture_with(R"({"rope_theta": 500, "rope_scaling": {)" + scaling + "}}");
  const Architecture new_keys = architecture_with(
      R"({"dtype": "float16", "rope_parameters": {"rope_theta": 500, )" + scaling + "}}");
  const std::vector<float> frequencies = rope_frequencies(old_keys.spec.ropes.at(0));
  EXPECT_EQ(frequencies, rope_frequencies(new_keys.spec.ropes.at(0)));
  EXPECT_EQ(frequencies.front(), 1);
  EXPECT_FLOAT_EQ(frequencies.back(), std::pow(500.0F, -30.0F / 32) / 8);
  EXPECT_EQ(old_keys.dtype, DType::bfloat16);
  EXPECT_EQ(new_keys.dtype, DType::float16);
}

TEST(Configs, AddingRopeScalingKeepsTheBase) {
  const std::string added = R"("rope_scaling": {"rope_type": "linear", "factor": 4})";
  for (const char* rest : {R"("rope_parameters": {"rope_theta": 500})",
                           R"("model_type": "gemma3_text", "architectures": null,
                              "rope_parameters": {"full_attention": {"rope_theta": 500}})"}) {
    const RopeSpec rope =
        architecture_with(fmt::format("{{{}, {}}}", added, rest)).spec.ropes.at(0);
    EXPECT_EQ(rope.theta, 500) << rest;
    EXPECT_EQ(rope_frequencies(rope).front(), 0.25) << rest;
  }
}

TEST(Configs, ANullActivationDoesNotBecomeLlamas) {
  Json gemma = test::tiny_config(R"({"model_type": "gemma2", "architectures": null})");
  gemma["hidden_activation"] = nullptr;
  EXPECT_THAT(test::error_of([&] { return Architecture(Config(gemma, "config.json")); }),
              HasSubstr("hidden_activation"));
}

TEST(Configs, WhatCannotBeRunIsRefusedByName) {
  const std::map<std::string, std::string> cases{
      {R"({"model_type": "mamba"})", "mamba"},
      {R"({"model_type": null})", "'model_type' in config.json is missing"},
      {R"({"architectures": ["BertForSequenceClassification"]})", "SequenceClassification"},
      {R"({"architectures": ["LlamaForTokenClassification"]})", "classification head"},
      {R"({"model_type": "t5", "is_encoder_decoder": true})", "encoder-decoder"},
      {R"({"architectures": ["LlamaEncoderModel"]})", "LlamaForCausalLM"},
      {R"({"model_type": "chatglm", "architectures": null, "quantization_bit": 4})",
       "quantization_bit"},
      {R"({"model_type": "chatglm", "architectures": null})", "multi_query_attention"},
      {R"({"model_type": "qwen3", "architectures": null, "layer_types": ["a", "b"]})",
       "layer type 'a'"},
      {R"({"model_type": "gpt2", "architectures": null})", "'n_embd'"},
      {R"({"rope_scaling": {"type": "longrope", "short_factor": [1]}})", "list of 16"},
      {R"({"model_type": "smollm3", "architectures": null, "no_rope_layers": [1]})",
       "each of 2 layers"},
      {R"({"model_type": "ministral3", "architectures": null, "rope_scaling": {"type": "yarn"}})",
       "llama_4_scaling_beta"},
      {R"({"model_type": "muse_glimmer", "architectures": null, "layer_rope_theta": [0, 5]})",
       "layer_rope_theta"},
      {R"({"hidden_act": "relu"})", "relu"},
      {R"({"model_type": "qwen3_5_text", "architectures": null, "output_gate_type": "sigmoid"})",
       "output_gate_type"},
      {R"({"model_type": "qwen3_next", "architectures": null, "linear_num_key_heads": 5})",
       "divisor of 32 value heads"},
      {R"({"model_type": "lfm2", "architectures": null, "conv_L_cache": 1})", "conv_L_cache"},
      {R"({"model_type": "lfm2", "architectures": null, "conv_L_cache": 17})", "conv_L_cache"},
      {R"({"model_type": "lfm2", "architectures": null, "layer_types": ["conv", "mamba"]})",
       "layer type 'mamba'"},
      {R"({"model_type": "granitemoehybrid", "architectures": null, "mamba_d_head": 3})",
       "mamba_d_head"},
      {R"({"model_type": "granitemoehybrid", "architectures": null, "time_step_limit": [2, 1]})",
       "time_step_limit"},
      {R"({"model_type": "nemotron_h", "architectures": null, "hybrid_override_pattern": "M?"})",
       "hybrid_override_pattern"},
      {R"({"model_type": "nemotron_h", "architectures": null, "hybrid_override_pattern": "M"})",
       "each of 2 layers"},
      {R"({"model_type": "chatglm", "architectures": null, "rope_scaling": {"type": "yarn"}})",
       "rope_scaling"},
      {R"({"model_type": "qwen3_moe", "architectures": null, "layer_types": ["a", "b"]})",
       "layer type 'a'"},
      {R"({"rope_interleaved": true})", "rope_interleaved"},
      {R"({"rope_scaling": {"type": "longrope", "long_mscale": 1.2}})", "long_mscale"},
      {R"({"rope_scaling": {"type": "dynamic"}})", "dynamic"},
      {R"({"rope_scaling": {"rope_type": "llama3"}})", "'factor'"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"quantization_config": {"quant_method": "hqq"}})", "hqq"},
      {R"({"num_key_value_heads": 3})", "divisor of 4"},
      {R"({"hidden_size": "128"})", R"('hidden_size' in config.json is "128")"},
      {R"({"num_hidden_layers": 1e9})", "from 1 to 4096"},
      {R"({"vocab_size": 0})", "vocab_size"},
      {R"({"torch_dtype": "int8"})", "int8"}};
  for (const auto& item : cases) {
    EXPECT_THAT(test::error_of([&] { architecture_with(item.first); }), HasSubstr(item.second));
  }
}

TEST(Configs, WhatGemma4CannotRunIsRefusedByName) {
  const std::map<std::string, std::string> cases{
      {R"({"use_bidirectional_attention": "all"})", "use_bidirectional_attention"},
      {R"({"num_kv_shared_layers": 3})", "a layer of each type"},
      {R"({"vocab_size_per_layer_input": 99})", "vocab_size_per_layer_input"},
      {R"({"num_global_key_value_heads": 3})", "num_global_key_value_heads"},
      {R"({"per_layer_config": {"4": {}}})", "layer numbers below 4"},
      {R"({"per_layer_config": {"1": {"head_dim": 64}}})", "all layers of one type"},
      {R"({"per_layer_config": {"01": {"intermediate_size": 64}}})", "intermediate_size"},
      {R"({"rope_parameters": {"rope_theta": 500}})", "each layer type"},
      {R"({"enable_moe_block": true, "num_experts": 4})", "top_k_experts"}};
  for (const auto& [changes, message] : cases) {
    Json config = test::tiny_config(test::tiny_variants().at("gemma4"));
    config.merge_patch(Json::parse(changes));
    EXPECT_THAT(test::error_of([&] { return Architecture(Config(config, "config.json")); }),
                HasSubstr(message));
  }
}

GenerationConfig generation_with(const std::string& json) {
  return {Config(Json::parse(R"({"eos_token_id": 2})"), "config.json"),
          Config(Json::parse(json), "generation_config.json")};
}

TEST(GenerationConfigs, EndIdsAreTheUnionOfBothFiles) {
  EXPECT_THAT(generation_with(R"({"eos_token_id": [7, 9]})").end_ids(),
              testing::ElementsAre(2, 7, 9));
  const Config wrapper(Json::parse(R"({"text_config": {"eos_token_id": 5}})"), "config.json");
  EXPECT_THAT(GenerationConfig(wrapper, {}).end_ids(), testing::ElementsAre(5));
}

TEST(GenerationConfigs, SamplingIsGreedyUnlessSomeoneAsks) {
  EXPECT_EQ(generation_with(R"({"temperature": 0.5})").sampling({}).temperature, 0);
  EXPECT_EQ(generation_with("{}").sampling({.top_k = 5}).temperature, 1);
  const GenerationConfig sampled =
      generation_with(R"({"do_sample": true, "temperature": 0.5, "top_p": 0.75})");
  EXPECT_EQ(sampled.sampling({}).temperature, 0.5);
  EXPECT_EQ(sampled.sampling({.temperature = 2}).temperature, 2);
  EXPECT_EQ(sampled.sampling({.temperature = 2}).top_p, 0.75);
  EXPECT_NE(sampled.sampling({}).seed, sampled.sampling({}).seed);
  EXPECT_THAT(test::error_of([&] { sampled.sampling({.top_p = 1.5}); }),
              AllOf(HasSubstr("--top-p is 1.5"), HasSubstr("between 0 and 1")));
}

TEST(GenerationConfigs, SamplingKeepsFiftyTokensAsInTransformers) {
  EXPECT_EQ(generation_with(R"({"do_sample": true})").sampling({}).top_k, 50);
  EXPECT_EQ(generation_with(R"({"do_sample": true, "top_k": 0})").sampling({}).top_k, 0);
  EXPECT_EQ(generation_with("{}").sampling({.temperature = 1}).top_k, 0);
}

TEST(GenerationConfigs, ABadDefaultNamesTheFileUnlessItIsOverridden) {
  const GenerationConfig bad =
      generation_with(R"({"top_p": 2, "max_new_tokens": 0, "stop_strings": ""})");
  const auto names = [](const char* key) {
    return HasSubstr(fmt::format("'{}' in generation_config.json", key));
  };
  EXPECT_THAT(test::error_of([&] { bad.sampling({}); }), names("top_p"));
  EXPECT_THAT(test::error_of([&] { bad.max_tokens({}); }), names("max_new_tokens"));
  EXPECT_THAT(test::error_of([&] { bad.stop({}); }), names("stop_strings"));
  EXPECT_EQ(bad.sampling({.top_p = 1}).top_p, 1);
  EXPECT_EQ(bad.max_tokens({.max_tokens = 3}), 3);
  EXPECT_THAT(bad.stop({.stop = {"x"}}), testing::ElementsAre("x"));
}

TEST(GenerationConfigs, OnlyKeysThatAreSwitchedOnAreUnsupported) {
  const GenerationConfig config = generation_with(R"({
    "num_beams": 1, "typical_p": 0.9, "suppress_tokens": [], "bad_words_ids": [[1]],
    "token_healing": false, "top_h": null, "forced_bos_token_id": 0, "max_length": 20})");
  EXPECT_THAT(
      config.unsupported_keys(),
      testing::ElementsAre("bad_words_ids", "forced_bos_token_id", "typical_p", "max_length"));
}

}  // namespace
}  // namespace kbit
