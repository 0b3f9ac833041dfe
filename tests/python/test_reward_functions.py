"""Python functions as metrics and rewards, and callbacks that end a run."""

import asyncio
import functools
import re
import sqlite3
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kbit

CHATS = [{"prompt": [{"role": "user", "content": f"{i}?"}], "level": i} for i in range(4)]


def score(model, *metrics, rows=CHATS, **options):
    return model.evaluate(rows, metric=metrics, max_tokens=2, **options)


def test_a_function_gets_trls_arguments(model, tmp_path):
    seen = {}

    def record(**arguments):
        seen.update(arguments)
        arguments["log_extra"]("twice", [2 * level for level in arguments["level"]])
        arguments["log_metric"]("calls", 1)
        return [1, None, np.float32(0.5), False]

    result = score(model, record, save_answers=tmp_path / "answers.jsonl")
    assert seen["prompts"] == [row["prompt"] for row in CHATS]
    assert seen["completions"] == [[{"role": "assistant", "content": a}] for a in result.answers]
    assert [model.decode(ids) for ids in seen["completion_ids"]] == result.answers
    assert (seen["level"], seen["trainer_state"].global_step) == ([0, 1, 2, 3], 0)
    assert (result.metrics["record"].value, result.metrics["record"].rows) == (0.5, 3)
    assert '"extras":{"twice":"6"}' in (tmp_path / "answers.jsonl").read_text()


def test_any_callable_is_named_and_gets_what_it_takes(model, rows):
    async def later(completions, scale):
        await asyncio.sleep(0)
        return np.full(len(completions), scale)

    class Judge:
        async def __call__(self, answer):
            return [text.startswith("so it") for text in answer]

    database = sqlite3.connect(":memory:")
    metrics = [functools.partial(later, scale=2), "f1", Judge()]
    metrics += [lambda prompts: (database.execute("SELECT 3").fetchone()[0] for _ in prompts)]
    metrics += [lambda completions: map(len, completions)]

    async def in_a_notebook():
        return score(model, *metrics, rows=rows)

    values = {name: figure.value for name, figure in asyncio.run(in_a_notebook()).metrics.items()}
    del values["loss"], values["mean_token_accuracy"]
    assert values == {"later": 2, "f1": 0, "Judge": 1, "<lambda>": 3, "<lambda>_2": 2}


async def exits_later(**kwargs):
    sys.exit(3)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda **kwargs: [1], "1 reward for 4 completions"),
        (lambda **kwargs: [0, 0, float("nan"), 0], "nan for completion 3"),
        (lambda **kwargs: None, "it returned None"),
        (lambda **kwargs: "1234", "it returned '1234'"),
        (lambda **kwargs: sys.exit(3), "SystemExit: 3"),
        (lambda **kwargs: exits_later(), "SystemExit: 3"),
        (lambda **kwargs: time.sleep(600), "more than 0.1 seconds"),
        (lambda **kwargs: asyncio.sleep(600), "more than 0.1 seconds"),
        (lambda **kwargs: re.match("(a+)+b", "a" * 99), "more than 0.1 seconds"),
        (lambda solution: [], "needs the column solution"),
    ],
)
def test_a_failure_names_the_function(model, function, cause):
    with pytest.raises(kbit.Error, match=f"'<lambda>' .*{cause}"):
        score(model, function, reward_timeout=0.1 if "seconds" in cause else None)


def test_the_time_limit_holds_on_other_threads(model):
    with ThreadPoolExecutor() as pool, pytest.raises(kbit.Error, match="more than"):
        pool.submit(score, model, lambda: time.sleep(5), reward_timeout=0.1).result()


def test_an_exception_keeps_its_traceback(model):
    def divide(level, **kwargs):
        return [1 / value for value in level]

    with pytest.raises(kbit.Error, match="'divide' failed: it raised ZeroDivisionError") as caught:
        score(model, divide)
    assert "1 / value" in "".join(traceback.format_exception(caught.value.__cause__))
    assert score(model, "max_length:1").metrics["max_length"].value == 0


def test_a_callback_ends_a_run_with_a_finished_adapter(command, tiny, model, rows_file, tmp_path):
    def stop(entry):
        if entry["step"] == 2:
            raise kbit.StopTraining

    def length(completions):
        return [len(text) for text in completions]

    options = {"eval_data": rows_file, "lr_scheduler_type": "constant", "learning_rate": 1e-2}
    metric = {"metric": length, "max_tokens": 2}
    early, short = tmp_path / "early", tmp_path / "short"
    run = kbit.train(model, rows_file, early, max_steps=9, eval_steps=5, callback=stop, **options)
    whole = kbit.train(model, rows_file, short, max_steps=2, **options, **metric)
    assert (run.steps, run.stopped_early, whole.stopped_early) == (2, True, False)
    assert (run.loss, run.eval_loss) == (whole.loss, whole.eval_loss)
    assert whole.base_task_metrics["length"].value == 2
    assert whole.task_metrics["length"].difference.rows == 12

    results = kbit.evaluate([early, short], rows_file, compute_dtype="float32")
    assert results[1].metrics["loss"].difference.verdict == "same"
    printed = command.json("eval", early, "--data", rows_file, "--compute-dtype", "float32")
    assert (results[0].loss, results[0].base.loss) == (printed["loss"], printed["base"]["loss"])
    assert kbit.evaluate(tiny, rows_file).base is None


def test_a_reward_that_raises_leaves_a_checkpoint(model, tmp_path):
    states = []

    async def spread(completion_ids, trainer_state, log_metric, **kwargs):
        states.append((trainer_state.global_step, trainer_state.max_steps))
        log_metric("calls", len(states))
        if len(states) == 2:
            raise ConnectionError("the judge is away")
        return [ids[0] % 5 for ids in completion_ids]

    options = {"method": "grpo", "max_steps": 2, "max_completion_length": 3}
    options |= {"reward_funcs": ["regex:.", spread], "reward_weights": [0.5, -1]}
    with pytest.raises(kbit.Error, match="'spread' failed: it raised ConnectionError"):
        kbit.train(model, CHATS, tmp_path, **options)
    assert (tmp_path / "checkpoint-1").is_dir()
    last = kbit.train(model, CHATS, tmp_path, resume_from_checkpoint=True, **options).history[-1]
    assert (states, last["calls"]) == ([(0, 2), (1, 2), (1, 2)], 3)
    weighted = 0.5 * last["rewards/regex/mean"] - last["rewards/spread/mean"]
    assert last["reward"] == pytest.approx(weighted)


@pytest.mark.parametrize(
    "make_row",
    [
        lambda i: {"prompt": f"{i}?", "answer": i},
        lambda i: {"prompt": f"{i}?", "solution": str(i)},
        lambda i: {"question": f"{i}?", "answer": str(i)},
        lambda i: {"prompt": [{"role": "user", "content": f"{i}?"}], "answer": str(i)},
    ],
)
def test_evaluation_prompts_a_grpo_adapter_as_its_run_did(model, tmp_path, make_row):
    seen = []

    def record(prompts, completion_ids, **columns):
        seen.append((prompts, completion_ids, columns.get("answer"), columns.get("solution")))
        return [ids[0] for ids in completion_ids]

    rows = [make_row(i) for i in range(12)]
    options = {"method": "grpo", "max_steps": 1, "max_completion_length": 3, "eval_fraction": 0.3}
    run = kbit.train(model, rows, tmp_path, reward_funcs="last_number", metric=record, **options)
    later = kbit.evaluate(tmp_path, rows, held_out=True, metric=record, max_tokens=3)
    assert seen[:2] == seen[2:]
    assert later.metrics["record"] == run.task_metrics["record"]
