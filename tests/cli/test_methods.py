"""What DPO and KTO share with SFT, and the options of the training methods."""

import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.checkpoints import read_json
from support.training import ADAPTER, PAIRS, assert_same_run, training_log

FIRST_LOSS = {"dpo": math.log(2), "kto": 0.5}
SIZE = ["--per-device-train-batch-size", 3, "--learning-rate", 0.002, "--lora-r", 4]
PLAIN = ["--optim", "sgd", "--compute-dtype", "float32", "--max-steps", 3]


def values_of(folder):
    tensors = load_file(folder / ADAPTER)
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


@pytest.fixture
def tune(train):
    def run(name, method, *options, rows=PAIRS):
        return train(name, "--method", method, *SIZE, *options, rows=rows)

    return run


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("dpo", "--no-train-untrained-tokens"),
        ("kto", "--no-train-untrained-tokens"),
        (
            "dpo",
            "--no-train-untrained-tokens --lora-target-modules q_proj --gradient-checkpointing",
        ),
        ("dpo", "--no-train-untrained-tokens --quant none"),
        ("dpo", "--use-dora"),
        ("dpo", "-dp 2 --per-device-train-batch-size 1"),
        ("kto", "--lora-modules-to-save lm_head"),
    ],
)
def test_the_policy_starts_as_exactly_the_reference(train, method, options):
    length = ["--max-steps", 4, "--eval-fraction", 0.3, "--learning-rate", 0.002]
    folder = train("run", "--method", method, *length, *options.split(), rows=PAIRS)
    evaluation, first, *_, last = read_json(folder / "trainer_state.json")["log_history"]
    assert first["loss"] == pytest.approx(FIRST_LOSS[method], abs=1e-12)
    assert evaluation["eval_loss"] == pytest.approx(FIRST_LOSS[method], abs=1e-12)
    assert evaluation["eval_rewards/chosen"] == evaluation["eval_rewards/rejected"] == 0
    assert last["eval_rewards/margins"] > 0


@pytest.mark.parametrize("method", FIRST_LOSS)
def test_a_run_that_resumes_in_a_later_epoch_changes_no_bit(tune, method):
    options = ["--num-train-epochs", 2, "--save-steps", 1, "--eval-fraction", 0.3]
    options += ["--lora-dropout", 0.1, "--disable-dropout", "false", "--logging-steps", 2]
    unbroken = tune("unbroken", method, *options)
    step = read_json(unbroken / "trainer_state.json")["global_step"] - 1
    resumed = tune(
        "resumed", method, *options, "--resume-from-checkpoint", unbroken / f"checkpoint-{step}"
    )
    assert_same_run(unbroken, resumed)


def test_the_reference_is_the_adapter_that_the_run_began_with(kbit, command, train, tune, tmp_path):
    start = shutil.copytree(train("sft", *SIZE, "--max-steps", 3), tmp_path / "start")
    options = ["--adapter", start, "--max-steps", 4, "--save-steps", 2]
    unbroken = tune("unbroken", "dpo", *options)
    assert training_log(unbroken)[0]["loss"] == pytest.approx(math.log(2), abs=1e-12)
    resume = ["--resume-from-checkpoint", unbroken / "checkpoint-2"]
    assert_same_run(unbroken, tune("resumed", "dpo", *options, *resume))

    shutil.copy(unbroken / ADAPTER, start)
    words = command("other", "--method", "dpo", *SIZE, *options, *resume, rows=PAIRS)
    assert "reference" in kbit.error(*words)


def test_a_resumed_run_must_keep_its_method_and_beta(kbit, command, tune):
    folder = tune("run", "dpo", "--max-steps", 2, "--save-steps", 1)
    options = [*SIZE, "--max-steps", 2, "--resume-from-checkpoint", folder / "checkpoint-1"]
    assert "method" in kbit.error(*command("other", *options, rows=PAIRS))
    options += ["--method", "dpo", "--beta"]
    assert "beta" in kbit.error(*command("other", *options, 0.2, rows=PAIRS))
    kbit(*command("other", *options, 0.1, rows=PAIRS))


def test_a_pair_that_exceeds_a_micro_batch_gets_the_same_gradient(kbit, command, tune):
    rows = [
        {"prompt": f"{i}:", "chosen": f" yes {i}" * 60, "rejected": f" no {i}" * 70}
        for i in range(2)
    ]
    options = [*PLAIN, "--gradient-checkpointing", "--max-steps", 3]
    words = command("plan", "--method", "dpo", *SIZE, *options, "--dry-run", rows=rows)
    smallest = kbit.json(*words, "--max-memory", 1)["memory"]
    assert smallest["pass_tokens"] < 400
    whole = tune("whole", "dpo", *options, rows=rows)
    split = tune("split", "dpo", *options, "--max-memory", smallest["total"], rows=rows)
    assert read_json(split / "checkpoint-3/run_state.json")["pass_tokens"] < 700
    assert training_log(whole)[-1]["rewards/margins"] > 0.01
    assert values_of(split) == pytest.approx(values_of(whole), abs=1e-6)


@pytest.mark.parametrize("method", FIRST_LOSS)
def test_data_parallelism_gives_the_same_run(tune, method):
    alone = tune("alone", method, *PLAIN)
    shared = tune("shared", method, *PLAIN, "-dp", 2)
    for ours, theirs in zip(training_log(shared), training_log(alone), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert values_of(shared) == pytest.approx(values_of(alone), abs=1e-6)


def test_eval_gives_the_margin_that_the_run_logged(kbit, tune, data, tmp_path):
    folder = tune(
        "run", "dpo", "--max-steps", 3, "--eval-fraction", 0.3, "--compute-dtype", "float32"
    )
    logged = read_json(folder / "trainer_state.json")["log_history"][-1]
    words = ["eval", folder, "--compute-dtype", "float32", "--data"]
    result = kbit.json(*words, tmp_path / "run.jsonl", "--held-out")
    change = result["metrics"]["logps/margin"]["difference"]["value"]
    assert 0.1 * change == pytest.approx(logged["eval_rewards/margins"], rel=1e-3)
    chosen = -result["loss"] * result["tokens"] / result["rows"]
    assert chosen == pytest.approx(logged["eval_logps/chosen"], rel=1e-4)
    assert "logps/margin" not in kbit.json(*words, data)["metrics"]


def test_the_dry_run_counts_pairs_and_the_passes_of_the_reference(kbit, command):
    def plan(method):
        return kbit.json(*command("run", "--method", method, *SIZE, "--dry-run", rows=PAIRS))

    assert [plan(method)["steps"] for method in ("dpo", "kto")] == [3, 6]
    assert plan("dpo")["estimated_seconds"] > 0


def test_dropout_is_off_unless_it_is_asked_for(kbit, command, tune, tmp_path):
    options = ["--max-steps", 2, "--lora-dropout", 0.5]
    words = command("default", "--method", "dpo", *SIZE, *options, rows=PAIRS)
    assert "--disable-dropout false" in kbit(*words).stderr
    without = values_of(tune("without", "dpo", "--max-steps", 2))
    assert (values_of(tmp_path / "default") == without).all()
    assert (values_of(tune("with", "dpo", *options, "--no-disable-dropout")) != without).any()


def test_kto_warns_of_unbalanced_classes(kbit, command):
    rows = [{"prompt": f"{i}:", "completion": "x", "label": i < 2} for i in range(8)]
    words = command("run", "--method", "kto", "--dry-run", rows=rows)
    assert "--desirable-weight to between 3.00 and 4.00" in " ".join(kbit(*words).stderr.split())
    assert "--desirable-weight" not in kbit(*words, "--desirable-weight", 3.5).stderr


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (
            "--beta 0.1 --desirable-weight 2",
            2,
            ["--beta is for dpo", "--desirable-weight is for kto"],
        ),
        ("--method dpo --packing", 2, ["--packing is for sft"]),
        ("--method kto --label-smoothing 0.1", 2, ["--label-smoothing is for dpo"]),
        ("--method orpo", 2, ["orpo", "dpo"]),
        ("--method sft --loss-type sigmoid", 2, ["sigmoid", "--method"]),
        ("--method dpo --loss-type sigmoid nca_pair", 1, ["nca_pair", "hinge"]),
        ("--method dpo --loss-type sigmoid sft --loss-weights 1", 1, ["one weight for each"]),
        ("--method dpo --loss-type robust --label-smoothing 0.5", 1, ["below 0.5"]),
        ("--method dpo --beta 0", 1, ["--beta is 0"]),
        ("--method kto --loss-type ipo", 1, ["ipo", "apo_zero_unpaired"]),
        ("--method kto --per-device-train-batch-size 1", 1, ["2 or more"]),
    ],
)
def test_options_that_the_method_cannot_honour_are_refused(kbit, command, options, status, words):
    message = kbit.error(*command("run", *options.split(), rows=PAIRS), status=status)
    assert all(word in " ".join(message.split()) for word in words), message


def test_a_reward_model_takes_the_task_type_that_trl_needs(kbit, command):
    options = ["--method", "reward", "--lora-task-type", "SEQ_CLS", "--dry-run"]
    assert kbit.json(*command("run", *options, rows=PAIRS))["steps"] > 0


def test_classes_are_listed_and_typos_are_named(kbit, command):
    labels = ["Billing", "Shipping"] * 3 + ["shipping"]
    rows = [{"text": f"Row {i}", "label": label} for i, label in enumerate(labels)]
    said = kbit(*command("typo", "--method", "classify", "--dry-run", rows=rows)).stderr
    assert "Billing (3), Shipping (3), shipping (1)" in said
    assert "'Shipping' and 'shipping' differ only in case" in said
    assert "only one row" in said


def test_renamed_classes_do_not_resume(kbit, command):
    def words(*labels):
        rows = [{"text": f"Row {i}", "label": labels[i % 2]} for i in range(4)]
        options = ("--method", "classify", "--max-steps", 1, "--save-steps", 1)
        return command("run", *options, rows=rows)

    kbit(*words("a", "b"))
    assert "another run" in kbit.error(*words("aa", "b"), "--resume-from-checkpoint")
