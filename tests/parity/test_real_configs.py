"""The configs of real models are understood."""

import json

import pytest
import torch
from transformers import AutoConfig

from support import oracle
from support.checkpoints import read_json
from support.program import SHARED_DATA

CONFIGS = SHARED_DATA / "configs"
NEWER = SHARED_DATA / "new-families/configs"
#: transformers cannot build these. The counts are from their makers' shapes.
REMOTE = {
    "Baichuan2-7B": 7_505_973_248,
    "Baichuan2-13B-Chat": 13_896_668_160,
    "chatglm3-6b": 6_243_584_000,
    "glm-4-9b": 9_399_951_360,
    "glm-4-9b-chat": 9_399_951_360,
}


def count_parameters(folder):
    """Of the text model and its head, without any towers."""
    with torch.device("meta"):
        model = oracle.auto_class(folder).from_config(AutoConfig.from_pretrained(folder))
    text = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    return sum(weight.numel() for weight in text.parameters())


@pytest.mark.parametrize("name", sorted(folder.name for folder in CONFIGS.glob("*")))
def test_parameter_counts(kbit, name):
    plan = kbit.json("inspect", CONFIGS / name, "--load-format", "dummy")
    assert plan["parameters"] == (REMOTE.get(name) or count_parameters(CONFIGS / name))


@pytest.mark.parametrize("name", sorted(folder.name for folder in NEWER.glob("*")))
def test_parameter_counts_of_newer_families(kbit, tmp_path, name):
    config = read_json(NEWER / name / "config.json")
    config.pop("quantization_config", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = kbit.json("inspect", tmp_path, "--load-format", "dummy")
    assert plan["parameters"] == count_parameters(tmp_path)
