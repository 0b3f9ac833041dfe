"""What is trained is what the file and the options mean."""

import csv
import json
import re
import shlex

import pytest

from support.checkpoints import read_json, write_rows
from support.training import ADAPTER, ROWS

LONG_ID = "123456789012345678901234"


def user(text="Q", **marks):
    return {"role": "user", "content": text, **marks}


def assistant(text, **marks):
    return {"role": "assistant", "content": text, **marks}


SHAPES = [
    lambda text: {"messages": [user(), assistant(text)]},
    lambda text: {
        "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": text}]
    },
    lambda text: {"prompt": "Q", "completion": text},
    lambda text: {"prompt": [user()], "completion": [assistant(text)]},
    lambda text: {"instruction": "Q", "output": text},
    lambda text: {"question": "Q", "answer": text},
]


@pytest.fixture
def words(tiny, tmp_path):
    """A dry run on files, each given as its rows or its text."""

    def make(*files, options=()):
        paths = [tmp_path / f"{number}.jsonl" for number in range(len(files))]
        for path, rows in zip(paths, files, strict=True):
            path.write_text(rows) if isinstance(rows, str) else write_rows(path, rows)
        return ["train", tiny, "--dry-run", "--preview", 999, "--data", *paths, *options]

    return make


def trained(report):
    return [part for e in report["examples"] for part in re.findall("⟦(.*?)</s>⟧", e["text"], re.S)]


@pytest.mark.parametrize(
    "mark",
    [{"label": False}, {"Label ": "FALSE"}, {"kto_tag": False}, {"kto_tag": 0}, {"weight": 0}],
    ids=str,
)
def test_a_mark_on_a_row_holds_in_every_shape_and_is_not_bad(kbit, words, mark):
    good = [shape("good") | dict.fromkeys(mark, True) for shape in SHAPES]
    rejected = [shape("rejected") | mark for shape in SHAPES]
    report = kbit.json(*words(good, rejected, options=["--max-bad-fraction", 0]))
    assert trained(report) == ["good"] * len(SHAPES)
    assert ["not to be trained" in row["reason"] for row in report["dropped"]] == [True] * 6


@pytest.mark.parametrize("options", [[], ["--no-assistant-only-loss"]], ids=str)
def test_a_mark_on_a_message_holds(kbit, words, options):
    marks = [{"weight": 0}, {"train": False}, {"training": False}, {"loss": False}]
    marks += [{"loss_scale": 0.0}, {"loss_weight": 0}, {"train_detail": [{"train": False}]}]
    answers = [assistant("rejected", **mark) for mark in marks]
    answers.append(assistant([{"type": "text", "text": "rejected", "train": False}]))
    rows = [{"messages": [user(), answer, user(), assistant("good")]} for answer in answers]
    rows += [{"messages": [user(), answer]} for answer in answers]
    report = kbit.json(*words(rows, options=["--max-bad-fraction", 0, *options]))
    assert trained(report) == ["good"] * len(answers)


def test_a_mark_on_part_of_an_answer_is_never_ignored(kbit, words):
    parts = [{"type": "text", "text": "a", "train": False}, {"type": "text", "text": "b"}]
    assert "only a part" in kbit.error(*words([{"messages": [user(), assistant(parts)]}]))


def test_a_label_that_is_the_answer_or_a_class_is_no_mark(kbit, words):
    rows = [{"text": "a", "label": False}, {"text": "b", "label": 0}]
    named = ["--prompt-field", "text", "--completion-field", "label"]
    assert trained(kbit.json(*words(rows, options=named))) == ["false", "0"]

    def labelled(answers, labels):
        pairs = zip(answers, labels, strict=True)
        return [{"question": "Q", "answer": answer, "label": label} for answer, label in pairs]

    for answers, labels in [("aab", [0, 0, 1]), ("abc", [0, 0, 2])]:
        assert trained(kbit.json(*words(labelled(answers, labels)))) == list(answers)
    assert "label is 0 in line 2" in kbit.error(*words(labelled("abc", [1, 0, 0])))


def test_text_and_label_need_a_choice(kbit, tiny, tmp_path):
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([["text", "label"], ["Lovely", "good"], ["Awful", "bad"]])
    words = ["train", tiny, "--dry-run", "--data", tmp_path / "rows.csv"]
    choices = re.findall(r"(--\w+-[^,]*?) to learn", kbit.error(*words))
    outcomes = [trained(kbit.json(*words, *shlex.split(choice))) for choice in choices]
    assert outcomes == [["good", "bad"], ["Lovely", "Awful"]]


def test_numbers_are_trained_as_they_are_spelled(kbit, words):
    numbers = ["1.10", LONG_ID, "-" + LONG_ID * 2, "1e3", "2.5E-7", "0.1", "7", "0.00001"]
    lines = "".join(f'{{"question": "v?", "answer": {number}}}\n' for number in numbers)
    assert trained(kbit.json(*words(lines))) == numbers

    arguments = f'{{"n": [{", ".join(numbers)}]}}'
    for given in (arguments, json.dumps(arguments)):
        call = {"function": {"name": "f", "arguments": "GIVEN"}}
        turns = [user(), assistant("", tool_calls=[call]), {"role": "tool", "content": {"x": "N"}}]
        line = json.dumps({"messages": [*turns, assistant("A")]})
        report = kbit.json(*words(line.replace('"GIVEN"', given).replace('"N"', "1.10")))
        assert arguments in trained(report)[0]
        assert '{"x":1.10}' in report["examples"][0]["text"]


def test_a_file_without_the_named_columns_keeps_its_shape(kbit, words, tmp_path):
    named = ["--prompt-field", "question", "--completion-field", "solution"]
    own = [{"question": "Q", "answer": "short", "solution": "long"}]
    own += [{"question": "Q", "answer": "not asked for"}]
    others = [[SHAPES[0]("chat")], [SHAPES[5]("answer")]]
    (tmp_path / "notes.txt").write_text("A note, in prose.\n")
    report = kbit.json(*words(own, *others, options=[tmp_path / "notes.txt", *named]))
    assert trained(report) == ["long", "chat", "answer", "A note, in prose."]
    # Names that no file has are a mistake.
    assert "solution is missing" in kbit.error(*words(others[1], options=named))


@pytest.mark.parametrize("lost", [{"a": "Q", "b": "A"}, {"question": "Q" * 99, "answer": "A"}])
def test_losing_a_whole_file_is_an_error(kbit, words, lost):
    message = kbit.error(*words(ROWS * 99, [lost], options=["--max-length", 64]))
    assert re.match(r"no row of \S*1.jsonl can be used", message)


def test_five_bad_rows_that_are_over_one_percent_are_an_error(kbit, words):
    assert "5 of 405 rows" in kbit.error(*words(ROWS * 50 + [{"prompt": "Q"}] * 5))


def test_an_empty_question_is_dropped_in_a_chat_too(kbit, words):
    rows = [{"messages": [user(""), assistant("A")]}, {"question": "", "answer": "A"}, ROWS[0]]
    reasons = [row["reason"] for row in kbit.json(*words(rows))["dropped"]]
    assert reasons == ["messages[0].content is empty", "question is empty"]


def test_history_and_text_parts_give_the_chat_that_they_mean(kbit, words):
    chat = [
        {"role": "system", "content": "S"},
        user("1\n2"),
        assistant("A"),
        user(),
        assistant("B"),
    ]
    parts = [{"type": "text", "text": text} for text in "12"]
    row = {"system": "S", "instruction": "Q", "output": "B"}
    rows = [{"messages": chat}, {"messages": [chat[0], user(parts), *chat[2:]]}]
    rows += [row | {"history": h} for h in ([["1\n2", "A"]], '[["1\\n2", "A"]]', chat[1:3])]
    examples = kbit.json(*words(rows))["examples"]
    assert examples == [examples[0]] * 5
    rows = [row | {"history": history} for history in ([], None, "Asthma since 2019")]
    rows.append({"instruction": "Q", "chosen": "B", "history": [["1", "A"]]})
    assert trained(kbit.json(*words(rows))) == ["B"] * 4


def test_trls_shuffle_dataset_does_not_turn_shuffling_off(train, tmp_path):
    def adapter(name, config):
        (tmp_path / "run.yaml").write_text("per_device_train_batch_size: 1\n" + config)
        return (train(name, "--config", tmp_path / "run.yaml") / ADAPTER).read_bytes()

    shuffled, in_order = adapter("usual", ""), adapter("ordered", "shuffle: false")
    assert adapter("trl", "shuffle_dataset: false") == shuffled != in_order
    sequential = "train_sampling_strategy: sequential\nshuffle_dataset: false"
    assert adapter("sequential", sequential) == in_order


@pytest.mark.parametrize(
    ("config", "longest"),
    [
        ("max_length: null", 3002),
        ("max_length: null\npacking: true", 3002),
        ("max_length: null\nmax_seq_length: 99", 99),
        ("max_seq_length: null", 2048),
    ],
)
def test_trls_max_length_of_null_cuts_nothing(kbit, words, tmp_path, config, longest):
    (tmp_path / "run.yaml").write_text(config)
    report = kbit.json(*words([{"text": "x" * 3000}], options=["--config", tmp_path / "run.yaml"]))
    assert report["lengths"]["max"] == longest


def test_checkpoints_name_their_rules(kbit, command, tmp_path):
    kbit(*command("out"))
    assert read_json(tmp_path / "out/checkpoint-1/run_state.json")["rules_version"] == 5


def test_pairs_need_a_method_unless_a_run_on_them_is_resumed(kbit, command, tmp_path):
    rows = [{"question": f"{i}?", "chosen": "yes", "rejected": "no"} for i in range(4)]
    options = ["--max-steps", 2, "--save-steps", 1]
    message = kbit.error(*command("out", *options, rows=rows))
    assert "--method dpo" in message
    assert "--method sft" in message
    kbit(*command("out", *options, "--method", "sft", rows=rows))
    whole = (tmp_path / "out" / ADAPTER).read_bytes()
    options += ["--resume-from-checkpoint", tmp_path / "out/checkpoint-1"]
    kbit(*command("again", *options, rows=rows))
    assert (tmp_path / "again" / ADAPTER).read_bytes() == whole
