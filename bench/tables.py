"""Prints a benchmark's table, and records it in docs/performance.md.

A recorded table lies between the lines `<!-- bench:NAME -->` and `<!-- /bench:NAME -->`, above a
caption that names the CPU, the build and the peers. The page is the only store of results: the
README's speed table and docs/speed.svg are made from what it holds.
"""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.chart import chart

#: Cells by the title of their column. The first cell names what was measured, usually a model.
Row = dict[str, str]

PAGE = "docs/performance.md"
#: The tables of tokens per second that the README and the chart summarize, and their peers.
HEADLINES = {"throughput": "llama.cpp", "serving": "llama.cpp", "training": "PEFT"}


@dataclass(frozen=True)
class Table:
    rows: Sequence[Row] = ()
    #: The CPU, kbit's build and each peer's version.
    setup: Sequence[str] = ()

    def markdown(self) -> str:
        if not self.rows:
            return "No results are recorded.\n"
        titles = list(self.rows[0])
        lines = [titles, ["---"] * len(titles), *(list(row.values()) for row in self.rows)]
        grid = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
        return f"{grid}\nMeasured on {'; '.join(self.setup)}.\n"

    @staticmethod
    def parse(markdown: str) -> "Table":
        lines = [line[2:-2].split(" | ") for line in markdown.splitlines() if line.startswith("| ")]
        rows = [dict(zip(lines[0], cells, strict=True)) for cells in lines[2:]]
        caption = re.search(r"^Measured on (.*)\.$", markdown, re.M)
        return Table(rows, caption[1].split("; ") if caption else [])

    def updated_by(self, new: "Table") -> "Table":
        """Keeps the rows of other models, but only if they come from the same setup."""
        if list(self.setup) != list(new.setup) or list(self.rows[0]) != list(new.rows[0]):
            return new
        first = next(iter(new.rows[0]))
        groups: dict[str, list[Row]] = {}
        for rows in (self.rows, new.rows):
            groups |= {row[first]: [r for r in rows if r[first] == row[first]] for row in rows}
        return Table([row for group in groups.values() for row in group], new.setup)


def split_at_markers(file: Path, name: str) -> tuple[str, str, str]:
    """The file's text up to a table, the table, and the text after it."""
    start, end = f"<!-- bench:{name} -->\n", f"<!-- /bench:{name} -->"
    before, _, rest = file.read_text("utf-8").partition(start)
    table, found, after = rest.partition(end)
    if not found:
        sys.exit(f"{file} has no place for the table; add the lines {start.strip()} and {end}")
    return before + start, table, end + after


def read(file: Path, name: str) -> Table:
    return Table.parse(split_at_markers(file, name)[1])


def write(file: Path, name: str, table: Table) -> None:
    before, _, after = split_at_markers(file, name)
    file.write_text(f"{before}\n{table.markdown()}\n{after}", "utf-8")


def summarize(root: Path) -> None:
    """Rewrites the README's speed table and the chart from the recorded headline tables."""
    tables = {name: read(root / PAGE, name) for name in HEADLINES}
    rows = [row | {"Peer": HEADLINES[name]} for name in tables for row in tables[name].rows]
    summary = [
        {
            "Model": row["Model"],
            "Task": row["Task"],
            "kbit, tokens/s": row["kbit"],
            "Peer": row["Peer"],
            "Peer, tokens/s": row[row["Peer"]],
            "Ratio": row["Ratio"],
        }
        for row in rows
    ]
    setup = dict.fromkeys(part for table in tables.values() for part in table.setup)
    write(root / "README.md", "summary", Table(summary, list(setup)))
    (root / "docs/speed.svg").write_text(chart(rows), "utf-8")


def record(root: Path, name: str, table: Table) -> None:
    write(root / PAGE, name, read(root / PAGE, name).updated_by(table))
    if name in HEADLINES:
        summarize(root)
