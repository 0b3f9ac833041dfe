"""What users stored with an earlier release opens whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import load_file

from support import oracle
from support.adapters import WEIGHTS
from support.checkpoints import read_json
from support.mock_hub import MODEL, put_in_cache

VERSIONS = sorted(Path(__file__).parent.glob("v*"))
USUAL = "--max-steps 4 --per-device-train-batch-size 2 --learning-rate 0.02 --save-steps 2"
RUNS = {
    "adamw": "--lora-r 2 --lora-target-modules q_proj down_proj --eval-fraction 0.25",
    "lion": "--lora-r 64 --lora-target-modules k_proj --use-dora --optim paged_lion_8bit",
}
pytestmark = pytest.mark.parametrize("stored", VERSIONS, ids=lambda folder: folder.name)


@pytest.fixture
def kbit(kbit, stored, tmp_path):
    put_in_cache(tmp_path / "home", MODEL, stored / "nf4")
    return kbit.with_variables(HF_HOME=tmp_path / "home")


@pytest.mark.parametrize("name", ["nf4", "int8", *RUNS])
def test_models_and_adapters_give_the_logits_of_the_originals(kbit, stored, tmp_path, name):
    text = ["--text", stored / "rows.jsonl", "--context", 40, "--max-windows", 1]
    log = kbit(
        "eval", stored / name, *text, *oracle.EXACT, "--save-logits", tmp_path / "out"
    ).stderr
    assert "warning" not in log
    ours = load_file(tmp_path / "out")
    model = oracle.load(stored / ("nf4" if name in RUNS else name))
    if name in RUNS:
        # DoRA would otherwise take the norms of weights that are rounded to bfloat16.
        for weight in model.parameters():
            if hasattr(weight, "quant_state"):
                weight.quant_state.dtype = torch.float32
        model = PeftModel.from_pretrained(model, stored / name)
    expected = oracle.logits(model, ours["input_ids"])
    assert np.abs(ours["logits"] - expected).max() <= oracle.tolerance(name) * np.ptp(expected)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_to_the_end_that_it_had(kbit, stored, tmp_path, name):
    out = tmp_path / "out"
    shutil.copytree(stored / name / "checkpoint-2", out / "checkpoint-2")
    options = [*USUAL.split(), *RUNS[name].split(), *oracle.EXACT, "--resume-from-checkpoint"]
    log = kbit("train", MODEL, "--data", stored / "rows.jsonl", "-o", out, *options).stderr
    assert "step 1/4" not in log

    ours, theirs = (load_file(folder / WEIGHTS) for folder in (out, stored / name))
    assert ours.keys() == theirs.keys()
    for key in theirs:
        # On another CPU, rounding may flip the sign of one of Lion's steps.
        assert np.quantile(np.abs(ours[key] - theirs[key]), 0.99) < 1e-4
    ours, theirs = (
        [
            entry["loss"]
            for entry in read_json(folder / "trainer_state.json")["log_history"]
            if "loss" in entry
        ]
        for folder in (out, stored / name)
    )
    assert ours == pytest.approx(theirs, rel=1e-3)
