"""kbit's server under concurrent clients: against llama.cpp's, and with four adapters."""

import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import numpy as np
from safetensors.numpy import save_file

from bench.common import (
    LARGE_MODEL,
    SMALL_MODEL,
    Command,
    Machine,
    checkpoint_folder,
    compare_rates,
    figure,
    json_of,
    make_parser,
    note,
    positive,
    ratios,
    take_turns,
)
from bench.llama_cpp import TYPES, LlamaCpp, Setting
from bench.tables import Row

TOKENS = 128
ADAPTERS = ("a", "b", "c", "d")
LONG_PROMPT = 2048
CHUNK = 512
# Ordinary tokens in any vocabulary that is measured.
IDS = range(1000, 30000)


@contextmanager
def running(command: Command) -> Iterator[int]:
    """Starts a server, and gives its port once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    with TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{' '.join(words)} failed:\n{log.read()[-3000:]}")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def is_healthy(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def stream(port: int, model: str, prompt_tokens: int, new_tokens: int) -> list[float]:
    """The times at which a fresh random prompt was sent, and then each chunk of its answer came."""
    body = {
        "model": model,
        "prompt": random.choices(IDS, k=prompt_tokens),
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    connection = HTTPConnection("127.0.0.1", port)
    times = [time.perf_counter()]
    connection.request("POST", "/v1/completions", json.dumps(body))
    lines = []
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            times.append(time.perf_counter())
            lines.append(line)
    usage = json.loads(lines[-1].removeprefix(b"data: ")).get("usage", {}) if lines else {}
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (prompt_tokens, new_tokens):
        sys.exit(f"the server on port {port} did not do the work that was asked: {lines[-1:]}")
    return times


class Load:
    """Clients that all start at once, with a request each."""

    def __init__(self, port: int, clients: int, models: Sequence[str] = ("m",)) -> None:
        self._port = port
        self._models = list(itertools.islice(itertools.cycle(models), clients))
        #: For each run, the mean seconds until a client's first token.
        self.waits: list[float] = []
        self._run(8)

    def _run(self, tokens: int) -> list[list[float]]:
        with ThreadPoolExecutor(len(self._models)) as pool:
            return list(pool.map(lambda m: stream(self._port, m, tokens, tokens), self._models))

    def rate(self, tokens: int = TOKENS) -> float:
        """Generated tokens per second, from the first request to the last token."""
        runs = self._run(tokens)
        self.waits.append(statistics.mean(times[1] - times[0] for times in runs))
        seconds = max(times[-1] for times in runs) - min(times[0] for times in runs)
        return len(runs) * tokens / seconds


def write_adapter(kbit: Path, model: str, folder: Path) -> None:
    """Rank 16 on all linear layers, with random values."""
    generator = np.random.default_rng()
    tensors, targets = {}, set()
    for module in json_of([kbit, "inspect", model, "--json"])["modules"]:
        if module["storage"] == "nf4":
            outputs, inputs = module["shape"]
            targets.add(module["name"].rpartition(".")[2])
            for factor, shape in {"A": (16, inputs), "B": (outputs, 16)}.items():
                values = generator.normal(0, 0.01, shape).astype(np.float32)
                tensors[f"base_model.model.{module['name']}.lora_{factor}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 16, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@dataclass(frozen=True)
class Contest:
    kbit: Path
    threads: int
    clients: int
    rounds: int

    def ours(self, model: str) -> Command:
        return [
            *(
                self.kbit,
                "serve",
                checkpoint_folder(model),
                "--served-model-name",
                "m",
                "--device",
                "cpu",
            ),
            *("--threads", self.threads, "--max-num-seqs", self.clients),
            *("--max-num-batched-tokens", CHUNK),
        ]

    def theirs(self, peer: LlamaCpp, setting: Setting) -> Command:
        return peer.server_command(setting, self.threads, self.clients, 2 * TOKENS + 32)

    def fastest(self, peer: LlamaCpp, settings: list[Setting], tokens: int) -> Setting:
        """Finds the fastest type under one kind of attention, then the faster attention for it."""

        @cache
        def trial(setting: Setting) -> float:
            with running(self.theirs(peer, setting)) as port:
                rate = Load(port, self.clients).rate(tokens)
            note(f"  llama.cpp, {setting}: {rate:.1f} tokens/s")
            return rate

        def best(candidates: list[Setting]) -> Setting:
            return max(candidates, key=trial) if len(candidates) > 1 else candidates[0]

        kind = best([s for s in settings if s.flash_attention == settings[0].flash_attention]).type
        return best([setting for setting in settings if setting.type == kind])

    def against_peer(self, model: str, peer: LlamaCpp, setting: Setting) -> Row:
        with running(self.ours(model)) as our_port, running(self.theirs(peer, setting)) as port:
            ours, theirs = Load(our_port, self.clients), Load(port, self.clients)
            rates = take_turns(ours.rate, theirs.rate, self.rounds)
        return {
            "Model": Path(model).name,
            "Task": f"Serving {self.clients} clients",
            **compare_rates("llama.cpp", *rates),
            "kbit, first token, s": figure(*ours.waits),
            "llama.cpp, first token, s": figure(*theirs.waits),
            "llama.cpp's fastest setting": str(setting),
        }

    def with_adapters(self, model: str) -> Row:
        with TemporaryDirectory() as folder:
            for name in ADAPTERS:
                write_adapter(self.kbit, model, Path(folder, name))
            modules = [f"{name}={folder}/{name}" for name in ADAPTERS]
            with running([*self.ours(model), "--lora-modules", *modules]) as port:
                loads = Load(port, self.clients, ADAPTERS), Load(port, self.clients)
                adapted, plain = take_turns(loads[0].rate, loads[1].rate, self.rounds)
                pause, chunk = longest_pause(port), one_chunk(port)
        return {
            "Model": Path(model).name,
            "Clients": str(self.clients),
            "Four adapters": figure(*adapted),
            "No adapter": figure(*plain),
            **ratios(adapted, plain),
            "Longest pause, s": figure(pause),
            "Mean prefill chunk, s": figure(chunk),
        }


def longest_pause(port: int) -> float:
    with ThreadPoolExecutor() as pool:
        steady = pool.submit(stream, port, "m", 8, 2 * TOKENS)
        time.sleep(0.2)
        long = stream(port, "m", LONG_PROMPT, 1)
        times = steady.result()
    if not times[1] < long[0] < long[1] < times[-1]:
        sys.exit("the stream did not last as long as the long prompt")
    return max(b - a for a, b in itertools.pairwise(times[1:]))


def one_chunk(port: int) -> float:
    """The mean time of the long prompt's chunks, when it runs alone."""
    times = stream(port, "m", LONG_PROMPT, 1)
    return (times[1] - times[0]) * CHUNK / LONG_PROMPT


def main() -> None:
    parser = make_parser(__doc__, [SMALL_MODEL, LARGE_MODEL])
    add = parser.add_argument
    add("--clients", nargs="+", type=positive, default=[4, 16], help="(default: %(default)s)")
    add("--only", choices=["peer", "adapters"], help="one of the two comparisons")
    add("--peer-types", nargs="+", default=TYPES, help="to try in llama.cpp (default: %(default)s)")
    add("--peer-flash-attention", choices=["on", "off"], help="(default: try both)")
    add(
        "--trial-tokens",
        type=positive,
        default=TOKENS,
        help="in the untimed trials that choose llama.cpp's setting (default: %(default)s)",
    )
    options = parser.parse_args()

    peer = LlamaCpp(options.kbit) if options.only != "adapters" else None
    machine = Machine.probe(options)
    contests = [Contest(options.kbit, machine.threads, n, options.rounds) for n in options.clients]
    for model in options.models:
        note(model)
        if peer:
            settings = [
                setting
                for setting in peer.settings(model, options.peer_types)
                if options.peer_flash_attention in (None, setting.flash_attention)
            ]
            rows = [
                each.against_peer(model, peer, each.fastest(peer, settings, options.trial_tokens))
                for each in contests
            ]
            machine.report("serving", rows, peer.version)
        if options.only != "peer":
            machine.report("serving_adapters", [contests[-1].with_adapters(model)])


if __name__ == "__main__":
    main()
