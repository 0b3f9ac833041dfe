"""kbit against llama.cpp on one GGUF file that llama.cpp made, and QLoRA on that file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.common import (
    LARGE_MODEL,
    Command,
    Machine,
    Side,
    Timer,
    checkpoint_folder,
    figure,
    json_of,
    make_parser,
    note,
    ratios,
    take_turns,
)
from bench.first_token import PROMPT, seconds_to_output
from bench.llama_cpp import LlamaCpp, Setting
from bench.tables import Row
from bench.throughput import Contest, Phase

PREFILL = Phase("prefill", prompt_tokens=512)
DECODE = Phase("decode", new_tokens=128)
#: llama.cpp maps its file or reads it, and repacks the weights or not.
LOADING: Sequence[Command] = [
    ["--load-mode", mode, "--repack", repack] for mode in ("mmap", "none") for repack in (1, 0)
]


def peak_megabytes(command: Command) -> float:
    side = Side(command, lambda _: 0)
    side.rate()
    return side.peak_bytes / 1e6


def warm_start(command: Command) -> float:
    """An untimed run comes first. A virtual machine may give idle memory back to its host."""
    seconds_to_output(command)
    return seconds_to_output(command)


def least(candidates: Sequence[Timer]) -> Timer:
    """The candidate that gives the smallest figure, in the better of two trials."""
    return min(candidates, key=lambda measure: min(measure(), measure()))


@dataclass(frozen=True)
class Comparison:
    contest: Contest
    model: str
    settings: list[Setting]

    def row(self, measure: str, ours: Timer, peer: str, theirs: Timer) -> Row:
        note(measure)
        own, other = take_turns(ours, theirs, self.contest.rounds)
        return {
            "Model": f"{Path(self.model).name}, {self.settings[0].type}",
            "Measure": measure,
            "kbit": figure(*own),
            "Against": peer,
            "Its figure": figure(*other),
            **ratios(own, other),
        }

    def ours(self, command: str, *words: str | int, model: Path | None = None) -> Command:
        where: Command = ["--threads", self.contest.threads, "--device", "cpu"]
        return [self.contest.kbit, command, model or self.settings[0].file, *words, *where]

    def speed(self, phase: Phase) -> Row:
        best = self.contest.fastest(self.settings, phase.shortened())
        ours = partial(self.contest.kbit_rate, best.file, phase)
        theirs = partial(self.contest.peer_rate, best, phase)
        return self.row(f"{phase}, tokens/s", ours, "llama.cpp", theirs)

    def theirs(self, prompt_tokens: int, loading: Command) -> Command:
        work = (prompt_tokens, 0, 0, self.contest.threads, 1)
        command = self.contest.peer.bench_command(self.settings[0], *work, output="jsonl")
        return [*command, "--no-warmup", *loading]

    def first_token(self) -> list[Row]:
        ours = self.ours("run", PROMPT, "--max-tokens", 1)
        tokens = len(json_of([*ours, "--json"])["prompt_ids"])
        ways: list[Timer] = [
            partial(warm_start, self.theirs(tokens, way)) for way in ([], *LOADING)
        ]
        peers = {"llama.cpp by default": ways[0], "llama.cpp at its best": least(ways[1:])}
        own = partial(warm_start, ours)
        return [self.row("First token, s", own, *peer) for peer in peers.items()]

    def memory(self) -> Row:
        tokens = PREFILL.prompt_tokens
        prompt = "Say it again. " * (tokens // 4)
        ours = self.ours("run", prompt, "--max-tokens", 1)
        tokens = len(json_of([*ours, "--json"])["prompt_ids"])
        theirs = min(
            (partial(peak_megabytes, self.theirs(tokens, way)) for way in LOADING),
            key=lambda measure: measure(),
        )
        measure = f"Peak memory with {tokens} tokens, MB"
        return self.row(measure, partial(peak_megabytes, ours), "llama.cpp at its best", theirs)

    def training(self) -> Row:
        def rate(model: Path | None) -> Timer:
            command = self.ours("bench", "--train", "--json", "--repetitions", 1, model=model)
            return Side(command, lambda output: max(json.loads(output)["train_samples"])).rate

        measure = "QLoRA, 4 rows of 256 tokens, tokens/s"
        return self.row(measure, rate(None), "kbit in NF4", rate(checkpoint_folder(self.model)))


def main() -> None:
    parser = make_parser(__doc__, [LARGE_MODEL])
    parser.add_argument("--type", default="Q4_K_M", help="of the file (default: %(default)s)")
    options = parser.parse_args()

    peer = LlamaCpp(options.kbit)
    machine = Machine.probe(options)
    contest = Contest(options.kbit, peer, machine.threads, options.rounds, repetitions=1)
    for model in options.models:
        both = Comparison(contest, model, peer.settings(model, [options.type]))
        rows = [*map(both.speed, (PREFILL, DECODE)), *both.first_token(), both.memory()]
        machine.report("same_gguf", [*rows, both.training()], peer.version)


if __name__ == "__main__":
    main()
