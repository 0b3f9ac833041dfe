"""What the benchmarks share: their options, running programs, and taking turns."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

Command = Sequence[str | int | Path]
Timer = Callable[[], float]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_parser(
    description: str | None, models: list[str], timed: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--models", nargs="+", default=models, help="hub ids or folders (default: %(default)s)")
    if timed:
        add("--rounds", type=positive, default=5, help="turns for each side (default: %(default)s)")
    add("--threads", type=positive, help="for both sides (default: what kbit would choose)")
    add("--kbit", type=Path, default=ROOT / "build/bin/kbit", help="the program to measure")
    return parser


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def output_of(command: Command) -> str:
    """The program's standard output. If it fails, ends with what it said."""
    words = [str(word) for word in command]
    result = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed ({result.returncode}):\n{result.stderr[-3000:]}")
    return result.stdout


def json_of(command: Command) -> Any:
    return json.loads(output_of(command))


def cache_folder() -> Path:
    """The folder outside the checkout that the Makefile keeps its downloads in."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("KBIT_DEV_CACHE") or user_cache / "kbit-dev")


def checkpoint_folder(model: str) -> Path:
    """Downloads the model, unless it is a folder already."""
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"]
    return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))


@dataclass(frozen=True)
class Machine:
    threads: int
    description: str

    @staticmethod
    def probe(kbit: Path, threads: int | None) -> "Machine":
        if not kbit.exists():
            sys.exit(f"{kbit} does not exist; run `make build`")
        report = json_of([kbit, "doctor", "--json"])
        threads = threads or report["threads"]
        program = output_of([kbit, "--version"]).strip()
        return Machine(threads, f"{report['cpu']}, {threads} threads; {program} ({report['isa']})")

    def describe_with_transformers(self) -> str:
        peers = (f"{name} {version(name)}" for name in ("transformers", "bitsandbytes", "torch"))
        return f"{self.description}; {', '.join(peers)}"


def take_turns(
    first: Callable[[], float], second: Callable[[], float], rounds: int
) -> tuple[list[float], list[float]]:
    """Measures both sides in each round, swapping who starts, so that drift favours neither."""
    firsts: list[float] = []
    seconds: list[float] = []
    sides = [(first, firsts), (second, seconds)]
    for _ in range(rounds):
        for measure, results in sides:
            results.append(measure())
        sides.reverse()
    return firsts, seconds


def ratio_with_spread(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median of the rounds' ratios, then the least and the greatest."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints Markdown, with the first row as the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(cells)} |")


def race_transformers(
    options: argparse.Namespace, title: str, sides: Callable[[Path, str, int], tuple[Timer, Timer]]
) -> None:
    """Prints a table of seconds. `sides` gives kbit's timer and its peer's, for one model."""
    machine = Machine.probe(options.kbit, options.threads)
    rows = [["Model", "kbit", "transformers", "Ratio (range)"]]
    for model in options.models:
        note(f"{model}: {title.lower()}")
        ours, theirs = sides(options.kbit, model, machine.threads)
        # Warms the disk cache, and Python's compiled files.
        take_turns(ours, theirs, 1)
        our_seconds, their_seconds = take_turns(ours, theirs, options.rounds)
        medians = [f"{statistics.median(side):.3f}" for side in (our_seconds, their_seconds)]
        rows.append([Path(model).name, *medians, ratio_with_spread(their_seconds, our_seconds)])

    print(f"\n{machine.describe_with_transformers()}")
    print(f"{title}, median of {options.rounds} rounds\n")
    print_table(rows)
