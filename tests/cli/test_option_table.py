"""The option table, and all that derives from it."""

import re

import pytest

from scripts.generate_options import generated_files, listed, read_tables
from support.program import PROGRAM, ROOT

COMMANDS = read_tables(PROGRAM)["commands"]
#: Matches a comment, a character, or adjacent string literals.
TOKEN = re.compile(
    r"""//[^\n]*|'(?:\\.|[^'\\\n])'|(?P<text>(?:(?:R"\(.*?\)"|"(?:\\.|[^"\\\n])*")\s*)+)""", re.S
)
OPTION = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
#: The file that writes mpirun's command line.
LAUNCHER = "src/dist/launcher.cpp"


def literals():
    """Yields each string in the sources, with its file and the code before it."""
    for path in sorted((ROOT / "src").rglob("*")):
        name = path.relative_to(ROOT).as_posix()
        code = path.read_text() if path.suffix in (".h", ".cpp") and name != LAUNCHER else ""
        for token in TOKEN.finditer(code):
            if token["text"] and "--" in token["text"]:
                yield name, code[: token.start()].rstrip(), re.sub(r'"\s+"', "", token["text"])


def test_messages_name_only_options_that_exist():
    rows = [row for rows in COMMANDS.values() for row in rows if not row["refused"]]
    known = {name for row in rows for name in row["spellings"]}
    known |= {f"--no-{row['spellings'][0][2:]}" for row in rows if row["type"] == "flag"}
    # The program's own options, the help's example of a flag, and those of mpirun and llama.cpp.
    known |= {"--version", "--option-table", "--follow", "--check-gpu", "--x", "--no-x"}
    known |= {"--bind-to", "--mpi", "--lora", "--no-"}
    named = {(file, name) for file, _, text in literals() for name in OPTION.findall(text)}
    assert len(named) > 100
    assert {(file, name) for file, name in named if name not in known} == set()


def test_messages_that_python_can_get_are_respelled():
    """See src/base/message.h. A constant is respelled where it is used."""
    unreachable = ("src/cli/", "src/options/", "src/server/", "src/backend/cuda/module/")
    respelled = re.compile(
        r"\b(error|system_error|cure|info|warning|debug|format_message|spell_options|spelled)\($"
    )
    shell_words = ('"--check-gpu"', '" --revision "')
    missed = [
        (file, text)
        for file, before, text in literals()
        if OPTION.search(re.sub(r"`[^`]*`", "", text))
        and not file.startswith(unreachable)
        and not text.startswith(shell_words)
        and not respelled.search(before[-40:])
        and re.findall(r"^\w+", before, re.M)[-1] != "constexpr"
    ]
    assert missed == [], "use format_message or spell_options"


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
