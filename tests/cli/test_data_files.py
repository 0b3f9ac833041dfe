"""However a file was saved, it gives the examples of a clean one, or a message with the cause."""

import csv
import gzip
import io
import json
import shlex

import pytest

from support.program import ROOT

ROWS = [
    {"question": "Café, or “tea”?", "answer": 'Say "tea";\nthen go.'},
    {"question": "6 × 7 in €?", "answer": "42"},
    {"question": "Tabs\tand | bars?", "answer": "[{not json}]"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
LIST = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(delimiter=",", header=("question", "answer"), before=(), after=(), **style):
    text = io.StringIO()
    lines = [*before, header, *(row.values() for row in ROWS), *after]
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **style).writerows(lines)
    return text.getvalue()


def chats(user="user", role="role"):
    def turns(row):
        return [{role: user, "content": row["question"]}, {role: "gpt", "content": row["answer"]}]

    return [{"messages": turns(row)} for row in ROWS]


def chat_table():
    text = io.StringIO()
    csv.writer(text).writerows([["messages"], *([json.dumps(c["messages"])] for c in chats())])
    return text.getvalue()


SAME = {
    "list.json": LIST,
    "one-line.json": json.dumps(ROWS),
    "list-by-another-name.jsonl": LIST,
    "lines-by-another-name.txt": LINES,
    "trailing-comma.json": LIST[:-2] + ",\n]",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS, "by": {"a": [1]}}, indent=1),
    "wrapped-in-one-line.json": json.dumps({"train": ROWS}) + "\n",
    "pretty-rows.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "blank-lines.jsonl": "\n \n" + LINES.replace("\n", "\n\n"),
    "names.jsonl": LINES.replace('"question"', '" Question\u00a0"').replace('"42"', "42"),
    "roles.json": json.dumps(chats(" Human ", "Role")),
    "plain.csv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + table(";"),
    "bars.csv": table("|"),
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
    "no-extension": table(),
    "title.csv": table(before=[["Export, of May", ""], ["", ""]], after=[["", ""], []]),
    "names.csv": table(header=("QUESTION ", "Answer")),
    "empty-column.csv": table(header=("question", "answer", "")),
    "messages.csv": chat_table(),
    "known-word-as-title.csv": "Text\n" + table(),
    "chat-on-each-line.jsonl": "\n".join(json.dumps(chat["messages"]) for chat in chats()),
    "comment.json": "// Exported in May\n" + LIST,
    "missing-values.jsonl": LINES.replace('{"q', '{"score": NaN, "q'),
}
ENCODINGS = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "returns": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def write(tmp_path):
    def run(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return run


@pytest.fixture(scope="module")
def dry_run(tiny):
    return lambda *words: ["train", tiny, "--dry-run", "--preview", 99, "--data", *words]


@pytest.fixture(scope="module")
def clean(kbit, dry_run):
    examples = kbit.json(*dry_run("-"), piped=LINES)["examples"]
    assert all(f"⟦{r['answer']}" in e["text"] for r, e in zip(ROWS, examples, strict=True))
    return examples


@pytest.mark.parametrize("name", SAME)
def test_containers(kbit, dry_run, write, clean, name):
    report = kbit.json(*dry_run(write(name, SAME[name])))
    assert (report["examples"], report["dropped"]) == (clean, [])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings(kbit, dry_run, write, clean, encoding):
    texts = {"a.jsonl": LINES, "b.json": LIST, "c.csv": table()}
    files = [write(name, ENCODINGS[encoding](text)) for name, text in texts.items()]
    assert kbit.json(*dry_run(*files))["examples"] == 3 * clean


def test_characters_and_rows_may_straddle_what_is_read_at_once(kbit, dry_run, write):
    rows = [{"id": "x" * 5000, "text": f"{i}€\U0001f600\n" + "é" * (i % 9)} for i in range(500)]
    text = io.StringIO()
    csv.writer(text).writerows([rows[0].keys(), *(row.values() for row in rows)])
    files = [write("a.csv", text.getvalue().encode("utf-16")), write("b.json", json.dumps(rows))]
    for file in files:
        report = kbit.json(*dry_run(file, "--threads", 3))
        assert report["tokens"] == sum(len(row["text"].encode()) + 2 for row in rows)


@pytest.mark.parametrize(
    ("encoding", "text", "line"),
    [
        ("windows-1251", "Добрый день", 3),
        ("windows-1252", "Un café", 3),
        ("iso-8859-2", "Dziękuję za pomoc", 3),
        ("iso-8859-9", "Teşekkür ederim, dağ", 3),
        ("utf-16be", "Un café", 1),
    ],
)
def test_other_encodings_must_be_named(kbit, dry_run, write, encoding, text, line):
    file = write("rows.tsv", f"text\rHello\r{text}\r".encode(encoding))
    message = kbit.error(*dry_run(file))
    assert "--data-encoding" in message
    assert f"line {line}" in message
    marked = write("marked.tsv", "text\nЖук\n".encode("utf-8-sig"))
    shown = kbit(*dry_run(file, marked, "--data-encoding", encoding)).stdout
    assert text in shown
    assert "Жук" in shown
    assert "'nope'" in kbit.error(*dry_run(file, "--data-encoding", "nope"))


def test_a_stray_byte_is_found_far_into_a_file(kbit, dry_run, write):
    file = write("rows.txt", ("é" * 99 + "\n").encode() * 6000 + b"caf\xe9\n")
    assert "not valid UTF-8 at line 6001" in kbit.error(*dry_run(file))


def test_plain_text(kbit, dry_run, write):
    file = write("book.txt", "[1] One, two.\nThree, four.\n\n\nFive, six.\n")
    assert kbit.json(*dry_run(file))["rows"] == 3
    examples = kbit.json(*dry_run(file, "--sample-by", "paragraph"))["examples"]
    assert [example["text"].count(",") for example in examples] == [2, 1]


def test_a_folder_gives_its_splits(kbit, tiny, dry_run, write, clean, tmp_path):
    write("set/train-1.jsonl.gz", gzip.compress(LINES.encode()))
    write("set/train-2.csv", table())
    write("set/valid.json", json.dumps(ROWS[:2]))
    write("set/test.json", json.dumps(ROWS[:1]))
    write("set/README.md", "About")
    result = kbit(*dry_run(tmp_path / "set", "--json"))
    report = json.loads(result.stdout)
    assert (report["examples"], report["held_out"]["rows"]) == (2 * clean, 2)
    assert "README.md, test.json" in result.stderr
    report = kbit.json(*dry_run(tmp_path / "set", "--dataset-test-split", "test"))
    assert report["held_out"]["rows"] == 1
    scored = kbit.json("eval", tiny, "--data", tmp_path / "set")["tokens"]
    assert scored == sum(len(row["answer"]) + 1 for row in ROWS[:2])


def test_a_folder_never_trains_on_test_files_or_on_a_runs_output(kbit, tiny, write, tmp_path):
    write("set/rows.jsonl", LINES)
    write("set/train_test.jsonl", json.dumps(ROWS[0]))
    words = ["train", tiny, "--data", tmp_path / "set", "-o", tmp_path / "set/out", "--overwrite"]
    assert "1 of 1 held-out example are in the training data" in kbit(*words).stderr
    report = kbit.json(*words, "--dry-run")
    assert (report["rows"], report["held_out"]["rows"]) == (3, 1)


def test_a_quote_that_swallows_rows_gets_a_warning(kbit, dry_run, write):
    file = write("rows.tsv", 'question\tanswer\nQ\t"To be\nQ\tA\nQ\t12"\n')
    assert "line 2" in kbit(*dry_run(file)).stderr


def test_the_message_suggests_options_that_work(kbit, dry_run, write, clean):
    lines = table(";", header=("It's asked", "Said"))
    file = write("rows.csv", "My sheet\n" + lines)
    options = kbit.error(*dry_run(file)).partition("as in ")[2]
    assert kbit.json(*dry_run(file, *shlex.split(options)))["examples"] == clean


def test_bad_rows_are_counted_with_their_lines(kbit, dry_run, write):
    good = 'Q,"A\nB"\n'
    bad = 'Q,A,more\nQ\n"Say "Q"",A\nquestion,answer\nQ,\n'
    file = write("rows.csv", "question,answer\n" + good + bad + good * 50 + "Q," + "A" * 99)
    report = kbit.json(*dry_run(file, "--max-length", 64, "--max-bad-fraction", 0.1))
    reasons = ["3 cells", "1 cell,", "stray quote", "repeats the header", "answer is empty"]
    for line, (row, reason) in enumerate(zip(report["dropped"], reasons, strict=True), 4):
        assert row["row"] == line
        assert reason in row["reason"]
    assert [row["row"] for row in report["truncated"]] == [109]
    assert (report["rows"], report["lengths"]["max"]) == (57, 64)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.parquet", b"PAR1\0\0", "Python"),
        ("a.csv", b"PK\x03\x04", "save the sheet as CSV"),
        ("a.bin", b"ab\0\0\0cd", "not text"),
        ("a.json", LIST[:-20], "ends before the ]"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "cut short"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), '"train" and "test"'),
        ("a.csv", 'question,answer\nQ,A\n"Q,A\nQ,A\n', "line 3"),
        ("a.csv", "prompt,completion\nQ,\"[{'role': 'gpt', 'content': 'A'}]\"", "as Python prints"),
        ("a.json", json.dumps({"question": {"0": "Q"}, "answer": {"0": "A"}}), "orient='records'"),
        ("a.csv", "id,body,type\n" + "1,x,code\n2,y,text\n" * 3, "[id, body, type]"),
        ("a.json", '[{"instruction": null, "input": "Q", "output": "A"}]', "instruction is"),
        ("a.json", '[{"prompt": "Q", "completion": "A", "label": false}]', "label is false"),
        ("a.csv", "answer,question,Answer\nA,Q,B\n", "two columns named"),
        ("a.jsonl", '{"text": ' + "[" * 10**5 + "]" * 10**5 + "}", "200 levels"),
        ("a.jsonl", LINES + '{"text": "' + "x" * 17 * 10**6 + '"}', "line 4"),
        ("a.json", '[{"text": "' + "x" * 17 * 10**6 + '"}]', "limit of 16"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_refusals(kbit, dry_run, write, name, content, expected):
    assert expected in kbit.error(*dry_run(write(name, content)))


def test_a_hub_data_set_is_refused_with_the_way_to_get_it(kbit, dry_run):
    assert "pip install 'kbit[data]'" in kbit.error(*dry_run("trl-lib/Capybara"))


@pytest.mark.slow
def test_a_gigabyte_takes_about_the_memory_of_its_ids(kbit, smollm2, figure, tmp_path):
    text = (ROOT / "tests/parity/prose.txt").read_text()
    rows = [{"question": text[i : i + 300], "answer": text[i + 300 : i + 1500]} for i in range(999)]
    block = "".join(json.dumps(row) + "\n" for row in rows)
    file = tmp_path / "large.jsonl"
    file.write_text(block)
    words = ["train", smollm2, "--dry-run", "--data", file]
    tokens, small = kbit.json(*words)["tokens"], kbit.peak_memory(*words)
    repeats = 10**9 // len(block)
    with file.open("w") as large:
        large.writelines([block] * repeats)
    ids, used = 4 * tokens * repeats, kbit.peak_memory(*words)
    figure(f"1 GB of rows: {ids / 1e6:.0f} MB of ids, and a peak of {used / 1e6:.0f} MB")
    assert used < small + 1.25 * ids
