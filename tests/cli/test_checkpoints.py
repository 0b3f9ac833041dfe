"""The checkpoints of `kbit train`, and resuming from them, on the tiny model."""

import re
import resource
import shutil
import signal

import pytest

from support.checkpoints import edit_json, read_json
from support.program import interrupt
from support.training import ADAPTER, ROWS, assert_same_run, checkpoint_names

# Whatever a checkpoint has to restore: moments, the schedule, dropout, and a place in an epoch.
STATEFUL = "--lora-dropout 0.1 --per-device-train-batch-size 2 --warmup-steps 2".split()
STATEFUL += "--learning-rate 1e-2 --lora-r 32 --logging-steps 2".split()


def wait_for(process, pattern):
    """Reads the log up to a line, or to its end."""
    return any(re.search(pattern, line.decode()) for line in process.stderr)


@pytest.mark.parametrize(
    "options",
    [
        "--optim paged_adamw_32bit",
        "--optim paged_lion_8bit",
        "--optim adamw_8bit --use-dora",
        "--optim lion_8bit",
        "--optim ademamix_8bit --optim-args t_alpha=5,t_beta3=5",
        "--optim rmsprop_bnb_8bit",
        "--optim sgd --eval-fraction 0.25",
    ],
)
def test_resuming_gives_the_same_bytes(train, options):
    options = [*STATEFUL, "--max-steps", 6, "--save-steps", 3, *options.split()]
    unbroken = train("unbroken", *options)
    resumed = train("resumed", *options, "--resume-from-checkpoint", unbroken / "checkpoint-3")
    assert_same_run(unbroken, resumed)


def test_a_run_grows_only_if_its_past_stays_the_same(kbit, command, train):
    options = ["--per-device-train-batch-size", 2, "--lr-scheduler-type", "constant"]
    train("grown", *options, "--max-steps", 3)
    grown = train("grown", *options, "--max-steps", 6, "--resume-from-checkpoint")
    assert_same_run(grown, train("unbroken", *options, "--max-steps", 6))

    train("linear", "--max-steps", 3)
    message = kbit.error(*command("linear", "--max-steps", 6, "--resume-from-checkpoint"))
    assert "step 3 of 3" in message


def test_a_damaged_checkpoint_gives_way_to_the_one_before(kbit, command, train, tmp_path):
    options = [*STATEFUL, "--max-steps", 4, "--save-steps", 2]
    unbroken = train("unbroken", *options)
    damages = {
        "missing": lambda file: file.unlink(),
        "short": lambda file: file.write_bytes(file.read_bytes()[:-9]),
        "changed": lambda file: file.write_bytes(file.read_bytes()[:-2] + b"??"),
    }
    for file in (unbroken / "checkpoint-4").iterdir():
        for kind, damage in damages.items():
            name = f"{kind}-{file.name}"
            folder = shutil.copytree(unbroken, tmp_path / name)
            (folder / ADAPTER).unlink()
            damage(folder / "checkpoint-4" / file.name)
            log = kbit(*command(name, *options, "--resume-from-checkpoint")).stderr
            assert re.search("checkpoint-4 is damaged.*resuming from .*checkpoint-2", log, re.S)
            assert_same_run(folder, unbroken)

    for step in (2, 4):
        edit_json(unbroken / f"checkpoint-{step}/kbit_checkpoint.json", format_version="?")
    result = kbit(*command("unbroken", *options, "--resume-from-checkpoint"), status=1)
    assert 'format_version is "?"' in result.stderr
    assert "no intact checkpoint" in result.stderr


def test_a_manifest_names_only_files_of_its_checkpoint(kbit, command, train):
    folder = train("out")
    manifest = folder / "checkpoint-1/kbit_checkpoint.json"
    entry = read_json(manifest)["files"][ADAPTER]
    for name in (f"../{ADAPTER}", str(folder / ADAPTER)):
        edit_json(manifest, files={name: entry})
        log = kbit(*command("out", "--resume-from-checkpoint"), status=1).stderr
        assert "outside its folder" in log


@pytest.mark.parametrize(
    ("counts", "reason"),
    [
        ({"updates": 2**62}, "updates is no count"),
        ({"updates": -1}, "updates is no count"),
        ({"pass_tokens": 1e300}, "pass_tokens is no count"),
        ({"skipped_in_a_row": 2}, "counts contradict"),
    ],
)
def test_impossible_counts_are_refused(kbit, command, train, counts, reason):
    checkpoint = train("out") / "checkpoint-1"
    edit_json(checkpoint / "run_state.json", **counts)
    manifest = checkpoint / "kbit_checkpoint.json"
    edit_json(manifest, files={ADAPTER: read_json(manifest)["files"][ADAPTER]})
    assert reason in kbit.error(*command("out", "--resume-from-checkpoint"))


def test_a_checkpoint_outlasts_a_failure_to_replace_it(kbit, command, train):
    options = ["--max-steps", 2, "--save-steps", 1]
    folder = train("out", *options)
    before = {file: file.read_bytes() for file in folder.glob("checkpoint-*/*")}
    options += ["--resume-from-checkpoint", folder / "checkpoint-1"]

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    with kbit.start(*command("out", *options), preexec_fn=limit_files) as process:
        assert b"check that its disk has room" in process.communicate()[1]
    assert {file: file.read_bytes() for file in folder.glob("checkpoint-*/*")} == before
    train("out", *options)
    assert checkpoint_names(folder) == ["checkpoint-1", "checkpoint-2"]


def test_resuming_with_other_settings_is_refused(kbit, command, train, changed_model):
    train("out")

    def refusal(*options, **sources):
        return kbit.error(*command("out", *options, "--resume-from-checkpoint", **sources))

    assert "seed was 42 and is now 1" in refusal("--seed", 1)
    assert "use_dora was unset and is now true" in refusal("--use-dora")
    assert "quant was nf4 and is now int8" in refusal("--quant", "int8")
    assert "optim was adamw" in refusal("--adam-beta2", 0.9)
    assert "data was" in refusal(rows=ROWS[::-1])
    assert "model was" in refusal(model=changed_model("model.layers.1.mlp.up_proj.weight", 0, 2))


def test_resuming_with_less_memory_recomputes_and_changes_no_bit(kbit, command, train, tmp_path):
    options = [*STATEFUL, "--max-steps", 4, "--save-steps", 2]
    total = kbit.json(*command("unbroken", *options))["memory"]["total"]
    options += ["--resume-from-checkpoint", tmp_path / "unbroken/checkpoint-2"]
    result = kbit.json(*command("resumed", *options, "--max-memory", total - 1))
    assert result["memory"]["recomputed_layers"] > 0
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_resuming_replaces_nothing_that_is_not_its_own(kbit, command, train, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/README.md").write_text("mine")
    assert "--overwrite" in kbit.error(*command("mine", "--resume-from-checkpoint"))
    assert "--overwrite" in kbit.error(*command("mine", "--dry-run"))
    (tmp_path / "mine/checkpoint-500").mkdir()
    assert "not a checkpoint of kbit's" in kbit.error(*command("mine", "--overwrite"))
    assert (tmp_path / "mine/README.md").read_text() == "mine"

    options = ["--max-steps", 2, "--save-steps", 1]
    first = train("first", *options)
    options += ["--resume-from-checkpoint", first / "checkpoint-1"]
    train("second", "--max-steps", 3)
    assert "another folder's" in kbit.error(*command("second", *options))
    second = train("second", *options, "--overwrite")
    assert checkpoint_names(second) == ["checkpoint-2"]
    assert_same_run(first, second)


def test_an_unfinished_run_names_its_checkpoint(kbit, command, tmp_path):
    folder = tmp_path / "out"
    with kbit.start(*command("out", "--max-steps", 1_000_000)) as process:
        assert wait_for(process, "tokens/s")
        assert interrupt(process, signal.SIGINT) == 130
    assert f"use {folder}/checkpoint-" in kbit.error("run", folder, "Hi")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_a_checkpoint(kbit, command, train, tmp_path, number, status):
    options = [*STATEFUL, "--lr-scheduler-type", "constant"]
    with kbit.start(*command("out", *options, "--max-steps", 1_000_000)) as process:
        assert wait_for(process, "step 2/")
        assert interrupt(process, number) == status
    (checkpoint,) = (tmp_path / "out").glob("checkpoint-*")
    options += ["--max-steps", read_json(checkpoint / "trainer_state.json")["global_step"] + 2]
    assert_same_run(train("out", *options, "--resume-from-checkpoint"), train("whole", *options))


def test_killing_at_any_moment_loses_no_bit(kbit, command, train):
    options = [*STATEFUL, "--max-steps", 24, "--save-steps", 1, "--save-total-limit", 2]
    options += ["--optim", "paged_adamw_8bit", "--eval-fraction", 0.25, "--resume-from-checkpoint"]
    # Saving takes most of a step here, and follows each of these lines but the first.
    for moment in ["^memory:", "held-out", *["tokens/s"] * 5, r"step \d*[048]/", "step 24/"]:
        with kbit.start(*command("killed", *options)) as process:
            assert wait_for(process, moment) or process.wait() == 0
    killed = train("killed", *options)
    assert_same_run(killed, train("unbroken", *options))
    best = read_json(killed / "trainer_state.json")["best_model_checkpoint"]
    assert set(checkpoint_names(killed)) == {best, "checkpoint-23", "checkpoint-24"}
    assert not list(killed.glob("*.tmp"))


def test_two_runs_cannot_share_a_folder(kbit, command):
    words = command("out", "--max-steps", 1_000_000, "--overwrite")
    with kbit.start(*words) as process:
        assert wait_for(process, "tokens/s")
        assert "another run" in kbit.error(*words)
