"""Adapters of every kind, made by PEFT."""

import warnings

import torch
from peft import LoraConfig, MontecloraConfig, PeftModel, get_peft_model

WEIGHTS = "adapter_model.safetensors"
ALL_LINEAR = {"target_modules": "all-linear"}
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
GPT_OSS_STACKS = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]

#: A family's name or None for Llama, and the settings of LoraConfig.
KINDS = {
    "default targets": (None, {}),
    "regex": (None, {"target_modules": r".*\.1\..*(k|up)_proj"}),
    "exclusion": (None, ALL_LINEAR | {"exclude_modules": ["0.mlp.gate_proj", "k_proj"]}),
    "layers": (None, {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]}),
    "patterns": (
        None,
        ALL_LINEAR | {"rank_pattern": {"[qk]_proj": 7}, "alpha_pattern": {r"1\.mlp\..*": 2.5}},
    ),
    "rslora": (None, ALL_LINEAR | {"use_rslora": True, "lora_dropout": 0.3}),
    "dora": (None, ALL_LINEAR | {"use_dora": True}),
    "dora fused": ("phi3", ALL_LINEAR | {"use_dora": True}),
    "dora conv1d": ("gpt2", ALL_LINEAR | {"use_dora": True}),
    "lora bias": (None, ALL_LINEAR | {"lora_bias": True}),
    "adapted biases": (None, {"bias": "lora_only"}),
    "all biases": ("gpt2", {"bias": "all", "modules_to_save": ["ln_f"]}),
    "ends": (None, ENDS),
    "ends dora": (None, ENDS | {"use_dora": True}),
    "ends scaled, tied and capped": ("gemma2", ENDS),
    "ends with multipliers": ("granite", ENDS),
    "positions": ("gpt2", {"target_modules": ["wte", "wpe"]}),
    "saved ends": (None, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "saved norms": ("gemma3", {"modules_to_save": ["embed_tokens", "q_norm", "input_layernorm"]}),
    "saved conv1d": ("gpt2", {"modules_to_save": ["0.attn", "c_fc", "wpe", "ln_1"]}),
    "saved fused": ("phi3", {"target_modules": ["o_proj"], "modules_to_save": ["gate_up_proj"]}),
    "tokens": (None, {"trainable_token_indices": [68, 3, 69]}),
    "tokens at both ends": (
        None,
        {"trainable_token_indices": {"embed_tokens": [68], "lm_head": [250, 7, 8]}},
    ),
    "tokens scaled, tied and capped": ("gemma2", {"trainable_token_indices": [68, 200]}),
    "tokens parted": (
        "gemma2",
        {"trainable_token_indices": {"embed_tokens": [68], "lm_head": [9]}},
    ),
    "tying saved": ("gemma2", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    "tying targets": ("gemma2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "other families' names": (
        None,
        {"target_modules": ["v_proj", "c_attn"], "modules_to_save": ["score"]},
    ),
    "velora": (None, {"velora_config": {"num_groups": 2}}),
    "monteclora": (None, {"monteclora_config": MontecloraConfig()}),
    "one stack": ("mixtral", {"target_parameters": ["mlp.experts.gate_up_proj"]}),
    "transposed stacks": ("gpt-oss", {"target_parameters": GPT_OSS_STACKS}),
    "other stack": ("qwen3-moe", {"target_modules": ["down_proj"], "use_rslora": True}),
}


def make_adapter(model, folder, **settings):
    """Saves an adapter whose every tensor has moved, and gives PEFT's model."""
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def load_in_peft(model, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # PEFT says this of any adapter on a tied embedding or head.
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
        model = PeftModel.from_pretrained(model, folder).eval()
    # Loading alone passes over tensors that PEFT has no place for.
    assert not model.load_adapter(folder, "default").unexpected_keys
    return model
