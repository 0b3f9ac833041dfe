"""Every command on a GPU, against the CPU."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.checkpoints import write_rows

EXACT = ["--compute-dtype", "float32"]
ROWS = [{"prompt": f"What is {n} and {n}?", "completion": f" It is {2 * n}."} for n in range(6)]


@pytest.fixture
def train(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)

    def run(program, name, *options):
        size = ["--max-steps", 4, "--per-device-train-batch-size", 3, "--learning-rate", 0.01]
        program("train", tiny, "--data", data, "-o", tmp_path / name, *size, *options)
        return tmp_path / name

    return run


def adapter_of(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def test_a_gpu_is_used_unless_it_is_hidden_or_not_wanted(gpu, tiny):
    def device(program, *options):
        return program.json("run", tiny, "Hi", "--max-tokens", 1, *options)["model"]["device"]

    assert device(gpu) == device(gpu, "--device", "cuda:0") == "cuda:0"
    assert device(gpu, "--device", "cpu") == "cpu"
    assert device(gpu.with_variables(CUDA_VISIBLE_DEVICES="")) == "cpu"


def test_the_first_use_leaves_as_much_memory_as_later_ones(emulated, tiny, tmp_path):
    fresh = emulated.with_variables(XDG_CACHE_HOME=tmp_path, KBIT_EMULATED_MEMORY=48)
    assert "before its first use" in fresh("run", tiny, "Hi", "--max-tokens", 1).stderr


@pytest.mark.parametrize("quant", ["nf4", "fp4", "int8"])
def test_quantizing_writes_the_same_bytes(gpu, tiny, tmp_path, quant):
    for device in ("cpu", "cuda"):
        gpu("quantize", tiny, "--quant", quant, "--device", device, "-o", tmp_path / device)
    ours, theirs = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("cuda", "cpu")
    )
    assert ours == theirs


def test_a_model_that_does_not_fit_is_refused_with_the_plan(emulated, tiny, tmp_path):
    large = shutil.copytree(tiny, tmp_path / "large")
    config = json.loads((large / "config.json").read_text())
    (large / "config.json").write_text(json.dumps(config | {"intermediate_size": 1 << 22}))
    message = emulated.error("run", large, "Hi", "--load-format", "dummy")
    assert "cuda:0" in message
    assert "--device cpu" in message


def test_a_fine_tune_follows_the_cpu_and_answers_alike(gpu, kbit, train):
    ours, theirs = (
        train(gpu, "gpu", *EXACT, "--optim", "sgd"),
        train(kbit, "cpu", *EXACT, "--optim", "sgd"),
    )
    assert np.abs(adapter_of(ours) - adapter_of(theirs)).max() < 1e-6
    question = ["run", ours, "What is 2 and 2?", "--max-tokens", 12, "--temperature", 0, *EXACT]
    assert gpu(*question).stdout == kbit(*question).stdout


def test_a_resumed_run_changes_no_bit(gpu, train):
    options = ["--optim", "adamw_8bit", "--lora-dropout", 0.1, "--save-steps", 2]
    unbroken = train(gpu, "unbroken", *options)
    resumed = train(gpu, "resumed", *options, "--resume-from-checkpoint", unbroken / "checkpoint-2")
    assert (adapter_of(resumed) == adapter_of(unbroken)).all()


@pytest.mark.parametrize("bits", [8, 32])
def test_state_in_managed_memory_changes_no_bit(gpu, train, bits):
    options = ["--lora-r", 32, "--optim"]
    paged = train(gpu, "paged", *options, f"paged_lion_{bits}bit")
    assert (adapter_of(paged) == adapter_of(train(gpu, "plain", *options, f"lion_{bits}bit"))).all()
