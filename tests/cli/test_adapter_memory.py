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


def test_a_whole_head_in_training_and_in_use(kbit, command, wide, tmp_path):
    options = ["--lora-modules-to-save", "lm_head", "--optim", "paged_adamw_8bit"]
    words = command("out", *options, model=wide, rows=[{"text": "x"}])
    plan = kbit.json(*words, "--dry-run")["memory"]["total"]
    assert kbit.peak_memory(*words) <= plan
    model = [tmp_path / "out", "--max-model-len", 64, "--max-num-seqs", 1]
    plan = kbit.json("inspect", *model)["memory"]["total"]
    assert kbit.peak_memory("run", *model, "--prompt", "Hi", "--max-tokens", 2) <= plan
