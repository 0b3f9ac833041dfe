"""What is particular to the families with latent attention. test_families.py has the rest."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import oracle
from support.checkpoints import read_json
from support.families import copy_with
from support.oracle import EXACT, INT8_TOLERANCE, TOLERANCE
from support.program import SHARED_DATA
from support.tiny_configs import LATENT_ATTENTION


@pytest.mark.parametrize("model", ["GLM-4.7-Flash", "DeepSeek-V3"])
def test_real_configs_are_planned_with_a_compressed_cache(kbit, tmp_path, model):
    source = SHARED_DATA / "new-families/configs" / model / "config.json"
    if not source.exists():
        pytest.skip(f"needs {source}")
    config = read_json(source)
    config.pop("quantization_config", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = kbit.json("inspect", tmp_path, "--load-format", "dummy", "--max-model-len", 4096)
    assert plan["memory"]["cache"] == 4096 * config["num_hidden_layers"] * (512 + 64) * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", LATENT_ATTENTION)
def test_int8_checkpoints_by_transformers(family, evaluate, tmp_path, name):
    folder = oracle.save_quantized(family(name).folder, tmp_path / "saved", "int8")
    ours = evaluate(folder, *EXACT, context=48)
    expected = oracle.logits(oracle.load(folder), ours["input_ids"])
    # transformers rounds each latent, and kbit their weighted sum. So a few tokens meet other
    # experts, in the last layer.
    worst_by_token = np.abs(ours["logits"] - expected).max(-1)
    assert np.quantile(worst_by_token, 0.8) <= INT8_TOLERANCE * np.ptp(expected)


def test_old_rope_keys_and_a_prediction_layer(family, error_against, tmp_path):
    source = family("deepseek-v3").folder
    rope = read_json(source / "config.json")["rope_parameters"]
    old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type")}}
    old["rope_scaling"] |= rope
    folder = copy_with(source, tmp_path / "old", rope_parameters=None, **old)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.2.eh_proj.weight"] = torch.ones(128, 256)
    save_file(tensors, folder / "model.safetensors")
    assert error_against(oracle.load(source), folder, "--quant", "none", *EXACT) <= TOLERANCE


@pytest.mark.parametrize(
    "changes",
    [
        {"num_key_value_heads": 2},
        {"head_dim": 32},
        {"qk_rope_head_dim": 15},
        {"partial_rotary_factor": 0.5, "rope_parameters": None},
        {"first_k_dense_replace": 2, "mlp_layer_types": None},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_networks_are_refused_by_name(kbit, family, tmp_path, changes):
    folder = copy_with(family("glm4-moe-lite").folder, tmp_path / "changed", **changes)
    assert next(iter(changes)) in kbit.error("inspect", folder)
