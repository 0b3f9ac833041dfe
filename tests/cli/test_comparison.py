"""`kbit eval` with several models and with metrics, and the ways in which a run ends."""

import json
import re
import shlex
import sys

import pytest

from support.checkpoints import read_json, write_rows

ADAPTER = "adapter_model.safetensors"
ROWS = [{"prompt": f"{i}:", "completion": "red", "level": i} for i in range(8)]
# The tiny model's head has a row of zeros for the end token.
OVERFIT = "--lora-modules-to-save lm_head --learning-rate 5e-3 --threads 1".split()
BRIEFLY = ["--max-tokens", 6, "--threads", 1]


def exec_reward(folder, expression):
    script = folder / "a reward.py"
    script.write_text(
        "import json, sys\nprint('it has begun', file=sys.stderr)\n"
        f"for row in map(json.loads, sys.stdin): print({expression})"
    )
    return f"exec:{shlex.join([sys.executable, str(script)])}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def runs(kbit, tiny, data, tmp_path_factory):
    """A run that learns the rows, its result, and one that learns nothing."""
    folder = tmp_path_factory.mktemp("runs")
    words = ["train", tiny, "--data", data, "--eval-data", data, "--eval-steps", 40]
    metric = ["--metric", "exact_match", exec_reward(folder, "row['level']"), "--max-tokens", 6]
    result = kbit.json(*words, "-o", folder / "good", *OVERFIT, "--max-steps", 40, *metric)
    kbit(*words, "-o", folder / "idle", "--max-steps", 1, "--learning-rate", 0)
    return folder / "good", result, folder / "idle"


def test_training_ends_with_the_metric_beside_the_bases(kbit, runs, data):
    good, result, _ = runs
    own = result["task_metrics"]
    assert (result["base_task_metrics"]["exact_match"]["value"], own["exec"]["value"]) == (0, 3.5)
    report = kbit.json("eval", good, "--data", data, "--metric", "exact_match", *BRIEFLY)
    assert own["exact_match"] == report["metrics"]["exact_match"]
    assert (report["exact_match"], own["exact_match"]["difference"]["verdict"]) == (1, "better")
    assert not any(b"reward.py" in file.read_bytes() for file in good.rglob("*") if file.is_file())


def test_models_side_by_side_get_their_own_results(kbit, tiny, runs, data):
    good, _, idle = runs
    words = ["--data", data, "--metric", "exact_match", "f1", *BRIEFLY]
    result = kbit("eval", idle, tiny, good, "--json", "--held-out", *words)
    assert len(re.findall("^scoring /", result.stderr, re.M)) == 3
    models = json.loads(result.stdout)["models"]
    assert [model.pop("name") for model in models] == [str(idle), str(tiny), str(good)]
    verdicts = [
        {name: figure.get("difference", {}).get("verdict") for name, figure in m["metrics"].items()}
        for m in models
    ]
    assert set(verdicts[0].values()) == {None}
    assert verdicts[1]["f1"] == "same"
    assert set(verdicts[2].values()) == {"better"}
    alone = kbit.json("eval", good, *words)
    assert {**models[2], "metrics": None} == {**alone, "metrics": None}
    change = models[2]["metrics"]["loss"]["difference"]["value"]
    assert change == pytest.approx(models[2]["loss"] - models[0]["loss"])

    table = kbit("eval", good, idle, *words).stdout
    assert re.search(r"idle +0.000 +0.000 to 0.324 +-1.000 +-1.000 to -0.428 +worse\n", table)


def test_only_rows_that_both_models_keep_are_paired(kbit, tiny, runs, tmp_path):
    short = tmp_path / "short"
    kbit("quantize", tiny, "-o", short)
    config = read_json(short / "config.json") | {"max_position_embeddings": 32}
    (short / "config.json").write_text(json.dumps(config))
    rows = [{"prompt": "x" * 40, "completion": "red", "level": 100}, *ROWS]
    words = ["--data", write_rows(tmp_path / "rows.jsonl", rows), *BRIEFLY]
    metric = exec_reward(tmp_path, "row['level']")
    whole, cut = kbit.json("eval", tiny, short, *words, "--metric", metric)["models"]
    assert (whole["rows"], cut["rows"]) == (9, 8)
    difference = cut["metrics"]["exec"]["difference"]
    assert (difference["rows"], difference["verdict"]) == (8, "same")


def test_saved_answers_mark_the_misses(kbit, tiny, runs, data, tmp_path):
    file = tmp_path / "answers.jsonl"
    words = ["eval", tiny, runs[0], "--data", data, *BRIEFLY, "--save-answers"]
    kbit(*words, file)
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert [line["miss"] for line in lines] == [True, False] * len(ROWS)
    assert lines[0]["finish_reason"] == "length"
    assert lines[1] == {
        "model": str(runs[0]),
        "miss": False,
        "prompt": "0:",
        "reference": "red",
        "answer": "red",
        "finish_reason": "stop",
        "scores": {"exact_match": 1},
    }
    assert "--overwrite" in kbit.error(*words, file)
    kbit(*words, file, "--overwrite")
    kbit.error(*words, data, "--overwrite")
    assert len(data.read_text().splitlines()) == len(ROWS)


def test_rows_with_only_a_prompt_are_scored_by_a_program(kbit, runs, tmp_path):
    rows = [{"prompt": f"{i}:", "wanted": "red" if i % 4 else "$(blue)"} for i in range(8)]
    words = ["eval", runs[0], "--data", write_rows(tmp_path / "prompts.jsonl", rows), *BRIEFLY]
    metric = exec_reward(tmp_path, "row['completion'] == row['wanted']")
    result = kbit(*words, "--metric", metric, "max_length:4", "--json")
    report = json.loads(result.stdout)
    assert (report["exec"], report["max_length"], report["base"]["exec"]) == (0.75, 1, 0)
    assert report["loss"] is None
    assert "it has begun" in result.stderr
    assert "loss" not in kbit(*words, "--metric", "max_length:4").stdout
    assert "needs the column answer or solution" in kbit.error(*words, "--metric", "f1")


def test_a_chat_is_scored_on_its_last_answer(kbit, tiny, tmp_path):
    turns = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    messages = [{"role": role, "content": content} for role, content in turns]
    data, file = write_rows(tmp_path / "chat.jsonl", [{"messages": messages}]), tmp_path / "out"
    words = ["eval", tiny, "--data", data, *BRIEFLY, "--save-answers", file, "--overwrite"]
    kbit(*words, "--metric", "f1")
    line = json.loads(file.read_text())
    assert (line["prompt"], line["reference"]) == (messages[:3], "d")
    kbit(*words)
    assert [json.loads(line)["reference"] for line in file.read_text().splitlines()] == ["b", "d"]


def test_a_config_file_cannot_run_a_command(kbit, tiny, data, tmp_path):
    config, mark = tmp_path / "run.yaml", tmp_path / "mark"
    for command, key in [("eval", "metric"), ("train", "reward_funcs")]:
        config.write_text(f"{key}: [f1, 'exec:touch {mark}']")
        assert "command line" in kbit.usage_error(command, tiny, "--data", data, "--config", config)
    config.write_text(f"metric: 'exec:touch {mark}'")
    kbit("eval", tiny, "--data", data, "--config", config, "--metric", "f1", *BRIEFLY)
    assert not mark.exists()


def test_what_cannot_be_compared_is_refused(kbit, tiny, runs, data, tmp_path):
    good, _, idle = runs
    other = tmp_path / "other"
    kbit("train", tiny, "--data", data, "--eval-fraction", 0.3, "--max-steps", 1, "-o", other)
    assert "different rows" in kbit.error("eval", good, other, "--data", data, "--held-out")
    assert "all 2 models" in kbit.error("eval", tiny, tiny, "--data", data, "--adapter", idle)
    assert "only once" in kbit.error("eval", good, idle, "--data", "-", piped=data.read_text())
    assert "--against" in kbit.usage_error("eval", good, idle, "--text", data)
    for option in (["--metric", "f1"], ["--early-stopping-patience", 1]):
        assert "--eval-fraction" in kbit.error("train", tiny, "--data", data, "--dry-run", *option)


def test_a_failing_metric_keeps_the_adapter(kbit, tiny, data, tmp_path):
    words = ["train", tiny, "--data", data, "--eval-data", data, "--max-steps", 1, *BRIEFLY]
    message = kbit.error(*words, "-o", tmp_path / "out", "--metric", "exec:false")
    assert "'exec:false' failed: it exited with status 1" in message
    assert (tmp_path / "out" / ADAPTER).exists()


def test_early_stopping_ends_with_the_best_adapter(kbit, tiny, data, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": "0:", "completion": "rear end"}])
    out = tmp_path / "out"
    words = ["train", tiny, "--data", data, "--eval-data", other, *OVERFIT, "-o", out]
    words += ["--max-steps", 100, "--eval-steps", 2, "--logging-steps", 50, "--sample-answers", 0]
    words += ["--early-stopping-patience", 2, "--resume-from-checkpoint"]
    result = kbit.json(*words)
    history = read_json(out / "trainer_state.json")["log_history"]
    best = min((e for e in history if "eval_loss" in e), key=lambda entry: entry["eval_loss"])
    assert (result["adapter_step"], result["steps"]) == (best["step"], best["step"] + 4)
    assert result["stopped_early"]
    assert result["loss"] > 0
    written = (out / ADAPTER).read_bytes()
    assert written == (out / f"checkpoint-{best['step']}" / ADAPTER).read_bytes()

    assert kbit.json(*words)["steps"] == result["steps"]
    assert (out / ADAPTER).read_bytes() == written
    assert read_json(out / "trainer_state.json")["log_history"] == history
