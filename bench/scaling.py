"""What tensor parallelism costs on one host.

Llama-3.1-8B's shape with random weights runs as one rank with all the threads, and as several that
divide them.
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.common import (
    Command,
    Machine,
    figure,
    make_parser,
    note,
    positive,
    ratios,
)
from bench.families import shape

LLAMA_8B = shape("llama", 4096, 14336, 32, 8, num_hidden_layers=32, vocab_size=128256)
WORK: Command = ["--prompt-tokens", 128, "--max-tokens", 24, "--max-model-len", 512]
MEASURES = ["Prefill, tokens/s", "Decode, tokens/s", "Peak of any rank, GB"]


def family_of(process: int) -> list[int]:
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return [process, *(pid for child in children for pid in family_of(int(child)))]


def peak_bytes(process: int) -> int:
    fields = Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()
    return 1024 * int(fields[0]) if fields else 0


def measure(command: Command) -> tuple[float, float, float]:
    words = [str(word) for word in command]
    peak = 0
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(OSError):
                peak = max(peak, *map(peak_bytes, family_of(process.pid)))
            time.sleep(0.1)
        if process.returncode != 0:
            sys.exit(f"{' '.join(words)} failed")
        result = json.loads(process.communicate()[0])
    return result["prefill_tokens_per_second"], result["decode_tokens_per_second"], peak / 1e9


def main() -> None:
    parser = make_parser(__doc__, [])
    parser.add_argument("--ranks", type=positive, default=2, help="(default: %(default)s)")
    options = parser.parse_args()
    machine = Machine.probe(options)
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        for model in options.models or [folder]:
            bench = [options.kbit, "bench", model, "--load-format", "dummy", "--json", "--quiet"]
            samples: dict[int, list[tuple[float, float, float]]] = {1: [], options.ranks: []}
            for turn in range(options.rounds):
                for ranks in sorted(samples, reverse=turn % 2 == 1):
                    note(f"round {turn + 1}, -tp {ranks}")
                    threads = max(1, machine.threads // ranks)
                    samples[ranks].append(
                        measure(
                            [*bench, *WORK, "--repetitions", 1, "-tp", ranks, "--threads", threads]
                        )
                    )
            name = "Llama-3.1-8B's shape" if model == folder else Path(model).name
            rows = []
            for i, title in enumerate(MEASURES):
                one, several = ([sample[i] for sample in samples[n]] for n in (1, options.ranks))
                medians = {"1 rank": figure(*one), f"{options.ranks} ranks": figure(*several)}
                rows.append({"Model": name, "Measure": title, **medians, **ratios(several, one)})
            machine.report("scaling", rows)


if __name__ == "__main__":
    main()
