"""Whatever an adapter changes, the peak stays within the plan."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import edit_json

VOCABULARY = 100_000


@pytest.fixture(scope="module")
def wide(tiny, tmp_path_factory):
    """The tiny model with an embedding and a head of 51 MB each."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("wide") / "model")
    tensors = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = 0.1 * np.random.default_rng(0).standard_normal(
            (VOCABULARY, 128), np.float32
        )
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", vocab_size=VOCABULARY)
    return folder


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_dora(kbit, command, tiny, tmp_path, dropout):
    model = shutil.copytree(tiny, tmp_path / "deep")
    edit_json(model / "config.json", num_hidden_layers=8, intermediate_size=512)
    options = ["--use-dora", "--lora-dropout", dropout, "--load-format", "dummy"]
    words = command("out", *options, model=model, rows=[{"text": "x" * 300}] * 8)
    plan = kbit.json(*words, "--dry-run")["memory"]["total"]
    assert kbit.peak_memory(*words) <= plan


DELTA_NET = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
MAMBA = {"mamba_expand": 4, "mamba_n_heads": 16, "mamba_n_groups": 2, "mamba_d_state": 128}
RECURRENT = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | {"num_experts": 0},
    "granitemoehybrid": MAMBA | {"num_local_experts": 0, "shared_intermediate_size": 64},
    "lfm2": {"layer_types": ["conv"] * 6, "hidden_size": 768, "block_auto_adjust_ff_dim": False},
}


@pytest.mark.slow
@pytest.mark.parametrize("saving", ["--gradient-checkpointing", "--no-gradient-checkpointing"])
@pytest.mark.parametrize("model_type", RECURRENT)
def test_recurrent_layers(kbit, command, tiny, tmp_path, model_type, saving):
    model = shutil.copytree(tiny, tmp_path / "recurrent")
    layers = {"num_hidden_layers": 6, "layer_types": ["linear_attention"] * 6}
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_key_value_heads": 2}
    changes = layers | sizes | RECURRENT[model_type]
    edit_json(model / "config.json", model_type=model_type, architectures=None, **changes)
    options = [saving, "--load-format", "dummy", "--max-steps", 1]
    options += ["--per-device-train-batch-size", 4, "--max-num-batched-tokens", 4096]
    words = command("out", *options, model=model, rows=[{"text": "x" * 1020}] * 4)
    plan = kbit.json(*words, "--dry-run")["memory"]["total"]
    assert kbit.peak_memory(*words) <= plan


def test_a_whole_head_in_training_and_in_use(kbit, command, wide, tmp_path):
    options = ["--lora-modules-to-save", "lm_head", "--optim", "paged_adamw_8bit"]
    words = command("out", *options, model=wide, rows=[{"text": "x"}])
    plan = kbit.json(*words, "--dry-run")["memory"]["total"]
    assert kbit.peak_memory(*words) <= plan
    model = [tmp_path / "out", "--max-model-len", 64, "--max-num-seqs", 1]
    plan = kbit.json("inspect", *model)["memory"]["total"]
    assert kbit.peak_memory("run", *model, "--prompt", "Hi", "--max-tokens", 2) <= plan
