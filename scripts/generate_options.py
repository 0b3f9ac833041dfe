"""Writes the files that derive from the option table: `generate_options PROGRAM`."""

import json
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Tables = dict[str, list[Row]]

ROOT = Path(__file__).resolve().parents[1]
STUBS = ROOT / "python/kbit/options.py"
REFERENCE = ROOT / "docs/cli.md"
INTERFACE = ROOT / "tests/stored/interface.json"
#: In the reference, everything after this line is generated.
MARKER = (
    "<!-- `make options` writes the rest of this page from the option table in src/options. -->"
)

STUBS_HEADER = '''"""The keywords that functions take, for editors and type checkers.

Each keyword is the command-line option of that name, as described in docs/cli.md. None means the
default, except that `max_length=None` keeps rows whole, as in TRL. `make options` writes this file.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

StrPath = str | PathLike[str]
Names = str | Sequence[str]
#: The name of a built-in reward function, or a function with TRL's signature.
Reward = str | Callable[..., Any]
'''
PYTHON_TYPES = {
    "flag": "bool",
    "integer": "int",
    "number": "float",
    "size": "int | str",
    "text": "str",
    "path": "StrPath",
    "path_or_flag": "bool | StrPath",
    "json": "Mapping[str, Any] | str",
    "texts": "Names",
    "datasets": "Sequence[Mapping[str, Any] | StrPath]",
    "names": "Names",
    "numbers": "float | Sequence[float]",
    "rewards": "Reward | Sequence[Reward]",
}


def read_tables(program: Path) -> dict[str, Tables]:
    tables: dict[str, Tables] = json.loads(subprocess.check_output([program, "--option-table"]))
    return tables


def listed(rows: list[Row]) -> list[Row]:
    """Returns the rows that the help shows. Of two rows with one name, the first counts."""
    first = {row["spellings"][0]: row for row in reversed(rows)}
    return [row for row in rows if row["help"] and first[row["spellings"][0]] is row]


def annotations(rows: list[Row]) -> dict[str, str]:
    """Returns the Python type of each keyword."""
    types: dict[str, str] = {}
    for row in rows:
        kind, choices = PYTHON_TYPES.get(row["type"]), row["choices"]
        if kind == "str" and choices and all(choice.islower() for choice in choices):
            kind = f"Literal{json.dumps(choices)}"
        # An option that takes FILE|JSON also takes an object such as a BitsAndBytesConfig.
        hint = "Any" if kind is None or row["term"].endswith("|JSON") else f"{kind} | None"
        types |= {} if row["refused"] else dict.fromkeys(row["keywords"], hint)
    return types


def stubs(classes: Tables) -> str:
    text = STUBS_HEADER
    loading = annotations(classes["LoadOptions"])
    for name, rows in classes.items():
        types, base = annotations(rows), "TypedDict"
        if types.keys() > loading.keys():
            types = {keyword: hint for keyword, hint in types.items() if keyword not in loading}
            base = "LoadOptions"
        text += f"\n\nclass {name}({base}, total=False):\n"
        text += "".join(f"    {keyword}: {hint}\n" for keyword, hint in types.items())
    return text


def markdown_row(row: Row, with_resume: bool) -> str:
    names = [row["term"], *(name for name in row["spellings"][1:] if name.startswith("--"))]
    if row["positional"]:
        names.insert(1, row["spellings"][0])
    cells = [", ".join(f"`{name}`" for name in names), row["default"], row["help"]]
    cells += ["must match" if row["must_match"] else ""] if with_resume else []
    escaped = [cell.replace("|", r"\|").replace("<", "&lt;") for cell in cells]
    return f"| {' | '.join(escaped)} |\n"


def markdown_section(title: str, rows: list[Row], all_rows: list[Row], with_resume: bool) -> str:
    """`rows` are described, and those of `all_rows` that kbit ignores are named."""
    columns = ["Option", "Default", "Meaning", *(["On resume"] if with_resume else [])]
    text = f"\n### {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|\n"
    groups = [(name, list(members)) for name, members in groupby(rows, lambda row: row["group"])]
    for name, members in groups:
        text += f"| **{name}** {'| ' * (len(columns) - 1)}|\n" if name and len(groups) > 1 else ""
        text += "".join(markdown_row(row, with_resume) for row in members)
    if ignored := [f"`{row['term']}`" for row in all_rows if row["ignored"] and not row["help"]]:
        text += f"\nAccepted with a note, and without effect: {', '.join(ignored)}.\n"
    return text


def reference(commands: Tables, loading: list[Row]) -> str:
    general = [row for row in commands["run"] if row["positional"] or row["group"] == "General"]
    general = [row for row in general if row in commands["train"]]
    text = markdown_section("General options", general, [], False)
    text += markdown_section("Loading options", listed(loading), loading, True)
    shared = {row["spellings"][0] for row in loading}
    for name, rows in commands.items():
        if own := [row for row in listed(rows) if row not in general + loading]:
            unlisted = [row for row in rows if row["spellings"][0] not in shared]
            text += markdown_section(f"kbit {name} options", own, unlisted, name == "train")
    return REFERENCE.read_text().partition(MARKER)[0] + MARKER + "\n" + text


def interface(tables: dict[str, Tables]) -> str:
    """Adds new names to the pinned interface. It removes none, so a lost name still fails."""
    pinned = json.loads(INTERFACE.read_text())
    current = {
        f"kbit {name}": [row["spellings"][0] for row in listed(rows) if not row["positional"]]
        for name, rows in tables["commands"].items()
    }
    for name, rows in tables["python"].items():
        current[f"kbit.options.{name}"] = list(annotations(rows))
    for name, words in current.items():
        pinned["names"][name] = " ".join(
            dict.fromkeys(pinned["names"].get(name, "").split() + words)
        )
    return json.dumps(pinned, indent=1) + "\n"


def generated_files(program: Path) -> dict[Path, str]:
    tables = read_tables(program)
    return {
        STUBS: stubs(tables["python"]),
        REFERENCE: reference(tables["commands"], tables["python"]["LoadOptions"]),
        INTERFACE: interface(tables),
    }


if __name__ == "__main__":
    for path, content in generated_files(Path(sys.argv[1])).items():
        path.write_text(content)
