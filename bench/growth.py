"""Time and peak memory of some jobs, at a usual size and at ten times that."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.common import SMALL_MODEL, Command, Machine, checkpoint_folder, make_parser
from bench.tables import Row

WORDS = "The quick brown fox jumps over the lazy dog, and then rests. "


def cost_of(command: Command, size: str) -> Row:
    start = time.perf_counter()
    process = subprocess.Popen([*map(str, command), "--quiet"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise SystemExit(f"{command[1]} failed")
    seconds, megabytes = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6
    return {f"{size}, s": f"{seconds:.2f}", f"{size}, peak MB": f"{megabytes:.0f}"}


def jobs(model: Path, folder: Path) -> dict[str, Callable[[int], Command]]:
    """Each job makes its input at a multiple of the usual size."""

    def file(name: str, content: str, times: int = 1) -> Path:
        # Written in pieces, since a child's peak memory starts from this process's.
        with (folder / name).open("w") as out:
            out.writelines(content for _ in range(times))
        return folder / name

    def chat(turns: int) -> str:
        exchange = [{"role": role, "content": WORDS} for role in ("user", "assistant")]
        return json.dumps({"messages": exchange * (turns // 2)}) + "\n"

    def reshaped(**sizes: int) -> Command:
        file("config.json", json.dumps(json.loads((model / "config.json").read_text()) | sizes))
        return ["bench", folder, "--load-format", "dummy", "--repetitions", 1]

    read: Command = ["train", model, "--dry-run", "--data"]
    return {
        "Tokenizing 1 MB": lambda n: ["tokenize", model, "--text", file("t", WORDS, 16_000 * n)],
        "Rendering 1,000 messages": lambda n: [
            "tokenize",
            model,
            "--messages",
            file("m", chat(1000 * n)),
        ],
        "Reading 20,000 chats": lambda n: [*read, file("r.jsonl", chat(4), 20_000 * n)],
        "Labelling 100 chats of 20 turns": lambda n: [
            *read,
            file("r.jsonl", chat(20 * n), 100),
            "--max-length",
            8192,
        ],
        "Scoring 2 windows": lambda n: [
            "eval",
            model,
            "--text",
            file("t", WORDS, 1000),
            "--max-windows",
            2 * n,
        ],
        "Running with 26,200 tokens in the vocabulary": lambda n: reshaped(vocab_size=26_200 * n),
        "Prefill of 3,200 tokens, with 4 layers": lambda n: [
            *reshaped(num_hidden_layers=4, max_position_embeddings=32_768),
            *("--prompt-tokens", 3200 * n, "--max-tokens", 0),
        ],
    }


def main() -> None:
    options = make_parser(__doc__, [SMALL_MODEL], timed=False).parse_args()
    machine = Machine.probe(options)
    for model in options.models:
        rows = []
        with TemporaryDirectory() as folder:
            for name, job in jobs(checkpoint_folder(model), Path(folder)).items():
                row = {"Model": Path(model).name, "Job": name}
                for size, times in {"This size": 1, "Ten times": 10}.items():
                    command = [options.kbit, *job(times), "--threads", machine.threads]
                    row |= cost_of(command, size)
                rows.append(row)
        machine.report("growth", rows)


if __name__ == "__main__":
    main()
