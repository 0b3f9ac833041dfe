"""Weights that torch.save wrote must give exactly the logits of their safetensors copy."""

import argparse
import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_json

SINGLE = "pytorch_model.bin"


@pytest.fixture
def weights(tiny):
    return {name: w.bfloat16() for name, w in load_file(tiny / "model.safetensors").items()}


@pytest.fixture
def folder(tiny, tmp_path):
    """The tiny model without its weights."""
    return shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("model.*"))


@pytest.fixture
def check(folder, evaluate):
    """Compares the folder's PyTorch files with the safetensors copy that takes their place."""

    def compare(weights):
        ours = evaluate(folder, context=40)["logits"].copy()
        for file in list(folder.glob("pytorch_model*")):
            file.unlink()
        copies = {name: w.contiguous().clone() for name, w in weights.items()}
        save_file(copies, folder / "model.safetensors")
        assert np.ptp(ours) > 0
        assert ours.tobytes() == evaluate(folder, context=40)["logits"].tobytes()

    return compare


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_one_file(folder, weights, check, dtype):
    weights = {name: w.to(getattr(torch, dtype)) for name, w in weights.items()}
    torch.save(weights, folder / SINGLE)
    check(weights)


@pytest.mark.parametrize("protocol", [2, 4])
def test_parameters_in_a_state_dict(folder, weights, check, protocol):
    state = torch.nn.Module().state_dict()
    state.update({name: torch.nn.Parameter(w) for name, w in weights.items()})
    torch.save(state, folder / SINGLE, pickle_protocol=protocol)
    check(weights)


def test_shards(folder, weights, check):
    shards = [f"pytorch_model-{number:05}-of-00003.bin" for number in (1, 2, 3)]
    places = {name: shards[i % 3] for i, name in enumerate(weights)}
    for shard in shards:
        torch.save(
            {name: weights[name] for name in weights if places[name] == shard}, folder / shard
        )
    (folder / f"{SINGLE}.index.json").write_text(json.dumps({"weight_map": places}))
    check(weights)


def test_tied_embeddings(folder, weights, check):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    del weights["lm_head.weight"]
    torch.save(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, folder / SINGLE)
    check(weights)


def test_views_of_one_storage(folder, weights, check):
    parts = torch.cat([w.flatten() for w in weights.values()]).split(
        [w.numel() for w in weights.values()]
    )
    views = {name: part.view_as(weights[name]) for name, part in zip(weights, parts, strict=True)}
    torch.save(views, folder / SINGLE)
    check(weights)


def test_non_contiguous_tensors(folder, weights, check):
    def scatter(w):
        return w.T.contiguous().T if w.ndim == 2 else torch.stack([-w, w], dim=1)[:, 1]

    views = {name: scatter(w) for name, w in weights.items()}
    assert not any(view.is_contiguous() for view in views.values())
    torch.save(views, folder / SINGLE)
    check(weights)


def repack(path, compression):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


def test_zip64_with_unaligned_entries(folder, weights, check, monkeypatch):
    torch.save(weights, folder / SINGLE)
    # Python then writes the 64-bit fields for every size and offset above this.
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    repack(folder / SINGLE, zipfile.ZIP_STORED)
    check(weights)


def test_refusals(kbit, folder, weights):
    path = folder / SINGLE

    def message():
        text = kbit.error("run", folder, "Hello")
        assert str(path) in text
        return text

    torch.save(weights, path, _use_new_zipfile_serialization=False)
    assert "legacy format" in message()
    torch.save(weights | {"args": argparse.Namespace()}, path)
    assert "argparse.Namespace" in message()
    torch.save(weights, path)
    repack(path, zipfile.ZIP_DEFLATED)
    assert "compressed" in message()
    torch.save(weights, path)
    path.write_bytes(path.read_bytes()[:-1000])
    assert "cut short" in message()
