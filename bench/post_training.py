"""DPO's and GRPO's steps a second and peak memory: kbit against TRL with bitsandbytes.

Rank 16 on all linear layers, nested NF4 and AdamW, without activation checkpointing. Each run is a
process of its own. TRL's first step is not timed. All of kbit's are, after an untimed run, since
the first touch of idle memory is slow in a virtual machine. GRPO's reward is a checksum of the ids,
so that kbit finds no group to skip.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.common import (
    ROOT,
    SMALL_MODEL,
    TRANSFORMERS,
    Machine,
    Side,
    checkpoint_folder,
    compare_rates,
    make_parser,
    note,
    positive,
    take_turns,
    versions,
)
from bench.tables import Row

PROMPT_WORDS, ANSWER_WORDS = 40, 50


def make_rows(method: str, count: int) -> list[dict[str, Any]]:
    """Chats that ask to continue a passage. A pair has its real sequel and another."""
    words = (ROOT / "tests/parity/prose.txt").read_text("utf-8").split()

    def turn(role: str, start: int, length: int, lead: str = "") -> list[dict[str, str]]:
        text = " ".join(words[(start + i) % len(words)] for i in range(length))
        return [{"role": role, "content": lead + text}]

    rows = []
    for start in range(0, 17 * count, 17):
        row = {"prompt": turn("user", start, PROMPT_WORDS, "Continue this text at length: ")}
        if method == "dpo":
            row["chosen"] = turn("assistant", start + PROMPT_WORDS, ANSWER_WORDS)
            row["rejected"] = turn("assistant", start + 7 * PROMPT_WORDS, ANSWER_WORDS)
        rows.append(row)
    return rows


def workload(method: str, options: argparse.Namespace) -> tuple[str, dict[str, int]]:
    """The task in words, and its settings under the names that both programs have."""
    if method == "dpo":
        return f"DPO, {options.pairs} pairs", {"per_device_train_batch_size": options.pairs}
    task = f"GRPO, {options.prompts} groups of {options.group}, {options.length} new tokens"
    return task, {
        "per_device_train_batch_size": options.prompts * options.group,
        "num_generations": options.group,
        "max_completion_length": options.length,
    }


def measure(method: str, model: str, options: argparse.Namespace, threads: int, temp: Path) -> Row:
    folder, output, data = checkpoint_folder(model), temp / "adapter", temp / "rows.jsonl"
    rows = make_rows(method, options.steps * max(options.pairs, options.prompts))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    task, settings = workload(method, options)
    settings["max_steps"] = options.steps

    def steps_per_second(printed: str) -> float:
        tokens = json.loads((output / "trainer_state.json").read_text())["num_input_tokens_seen"]
        return float(json.loads(printed)["tokens_per_second"] * options.steps / tokens)

    reward = "exec:" + shlex.join([sys.executable, str(ROOT / "bench/post_training_reward.py")])
    ours = Side(
        [
            *(options.kbit, "train", folder, "--method", method, "--data", data, "-o", output),
            *("--overwrite", "--json", "--threads", threads, "--learning-rate", "1e-5"),
            *("--quant", "nf4", "--double-quant", "--no-gradient-checkpointing"),
            *(f"--{name}={value}" for name, value in settings.items()),
            *(["--reward-funcs", reward] if method == "grpo" else []),
        ],
        steps_per_second,
    )

    def warm_rate() -> float:
        ours.rate()
        return ours.rate()

    peer = [sys.executable, "-m", "bench.post_training_peer", method]
    theirs = Side(
        [*peer, folder, data, options.peer_type, threads, json.dumps(settings)],
        lambda printed: float(printed.splitlines()[-1]),
    )
    return {
        "Model": Path(model).name,
        "Task": task,
        **compare_rates("TRL", *take_turns(warm_rate, theirs.rate, options.rounds)),
        "kbit, peak GB": f"{ours.peak_bytes / 1e9:.2f}",
        "TRL, peak GB": f"{theirs.peak_bytes / 1e9:.2f}",
        "TRL's compute type": options.peer_type,
    }


def main() -> None:
    parser = make_parser(__doc__, [SMALL_MODEL])
    add = parser.add_argument
    add("--methods", nargs="+", choices=["dpo", "grpo"], default=["dpo", "grpo"])
    add("--pairs", type=positive, default=8, help="in a DPO step (default: %(default)s)")
    add("--prompts", type=positive, default=4, help="in a GRPO step (default: %(default)s)")
    add("--group", type=positive, default=8, help="completions a prompt (default: %(default)s)")
    add("--length", type=positive, default=32, help="of a completion (default: %(default)s)")
    add("--steps", type=positive, default=3, help="in a run, at least 2 (default: %(default)s)")
    add(
        "--peer-type",
        choices=["float32", "bfloat16"],
        help="of TRL's arithmetic (default: bfloat16 if the CPU has instructions for it)",
    )
    parser.set_defaults(rounds=2)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, since TRL's first is not timed")
    machine = Machine.probe(options)
    has_bfloat16 = any(flag in Path("/proc/cpuinfo").read_text() for flag in ("_bf16", " bf16"))
    options.peer_type = options.peer_type or ("bfloat16" if has_bfloat16 else "float32")

    for model in options.models:
        rows = []
        for method in options.methods:
            note(f"{model}: {method}")
            with TemporaryDirectory() as temp:
                rows.append(measure(method, model, options, machine.threads, Path(temp)))
        machine.report("post_training", rows, *versions("trl", "peft", *TRANSFORMERS))


if __name__ == "__main__":
    main()
