"""QLoRA's speed and peak memory: kbit against PEFT with bitsandbytes at its fastest setting.

Rank 16 on all linear layers, nested NF4 and AdamW. Each run is a process of its own, and counts
its fastest step. PEFT runs without activation checkpointing, which would only slow it down.
"""

import json
import sys
from pathlib import Path

from bench.common import (
    LARGE_MODEL,
    SMALL_MODEL,
    TRANSFORMERS,
    Command,
    Machine,
    Side,
    checkpoint_folder,
    compare_rates,
    make_parser,
    note,
    positive,
    table_for,
    take_turns,
    versions,
)

TYPES = ["float32", "bfloat16"]


def main() -> None:
    parser = make_parser(__doc__, [SMALL_MODEL, LARGE_MODEL])
    add = parser.add_argument
    add("--rows", type=positive, default=4, help="in a step (default: %(default)s)")
    add("--length", type=positive, default=256, help="tokens in a row (default: %(default)s)")
    add("--steps", type=positive, default=2, help="in a run (default: %(default)s)")
    add("--peer-type", choices=TYPES, help="of PEFT's arithmetic (default: try both)")
    options = parser.parse_args()
    machine = Machine.probe(options)
    size = [options.rows, options.length, options.steps]

    def peer(folder: Path, dtype: str, *work: int) -> Side:
        return Side(
            [sys.executable, "-m", "bench.training_peer", folder, dtype, machine.threads, *work]
        )

    def fastest_type(folder: Path) -> str:
        # Without instructions for it, PyTorch's bfloat16 is so slow that a few tokens rule it out.
        exact, half = (peer(folder, dtype, 1, 32, 1).rate() for dtype in TYPES)
        note(f"PEFT on 32 tokens: {exact:.1f} tokens/s in float32, {half:.1f} in bfloat16")
        if half < exact / 2:
            return "float32"
        rates = {dtype: peer(folder, dtype, *size).rate() for dtype in TYPES}
        note(f"PEFT by type: {rates}")
        return max(rates, key=rates.__getitem__)

    best = options.peer_type or fastest_type(checkpoint_folder(options.models[0]))
    for model in options.models:
        note(model)
        folder = checkpoint_folder(model)
        work: Command = ["--batch", size[0], "--prompt-tokens", size[1], "--repetitions", size[2]]
        ours = Side(
            [
                options.kbit,
                "bench",
                folder,
                "--train",
                "--json",
                "--threads",
                machine.threads,
                *work,
            ],
            lambda output: float(max(json.loads(output)["train_samples"])),
        )
        theirs = peer(folder, best, *size)
        samples = take_turns(ours.rate, theirs.rate, options.rounds)
        row = {
            "Model": Path(model).name,
            "Task": f"QLoRA, {options.rows} rows of {options.length} tokens",
            **compare_rates("PEFT", *samples),
            "kbit, peak GB": f"{ours.peak_bytes / 1e9:.2f}",
            "PEFT, peak GB": f"{theirs.peak_bytes / 1e9:.2f}",
            "PEFT's compute type": best,
        }
        machine.report(table_for("training", model), [row], *versions("peft", *TRANSFORMERS))


if __name__ == "__main__":
    main()
