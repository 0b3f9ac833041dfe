"""DPO and KTO on a GPU."""

import pytest

from support.checkpoints import write_rows
from support.training import PAIRS, assert_same_run, training_log


@pytest.fixture
def tune(tiny, tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", PAIRS[:4])

    def run(program, name, method, *options):
        size = ["--max-steps", 4, "--per-device-train-batch-size", 2, "--learning-rate", 0.002]
        words = ["--method", method, "--data", data, "-o", tmp_path / name, "--lora-r", 4]
        program("train", tiny, *words, *size, *options)
        return tmp_path / name

    return run


@pytest.mark.parametrize(
    ("method", "head"),
    [
        ("dpo", "--no-train-untrained-tokens"),
        pytest.param("kto", "--lora-modules-to-save=lm_head", marks=pytest.mark.slow),
    ],
)
def test_the_log_follows_the_cpu(gpu, kbit, tune, method, head):
    options = [method, head, "--compute-dtype", "float32", "--optim", "sgd"]
    ours, theirs = tune(gpu, "gpu", *options), tune(kbit, "cpu", *options)
    for actual, expected in zip(training_log(ours), training_log(theirs), strict=True):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.slow
def test_a_run_that_resumes_in_a_later_epoch_changes_no_bit(gpu, tune):
    unbroken = tune(gpu, "unbroken", "dpo", "--save-steps", 3)
    resume = ["--resume-from-checkpoint", unbroken / "checkpoint-3"]
    assert_same_run(unbroken, tune(gpu, "resumed", "dpo", "--save-steps", 3, *resume))
