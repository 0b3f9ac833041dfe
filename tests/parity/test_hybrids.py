"""Families with recurrent layers: the settings that their shared tiny models leave out, and what
rounding does to a state that lasts."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from support import families, oracle
from support.checkpoints import END, read_json
from support.families import copy_with
from support.oracle import EXACT, TOLERANCE
from support.tiny_configs import DELTA_NET, GRANITE_4, LFM2, LFM3, NEMOTRON, QWEN_MIXTURE

UNQUANTIZED = ["--quant", "none", *EXACT]
#: Without an attention layer, transformers runs only without its cache.
RECURRENT = {"layer_types": ["linear_attention"] * 2, "use_cache": False}
VARIANTS = {
    "delta-net-alone": ("qwen3_5_text", DELTA_NET | RECURRENT),
    "delta-net-by-interval": (
        "qwen3_5_text",
        DELTA_NET
        | {"layer_types": None, "num_hidden_layers": 4, "linear_num_key_heads": 8}
        | {"linear_conv_kernel_dim": 2, "linear_key_head_dim": 20, "attention_bias": True}
        | {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
    ),
    "qwen3.5-moe-text": ("qwen3_5_moe_text", DELTA_NET | QWEN_MIXTURE),
    "qwen3-next-dense": ("qwen3_next", DELTA_NET | {"num_experts": 0}),
    "lfm2-long-kernel": ("lfm2", LFM2 | {"conv_L_cache": 16, "block_auto_adjust_ff_dim": False}),
    "lfm2-conv-alone": (
        "lfm2",
        LFM2 | RECURRENT | {"layer_types": ["conv"] * 2, "conv_bias": False},
    ),
    "lfm3-plain": ("lfm3", LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False}),
    "granite-dense-with-rope": (
        "granitemoehybrid",
        GRANITE_4 | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "granite-groups-and-step-limits": (
        "granitemoehybrid",
        GRANITE_4 | RECURRENT | {"mamba_n_groups": 4, "time_step_limit": [0.1, 0.6]},
    ),
    "nemotron-biases": ("nemotron_h", NEMOTRON | {"mlp_bias": True, "use_bias": True}),
    "nemotron-full-width-experts": ("nemotron_h", NEMOTRON | {"moe_latent_size": None}),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if "alone" in name else pytest.mark.slow) for name in VARIANTS],
)
def test_variants(error_against, tmp_path, name):
    model_type, settings = VARIANTS[name]
    folder = families.save_native(tmp_path / "model", model_type, **settings)
    chunked = ["--max-num-batched-tokens", 37]
    assert error_against(oracle.load(folder), folder, *UNQUANTIZED, *chunked) <= TOLERANCE
    assert error_against(oracle.load(folder), folder, *UNQUANTIZED, "-tp", 3) <= TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "settings"), [("qwen3_5_text", DELTA_NET), ("granitemoehybrid", GRANITE_4)]
)
def test_the_tiny_models_remember_the_start_of_a_text(tmp_path, model_type, settings):
    """Otherwise the parity tests would miss a state that is lost between two chunks."""
    model = oracle.load(families.save_native(tmp_path, model_type, **settings | RECURRENT))
    ids = torch.arange(100).repeat(2, 1)
    ids[1, :20] += 100
    first, second = oracle.logits(model, ids)[:, -1]
    assert np.abs(first - second).max() > 10 * TOLERANCE * np.ptp(first)


OLDER_KEYS = {
    "lfm2": {"layer_types": None, "full_attn_idxs": [1], "rope_parameters": None}
    | {"intermediate_size": 1, "block_ff_dim": LFM2["intermediate_size"]}
    | {"tie_word_embeddings": False, "tie_embedding": True},
    "lfm3": {"rope_parameters": None},
    "granite-hybrid": {"layer_types": ["mamba", "attention"], "mamba_d_head": "auto"}
    # Python writes this as a bare Infinity, as transformers 4 did.
    | {"time_step_limit": [0.0, float("inf")], "note": 'To "Infinity\\'},
    "nemotron-h": {"layers_block_type": None, "hybrid_override_pattern": "M*E-"}
    | {"num_hidden_layers": 4, "n_groups": None, "mamba_n_groups": NEMOTRON["n_groups"]},
}


@pytest.mark.parametrize("name", OLDER_KEYS)
def test_older_keys_give_the_same_model(family, logits_of, tmp_path, name):
    older = copy_with(family(name).folder, tmp_path / "older", **OLDER_KEYS[name])
    assert logits_of(older) == logits_of(family(name).folder)


def test_qwen3_5_as_it_is_published(kbit, family, logits_of, tmp_path):
    """It has a multi-token prediction head, and only its tokenizer knows the end of a turn."""
    source = family("qwen3.5").folder
    text = read_json(source / "config.json")["text_config"] | {"eos_token_id": 0}
    folder = copy_with(source, tmp_path / "published", text_config=text)
    (folder / "generation_config.json").unlink()
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert logits_of(folder) == logits_of(source)

    # The final norm multiplies by 1 + w, so all logits are 0 but those of one channel.
    tensors["model.language_model.norm.weight"][1:] = -1
    tensors["model.language_model.embed_tokens.weight"][:, 0] = 1000
    tensors["lm_head.weight"][END, 0] = 100
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert len(kbit.json("run", folder, "Hello", "--max-tokens", 5)["ids"]) <= 1


@pytest.mark.parametrize(
    ("name", "path"), [("qwen3.5", "mtp"), ("glm4-moe-lite", "model.layers.2")]
)
def test_saving_keeps_the_multi_token_prediction_layers(
    kbit, family, quantize, train, tmp_path, name, path
):
    source = shutil.copytree(family(name).folder, tmp_path / "published")
    key, weight = f"{path}.eh_proj.weight", torch.randn(64, 128)
    tensors = load_file(source / "model.safetensors") | {key: weight}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    quantized = quantize(source)
    kbit("merge", train(source), "-o", tmp_path / "merged")
    for folder in (quantized, tmp_path / "merged"):
        assert torch.equal(load_file(folder / "model.safetensors")[key], weight)
    config = read_json(quantized / "config.json")["quantization_config"]
    assert path in config["llm_int8_skip_modules"]


def test_an_untied_head_is_recorded_under_lfm2s_older_key(family, quantize, tmp_path):
    source = copy_with(family("lfm2").folder, tmp_path / "published", tie_embedding=True)
    assert read_json(quantize(source) / "config.json")["tie_embedding"] is True
    untied = quantize(source, "--quantize-head")
    assert not AutoConfig.from_pretrained(untied).tie_word_embeddings


DEEP = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8}
DEEP |= {"max_position_embeddings": 1024}
DEEP_MODELS = {
    "qwen3_5_text": DELTA_NET | {"linear_key_head_dim": 128, "linear_value_head_dim": 64},
    "granitemoehybrid": GRANITE_4
    | {"num_local_experts": 0, "shared_intermediate_size": 512, "mamba_d_state": 128},
}


def kl_by_position(first, second):
    p, q = (torch.log_softmax(torch.tensor(logits).double(), -1) for logits in (first, second))
    return (p.exp() * (p - q)).sum(-1).mean(0).numpy()


@pytest.mark.parametrize("model_type", DEEP_MODELS)
def test_fast_arithmetic_does_not_build_up_in_the_state(evaluate, figure, tmp_path, model_type):
    layers = {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2}
    folder = families.save_native(
        tmp_path / "model", model_type, **DEEP_MODELS[model_type] | DEEP | layers
    )
    if model_type == "qwen3_5_text":
        # These norms multiply by 1 + w. Doubling every layer's input would make the model chaotic.
        tensors = load_file(folder / "model.safetensors")
        for name in tensors:
            if "norm" in name and "linear_attn" not in name:
                tensors[name] -= 1
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    unquantized, exact, fast = (
        evaluate(folder, *options, context=1024)["logits"] for options in (UNQUANTIZED, EXACT, [])
    )
    arithmetic, weights = kl_by_position(exact, fast), kl_by_position(unquantized, exact)
    early, late = slice(0, 128), slice(896, 1024)
    assert arithmetic[late].mean() <= 1.5 * arithmetic[early].mean()
    for part in (early, late):
        fraction = arithmetic[part].mean() / weights[part].mean()
        figure(
            f"{model_type}, positions {part.start} to {part.stop}: KL(exact || auto) "
            f"{arithmetic[part].mean():.5f} is {fraction:.2%} of KL(unquantized || exact) "
            f"{weights[part].mean():.4f}"
        )
        # Random weights give about 1% with attention or Mamba-2, and 2% with gated DeltaNet.
        assert fraction <= 0.03
