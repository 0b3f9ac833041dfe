#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include "base/json.h"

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

}  // namespace kbit::test
