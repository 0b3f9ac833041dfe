"""GRPO and RLOO on a GPU, against the CPU back end."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.checkpoints import write_rows
from support.rollouts import PROMPTS, history, reward, sampled, small_steps, with_many_stop_tokens
from support.training import ADAPTER, assert_same_run


@pytest.fixture
def train(tiny, tmp_path):
    model = with_many_stop_tokens(tiny, tmp_path / "model")
    data = write_rows(tmp_path / "rows.jsonl", PROMPTS[:4])
    log = tmp_path / "log.jsonl"

    def run(program, name, *options):
        log.unlink(missing_ok=True)
        program(
            *("train", model, "--data", data, "-o", tmp_path / name),
            *small_steps("--max-completion-length", 4, "--temperature", 0.8, "--max-steps", 2),
            *("--num-iterations", 2, "--reward-funcs", reward("checksum", log), *options),
        )
        return tmp_path / name, sampled(log)

    return run


@pytest.mark.parametrize("method", ["grpo", pytest.param("rloo", marks=pytest.mark.slow)])
def test_completions_and_updates_follow_the_cpu(gpu, kbit, train, method):
    options = ["--method", method, "--compute-dtype", "float32", "--optim", "sgd"]
    options += ["--beta", 0.1]
    (ours, completions), (theirs, expected) = (
        train(program, name, *options) for program, name in [(gpu, "gpu"), (kbit, "cpu")]
    )
    assert completions == expected
    actual, wanted = load_file(ours / ADAPTER), load_file(theirs / ADAPTER)
    assert max(np.abs(actual[name] - wanted[name]).max() for name in wanted) < 1e-5
    assert history(ours)[0]["sampling/sampling_logp_difference/max"] < 1e-3


@pytest.mark.slow
def test_a_run_resumes_within_a_generation_batch(gpu, train):
    options = ["--method", "grpo", "--save-steps", 1]
    whole, _ = train(gpu, "whole", *options)
    resumed, _ = train(gpu, "resumed", *options, "--resume-from-checkpoint", whole / "checkpoint-1")
    assert_same_run(whole, resumed)
    assert history(whole)[0]["sampling/sampling_logp_difference/mean"] < 0.05
