"""A run on a terminal, the commands that it suggests, and `kbit plot`."""

import json
import os
import re
import shlex
import termios
import unicodedata
import xml.etree.ElementTree as ET
from contextlib import suppress

import pytest

from support.checkpoints import read_json, write_rows
from support.training import ROWS

COLOUR = re.compile(r"\x1b\[\d+(;\d+)?m")
REDRAW = "\r\x1b[K"
HOSTILE = [{"prompt": "\x1b[2J\x9b\x07日本語 " * 12 + "\r:", "completion": "\x1b]0;x\x07 a\nb"}]
EVALUATED = ["--max-steps", 4, "--eval-steps", 2, "--learning-rate", 1e-3]


def shown(kbit, columns, *arguments, **variables):
    """All that a command writes to a terminal."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (24, columns))
    program = kbit.with_variables(**{"TERM": "xterm", "NO_COLOR": ""} | variables)
    output = b""
    with program.start(*arguments, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                output += chunk
        assert process.wait() == 0, output
    os.close(ours)
    return output.decode().replace("\r\n", "\n")


def width(line):
    return sum(2 if unicodedata.east_asian_width(c) == "W" else 1 for c in line)


def suggestions(output):
    return [shlex.split(line) for line in re.findall(r"^  \w+ it +kbit (.*)", output, re.M)]


def labels(plot):
    return [text.text for text in ET.parse(plot).findall(".//{*}text")]


@pytest.mark.parametrize("columns", [40, 80])
def test_the_terminal_is_never_overrun_or_controlled(kbit, command, tmp_path, columns):
    held_out = write_rows(tmp_path / "held.jsonl", HOSTILE)
    output = shown(kbit, columns, *command("out", *EVALUATED, "--eval-data", held_out))
    assert COLOUR.search(output)
    text = COLOUR.sub("", output).replace(REDRAW, "\n")
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", text)
    assert r"\x1b]0;x\x07 a" in text
    # What is indented is laid out. Titles, paths and commands are left to the terminal to wrap.
    laid_out = re.findall("^  .*", text.partition("wrote the adapter")[0], re.M)
    assert max(map(width, laid_out)) <= columns
    assert re.search("━+  4/4", text)
    assert "learning rate 1.00e-03" not in text


def test_the_closing_table_marks_the_best_step(kbit, command, data, tmp_path):
    output = shown(kbit, 80, *command("out", *EVALUATED, "--eval-data", data), NO_COLOR=1)
    assert "\x1b" not in output.replace(REDRAW, "")
    log = read_json(tmp_path / "out/trainer_state.json")["log_history"]
    first, *_, last = (entry["eval_loss"] for entry in log if "eval_loss" in entry)
    assert re.search(rf"start +step 4\n  held-out loss +{first:.4f} +{last:.4f}\n", output)
    assert "★ best, saved\n" in output
    assert re.search(r"4/4  loss [\d.]+  [▁-█]{4} ", output)


def test_a_chat_is_shown_without_its_markup(kbit, command, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    turns = {"system": "Be brief.", "user": "Why?", "assistant": "So."}
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns.items()]}]
    words = command("out", "--chat-template", template, "--learning-rate", 0, rows=rows)
    output = shown(kbit, 80, *words, "--eval-data", tmp_path / "out.jsonl", NO_COLOR=1)
    assert "prompt 1 │ Why?\n  expected 1 │ So.\n" in output
    assert "answer 1 │ (as before)" in output


def test_a_pipe_or_a_dumb_terminal_gets_plain_lines(kbit, command):
    words = command("out", "--max-steps", 2, "--overwrite")
    for output in (kbit(*words).stderr, shown(kbit, 80, *words, TERM="dumb")):
        assert output.isascii()
        assert not re.search("[\r\x1b]", output)
        assert re.search(r"^step 2/2  loss [\d.]+  token accuracy .* left$", output, re.M)
        assert not re.search("[0-9a-f]{16}", output)


@pytest.mark.parametrize("held_out", ["--eval-fraction=0.25", "--eval-data=it's held.jsonl"])
def test_the_next_commands_work_as_printed(kbit, tiny, data, tmp_path, monkeypatch, held_out):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "it's held.jsonl", ROWS[:2])
    (tmp_path / "-my $run-merged").write_text("mine")
    output = kbit("train", tiny, "--data", data, held_out, "--output-dir=-my $run/").stdout
    commands = suggestions(output)
    assert [words[0] for words in commands] == ["run", "eval", "merge"]
    kbit(*commands[0], "--max-tokens", 1, piped="Hi")
    for words in commands[1:]:
        kbit(*words)


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ("sft --metric f1 --max-tokens 4", {"completion": "yes"}),
        ("dpo", {"chosen": "yes", "rejected": "no"}),
        ("kto", {"chosen": "yes", "rejected": "no"}),
        ("reward", {"chosen": "yes", "rejected": "no"}),
        ("classify", {"label": 0}),
        ("grpo --reward-funcs regex:[a-m] --max-completion-length 4", {}),
        ("distill --teacher-model-name-or-path TINY --max-completion-length 4", {}),
    ],
)
def test_every_method_suggests_commands_that_work(kbit, tiny, command, tmp_path, options, columns):
    rows = [{"prompt": f"{i}:"} | columns for i in range(2)]
    if "label" in columns:
        rows = [{"text": f"{i}:", "label": i} for i in range(2)]
    options = [tiny if word == "TINY" else word for word in options.split()]
    words = command("out", "--method", *options, "--max-steps", 1, rows=rows)
    run, score, merge = suggestions(kbit(*words, "--eval-data", tmp_path / "out.jsonl").stdout)
    kbit(*run, *([] if run[-1] == "TEXT" else ["--max-tokens", 1]), piped="Hi")
    kbit(*score)
    kbit(*merge)


def test_rows_from_a_pipe_are_not_suggested_again(kbit, tiny, data, tmp_path):
    words = ["train", tiny, "--data", "-", "--eval-fraction", 0.25, "-o", tmp_path]
    output = kbit(*words, piped=data.read_text()).stdout
    assert [words[0] for words in suggestions(output)] == ["run", "merge"]


def test_json_has_the_last_metrics(kbit, command, data, tmp_path):
    result = kbit.json(*command("out", *EVALUATED, "--eval-data", data))
    *_, training, held_out = read_json(tmp_path / "out/trainer_state.json")["log_history"]
    assert result["metrics"] | {"step": 4, "epoch": 4} == training | held_out
    assert {"loss", "token accuracy", "learning rate", "gradient norm"} <= set(
        labels(tmp_path / "out/loss.svg")
    )


def test_a_method_leads_with_its_own_metrics(kbit, command, tmp_path):
    pairs = [{"prompt": f"{i}:", "chosen": "yes", "rejected": "no"} for i in range(3)]
    log = kbit(*command("out", "--method", "dpo", rows=pairs)).stderr
    (entry,) = read_json(tmp_path / "out/trainer_state.json")["log_history"]
    assert re.search("^data: +3 pairs", log, re.M)
    assert f"learning rate {entry['learning_rate']:g}, linear" in log
    assert "step 1/1  reward accuracy 0.0%  loss 0.6931  margin 0.0000  " in log
    assert labels(tmp_path / "out/loss.svg")[1] == "reward accuracy"
    assert "tags: [lora, dpo, kbit]" in (tmp_path / "out/README.md").read_text()


def test_plot_compares_runs(kbit, train, data, tmp_path):
    runs = [train("a <&>", *EVALUATED, "--eval-data", data), train("b", "--max-steps", 3)]
    plot = tmp_path / "runs.svg"
    first, second = kbit.json("plot", *runs, "-o", plot)["runs"]
    state = read_json(runs[0] / "trainer_state.json")
    assert (first["best_metric"], first["best_step"]) == (state["best_metric"], 4)
    assert (second["steps"], second["best_metric"]) == (3, None)
    assert {"a <&>", "b"} <= set(labels(plot))
    lines = ET.parse(plot).findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [4, 3, 3]

    assert "--overwrite" in kbit.error("plot", *runs, "-o", plot)
    table = kbit("plot", *runs, "-o", plot, "--overwrite").stdout
    assert re.search(rf"a <&> +4 .* {state['best_metric']:.4f} +4\n", table)


def test_plot_reads_the_checkpoints_of_trainer(kbit, tmp_path):
    log = [
        {"step": 5, "epoch": 0.5, "loss": 0.7, "learning_rate": 1e-6, "rewards/accuracies": 0.5},
        {"step": 5, "eval_loss": 0.6, "eval_rewards/accuracies": 0.75, "eval_runtime": 2},
        {"step": 5, "train_loss": 0.7},
    ]
    (tmp_path / "checkpoint-5").mkdir()
    (tmp_path / "checkpoint-5/trainer_state.json").write_text(json.dumps({"log_history": log}))
    assert "eval_rewards/accuracies" in kbit("plot", tmp_path, "-o", tmp_path / "p.svg").stdout
    assert "reward accuracy" in labels(tmp_path / "p.svg")


@pytest.mark.parametrize(
    ("state", "output", "expected"),
    [
        (None, "p.svg", "has no trainer_state.json"),
        ({"log_history": []}, "p.svg", "has logged no step"),
        ({"log_history": [{"step": 1, "loss": "low"}]}, "p.svg", "is not a training log"),
        ({"log_history": [{"step": 1, "loss": 1}]}, "p.png", "end the name in .svg"),
    ],
)
def test_plot_refuses(kbit, tmp_path, state, output, expected):
    if state:
        (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    assert expected in kbit.error("plot", tmp_path, "-o", tmp_path / output)
    assert not (tmp_path / output).exists()
