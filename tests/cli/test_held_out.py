"""Rows are held out without leaks, stay out of the adapter's folder, and can be found again."""

import json
import shutil

import pytest

from support.checkpoints import TEMPLATE, edit_json, write_rows

EXACT = ["--compute-dtype", "float32"]
COLUMNS = ["--prompt-field", "asked", "--completion-field", "said"]
#: Three answers to each prompt.
ROWS = [{"asked": f"secret {i // 3}?", "said": f"private {i} " * 3} for i in range(90)]


def saved_rows(path):
    chats = map(json.loads, path.read_text().splitlines())
    return [
        {"asked": c["prompt"][0]["content"], "said": c["completion"][0]["content"]} for c in chats
    ]


@pytest.fixture(scope="module")
def run(kbit, tiny, tmp_path_factory):
    """A folder with the data, the adapter and the held-out rows of a run; and its result."""
    root = tmp_path_factory.mktemp("confidential")
    (root / "template.jinja").write_text(TEMPLATE)
    options = [*COLUMNS, *EXACT, "--eval-fraction", 0.2, "--data-seed", 5, "--max-length", 48]
    options += ["--max-steps", 2, "--save-steps", 1, "--report-to", "tensorboard"]
    options += ["--chat-template", root / "template.jinja", "--logging-dir", root / "logs"]
    options += ["--data", write_rows(root / "rows.jsonl", ROWS), "-o", root / "adapter"]
    return root, kbit.json("train", tiny, *options, "--save-held-out", root / "held.jsonl")


@pytest.fixture
def held_out(kbit, command, tmp_path):
    def split(rows, *options):
        usual = ["--eval-fraction", 0.2, "--max-steps", 1, "--eval-strategy", "no", "--overwrite"]
        file = tmp_path / "held.jsonl"
        kbit(*command("out", *COLUMNS, *usual, "--save-held-out", file, *options, rows=rows))
        return saved_rows(file)

    return split


def test_the_split_goes_by_prompt_and_only_the_data_seed_changes_it(held_out):
    held = held_out(ROWS)
    prompts = {row["asked"] for row in held}
    assert 2 <= len(prompts) <= 12
    assert held == [row for row in ROWS if row["asked"] in prompts]
    assert held_out(ROWS, "--seed", 1) == held != held_out(ROWS, "--data-seed", 1)
    grown = held_out([{"asked": "New?", "said": "Yes"}, *reversed(ROWS)])
    assert [row for row in grown if row in ROWS] == held[::-1]


def test_the_folder_holds_no_data_and_no_path_but_the_bases(kbit, tiny, run, tmp_path):
    root, _ = run
    further = ["--data", root / "rows.jsonl", "--eval-data", root / "held.jsonl", *COLUMNS]
    further += ["--max-steps", 1, "-o"]
    kbit("train", root / "adapter", *further, tmp_path / "a")
    kbit("train", tiny, "--adapter", root / "adapter", *further, tmp_path / "b")
    files = [f for top in (root / "adapter", tmp_path) for f in top.rglob("*") if f.is_file()]
    assert len(files) > 40
    for file in files:
        content = file.read_bytes().replace(bytes(tiny), b"")
        for leak in ("secret", "private", "samples", ".jsonl", root.name, str(root.parent)):
            assert leak.encode() not in content, (file, leak)


def test_eval_finds_the_rows_with_the_options_of_the_run(kbit, run, tmp_path):
    root, result = run
    count = len(saved_rows(root / "held.jsonl"))
    more = [{"asked": f"New {i}?", "said": "Yes"} for i in range(30)]
    for adapter, data in [
        (root / "adapter", root / "rows.jsonl"),
        (root / "adapter/checkpoint-2", write_rows(tmp_path / "grown.jsonl", ROWS[::-1] + more)),
        (root / "adapter", root / "held.jsonl"),
    ]:
        report = kbit.json("eval", adapter, "--data", data, "--held-out", *EXACT)
        assert report["rows"] == count
        assert report["loss"] == pytest.approx(result["eval_loss"], rel=1e-5)
    # The saved rows need no option but the length.
    saved = ["--data", root / "held.jsonl", "--max-length", 48, *EXACT]
    assert kbit.json("eval", root / "adapter", *saved)["loss"] == report["loss"]


@pytest.mark.parametrize("options", [[], ["--eval-fraction", 0.3]], ids=["its split", "a fraction"])
def test_eval_finds_the_rows_of_a_folder(kbit, tiny, tmp_path, options):
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/train.jsonl", ROWS[:30])
    write_rows(tmp_path / "set/test.jsonl", [{"question": "Q", "answer": "A"}])
    data = ["--data", tmp_path / "set", *EXACT]
    options = [*options, *COLUMNS, "--max-steps", 1, "--sample-answers", 0]
    result = kbit.json("train", tiny, *data, *options, "-o", tmp_path / "out")
    report = kbit.json("eval", tmp_path / "out", *data, "--held-out")
    assert report["loss"] == pytest.approx(result["eval_loss"], rel=1e-5)


def test_eval_says_why_it_cannot_find_the_rows(kbit, tiny, data, run, train, tmp_path):
    root, _ = run

    def refusal(model, file=root / "rows.jsonl"):
        return kbit.error("eval", model, "--data", file, "--held-out")

    one = saved_rows(root / "held.jsonl")[0]
    changed = [row | {"said": "Other"} if row == one else row for row in ROWS]
    assert "as it was then" in refusal(root / "adapter", write_rows(tmp_path / "a.jsonl", changed))
    assert "needs an adapter" in refusal(tiny)
    assert "held out no rows" in refusal(train("all"))
    assert "--eval-data" in refusal(train("own", "--eval-data", root / "held.jsonl"), data)
    copy = shutil.copytree(root / "adapter", tmp_path / "copy")
    edit_json(copy / "kbit_data.json", held_out={"by": "prompt", "seed": -1})
    assert "not as kbit writes it" in refusal(copy)
    edit_json(copy / "kbit_data.json", rules_version=6)
    assert "update kbit" in refusal(copy)
    (copy / "kbit_data.json").unlink()
    assert "no record" in refusal(copy)


def test_saving_the_rows_replaces_nothing_by_accident(kbit, tiny, command, data, tmp_path):
    def words(file, *options, **sources):
        return command("out", "--eval-fraction", 0.2, "--save-held-out", file, *options, **sources)

    (tmp_path / "link").symlink_to(data)
    assert "part of the data" in kbit.error(*words(tmp_path / "link", "--overwrite"))
    model = shutil.copytree(tiny, tmp_path / "model")
    assert "of the model" in kbit.error(*words(model / "config.json", "--overwrite", model=model))
    (tmp_path / "mine").write_text("Mine")
    assert "--overwrite" in kbit.error(*words(tmp_path / "mine"))
    assert "no rows are held out" in kbit.error(*command("out", "--save-held-out", tmp_path / "x"))
    assert not (tmp_path / "out").exists()
    for _ in range(2):
        kbit(*words(tmp_path / "out/held_out.jsonl", "--resume-from-checkpoint"))
        assert (tmp_path / "out/held_out.jsonl").read_text()


def test_a_common_greeting_does_not_decide_the_split(kbit, command):
    def chat(i):
        turns = ["Hi" if i % 20 else "Hello", "Yes?", f"Berth {i}?", "Free"]
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=True)]}

    for seed in range(4):
        options = ["--eval-fraction", 0.05, "--data-seed", seed, "--dry-run"]
        words = command("out", *options, rows=[chat(i) for i in range(400)])
        assert 5 <= kbit.json(*words)["held_out"]["rows"] <= 40
