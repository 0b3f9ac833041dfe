"""Work that has no close peer: MoE, long rows and 16-bit weights.

Each rate can be compared with that of another kbit program, such as the last release.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.common import (
    SMALL_MODEL,
    Command,
    Machine,
    checkpoint_folder,
    figure,
    json_of,
    make_parser,
    note,
    ratios,
    take_turns,
)
from bench.random_models import MOE, SHAPES


@dataclass(frozen=True)
class Workload:
    model: str
    task: str
    phase: str
    options: Command


WORKLOADS = (
    Workload(MOE, "Decode", "decode", ["--prompt-tokens", 0]),
    Workload(MOE, "QLoRA, 4 rows of 256 tokens", "train", ["--train"]),
    Workload(
        SMALL_MODEL,
        "QLoRA, 1 row of 4,096 tokens",
        "train",
        ["--train", "--batch", 1, "--prompt-tokens", 4096],
    ),
    Workload(
        SMALL_MODEL, "Prefill, unquantized", "prefill", ["--quant", "none", "--max-tokens", 0]
    ),
)


def rate(kbit: Path, command: Command, phase: str, results: list[Any]) -> float:
    results.append(json_of([kbit, "bench", *command]))
    return float(results[-1][f"{phase}_tokens_per_second"])


def main() -> None:
    parser = make_parser(__doc__, [MOE, SMALL_MODEL])
    parser.add_argument("--baseline", type=Path, help="another kbit program, to compare with")
    options = parser.parse_args()
    machine = Machine.probe(options)

    rows = []
    for work in (work for work in WORKLOADS if work.model in options.models):
        note(f"{work.model}, {work.task}")
        with TemporaryDirectory() as folder:
            if work.model in SHAPES:
                Path(folder, "config.json").write_text(json.dumps(SHAPES[work.model]))
                model: Command = [folder, "--load-format", "dummy"]
            else:
                model = [checkpoint_folder(work.model)]
            command = [*model, *work.options, "--json", "--threads", machine.threads]
            command += ["--repetitions", 3, "--device", "cpu"]
            results: list[Any] = []
            ours = partial(rate, options.kbit, command, work.phase, results)
            other = partial(rate, options.baseline, command, work.phase, [])
            own, before = take_turns(ours, other if options.baseline else float, options.rounds)
        row = {"Model": Path(work.model).name, "Task": work.task, "kbit": figure(*own)}
        used = [100 * r["memory_bandwidth_share"] for r in results if work.phase == "decode"]
        row["Of memory bandwidth"] = f"{figure(*used)}%" if used else ""
        if options.baseline:
            row |= {"Baseline": figure(*before), **ratios(own, before)}
        rows.append(row)
    machine.report("workloads", rows)


if __name__ == "__main__":
    main()
