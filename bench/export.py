"""Times `kbit export` against PEFT's merge and llama.cpp's converter and quantizer, in turn."""

import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.common import (
    LARGE_MODEL,
    TIMES,
    TRANSFORMERS,
    Command,
    Machine,
    cache_folder,
    checkpoint_folder,
    figure,
    make_parser,
    note,
    output_of,
    versions,
)
from bench.llama_cpp import LlamaCpp
from bench.tables import Row

# A child inherits its parent's peak memory, so a small process starts the one that is measured.
PEAK = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)
PEER = [sys.executable, "-m", "bench.export_peer"]


def measure(step: str, command: Command) -> tuple[float, int]:
    """Its seconds, and its peak of resident bytes."""
    start = time.perf_counter()
    peak = int(output_of([sys.executable, "-c", PEAK, *command]))
    seconds = time.perf_counter() - start
    note(f"{step}: {seconds:.1f} s, {peak / 1e6:.0f} MB")
    return seconds, peak


def race(kbit: Path, base: Path, kinds: list[str], threads: int, scratch: Path) -> list[Row]:
    llama_cpp = LlamaCpp(kbit)
    adapter, merged, whole = scratch / "adapter", scratch / "merged", scratch / "whole.gguf"
    result = scratch / "result.gguf"
    output_of([*PEER, "make", base, adapter])

    ours = {}
    for kind in kinds:
        # As after QLoRA: kbit also quantizes the base to NF4 and dequantizes it. PEFT does not.
        options = ["--quant", "nf4", "--type", kind, "--threads", str(threads), "--overwrite"]
        ours[kind] = measure(f"kbit, {kind}", [kbit, "export", adapter, "-o", result, *options])
        result.unlink()

    steps = [measure("PEFT", [*PEER, "merge", base, adapter, merged, threads])]
    steps.append(measure("converter", llama_cpp.convert_command(merged, whole, "auto")))
    shutil.rmtree(merged)
    rows = []
    for kind, (seconds, peak) in ours.items():
        command = [*llama_cpp.quantize_command(whole, result, kind), threads]
        theirs = [*steps, measure(f"quantizer, {kind}", command)]
        total = sum(step[0] for step in theirs)
        rows.append(
            {
                "Type": kind,
                "kbit, s": figure(seconds),
                "Peer's merge, s": figure(theirs[0][0]),
                "Peer's converter, s": figure(theirs[1][0]),
                "Peer's quantizer, s": figure(theirs[2][0]),
                "Ratio": f"{total / seconds:.1f}{TIMES}",
                "kbit, peak MB": figure(peak / 1e6),
                "Peer, peak MB": figure(max(step[1] for step in theirs) / 1e6),
            }
        )
    return rows


def main() -> None:
    parser = make_parser(__doc__, [LARGE_MODEL], timed=False)
    parser.add_argument("--types", nargs="+", default=["q8_0", "q4_k_m"])
    options = parser.parse_args()
    machine = Machine.probe(options)
    peers = [LlamaCpp(options.kbit).version, *versions("peft", *TRANSFORMERS)]
    cache_folder().mkdir(parents=True, exist_ok=True)
    for model in options.models:
        with TemporaryDirectory(dir=cache_folder()) as scratch:
            base = checkpoint_folder(model)
            results = race(options.kbit, base, options.types, machine.threads, Path(scratch))
        machine.report("export", [{"Model": Path(model).name, **row} for row in results], *peers)


if __name__ == "__main__":
    main()
