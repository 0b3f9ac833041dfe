// Baichuan 1 and 2: Llama with Q, K and V fused. The 13B models have ALiBi in place of RoPE, and
// Baichuan 2 normalizes the rows of its LM head. Their configs state neither, so kbit infers both,
// and adds two keys to override that: `alibi` and `normalize_head`.
#include <algorithm>

#include "model/families/llama.h"

namespace kbit {
namespace {

bool looks_like_13b(const Config& config) {
  const auto classes = config.list<std::string>("architectures");
  const int hidden = config.size("hidden_size");
  if (hidden == 4096 || std::ranges::count(classes, "BaiChuanForCausalLM") > 0) return false;
  return hidden == 5120 || !config.has("max_position_embeddings");
}

DecoderSpec describe_baichuan(const Config& config) {
  const bool alibi = config.get<bool>("alibi").value_or(looks_like_13b(config));
  DecoderSpec spec = alibi ? describe_without_rope(config) : describe_with_rope(config);
  if (!config.has("max_position_embeddings"))
    spec.max_positions = config.size("model_max_length", 4096);
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>()) attention.alibi = alibi;
  constexpr int kSecondVocabulary = 125696;
  spec.head.normalize_rows =
      config.get<bool>("normalize_head")
          .value_or(spec.vocab_size >= kSecondVocabulary || config.has("z_loss_weight"));
  return spec;
}

}  // namespace

extern const Family kBaichuan{
    .model_type = "baichuan",
    .architectures = {"BaichuanForCausalLM"},
    .defaults = R"({"vocab_size": 64000})",
    .describe = describe_baichuan,
    .names = {{AttentionSpec::kQuery, "model.layers.{0}.self_attn.W_pack"},
              {AttentionSpec::kKey, "model.layers.{0}.self_attn.W_pack"},
              {AttentionSpec::kValue, "model.layers.{0}.self_attn.W_pack"}},
    .gguf_architecture = "baichuan"};

}  // namespace kbit
