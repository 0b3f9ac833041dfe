"""`--report-to`: failures with a fake package, and the real MLflow, W&B and Trackio offline."""

import importlib.util
import json
import shlex
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

from support.checkpoints import read_json, write_rows
from support.program import interrupt
from support.training import assert_same_run
from support.upload_hub import UploadHub

#: A trackio that writes its calls to a file, and runs FAULT at step 2.
FAKE = """
import json, os, time

def record(*call):
    with open(os.environ["CALLS"], "a") as file:
        print(json.dumps(call), file=file)

class Run:
    name = "first"

    def log(self, values, step):
        print("chatter")
        if step == 2:
            exec(os.environ.get("FAULT", ""))
        record("log", step, values)

def init(project, name, config, resume="never", **_):
    if resume == "must" and name is None:
        raise ValueError
    record("init", project, name, config)
    return Run()

def finish():
    record("finish")
"""
SECRETS = [{"prompt": f"confidential {i}:", "completion": "classified"} for i in range(4)]
CONSTANT = ["--lr-scheduler-type", "constant"]


@pytest.fixture
def faked(kbit, tmp_path):
    (tmp_path / "trackio.py").write_text(FAKE)
    return kbit.with_variables(
        KBIT_PYTHON=sys.executable, PYTHONPATH=tmp_path, CALLS=tmp_path / "calls"
    )


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def test_a_missing_package_or_python_is_an_error_before_training(faked, command, tmp_path):
    (tmp_path / "wandb.py").write_text("import its_dependency")
    words = command("out", "--report-to", "trackio,wandb")
    assert faked.error(*words).endswith(f"{shlex.quote(sys.executable)} -m pip install wandb\n")
    for python in ("no-such-python", tmp_path / "no-such-python"):
        assert "KBIT_PYTHON" in faked.with_variables(KBIT_PYTHON=python).error(*words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("fault", "expected"), [("raise OSError('no route')", "no route"), ("os._exit(3)", "status 3")]
)
def test_a_failing_tracker_does_not_lose_the_run(faked, command, train, tmp_path, fault, expected):
    words = command("out", "--max-steps", 20, "--report-to", "trackio")
    log = faked.with_variables(FAULT=fault)(*words).stderr
    assert log.count("warning: trackio has failed") == log.count(expected) == 1
    assert "chatter" not in log
    assert_same_run(tmp_path / "out", train("untracked", "--max-steps", 20))


def test_a_tracker_that_joins_a_resumed_run_gets_its_whole_log(faked, command, train, tmp_path):
    train("out", *CONSTANT, "--max-steps", 2)
    options = [*CONSTANT, "--resume-from-checkpoint", "--report-to", "trackio", "--project", "p"]
    for steps in (3, 4):
        faked(*command("out", *options, "--max-steps", steps))
    assert [call[:3] if call[0] == "init" else call[:2] for call in calls(tmp_path)] == [
        ["init", "p", None],
        *(["log", step] for step in (1, 2, 3)),
        ["finish"],
        ["init", "p", "first"],
        ["log", 4],
        ["finish"],
    ]
    assert calls(tmp_path)[0][3]["lora_r"] == 16


# ---- The real packages ----


@pytest.fixture
def offline(kbit, tmp_path):
    for package in ("mlflow", "trackio", "wandb"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    stores = tmp_path / "stores"
    stores.mkdir()
    # Whatever request W&B makes in spite of its mode goes to this server.
    with UploadHub() as server:
        yield kbit.with_variables(
            KBIT_PYTHON=sys.executable,
            HOME=tmp_path / "home",
            DO_NOT_TRACK="true",
            HF_HUB_DISABLE_TELEMETRY=1,
            MLFLOW_DISABLE_TELEMETRY="true",
            MLFLOW_TRACKING_URI=f"sqlite:///{stores}/mlflow.db",
            TRACKIO_DIR=stores / "trackio",
            WANDB_API_KEY="",
            WANDB_BASE_URL=server.url,
            WANDB_DIR=stores,
            WANDB_ERROR_REPORTING="false",
            WANDB_MODE="offline",
        )


def query(database, statement):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(statement).fetchall()


@pytest.mark.slow
def test_three_trackers_follow_an_interrupted_run(offline, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    held_out = write_rows(tmp_path / "confidential.jsonl", SECRETS)
    options = [*CONSTANT, "--eval-data", held_out, "--logging-steps", 1, "--eval-steps", 1000]
    options += ["--report-to", "mlflow", "wandb", "trackio", "--run-name", "trial"]
    stores, folder = tmp_path / "stores", tmp_path / "out"
    with offline.start(*command("out", *options, "--max-steps", 10**6, rows=SECRETS)) as process:
        assert any(line.startswith(b"step 2/") for line in process.stderr)
        assert interrupt(process, signal.SIGINT) == 130
    assert query(stores / "mlflow.db", "SELECT status FROM runs") == [("KILLED",)]

    steps = read_json(folder / "trainer_state.json")["global_step"] + 2
    options += ["--max-steps", steps, "--resume-from-checkpoint"]
    log = offline(*command("out", *options, rows=SECRETS)).stderr
    assert log.count(": continuing ") == 3
    assert "has failed" not in log
    history = read_json(folder / "trainer_state.json")["log_history"]
    losses = [(entry["step"], entry["loss"]) for entry in history if "loss" in entry]

    def in_mlflow(statement):
        return query(stores / "mlflow.db", statement)

    assert in_mlflow("SELECT name, status FROM runs") == [("trial", "FINISHED")]
    assert (
        in_mlflow("SELECT step, value FROM metrics WHERE key = 'train/loss' ORDER BY 1") == losses
    )
    assert in_mlflow("SELECT step FROM metrics WHERE key = 'eval/loss' ORDER BY 1") == [
        (0,),
        (steps,),
    ]
    assert in_mlflow("SELECT value FROM params WHERE key = 'lora_r'") == [("16",)]

    rows = query(stores / "trackio/kbit.db", "SELECT run_id, step, metrics FROM metrics")
    assert len({run for run, _, _ in rows}) == 1
    logged = [(step, json.loads(values).get("train/loss")) for _, step, values in rows]
    assert sorted(pair for pair in logged if pair[1] is not None) == losses

    first, second = sorted(stores.glob("wandb/offline-run-*/run-*.wandb"))
    assert first.name == second.name
    assert repr(losses[0][1]).encode() in first.read_bytes()
    assert repr(losses[-1][1]).encode() in second.read_bytes()

    # W&B's own debug logs stay on this machine, and name its folder.
    for file in stores.rglob("*"):
        if file.is_file() and file.suffix != ".log":
            for leak in (b"confidential", b"classified", b".jsonl", bytes(folder)):
                assert leak not in file.read_bytes(), (file, leak)


@pytest.mark.slow
def test_wandb_needs_a_login(offline, command, tmp_path):
    user = offline.with_variables(WANDB_MODE="online")
    assert "wandb login" in user.error(*command("out", "--report-to", "wandb"))
    assert not (tmp_path / "out").exists()
