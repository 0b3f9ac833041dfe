"""The rule that a folder under src/ includes only itself and the folders listed before it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

PUBLIC = "kbit"
# Front ends go through the public headers, so that they can hold no logic of their own.
FRONT_ENDS = {"cli": ["base", "options"], "python": ["base", "options"]}
INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)')


def folder_order(root: Path) -> list[str]:
    listed = re.search(r"set\(KBIT_FOLDERS\s([^)]*)\)", (root / "CMakeLists.txt").read_text())
    if listed is None:
        raise ValueError("CMakeLists.txt does not set KBIT_FOLDERS")
    return listed[1].split()


def violations(root: Path, files: Iterable[Path]) -> Iterator[str]:
    """One message for each include that breaks the rule. `files` are relative to `root`."""
    order = folder_order(root)
    for file in files:
        top, folder = file.parts[:2]
        if top == "include":
            allowed = [PUBLIC]
        elif top != "src":
            continue
        elif folder in order:
            allowed = [PUBLIC, *FRONT_ENDS.get(folder, order[: order.index(folder)]), folder]
        else:
            yield f"{file}: {folder} is not among KBIT_FOLDERS in CMakeLists.txt"
            continue
        for number, line in enumerate((root / file).read_text("utf-8").splitlines(), 1):
            if not (include := INCLUDE.match(line)):
                continue
            bracket, header = include.groups()
            parts = header.split("/")
            ours = bracket == '"' or parts[0] in order
            if ours and (parts[0] not in allowed or ".." in parts):
                yield f"{file}:{number}: includes {header}, but may use only {', '.join(allowed)}"
