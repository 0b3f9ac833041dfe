"""`kbit run --data`."""

import json
import signal
import time

import jsonschema
import pytest

from support.checkpoints import write_rows
from support.program import PATIENCE_SECONDS, interrupt

ROWS = [{"id": i, "question": f"What is {i}?" + " So?" * (i % 3)} for i in range(12)]
SAMPLED = ("--temperature", 30, "--seed", 3)


def rows_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def words(tiny, tmp_path, out):
    def make(*options, rows=ROWS, model=tiny, tokens=5):
        data = write_rows(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        common = ["--max-tokens", tokens, "--threads", 1]
        return ["run", model, "--data", data, "-o", out, *common, *options]

    return make


def test_each_row_gets_the_answer_of_kbit_run(kbit, tiny, words, out):
    assert kbit.json(*words("--system", "Be brief."))["rows"] == len(ROWS)
    written = rows_in(out)
    assert [list(row) for row in written] == [[*ROWS[0], "generated_text", "finish_reason"]] * 12
    assert [row["id"] for row in written] == list(range(12))
    alone = kbit.json("run", tiny, ROWS[7]["question"], "--system", "Be brief.", "--max-tokens", 5)
    assert (written[7]["generated_text"], written[7]["finish_reason"]) == (alone["text"], "length")


@pytest.mark.parametrize("style", [(), ("--raw",), ("--system", "Hm")])
def test_all_forms_of_a_prompt_are_alike(kbit, words, out, style):
    def answer(row, *options):
        piped = json.dumps(row) + "\n"
        command = words("--overwrite", "--temperature", 1, "--seed", 1, *style, *options, rows="-")
        kbit(*command, piped=piped)
        return rows_in(out)[0]["generated_text"]

    expected = answer({"prompt": "Why 7?"})
    assert answer({"text": "Why 7?"}) == answer({"question": "Why 7?", "answer": "So"}) == expected
    assert answer({"n": 7}, "--prompt-template", "Why {{ n }}?") == expected


def test_a_row_may_end_in_a_prefill(kbit, tiny, words, out, tmp_path):
    template = tmp_path / "plain.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}|{% endfor %}")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "I like"}]
    rows = [{"messages": chat, "continue_final_message": flag} for flag in (True, False, None)]
    rows += [{"prompt": chat, "completion": "tea", "continue_final_message": True}]
    kbit(*words("--chat-template", template, rows=rows, tokens=12))
    template.write_text("{{ messages[0].content }}")
    continued, fresh = (
        kbit.json("run", tiny, text, "--chat-template", template, "--max-tokens", 12)["text"]
        for text in ("Hi|I like", "Hi|")
    )
    assert continued != fresh
    assert [row["generated_text"] for row in rows_in(out)] == [continued, fresh, fresh, continued]


def test_the_file_does_not_depend_on_batching(kbit, words, out):
    rows, stops = [{"prompt": "Hi"}] * 24, ("--stop", *"abcdefghijklmnopqrstuvwxyz")
    kbit(*words(*SAMPLED, *stops, rows=rows))
    whole = out.read_bytes()
    assert {row["finish_reason"] for row in rows_in(out)} == {"stop", "length"}
    assert len({row["generated_text"] for row in rows_in(out)}) > 10
    kbit(*words(*SAMPLED, *stops, "--overwrite", "--max-num-seqs", 2, rows=rows))
    assert out.read_bytes() == whole


def test_answers_follow_a_schema(kbit, words, out):
    schema = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
    kbit(*words(*SAMPLED, "--response-format", json.dumps(schema), rows=ROWS[:3], tokens=60))
    for row in rows_in(out):
        jsonschema.validate(json.loads(row["generated_text"]), schema)


def test_bad_rows_keep_their_place(kbit, words, out, tmp_path):
    data = tmp_path / "mixed.jsonl"
    good, long = '{"prompt": "Hi", "n": 1.10}', json.dumps({"prompt": "long " * 30})
    data.write_text("\n".join([good, '{"prompt": ', '{"id": 3}', long, good]) + "\n")
    command = words("--max-model-len", 64, rows=data)
    assert "3 rows failed" in kbit(*command).stderr
    written = rows_in(out)
    assert [row["finish_reason"] for row in written] == ["length", *["error"] * 3, "length"]
    assert (written[2]["id"], written[2]["generated_text"]) == (3, None)
    assert written[1]["generation_error"].startswith("line 2 of mixed.jsonl")
    assert "context" in written[3]["generation_error"]
    assert b'"n":1.10,' in out.read_bytes()
    assert kbit.json(*command)["failed_rows"] == 3
    assert "2 of 5 rows" in kbit.error(*command, "--max-bad-fraction", 0)


def test_a_clash_is_an_error_until_the_column_is_renamed(kbit, words, out):
    rows = [*ROWS, {"question": "Hi", "finish_reason": "old"}]
    assert "line 13" in kbit.error(*words(rows=rows))
    assert not out.exists()
    kbit(*words("--rename-columns", '{"finish_reason": "before"}', rows=rows))
    assert rows_in(out)[-1].items() >= {"before": "old", "finish_reason": "length"}.items()


def test_a_cut_file_is_completed_even_without_a_seed(kbit, words, out):
    command = words("--temperature", 30)
    kbit(*command)
    whole = out.read_bytes()
    line = whole.index(b"\n") + 1
    for size in (3, line - 1, line, len(whole) // 2, len(whole)):
        out.write_bytes(whole[:size])
        assert kbit.json(*command)["resumed_rows"] == whole[:size].count(b"\n")
        assert out.read_bytes() == whole


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_ends_with_the_same_file(kbit, words, out, number):
    command = words(*SAMPLED, "--max-num-seqs", 2, rows=ROWS * 10)
    with kbit.start(*command) as process:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            assert time.monotonic() < deadline
            time.sleep(0.001)
        interrupt(process, number)
    assert kbit.json(*command)["resumed_rows"] > 0
    resumed = out.read_bytes()
    kbit(*command, "--overwrite")
    assert out.read_bytes() == resumed


def test_another_run_or_another_file_is_left_alone(kbit, words, out, adapter):
    out.write_text("precious")
    assert "--overwrite" in kbit.error(*words())
    assert out.read_text() == "precious"
    kbit(*words("--overwrite"))
    part = out.read_bytes()[:200]
    out.write_bytes(part)
    for options, named in [
        (("--temperature", 1), "temperature"),
        (("--system", "Hm"), "prompts"),
        (("--quant", "none"), "quantization"),
        (("--adapter", adapter), "adapter"),
    ]:
        assert named in kbit.error(*words(*options))
    assert "rows" in kbit.error(*words(rows=[*ROWS[:-1], {"question": "Other"}]))
    assert "is an input" in kbit.error(*words("--overwrite", rows=out))
    assert out.read_bytes() == part
    for other in ("precious", '{"id":"precious"}\n'):
        out.write_text(other)
        assert "line 1" in kbit.error(*words())
        assert out.read_text() == other


def test_usage(kbit, tiny, words, data, out):
    assert "-o" in kbit.usage_error("run", tiny, "--data", data)
    assert "--data" in kbit.usage_error("run", tiny, "Hi", "-o", out)
    assert "prompt" in kbit.usage_error("run", tiny, "Hi", *words()[2:])


def test_a_classifier_adds_labels(kbit, train, words, out):
    rows = [{"text": "yes" if i % 2 else "no " * i + "!", "label": "ab"[i % 2]} for i in range(6)]
    classifier = train("classifier", "--method", "classify", "--max-steps", 1, rows=rows)
    assert "column label" in kbit.error(*words(model=classifier, rows=rows))
    rows.append({"text": "long " * 30})
    options = ("--rename-columns", '{"label": "gold"}', "--max-model-len", 64)
    kbit(*words(*options, model=classifier, rows=rows))
    written, alone = rows_in(out), kbit.json("run", classifier, rows[2]["text"])
    del alone["model"]
    assert written[2] == {"text": rows[2]["text"], "gold": "a", **alone}
    assert written[-1]["label"] is None
    message = kbit.error(*words("--overwrite", model=classifier, rows=[{"a": "x", "b": "y"}]))
    assert "text or messages" in message
    assert not any(part in message for part in ("and label", "--completion-field", "fix them"))


def test_renames_ignore_case_and_reach_the_output(kbit, words, out):
    rows = [{"ID": 1, "question": "Hi", "Finish_Reason": "old"}]
    assert "column Finish_Reason" in kbit.error(*words(rows=rows))
    renames = json.dumps({"id": "key", "Finish_Reason": "before", "qestion": "prompt"})
    assert "'qestion', which no row" in kbit(*words("--rename-columns", renames, rows=rows)).stderr
    assert list(rows_in(out)[0])[:3] == ["key", "question", "before"]


def test_cut_answers_are_counted_also_after_resuming(kbit, words):
    for _ in range(2):
        assert "2 of 2 answers reached" in kbit(*words("--ignore-eos", rows=ROWS[:2])).stderr


def test_a_schema_may_be_a_file(kbit, words, out, tmp_path):
    schema = tmp_path / "schema.json"
    command = words("--response-format", schema, rows=ROWS[:1], tokens=60)
    assert "schema.json" in kbit.error(*command)
    schema.write_text('{"enum": [7]}')
    kbit(*command)
    assert json.loads(rows_in(out)[0]["generated_text"]) == 7
    schema.write_text('{"enum": [8]}')
    assert "response_format" in kbit.error(*command)


def test_names_of_other_formats_are_refused(kbit, tiny, data, tmp_path):
    for name in ("a.csv", "a.JSON", "a.jsonl.gz"):
        assert "ends in .jsonl" in kbit.error("run", tiny, "--data", data, "-o", tmp_path / name)
        assert not (tmp_path / name).exists()


def test_prompt_options_of_the_adapter_s_run_are_named(kbit, train, words, tmp_path):
    rows = [{"question": f"What is {i}?", "answer": str(i)} for i in range(8)]
    options = ("--system", "Hm", "--max-steps", 1, "--eval-fraction", 0.25)
    tuned = train("tuned", *options, rows=rows)
    assert "trained with --system" in kbit(*words(model=tuned)).stderr
    assert "trained with" not in kbit(*words("--overwrite", "--system", "Hm", model=tuned)).stderr
    held_out = ("eval", tuned, "--data", tmp_path / "tuned.jsonl", "--held-out")
    assert "another value of --system" in kbit.error(*held_out, "--system", "Other")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(kbit, words, out, figure):
    def peak(count):
        rows = [{"id": i, "prompt": f"{i}?"} for i in range(count)]
        used = kbit.peak_memory(*words("--overwrite", "--raw", rows=rows, tokens=2))
        assert [row["id"] for row in rows_in(out)] == list(range(count))
        return used

    few, many = peak(10_000), peak(100_000)
    figure(f"batch inference: {few / 1e6:.1f} MB for 10,000 rows, {many / 1e6:.1f} MB for 100,000")
    # Keeping even a dozen bytes for each row would exceed this.
    assert many < few + 1_000_000
