"""Seconds from process start to the first token: kbit against transformers with bitsandbytes.

Both sides take the model from a warm cache, offline, and quantize it to nested NF4 as it loads.
"""

import os
import statistics
import subprocess
import sys
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile

from bench.common import (
    SMALL_MODEL,
    Command,
    Machine,
    checkpoint_folder,
    make_parser,
    note,
    print_table,
    ratio_with_spread,
    take_turns,
)

PROMPT = "What is the capital of France?"
PEER = Path(__file__).with_name("first_token_peer.py")


def seconds_to_output(command: Command) -> float:
    """Until the program's first byte, so that the time it takes to exit does not count."""
    words = [str(word) for word in command]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    with TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as process:
            assert process.stdout is not None
            first = process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
        if process.returncode != 0 or not first:
            log.seek(0)
            sys.exit(f"{' '.join(words)} gave no token:\n{log.read()[-3000:]}")
    return seconds


def measure(kbit: Path, model: str, threads: int, rounds: int) -> list[str]:
    note(f"{model}, first token")
    checkpoint_folder(model)
    ours = partial(
        seconds_to_output, [kbit, "run", model, PROMPT, "--max-tokens", 1, "--threads", threads]
    )
    theirs = partial(seconds_to_output, [sys.executable, PEER, model, PROMPT, threads])
    # Warms the disk cache, and Python's compiled files.
    take_turns(ours, theirs, 1)
    our_seconds, their_seconds = take_turns(ours, theirs, rounds)
    medians = [f"{statistics.median(side):.3f}" for side in (our_seconds, their_seconds)]
    return [Path(model).name, *medians, ratio_with_spread(their_seconds, our_seconds)]


def main() -> None:
    options = make_parser(__doc__, [SMALL_MODEL]).parse_args()
    machine = Machine.probe(options.kbit, options.threads)
    rows = [measure(options.kbit, name, machine.threads, options.rounds) for name in options.models]

    peers = (f"{name} {version(name)}" for name in ("transformers", "bitsandbytes", "torch"))
    print(f"\n{machine.description}; {', '.join(peers)}")
    print(f"Seconds to the first token, median of {options.rounds} rounds\n")
    print_table([["Model", "kbit", "transformers", "Ratio (range)"], *rows])


if __name__ == "__main__":
    main()
