"""Distillation on several ranks, each of which holds the teacher, takes the steps of one."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.checkpoints import write_rows
from support.rollouts import PROMPTS, history
from support.serving import write_adapter
from support.training import ADAPTER, assert_same_run


@pytest.mark.parametrize("ranks", ["-dp", "-tp"])
def test_ranks_follow_one(kbit, tiny, tmp_path, ranks):
    data = write_rows(tmp_path / "rows.jsonl", PROMPTS)
    write_adapter(tmp_path / "teacher", tiny, 2, 0)

    def train(name, *options):
        kbit(
            *("train", tiny, "--method", "distill", "--data", data, "-o", tmp_path / name),
            *("--teacher-model-name-or-path", tmp_path / "teacher", "--threads", 1),
            *("--per-device-train-batch-size", 3, "--max-completion-length", 6, "--lora-r", 4),
            *("--optim", "sgd", "--learning-rate", 0.05, "--max-steps", 3, "--save-steps", 2),
            *("--compute-dtype", "float32", "--eval-fraction", 0.2, *options),
        )
        return tmp_path / name

    one, several = train("one"), train("several", ranks, 2)
    ours, theirs = load_file(several / ADAPTER), load_file(one / ADAPTER)
    assert max(np.abs(ours[name] - theirs[name]).max() for name in theirs) < 1e-5
    assert max(np.abs(theirs[name]).max() for name in theirs if "lora_B" in name) > 1e-3
    held_out = [history(run, "eval_loss")[-1]["eval_loss"] for run in (several, one)]
    assert held_out[0] == pytest.approx(held_out[1], 1e-4)

    resumed = train("resumed", ranks, 2, "--resume-from-checkpoint", several / "checkpoint-2")
    assert_same_run(several, resumed)
