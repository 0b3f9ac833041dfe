"""The settings of a small model of each family, and which tests take which."""

import pytest

from support.checkpoints import END, START, VOCABULARY

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}
#: Tests run to 150 tokens: past each window, and past this original context.
SWITCH = 64
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": SWITCH}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + i / 10 for i in range(12)],
    "long_factor": [1.5 + i for i in range(12)],
}
GEMMA = {"head_dim": 48, "query_pre_attn_scalar": 20, "sliding_window": 37}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 20000.0},
    },
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "pad_token_id": 0,
    "sliding_window": 37,
    "final_logit_softcapping": 8.0,
}
SHARED_KV = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
PER_LAYER = {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": VOCABULARY}
VALUES_FROM_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
}
MINISTRAL3 = {
    "head_dim": 48,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
OLMO3 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 29,
    "rope_scaling": YARN,
}
MUSE = {"head_dim": 48, "sliding_window": 31, "post_norm_eps": 0.1, "qk_scale_factor": 1.7}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "attention_bias": True,
    "mlp_bias": True,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
QWEN_EXPERTS = {"moe_intermediate_size": 64, "num_experts": 6, "num_experts_per_tok": 3}
#: The limit is low enough for the clamps to act.
GPT_OSS = {
    "head_dim": 48,
    "sliding_window": 19,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "swiglu_alpha": 1.5,
    "swiglu_limit": 1.25,
    "rope_parameters": YARN | {"truncate": False},
}
#: DeepSeek-V3's router, with groups that limit the choice.
#: The large epsilon shows which norms ignore it.
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "rms_norm_eps": 0.01}
DEEPSEEK_MLA = MLA | {
    "q_lora_rank": 192,
    "qk_nope_head_dim": 64,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.6},
}
GLM_MLA = MLA | {
    "q_lora_rank": None,
    "qk_nope_head_dim": 24,
    "v_head_dim": 48,
    "attention_bias": True,
    "rope_interleave": False,
}
SIGMOID_EXPERTS = {
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 48,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 48,
    "linear_value_head_dim": 24,
}
QWEN_MIXTURE = QWEN_EXPERTS | {"shared_expert_intermediate_size": 128}
#: Its MLP is 192 wide: two thirds of 250, times 1.1, rounded up.
LFM2 = {
    "layer_types": ["conv", "full_attention"],
    "conv_bias": True,
    "intermediate_size": 250,
    "block_ffn_dim_multiplier": 1.1,
    "block_multiple_of": 64,
}
LFM3 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "conv"],
    "head_dim": 48,
    "sliding_window": 29,
}
GRANITE_4 = {key: value for key, value in GRANITE.items() if key != "mlp_bias"} | {
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 24,
    "mamba_chunk_size": 32,
    "mamba_proj_bias": True,
    "num_local_experts": 4,
    "intermediate_size": 64,
    "shared_intermediate_size": 128,
}
NEMOTRON = {
    "num_hidden_layers": 4,
    "layers_block_type": ["linear_attention", "full_attention", "moe", "mlp"],
    "head_dim": 48,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "ssm_state_size": 32,
    "n_groups": 2,
    "chunk_size": 32,
    "n_routed_experts": 6,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "moe_latent_size": 64,
    "routed_scaling_factor": 2.5,
}

TOWER = {"hidden_size": 64, "intermediate_size": 64}
VIT = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
PATCHES = {"patch_size": 8, "mm_embed_dim": 64, "mm_posemb_size": 4, "output_proj_dims": 64}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
QWEN_3_5_TOWER = QWEN_TOWER | {"num_position_embeddings": 16}
M_ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}


def wrapped(text, vision, **outer):
    """The settings of a multimodal model. SIZES go into its text model's."""
    return {"text_config": text, "vision_config": vision, **outer}


#: What transformers can build: the model type, and its settings.
NATIVE = {
    "idefics3": ("idefics3", wrapped({"model_type": "llama"}, VIT, pad_token_id=None)),
    "mistral3": (
        "mistral3",
        wrapped({"model_type": "mistral", "sliding_window": None}, VIT | {"head_dim": 32}),
    ),
    "qwen2.5-vl": ("qwen2_5_vl", wrapped(M_ROPE, QWEN_TOWER | {"fullatt_block_indexes": [0]})),
    "qwen3-vl": (
        "qwen3_vl",
        wrapped(
            M_ROPE | {"head_dim": 32},
            QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
            tie_word_embeddings=True,
        ),
    ),
    "qwen3.5": ("qwen3_5", wrapped(DELTA_NET, QWEN_3_5_TOWER)),
    "qwen3.5-moe": ("qwen3_5_moe", wrapped(DELTA_NET | QWEN_MIXTURE, QWEN_3_5_TOWER)),
    "qwen3-next": ("qwen3_next", DELTA_NET | QWEN_MIXTURE | {"mlp_only_layers": [1]}),
    "lfm2": ("lfm2", LFM2),
    "lfm3": ("lfm3", LFM3),
    "granite-hybrid": ("granitemoehybrid", GRANITE_4),
    "nemotron-h": ("nemotron_h", NEMOTRON),
    "mistral": ("mistral", {"sliding_window": 19}),
    "qwen2": ("qwen2", QWEN_WINDOW | {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", QWEN_WINDOW | {"head_dim": 48, "attention_bias": True}),
    "phi3": ("phi3", {"sliding_window": 130}),
    "phi4-mini": (
        "phi3",
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": SWITCH},
    ),
    "glm": ("glm", {"head_dim": 48}),
    "glm4": ("glm4", {"head_dim": 32}),
    "glm4-moe": (
        "glm4_moe",
        SIGMOID_EXPERTS | {"n_shared_experts": 2, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", SIGMOID_EXPERTS | GLM_MLA),
    "deepseek-v3": ("deepseek_v3", SIGMOID_EXPERTS | DEEPSEEK_MLA),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4", wrapped(GEMMA4 | GEMMA4_EXPERTS | PER_LAYER, VIT | {"head_dim": 32})),
    "gemma4-text": ("gemma4_text", GEMMA4 | SHARED_KV | PER_LAYER),
    "gemma4-unified": ("gemma4_unified", wrapped(GEMMA4 | VALUES_FROM_KEYS, PATCHES)),
    "ministral3": ("ministral3", MINISTRAL3),
    "muse-glimmer": (
        "muse_glimmer",
        wrapped(MUSE, VIT, out_hidden_size=256, projector_hidden_size=64),
    ),
    "olmo3": ("olmo3", OLMO3),
    "smollm3": (
        "smollm3",
        {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 23},
    ),
    "granite": ("granite", GRANITE),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"mlp_only_layers": [0]}),
}
#: Those that run every test in the quick set. The others run only their logits and gradients there.
QUICK = [
    *("mistral", "qwen2", "qwen3", "phi3", "phi4-mini", "glm", "glm4", "gemma2", "gemma3"),
    *("smollm3", "granite", "gpt2", "mixtral", "qwen3-moe"),
]
#: Mixtures whose every matrix on disk, but the router, is one that kbit quantizes.
PLAIN_MIXTURES = ["mixtral", "qwen3-moe"]
LATENT_ATTENTION = [name for name, (_, settings) in NATIVE.items() if "kv_lora_rank" in settings]
WRAPPERS = [name for name, (_, settings) in NATIVE.items() if "text_config" in settings]
#: Those whose code is not in transformers. Each is made from, and checked against, another family.
REMOTE = ["baichuan-7b", "baichuan2-13b", "chatglm2", "chatglm3"]
FUSED = ["phi3", "glm", "gpt2", "baichuan-7b", "chatglm3"]
ALL = [*NATIVE, *REMOTE]


def each(names):
    """Test parameters for the families, of which those outside the quick set are slow."""
    quick = [*QUICK, *REMOTE]
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


BANDS = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Without a cap, large scores would magnify all rounding.
UNCAPPED = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
UNCAPPED |= {"query_pre_attn_scalar": 64}
USUAL_WINDOWS = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 256}
#: Each family, with what llama.cpp has of its features.
RUNNABLE = {name: NATIVE[name] for name in ("phi4-mini", "glm4", "gemma2", "gpt2", "mixtral")} | {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-wide-heads": ("llama", {"head_dim": 48}),
    "llama3": ("llama", {"rope_parameters": BANDS | {"original_max_position_embeddings": SWITCH}}),
    "mistral": ("mistral", {"sliding_window": None, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.1}}),
    "qwen3": ("qwen3", {"head_dim": 48}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "granite": ("granite", GRANITE | {"tie_word_embeddings": True}),
    "phi3": ("phi3", {}),
    "glm": ("glm", {"head_dim": 32}),
    "gemma2-uncapped": ("gemma2", GEMMA | UNCAPPED),
    "gemma3": ("gemma3_text", GEMMA3 | USUAL_WINDOWS),
    "gemma3-own-pattern": ("gemma3_text", GEMMA3),
}
# llama.cpp's DeltaNet has keys and values of one size.
SQUARE_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
GATED_SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 96}
GEMMA4_LAYERS = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 37,
    "head_dim": 16,
    "global_head_dim": 32,
}
MAMBA_GRANITE = GRANITE | {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "shared_intermediate_size": 96,
    "num_local_experts": 4,
}
MAMBA_NEMOTRON = {
    "head_dim": 48,
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16,
}
NEMOTRON_MIXTURE = (MAMBA_NEMOTRON | SIGMOID_EXPERTS) | {
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*E",
    "moe_shared_expert_intermediate_size": 160,
}
LATENT = SIGMOID_EXPERTS | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
}
#: Those with recurrent layers, latent attention, per-layer embeddings and other newer parts.
RECENT = {
    "qwen3.5": ("qwen3_5_text", SQUARE_DELTA_NET),
    "qwen3.5-own-pattern": (
        "qwen3_5_text",
        SQUARE_DELTA_NET
        | {"layer_types": ["full_attention", "linear_attention"], "rope_parameters": YARN},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", SQUARE_DELTA_NET | GATED_SHARED_EXPERT),
    "qwen3-next": ("qwen3_next", SQUARE_DELTA_NET | GATED_SHARED_EXPERT),
    "gemma4": (
        "gemma4_text",
        GEMMA4_LAYERS
        | {"num_hidden_layers": 4, "layer_types": 2 * GEMMA4_LAYERS["layer_types"]}
        | SHARED_KV
        | PER_LAYER
        | {"vocab_size_per_layer_input": VOCABULARY + 5, "final_logit_softcapping": 4.0},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4_LAYERS | VALUES_FROM_KEYS | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4_LAYERS | VALUES_FROM_KEYS),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 48, "sliding_window": 37, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"rope_parameters": YARN | {"truncate": True}},
    ),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "block_multiple_of": 32}),
    "lfm3": ("lfm3", {"num_hidden_layers": 5, "head_dim": 48, "sliding_window": 37}),
    "granite-hybrid": ("granitemoehybrid", MAMBA_GRANITE),
    "granite-hybrid-dense": (
        "granitemoehybrid",
        MAMBA_GRANITE
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_conv_bias": False},
    ),
    "granite-without-mamba": (
        "granitemoehybrid",
        MAMBA_GRANITE | {"num_local_experts": 0, "layer_types": ["attention"] * 2},
    ),
    "granite-moe": (
        "granitemoehybrid",
        MAMBA_GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "nemotron-h": (
        "nemotron_h",
        MAMBA_NEMOTRON
        | {"num_hidden_layers": 4, "hybrid_override_pattern": "M-*-", "mlp_bias": True},
    ),
    "nemotron-h-moe": ("nemotron_h", NEMOTRON_MIXTURE | {"n_group": 1, "topk_group": 1}),
    "nemotron-h-latent": ("nemotron_h", NEMOTRON_MIXTURE | {"moe_latent_size": 96}),
    "ministral3": NATIVE["ministral3"],
    "olmo3": ("olmo3", OLMO3 | {"num_hidden_layers": 4, "layer_types": None}),
    "muse-glimmer": (
        "muse_glimmer",
        NATIVE["muse-glimmer"][1]
        | {"text_config": MUSE | {"num_hidden_layers": 4, "post_norm_eps": 1e-8}},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek-v3-lite": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
        | {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    ),
    # A large epsilon shows whether the latents' norms keep their own.
    "glm4-moe-lite": ("glm4_moe_lite", LATENT | {"rms_norm_eps": 0.1}),
} | {name: NATIVE[name] for name in ("glm4-moe", "idefics3", "mistral3", "qwen2.5-vl", "qwen3-vl")}
RUNNABLE |= RECENT
EXPORTABLE = [*RUNNABLE, *REMOTE, "baichuan-32-layers", "vision"]
NOT_IN_OLLAMA = ["qwen3-yarn", "gemma3-own-pattern", "qwen3.5-own-pattern", "vision"]
#: Those that the tests' version of Ollama does not load.
NEWER_THAN_OLLAMA = ["lfm3", "muse-glimmer", "nemotron-h-latent", "deepseek-v3-lite"]
#: LoRA targets for those families in which llama.cpp cannot adapt every linear module.
GGUF_LORA_TARGETS = {
    "gemma4": ["q_proj", "v_proj", "down_proj", "per_layer_input_gate", "per_layer_projection"],
    "nemotron-h-latent": ["in_proj", "q_proj", "k_proj", "up_proj"],
} | dict.fromkeys(["deepseek-v3", "deepseek-v3-lite", "glm4-moe-lite"], ("o_proj", "down_proj"))
