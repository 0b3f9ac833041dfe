"""A run that began under the first rules for data keeps them, wherever today's would differ."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.checkpoints import edit_json, read_json
from support.mock_hub import MODEL, put_in_cache
from support.training import ADAPTER

STORED = Path(__file__).with_name("first_rules")
ROWS = (STORED / "rows.jsonl").read_text("utf-8")
#: A row that is not UTF-8, which was dropped.
STRAY = b'{"text": "caf\xe9"}\n'


@pytest.fixture
def kbit(kbit, tmp_path):
    base = shutil.copytree(STORED.with_name("v1") / "nf4", tmp_path / "base")
    edit_json(base / "config.json", max_position_embeddings=4096)
    put_in_cache(tmp_path / "home", MODEL, base)
    return kbit.with_variables(HF_HOME=tmp_path / "home")


@pytest.fixture
def resume(tmp_path):
    """The words that resume the stored run, on a file with these bytes."""
    shutil.copytree(STORED / "adapter", tmp_path / "out")

    def words(content):
        (tmp_path / "rows.jsonl").write_bytes(content)
        files = ["--config", STORED / "run.yaml", "--data", tmp_path / "rows.jsonl"]
        return ["train", MODEL, *files, "-o", tmp_path / "out", "--resume-from-checkpoint"]

    return words


def assert_ends_as_stored(folder):
    ours, theirs = (load_file(path / ADAPTER) for path in (folder, STORED / "adapter"))
    assert ours.keys() == theirs.keys()
    for key in theirs:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-4)


def test_it_resumes_with_its_split_labels_order_and_length(kbit, resume, tmp_path):
    out, saved = tmp_path / "out", tmp_path / "held.jsonl"
    words = resume(ROWS.encode() + STRAY)
    assert kbit.json(*words, "--dry-run")["held_out"]["rows"] == 6
    assert "step 1/4" not in kbit(*words, "--save-held-out", saved).stderr
    assert_ends_as_stored(out)
    assert saved.read_text() == (STORED / "adapter/held_out.jsonl").read_text()
    assert not (out / "held_out.jsonl").exists()
    assert "samples" not in (out / "trainer_state.json").read_text()

    # The checkpoints that it has written since keep those rules too.
    assert read_json(out / "checkpoint-4/run_state.json")["rules_version"] == 1
    result = kbit.json(*words)
    scoring = ["--data", tmp_path / "rows.jsonl", "--held-out", "--compute-dtype", "float32"]
    report = kbit.json("eval", out, *scoring)
    assert (report["rows"], report["loss"]) == (6, pytest.approx(result["eval_loss"], rel=1e-5))


@pytest.mark.parametrize("place", ["true", "out", "out/checkpoint-2"])
def test_a_file_of_trl_resumes_with_the_defaults_that_it_got(kbit, resume, tmp_path, place):
    resume(ROWS.encode())
    keys = {
        "model_name_or_path": MODEL,
        "dataset_name": tmp_path / "rows.jsonl",
        "use_peft": "true",
        "output_dir": tmp_path / "out",
        "resume_from_checkpoint": place if place == "true" else tmp_path / place,
    }
    lines = "".join(f"{key}: {value}\n" for key, value in keys.items())
    (tmp_path / "trl.yaml").write_text(lines + (STORED / "run.yaml").read_text())
    assert "step 1/4" not in kbit("train", "--config", tmp_path / "trl.yaml").stderr
    assert_ends_as_stored(tmp_path / "out")


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16le"])
def test_an_encoding_that_was_guessed_must_now_be_named(kbit, resume, tmp_path, encoding):
    words = resume(ROWS.encode(encoding))
    assert "--data-encoding" in kbit.error(*words)
    kbit(*words, "--data-encoding", encoding)
    assert_ends_as_stored(tmp_path / "out")


def test_eval_finds_the_rows_that_its_adapter_kept(kbit):
    scoring = ["--data", STORED / "rows.jsonl", "--held-out", "--compute-dtype", "float32"]
    result = kbit("eval", STORED / "adapter", *scoring, "--json")
    assert "before you publish" in result.stderr
    logged = read_json(STORED / "adapter/trainer_state.json")["log_history"][-1]["eval_loss"]
    assert json.loads(result.stdout)["loss"] == pytest.approx(logged, rel=1e-4)
