"""The configs of real models are understood."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.program import SHARED_DATA

CONFIGS = SHARED_DATA / "configs"
#: transformers cannot build these. The counts are from their makers' shapes.
REMOTE = {
    "Baichuan2-7B": 7_505_973_248,
    "Baichuan2-13B-Chat": 13_896_668_160,
    "chatglm3-6b": 6_243_584_000,
    "glm-4-9b": 9_399_951_360,
    "glm-4-9b-chat": 9_399_951_360,
}


def count_parameters(folder):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()


@pytest.mark.parametrize("name", sorted(folder.name for folder in CONFIGS.glob("*")))
def test_parameter_counts(kbit, name):
    plan = kbit.json("inspect", CONFIGS / name, "--load-format", "dummy")
    assert plan["parameters"] == (REMOTE.get(name) or count_parameters(CONFIGS / name))
