#include "convert/gguf/architecture.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>

#include <fmt/format.h>

namespace kbit {
namespace {

constexpr auto kGgufArchitectures = std::to_array<GgufArchitecture>({
    {.name = "llama",
     .rope_style = RopeStyle::interleaved,
     .allows_output_bias = true,
     .has_llama3_rope = true,
     .has_long_rope = true},
    {.name = "baichuan",
     .rope_style = RopeStyle::interleaved,
     .allows_any_head_dim = false,
     .head = GgufArchitecture::Head::own,
     .layers_with_alibi = 40,
     .layers_with_rope = 32},
    {.name = "granite",
     .rope_style = RopeStyle::interleaved,
     .allows_output_bias = true,
     .has_multipliers = true},
    {.name = "smollm3", .rope_style = RopeStyle::interleaved, .nope_period = 4},
    {.name = "qwen2", .allows_any_head_dim = false},
    {.name = "qwen3", .has_ollama_implementation = true},
    {.name = "qwen3moe", .has_ollama_implementation = true},
    {.name = "phi3", .keeps_fused = true, .allows_any_head_dim = false, .has_long_rope = true},
    {.name = "chatglm",
     .rope_style = RopeStyle::interleaved,
     .keeps_fused = true,
     .allows_any_head_dim = false},
    {.name = "glm4", .rope_style = RopeStyle::interleaved, .keeps_fused = true},
    {.name = "gemma2",
     .activation = Activation::gelu,
     .head = GgufArchitecture::Head::tied,
     .window_period = 2,
     .always_softcaps = true,
     .layers_scaled_by_width = 46},
    {.name = "gemma3",
     .activation = Activation::gelu,
     .window_period = 6,
     .layers_scaled_by_width = 62,
     .has_ollama_implementation = true},
    {.name = "gpt2",
     .activation = Activation::gelu,
     .keeps_fused = true,
     .allows_any_head_dim = false,
     .allows_output_bias = true},
});

constexpr std::string_view kMergeInstead =
    "`kbit merge` writes a checkpoint that transformers and vLLM run";

std::string_view missing_in_rope(const GgufArchitecture& architecture, const DecoderSpec& spec) {
  if (spec.ropes.empty()) return {};
  const auto& scaling = spec.ropes.front().scaling;
  if (std::holds_alternative<Llama3Scaling>(scaling) && !architecture.has_llama3_rope)
    return "llama3 RoPE scaling";
  if (std::holds_alternative<LongRopeScaling>(scaling) && !architecture.has_long_rope)
    return "longrope RoPE scaling";
  if (std::holds_alternative<ProportionalScaling>(scaling)) return "proportional RoPE";
  const auto* yarn = std::get_if<YarnScaling>(&scaling);
  if (yarn != nullptr &&
      (yarn->slow_rotations != 1 || yarn->fast_rotations != 32 || !yarn->truncated))
    return "YaRN with its own beta_fast, beta_slow or truncate";
  if (!std::holds_alternative<std::monostate>(spec.ropes.back().scaling) && spec.ropes.size() > 1) {
    return "RoPE scaling in sliding-window layers";
  }
  return {};
}

/// What the model has and the architecture lacks, if anything.
std::string missing_in(const GgufArchitecture& architecture, const LoadPlan& plan) {
  const DecoderSpec& spec = plan.spec;
  const bool has_experts = GgufLayer::of(spec, 0).moe != nullptr;
  for (int layer = 0; layer < std::ssize(spec.layers); ++layer) {
    const auto [attention, mlp, moe] = GgufLayer::of(spec, layer);
    if (mlp.activation != architecture.activation) return "another activation than its own";
    if (attention.shape.query_width() != spec.hidden_size && !architecture.allows_any_head_dim)
      return "a head_dim other than hidden_size / num_attention_heads";
    if ((attention.output_bias || mlp.bias) && !architecture.allows_output_bias)
      return "biases on the attention's output or the MLP";
    if ((moe != nullptr) != has_experts || (!has_experts && architecture.name.ends_with("moe")))
      return "layers without experts";
    if (moe != nullptr && !moe->routing.renormalize) return "norm_topk_prob turned off";
    const bool is_nope =
        architecture.nope_period != 0 && (layer + 1) % architecture.nope_period == 0;
    if (!spec.ropes.empty() && attention.rope.has_value() == is_nope)
      return "its own pattern of NoPE layers";
    if (attention.alibi && std::ssize(spec.layers) != architecture.layers_with_alibi)
      return fmt::format("ALiBi in other than {} layers", architecture.layers_with_alibi);
  }
  if ((spec.residual_scale != 1 || spec.head.scale != 1) && !architecture.has_multipliers)
    return "multipliers on its blocks' outputs or its logits";
  if (architecture.head == GgufArchitecture::Head::tied && !plan.saves_tied())
    return "a head that differs from the embedding";
  return std::string(missing_in_rope(architecture, spec));
}

int window_of(const DecoderSpec& spec, int layer) {
  return GgufLayer::of(spec, layer).attention.window;
}

int window_of(const DecoderSpec& spec) {
  int window = 0;
  for (int i = 0; i < std::ssize(spec.layers); ++i) window = std::max(window, window_of(spec, i));
  return window;
}

/// Whether all layers slide but the last of every `period`.
bool has_usual_windows(const DecoderSpec& spec, int period) {
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    if ((window_of(spec, i) != 0) != ((i + 1) % period != 0)) return false;
  }
  return true;
}

/// Writes keys with the architecture's name as their prefix.
struct ArchitectureKeys {
  void size(std::string_view key, std::int64_t value) const {
    metadata.add_size(fmt::format("{}.{}", name, key), value);
  }
  void add(std::string_view key, const gguf::Value& value) const {
    metadata.add(fmt::format("{}.{}", name, key), value);
  }

  std::string_view name;
  gguf::Metadata& metadata;
};

void describe_rope(const DecoderSpec& spec, const ArchitectureKeys& keys) {
  if (spec.ropes.empty()) return;
  const RopeSpec& rope = spec.ropes.front();
  keys.size("rope.dimension_count", rope.dims);
  keys.add("rope.freq_base", rope.theta);
  if (spec.ropes.size() > 1) {
    keys.add("rope.freq_base_swa", spec.ropes.back().theta);
    // Ollama reads the same value under this key.
    keys.add("rope.local.freq_base", spec.ropes.back().theta);
  }
  float magnitude = rope.magnitude;
  if (const auto* linear = std::get_if<LinearScaling>(&rope.scaling)) {
    keys.add("rope.scaling.type", "linear");
    keys.add("rope.scaling.factor", linear->factor);
  } else if (const auto* yarn = std::get_if<YarnScaling>(&rope.scaling)) {
    keys.add("rope.scaling.type", "yarn");
    keys.add("rope.scaling.factor", yarn->factor);
    keys.size("rope.scaling.original_context_length", yarn->original_context);
    // llama.cpp applies YaRN's default attention factor itself.
    magnitude /= 1 + 0.1F * std::log(std::max(1.0F, yarn->factor));
  } else if (const auto* long_rope = std::get_if<LongRopeScaling>(&rope.scaling)) {
    keys.add("rope.scaling.type", "longrope");
    keys.size("rope.scaling.original_context_length", long_rope->original_context);
  }
  if (std::fabs(magnitude - 1) > 1e-6F) keys.add("rope.scaling.attn_factor", magnitude);
}

void describe_windows(const DecoderSpec& spec, int period, const ArchitectureKeys& keys) {
  const int window = window_of(spec);
  keys.size("attention.sliding_window", window != 0 ? window : spec.max_positions);
  // Older readers know only the usual pattern.
  if (has_usual_windows(spec, period)) return;
  std::vector<bool> slides;
  slides.reserve(spec.layers.size());
  for (int i = 0; i < std::ssize(spec.layers); ++i) slides.push_back(window_of(spec, i) != 0);
  keys.add("attention.sliding_window_pattern", slides);
}

}  // namespace

GgufLayer GgufLayer::of(const DecoderSpec& spec, int layer) {
  const std::vector<AnyBlockSpec>& blocks = spec.layers[layer].blocks;
  if (blocks.size() == 2) {
    const auto* attention = blocks[0].as<AttentionSpec>();
    const auto* moe = blocks[1].as<MoeSpec>();
    const MlpSpec* mlp = moe != nullptr ? &moe->expert : blocks[1].as<MlpSpec>();
    if (attention != nullptr && mlp != nullptr) return {*attention, *mlp, moe};
  }
  throw error(
      "layer {} is not attention followed by an MLP or a mixture of experts, and kbit cannot "
      "export other layers to GGUF",
      layer)
      .cure("{}", kMergeInstead);
}

const GgufArchitecture& GgufArchitecture::of(const LoadPlan& plan) {
  const auto* found = std::ranges::find(kGgufArchitectures, plan.family->gguf_architecture,
                                        &GgufArchitecture::name);
  if (found == kGgufArchitectures.end())
    throw error("llama.cpp does not run {} models", plan.family->model_type)
        .cure("{}", kMergeInstead);
  // With any other number of layers, the model is exported as the equivalent Llama.
  if (found->layers_with_rope != 0 && !plan.spec.ropes.empty() &&
      found->layers_with_rope != std::ssize(plan.spec.layers)) {
    found = &kGgufArchitectures.front();
  }
  if (const std::string missing = missing_in(*found, plan); !missing.empty()) {
    throw error("the model has {}, which llama.cpp's {} architecture cannot run", missing,
                found->name)
        .cure("{}", kMergeInstead);
  }
  return *found;
}

float GgufArchitecture::query_factor(const DecoderSpec& spec, int layer) const {
  if (has_multipliers) return 1;
  const AttentionSpec& attention = GgufLayer::of(spec, layer).attention;
  const int width = std::ssize(spec.layers) == layers_scaled_by_width
                        ? spec.hidden_size / attention.shape.heads
                        : attention.shape.head_dim;
  const auto factor = static_cast<float>(attention.scale * std::sqrt(width));
  return std::fabs(factor - 1) < 1e-6F ? 1 : factor;
}

int GgufArchitecture::exact_context(const DecoderSpec& spec) const {
  const int context = std::min(spec.max_positions, spec.switch_length().value_or(INT_MAX));
  const int window = window_of(spec);
  return window_period == 0 && window != 0 ? std::min(context, window) : context;
}

void GgufArchitecture::describe(const DecoderSpec& spec, int context,
                                gguf::Metadata& metadata) const {
  const ArchitectureKeys keys{name, metadata};
  const auto [attention, mlp, moe] = GgufLayer::of(spec, 0);
  keys.size("vocab_size", spec.vocab_size);
  keys.size("context_length", context);
  keys.size("embedding_length", spec.hidden_size);
  keys.size("block_count", std::ssize(spec.layers));
  keys.size("feed_forward_length", mlp.width);
  keys.size("attention.head_count", attention.shape.heads);
  keys.size("attention.head_count_kv", attention.shape.kv_heads);
  keys.size("attention.key_length", attention.shape.head_dim);
  keys.size("attention.value_length", attention.shape.head_dim);
  keys.add(
      spec.norm.layer_norm ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon",
      spec.norm.epsilon);
  if (has_multipliers) {
    keys.add("embedding_scale", spec.embedding_scale);
    keys.add("attention.scale", attention.scale);
    keys.add("residual_scale", spec.residual_scale);
    // llama.cpp divides by this one.
    keys.add("logit_scale", 1 / spec.head.scale);
  }
  if (moe != nullptr) {
    keys.size("expert_count", moe->experts);
    keys.size("expert_used_count", moe->routing.top_k);
    keys.size("expert_feed_forward_length", mlp.width);
  }
  describe_rope(spec, keys);
  if (window_period != 0) describe_windows(spec, window_period, keys);
  // This softcap is so high that it changes nothing.
  constexpr float kNoSoftcap = 1e4;
  for (const auto& [key, softcap] : {std::pair{"attn_logit_softcapping", attention.softcap},
                                     std::pair{"final_logit_softcapping", spec.head.softcap}}) {
    if (softcap != 0 || always_softcaps) keys.add(key, softcap != 0 ? softcap : kNoSoftcap);
  }
}

std::vector<std::string> GgufArchitecture::warnings(const DecoderSpec& spec, int context) const {
  std::vector<std::string> found;
  if (const int window = window_of(spec); window_period == 0 && window != 0 && window < context) {
    found.push_back(fmt::format(
        "llama.cpp's {} architecture has no sliding window, so answers differ past {} tokens", name,
        window));
  }
  if (const std::optional<int> length = spec.switch_length(); length && *length < context) {
    found.push_back(fmt::format(
        "llama.cpp picks longrope's factors by the size of its context, not of the text, so short "
        "texts get the same answers only in a context of at most {} tokens",
        *length));
  }
  if (window_period != 0 && !has_usual_windows(spec, window_period)) {
    found.push_back(fmt::format(
        "Ollama gives full attention to one layer in {}, whatever layer_types says, so its answers "
        "differ; llama.cpp's do not",
        window_period));
  }
  if (has_ollama_implementation && !spec.ropes.empty() && spec.ropes.front().magnitude != 1) {
    found.emplace_back(
        "Ollama leaves out YaRN's attention_factor for this architecture, so its answers differ; "
        "llama.cpp's do not");
  }
  return found;
}

}  // namespace kbit
