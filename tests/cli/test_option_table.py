"""The option table, and all that derives from it."""

import re

import pytest

from scripts.generate_options import generated_files, listed, read_tables
from support.program import PROGRAM

COMMANDS = read_tables(PROGRAM)["commands"]


def test_the_generated_files_are_current():
    stale = [path for path, text in generated_files(PROGRAM).items() if path.read_text() != text]
    assert stale == [], "run `make options`"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_line_stands_alone_and_labels_its_default(kbit, command):
    page = " ".join(kbit(command, "--help").stdout.split())
    for row in listed(COMMANDS[command]):
        term, text, default = row["term"], row["help"], row["default"]
        label = default if default == "required" else f"default: {default}"
        assert f"{term} {text} ({label})" in page
        assert not re.match(r"(Or|And|That|Those|These|Its|Other|The same)\b", text), term
        assert not re.search(r"(?i)likewise|\bguess|\bshare\b|\bmost tokens|\bthat folder", text), (
            term
        )
        assert not re.search(r"\((on|off|the default|[\d.e-]+)\)", text), f"{term} has two defaults"
        if row["is_default_written"]:
            in_struct = {"true": "on", "false": "off"}.get(
                row["initial_value"], row["initial_value"]
            )
            assert default != in_struct, f"{term} repeats the default that its field has"


@pytest.mark.parametrize("command", COMMANDS)
def test_no_spelling_belongs_to_two_options(command):
    owners = {}
    for row in COMMANDS[command]:
        for spelling in row["spellings"]:
            assert owners.setdefault(spelling, row["spellings"][0]) == row["spellings"][0]


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("train", "--eval-strategy WHEN When to evaluate: steps, epoch or no (default: epoch)"),
        ("run", "Max sequences in one forward pass (default: 16)"),
        ("serve", "Max sequences in one forward pass (default: 64)"),
        ("serve", "Max size of a request's body (default: 16MiB)"),
        ("merge", "Max size of each safetensors file (default: 5GB)"),
    ],
)
def test_help_lines(kbit, command, line):
    assert line in " ".join(kbit(command, "--help").stdout.split())


def test_the_aliases_of_python_are_options(kbit, tiny, data, tmp_path):
    generating = ["--generate", "--max-answers", 1, "--max-new-tokens", 1]
    assert len(kbit.json("eval", tiny, "--data", data, *generating)["answers"][0]["answer"]) <= 1
    result = kbit("quantize", tiny, "-o", tmp_path / "out", "--max-seq-length", 9)
    assert "--max-seq-length has no effect without --calibration-data" in result.stderr
