"""GRPO on several ranks samples the completions of one, and takes the same steps."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.checkpoints import write_rows
from support.rollouts import PROMPTS, reward, sampled, small_steps, with_many_stop_tokens
from support.training import ADAPTER, assert_same_run


@pytest.fixture
def train(kbit, tiny, tmp_path):
    """Gives the run's folder and its completions. A step has three groups, so replicas cut one."""
    model = with_many_stop_tokens(tiny, tmp_path / "model")
    data = write_rows(tmp_path / "rows.jsonl", PROMPTS)
    log = tmp_path / "log.jsonl"

    def run(name, *options):
        log.unlink(missing_ok=True)
        kbit(
            *("train", model, "--method", "grpo", "--data", data, "-o", tmp_path / name),
            *small_steps("--per-device-train-batch-size", 12, "--learning-rate", 0.05),
            *("--compute-dtype", "float32", "--optim", "sgd", "--max-steps", 4, "--save-steps", 3),
            *("--num-iterations", 2, "--beta", 0.1, "--reward-funcs", reward("checksum", log)),
            *("--eval-fraction", 0.1, "--num-generations-eval", 1, "--threads", 1, *options),
        )
        return tmp_path / name, sampled(log)

    return run


@pytest.mark.parametrize(
    "ranks",
    [["-dp", 2], ["-tp", 2], pytest.param(["-dp", 2, "-tp", 2], marks=pytest.mark.slow)],
    ids=["dp", "tp", "both"],
)
def test_ranks_follow_one(train, ranks):
    one, expected = train("one")
    several, completions = train("several", *ranks)
    assert completions == expected
    ours, theirs = load_file(several / ADAPTER), load_file(one / ADAPTER)
    assert max(np.abs(ours[name] - theirs[name]).max() for name in theirs) < 1e-5
    assert max(np.abs(theirs[name]).max() for name in theirs if "lora_B" in name) > 1e-3

    resumed, _ = train("resumed", *ranks, "--resume-from-checkpoint", several / "checkpoint-3")
    assert_same_run(several, resumed)
