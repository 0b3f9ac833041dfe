"""What a run shows of itself: accuracy, answers, the best checkpoint, events and the card."""

import re
import shlex

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.checkpoints import read_json, write_rows

ADAPTER = "adapter_model.safetensors"
CALL = '{"name":"f","arguments":{"a":1,"b":2}}'
ROWS = [{"prompt": f"{i}:", "completion": word} for i, word in enumerate(["red", "```", CALL])]
# The tiny model's head has a row of zeros for the end token.
OVERFIT = "--lora-modules-to-save lm_head --learning-rate 5e-3 --threads 1".split()


def history(folder, key):
    return [
        entry for entry in read_json(folder / "trainer_state.json")["log_history"] if key in entry
    ]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "it's rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def learned(kbit, tiny, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    config = data.with_name("run.yaml")
    config.write_text("max_steps: 150\nreport_to: [tensorboard]\nshuffle: false\neval_steps: 50\n")
    result = kbit(
        "train",
        tiny,
        "--config",
        config,
        "--data",
        data,
        "--eval-data",
        data,
        "-o",
        folder,
        *OVERFIT,
    )
    config.unlink()
    folder.with_suffix(".log").write_text(result.stderr)
    return folder


def test_the_log_shows_answers_and_names_the_accuracy(learned):
    log = learned.with_suffix(".log").read_text()
    answers = re.findall('  answer .: "(.*)"', log)
    assert answers[-2:] == ["red", "```"] != answers[:2]
    assert log.count("token accuracy") == log.count("accuracy") > 4


def test_accuracy_goes_from_wrong_to_right(learned):
    first, *_, last = history(learned, "eval_loss")
    assert first["eval_mean_token_accuracy"] < 0.1
    assert last["eval_mean_token_accuracy"] == history(learned, "loss")[-1]["mean_token_accuracy"]
    assert last["eval_mean_token_accuracy"] == 1


def test_eval_gives_the_loss_that_training_reported(kbit, train, data):
    exact = ["--compute-dtype", "float32"]
    steps = ["--max-steps", 4, "--eval-steps", 1, "--learning-rate", 1e-3]
    folder = train("out", "--eval-data", data, *steps, *exact)
    first, *_, previous, last = (entry["eval_loss"] for entry in history(folder, "eval_loss"))
    report = kbit.json("eval", folder, "--data", data, "--held-out", *exact)
    assert report["loss"] == pytest.approx(last, rel=1e-5)
    assert report["loss"] != pytest.approx(previous, rel=1e-4)
    assert report["base"]["loss"] == pytest.approx(first, rel=1e-5)


def test_eval_sets_base_and_adapter_side_by_side(kbit, learned, data, tmp_path):
    words = ["eval", learned, "--generate", "--data"]
    report = kbit.json(*words, data, "--held-out")
    assert (report["exact_match"], report["tool_call_match"]) == (1, 1)
    assert (report["base"]["exact_match"], report["base"]["tool_call_rate"]) == (0, 0)
    assert [answer["answer"] for answer in report["answers"]] == [r["completion"] for r in ROWS]

    others = [
        {"prompt": "2:", "completion": '<call>{"arguments": {"b": 2, "a": 1}, "name": "f"}</call>'},
        {"prompt": "2:", "completion": CALL.replace("2", "3")},
        {"prompt": "0:", "completion": CALL},
        {"prompt": "2:", "completion": "No call is needed for this one."},
        {"prompt": "0:", "completion": " red"},
    ]
    table = kbit(*words, write_rows(tmp_path / "others.jsonl", others)).stdout
    for name, count in [("match", "1 of 5"), ("made", "2 of 3"), ("right", "1 of 3")]:
        assert re.search(f"{name} +0 of . +{count}\n", table)
    assert re.search("needless calls +0 of 2 +1 of 2", table)
    assert "needs prompts" in kbit.error(*words, write_rows(tmp_path / "t.jsonl", [{"text": "ab"}]))


def test_tensorboard_reads_the_events(learned):
    events = EventAccumulator(str(learned / "runs")).Reload()
    for tag in ["train/loss", "train/learning_rate", "eval/loss", "eval/mean_token_accuracy"]:
        key = tag.removeprefix("train/").replace("/", "_")
        expected = {entry["step"]: entry[key] for entry in history(learned, key)}
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected)


def test_the_cards_command_repeats_the_run(kbit, tiny, data, learned, tmp_path):
    card = (learned / "README.md").read_text()
    command = re.search("```sh\n(.*?)\n```", card, re.S)[1].replace("\\\n", "")
    paths = {"MODEL": tiny, "DATA": data, "EVAL_DATA": data, "OUTPUT_DIR": tmp_path}
    kbit(*(paths.get(word, word) for word in shlex.split(command)[1:]))
    assert (tmp_path / ADAPTER).read_bytes() == (learned / ADAPTER).read_bytes()


def test_the_best_checkpoint_is_kept_and_can_be_the_result(kbit, tiny, data, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": "0:", "completion": "rear end"}])
    words = ["train", tiny, "--data", data, "--eval-data", other, *OVERFIT, "--max-steps", 40]
    words += ["--save-total-limit", 1]
    last, best = tmp_path / "last", tmp_path / "best"
    log = kbit(*words, "-o", last).stderr
    lowest = min(history(last, "eval_loss"), key=lambda entry: entry["eval_loss"])
    name = f"checkpoint-{lowest['step']}"
    assert read_json(last / "trainer_state.json")["best_model_checkpoint"] == name
    assert {path.name for path in last.glob("checkpoint-*")} == {name, "checkpoint-40"}
    assert f"{name} had a lower held-out loss" in log

    result = kbit.json(*words, "-o", best, "--load-best-model-at-end")
    assert (result["adapter_step"], result["eval_loss"]) == (lowest["step"], lowest["eval_loss"])
    assert (best / ADAPTER).read_bytes() == (last / name / ADAPTER).read_bytes()


def test_checkpoints_that_nobody_asked_for_do_not_pile_up(kbit, tiny, data, tmp_path):
    words = [
        "train",
        tiny,
        "--data",
        data,
        "--eval-data",
        data,
        "--max-steps",
        5,
        "--eval-steps",
        1,
    ]
    for options, kept in [([], 2), (["--save-total-limit", 0], 5), (["--save-steps", 1], 5)]:
        kbit(*words, "-o", tmp_path / "out", "--overwrite", "--learning-rate", 1e-3, *options)
        assert len(list(tmp_path.glob("out/checkpoint-*"))) == kept
