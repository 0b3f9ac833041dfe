"""Distillation on a GPU, against the CPU back end."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.checkpoints import write_rows
from support.rollouts import PROMPTS, history
from support.training import ADAPTER


@pytest.mark.parametrize("compute", ["float32", pytest.param("auto", marks=pytest.mark.slow)])
def test_divergences_and_updates_follow_the_cpu(gpu, kbit, tiny, tmp_path, compute):
    data = write_rows(tmp_path / "rows.jsonl", PROMPTS[:2])

    def train(program, name, arithmetic):
        program(
            *("train", tiny, "--method", "distill", "--teacher-model-name-or-path", tiny),
            *("--data", data, "-o", tmp_path / name, "--per-device-train-batch-size", 2),
            *("--max-completion-length", 3, "--max-steps", 1, "--lora-r", 4, "--beta", 0.5),
            *("--optim", "sgd", "--learning-rate", 1, "--compute-dtype", arithmetic),
        )
        tensors = load_file(tmp_path / name / ADAPTER)
        update = np.concatenate([tensors[k].ravel() for k in sorted(tensors) if "lora_B" in k])
        return history(tmp_path / name)[0]["loss"], update

    (loss, update), (wanted_loss, wanted) = (
        train(gpu, "gpu", compute),
        train(kbit, "cpu", "float32"),
    )
    tolerance = 1e-3 if compute == "float32" else 0.1
    assert loss == pytest.approx(wanted_loss, tolerance)
    assert np.linalg.norm(update - wanted) < tolerance * np.linalg.norm(wanted)
