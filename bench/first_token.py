"""Seconds from process start to the first token: kbit against transformers with bitsandbytes.

Both sides take the model from a warm cache, offline, and quantize it to nested NF4 as it loads.
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from bench.common import (
    SMALL_MODEL,
    Command,
    Timer,
    checkpoint_folder,
    make_parser,
    race_transformers,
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


def sides(kbit: Path, model: str, threads: int) -> tuple[Timer, Timer]:
    checkpoint_folder(model)
    ours: Command = [kbit, "run", model, PROMPT, "--max-tokens", 1, "--threads", threads]
    theirs: Command = [sys.executable, PEER, model, PROMPT, threads]
    return partial(seconds_to_output, ours), partial(seconds_to_output, theirs)


def main() -> None:
    options = make_parser(__doc__, [SMALL_MODEL]).parse_args()
    race_transformers(options, "first_token", sides)


if __name__ == "__main__":
    main()
