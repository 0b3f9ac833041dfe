"""Seconds to load a model in nested NF4: kbit against transformers with bitsandbytes.

Both sides read the same folder from a warm cache, and time themselves. Starting the process and
importing do not count. kbit's time includes reading the tokenizer, and its peer's does not.
"""

import sys
from pathlib import Path

from bench.common import (
    LARGE_MODEL,
    Command,
    Timer,
    checkpoint_folder,
    json_of,
    make_parser,
    output_of,
    race_transformers,
)

PEER = Path(__file__).with_name("load_time_peer.py")


def sides(kbit: Path, model: str, threads: int) -> tuple[Timer, Timer]:
    folder = checkpoint_folder(model)
    options: Command = ["--quant", "nf4", "--double-quant", "--threads", threads, "--json"]
    ours: Command = [kbit, "run", folder, "Hi", "--max-tokens", 1, *options]
    theirs: Command = [sys.executable, PEER, folder, threads]
    return lambda: float(json_of(ours)["seconds"]["load"]), lambda: float(output_of(theirs))


def main() -> None:
    options = make_parser(__doc__, [LARGE_MODEL]).parse_args()
    race_transformers(options, "load_time", sides)


if __name__ == "__main__":
    main()
