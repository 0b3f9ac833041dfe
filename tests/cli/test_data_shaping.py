"""The options that shape rows, from the command line and from config files."""

import json
import re
import shlex

import pytest

from support.checkpoints import write_rows

EXACT = ["--compute-dtype", "float32", "--threads", 1]
ROWS = [{"table": f"t{i}", "ask": f"q{i}", "sql": f"SELECT {i}"} for i in range(20)]
SHAPE = ["--prompt-template", "Confidential {{ table }} {{ ask }}", "--system", "Hush"]
SHAPE += ["--completion-template", "{{ sql }}; -- Secret"]


@pytest.fixture
def texts(kbit, tiny):
    def preview(*options):
        report = kbit.json("train", tiny, "--dry-run", "--preview", 999, *options)
        return [example["text"] for example in report["examples"]]

    return preview


def test_the_hint_for_unknown_columns_reads_them_all(kbit, tiny, texts, tmp_path):
    row = {"sql_prompt": "Who?", "sql_context": "CREATE TABLE people", "sql": "SELECT name"}
    file = write_rows(tmp_path / "rows.jsonl", [row])
    message = kbit.error("train", tiny, "--dry-run", "--data", file)
    (text,) = texts("--data", file, *shlex.split(re.search("as in (.*)", message)[1]))
    prompt, answer = text.split("⟦")
    assert "Who?" in prompt
    assert "CREATE TABLE people" in prompt
    assert answer.startswith("SELECT name")


def test_private_options_stay_out_of_the_folder_and_are_asked_for_again(kbit, command, tmp_path):
    options = [*SHAPE, *EXACT, "--eval-fraction", 0.3, "--max-samples", 12, "--max-steps", 1]
    result = kbit.json(*command("out", *options, rows=ROWS))
    for file in filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*")):
        assert not re.search(b"Confidential|Hush|Secret", file.read_bytes()), file
    words = ["eval", tmp_path / "out", "--data", tmp_path / "out.jsonl", "--held-out", *EXACT]
    assert "system and prompt_template and completion_template" in kbit.error(*words)
    assert kbit.json(*words, *SHAPE)["loss"] == pytest.approx(result["eval_loss"], rel=1e-4)


def test_a_marker_is_recorded_for_the_held_out_rows(kbit, command, tmp_path):
    rows = [{"text": f"Q: {i}\nA: {i * i}"} for i in range(20)]
    options = ["--response-template", "\nA:", *EXACT, "--eval-fraction", 0.3, "--max-steps", 1]
    result = kbit.json(*command("out", *options, rows=rows))
    words = ["eval", tmp_path / "out", "--data", tmp_path / "out.jsonl", "--held-out", *EXACT]
    assert kbit.json(*words)["loss"] == pytest.approx(result["eval_loss"], rel=1e-4)


def test_a_config_lists_data_sets_and_the_command_line_replaces_them(kbit, tiny, texts, tmp_path):
    first = write_rows(tmp_path / "first.jsonl", ROWS)
    second = write_rows(tmp_path / "second.jsonl", [{"body": "plain"}, {"body": "left out"}])
    config = tmp_path / "run.yaml"
    config.write_text(f"""
datasets:
  - path: {first}
    prompt_template: "{{{{ ask }}}}="
    completion_field: sql
    raw: true
    max_samples: 3
  - path: {second}
    split: train[:1]
    rename_columns: {{body: text}}
    weight: 2
""")
    shown = texts("--config", config)
    assert [bool(re.search(r"q(\d+)=⟦SELECT \1<", text)) for text in shown] == [1, 1, 1, 0, 0]
    assert shown[3] == shown[4]
    assert "lain" in shown[3]
    other = write_rows(tmp_path / "other.jsonl", [{"text": "other"}])
    assert len(texts("--config", config, "--data", other)) == 1

    words = ["train", tiny, "--dry-run", "--datasets"]
    assert "did you mean weight?" in kbit.usage_error(*words, '{"path": "a", "wieght": 1}')
    assert "has no path" in kbit.usage_error(*words, '{"weight": 1}')
    # The files of an entry are inputs, which no output may replace.
    entry = json.dumps({"path": str(second), "dataset_text_field": "body"})
    saving = ["--eval-fraction", 0.5, "--save-held-out", second, "--overwrite"]
    assert "part of the data" in kbit.error(*words, entry, *saving)
