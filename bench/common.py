"""What the benchmarks share: their options, running programs, alternating runs, and reporting."""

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
from tempfile import TemporaryFile
from typing import Any

from bench.random_models import SHAPES, random_checkpoint
from bench.tables import Row, Table, record

ROOT = Path(__file__).resolve().parent.parent
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

TIMES = "\N{MULTIPLICATION SIGN}"
TRANSFORMERS = ("transformers", "bitsandbytes", "torch")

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
        add("--rounds", type=positive, default=5, help="runs of each side (default: %(default)s)")
    add("--threads", type=positive, help="for both sides (default: what kbit would choose)")
    add("--kbit", type=Path, default=ROOT / "build/bin/kbit", help="the program to measure")
    add(
        "--record",
        nargs="?",
        const="",
        metavar="CPU",
        help="write the results into docs/performance.md and the README. "
        "CPU, such as 'Zen 5', is added to the name that the processor reports",
    )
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


@dataclass
class Side:
    """A program that prints its rate, and the most memory that any run of it took."""

    command: Command
    read_rate: Callable[[str], float] = float
    peak_bytes: int = 0

    def rate(self) -> float:
        words = [str(word) for word in self.command]
        with TemporaryFile("w+") as out, TemporaryFile("w+") as log:
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=out, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            out.seek(0)
            log.seek(0)
            if process.returncode != 0:
                sys.exit(f"{' '.join(words)} failed:\n{log.read()[-3000:]}")
            self.peak_bytes = max(self.peak_bytes, usage.ru_maxrss * 1024)
            return self.read_rate(out.read())


def cache_folder() -> Path:
    """The folder outside the checkout that the Makefile keeps its downloads in."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("KBIT_DEV_CACHE") or user_cache / "kbit-dev")


def checkpoint_folder(model: str) -> Path:
    """Downloads the model, unless it is a folder already or one of the random models."""
    if model in SHAPES:
        return random_checkpoint(model, cache_folder() / "models")
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"]
    return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))


def table_for(name: str, model: str) -> str:
    """Models with random weights have tables of their own."""
    return f"{name}_random" if model in SHAPES else name


def source_commit(kbit: Path) -> str:
    """The last commit to change the sources in the checkout that the program lies in."""

    def git(*words: str) -> str:
        sources = [f":/{name}" for name in ("src", "include", "cmake", "CMakeLists.txt")]
        command = ["git", "-C", str(kbit.resolve().parent), *words, "--", *sources]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    changes = " with changes" if git("status", "--porcelain") else ""
    return (git("log", "-1", "--format=%h") or "unknown") + changes


def versions(*packages: str) -> list[str]:
    return [f"{name} {version(name)}" for name in packages]


@dataclass(frozen=True)
class Machine:
    threads: int
    #: The CPU and kbit's build, for the caption of each table.
    setup: list[str]
    records: bool

    @staticmethod
    def probe(options: argparse.Namespace) -> "Machine":
        if not options.kbit.exists():
            sys.exit(f"{options.kbit} does not exist; run `make build`")
        report = json_of([options.kbit, "doctor", "--json"])
        threads = options.threads or report["threads"]
        cpu = f"{report['cpu']} ({options.record})" if options.record else report["cpu"]
        program = output_of([options.kbit, "--version"]).strip()
        setup = [
            f"{cpu}, {threads} thread{'s' * (threads > 1)}",
            f"{program} (commit {source_commit(options.kbit)}, {report['isa']})",
        ]
        return Machine(threads, setup, options.record is not None)

    def report(self, name: str, rows: Sequence[Row], *peers: str) -> None:
        """Prints a table, and with --record writes it into the docs under `name`."""
        table = Table(rows, [*self.setup, *peers])
        print(f"\n{table.markdown()}", flush=True)
        if self.records:
            record(ROOT, name, table)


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


def figure(*samples: float) -> str:
    """The median, to three significant digits or as a whole number."""
    value = statistics.median(samples)
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> Row:
    """The median of the rounds' ratios, and the least and the greatest of them."""
    each = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return {
        "Ratio": f"{statistics.median(each):.2f}{TIMES}",
        "Range": f"{min(each):.2f} to {max(each):.2f}",
        "Rounds": str(len(each)),
    }


def compare_rates(peer: str, ours: Sequence[float], theirs: Sequence[float]) -> Row:
    return {"kbit": figure(*ours), peer: figure(*theirs), **ratios(ours, theirs)}


def race_transformers(
    options: argparse.Namespace, name: str, sides: Callable[[Path, str, int], tuple[Timer, Timer]]
) -> None:
    """Reports a table of seconds. `sides` gives kbit's timer and its peer's, for one model."""
    machine = Machine.probe(options)
    for model in options.models:
        note(model)
        timers = sides(options.kbit, model, machine.threads)
        # An untimed round warms the disk cache and Python's compiled files.
        take_turns(*timers, 1)
        ours, theirs = take_turns(*timers, options.rounds)
        seconds = {"kbit, s": figure(*ours), "transformers, s": figure(*theirs)}
        row = {"Model": Path(model).name, **seconds, **ratios(theirs, ours)}
        machine.report(name, [row], *versions(*TRANSFORMERS))
