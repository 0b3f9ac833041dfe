"""KL against bits per weight: kbit's three quantization methods beside llama.cpp's 4-bit types.

llama-perplexity saves the predictions of the 16-bit model for the second half of each window. Both
sides are scored against that one file, each in its own fast arithmetic.
"""

import argparse
import re
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from bench.common import (
    SMALL_MODEL,
    Command,
    Machine,
    cache_folder,
    checkpoint_folder,
    json_of,
    make_parser,
    note,
    output_of,
    positive,
)
from bench.llama_cpp import TYPES, LlamaCpp
from bench.quality import saved

COLUMNS = ["Model", "Method", "Bits per weight", "KL", "Seconds"]
CONTEXT = 512
CALIBRATION_TOKENS = 16384


def seconds_of(command: Command) -> str:
    start = time.perf_counter()
    output_of(command)
    return f"{time.perf_counter() - start:.1f}"


def kl_from_reference(logits_file: Path, reference: Path) -> float:
    """The reference has sizes, ids, and for each token a step, a floor and 16-bit counts."""
    _, vocabulary, windows = map(int, np.fromfile(reference, np.int32, 3, offset=8))
    ids = np.fromfile(reference, np.int32, windows * CONTEXT, offset=20)
    if torch.cat(list(saved(logits_file, "input_ids"))).tolist() != ids.tolist():
        raise SystemExit("the two sides cut the text into different windows")
    token = np.dtype(
        [("step", "f4"), ("floor", "f4"), ("counts", "u2", vocabulary + vocabulary % 2)]
    )
    truth = np.memmap(reference, token, "r", 20 + ids.nbytes).reshape(windows, -1)
    total = 0.0
    for rows, logits in zip(truth, saved(logits_file), strict=True):
        log_p = rows["counts"][:, :vocabulary] * rows["step"][:, None] + rows["floor"][:, None]
        log_q = logits[CONTEXT // 2 : -1].log_softmax(-1).numpy()
        total += (np.exp(log_p) * (log_p - log_q)).sum(where=log_p > -16, dtype=np.float64)
    return total / truth.size


def bits_in_layers(file: Path) -> float:
    from gguf import GGUFReader

    matrices = [t for t in GGUFReader(file).tensors if t.name[:4] == "blk." and len(t.shape) == 2]
    return 8 * sum(t.n_bytes for t in matrices) / sum(t.n_elements for t in matrices)


class Comparison:
    def __init__(self, model: str, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.peer = options, scratch, LlamaCpp(options.kbit)
        self.checkpoint = checkpoint_folder(model)
        self.source, self.reference = scratch / "source.gguf", scratch / "reference"
        self.threads: Command = ["--threads", options.threads]
        output_of(self.peer.convert_command(self.checkpoint, self.source, "f16"))
        self.perplexity(self.source)

    def perplexity(self, file: Path, *more: str) -> str:
        text: Command = ["--file", self.options.text, "--chunks", self.options.windows]
        how: Command = ["--ctx-size", CONTEXT, "--kl-divergence-base", self.reference, *more]
        program = self.peer.program("llama-perplexity")
        return output_of([program, "--model", file, *text, *how, *self.threads])

    def gguf_row(self, name: str, command: Command, file: Path) -> list[str]:
        seconds = seconds_of(command)
        (kl,) = re.findall(r"Mean\s+KLD:\s+(\S+)", self.perplexity(file, "--kl-divergence"))
        return [name, f"{bits_in_layers(file):.2f}", f"{float(kl):.4f}", seconds]

    def kbit_rows(self) -> Iterator[list[str]]:
        kbit, folder, logits = self.options.kbit, self.scratch / "model", self.scratch / "logits"
        methods: dict[str, Command] = {"plain": [], "search": ["--quant-search"]}
        if data := self.options.calibration_data:
            methods["calibrated"] = ["--calibration-data", data]
        for block in self.options.block_sizes:
            for name, method in methods.items():
                how: Command = ["--quant-block-size", block, *method, *self.threads]
                seconds = seconds_of(
                    [kbit, "quantize", self.checkpoint, "-o", folder, "--overwrite", *how]
                )
                text: Command = ["--text", self.options.text, "--max-windows", self.options.windows]
                output_of([kbit, "eval", folder, *text, "--save-logits", logits, "--overwrite"])
                bits = json_of([kbit, "inspect", folder, "--json"])["bits_per_quantized_weight"]
                kl = kl_from_reference(logits, self.reference)
                yield [f"NF4 in blocks of {block}, {name}", f"{bits:.2f}", f"{kl:.4f}", seconds]

    def peer_rows(self) -> Iterator[list[str]]:
        file, matrix = self.scratch / "other.gguf", self.scratch / "importance.gguf"
        for kind in self.options.peer_types:
            command = [*self.peer.quantize_command(self.source, file, kind), self.options.threads]
            yield self.gguf_row(kind, command, file)
        if not self.options.calibration_data or self.options.no_calibrated_gguf:
            return
        gather: Command = [
            "--file",
            self.options.calibration_data,
            "--chunks",
            CALIBRATION_TOKENS // CONTEXT,
        ]
        program = self.peer.program("llama-imatrix")
        seconds = seconds_of(
            [program, "--model", self.source, *gather, "-o", matrix, *self.threads]
        )
        yield ["Gathering the importance matrix", "", "", seconds]
        for kind in self.options.peer_types:
            quantizer, *rest = self.peer.quantize_command(self.source, file, kind)
            command = [quantizer, "--imatrix", matrix, *rest, self.options.threads]
            yield self.gguf_row(f"{kind} with an importance matrix", command, file)
        export: Command = [self.options.kbit, "export", self.checkpoint, "-o", file, "--overwrite"]
        how: Command = ["--type", "q4_0", "--calibration-data", self.options.calibration_data]
        yield self.gguf_row("Q4_0 by kbit export, calibrated", [*export, *how, *self.threads], file)


def main() -> None:
    parser = make_parser(__doc__, [SMALL_MODEL], timed=False)
    add = parser.add_argument
    add("--text", type=Path, required=True, help="a UTF-8 file, such as WikiText-2's test set")
    add("--calibration-data", type=Path, help="a .txt file from another source")
    add("--windows", type=positive, default=40, help="to score (default: %(default)s)")
    add("--block-sizes", nargs="+", type=positive, default=[64, 32], help="(default: %(default)s)")
    add("--peer-types", nargs="*", default=TYPES, help="(default: %(default)s)")
    add("--no-calibrated-gguf", action="store_true", help="calibrate only NF4")
    options = parser.parse_args()
    machine = Machine.probe(options)
    options.threads = machine.threads
    cache_folder().mkdir(parents=True, exist_ok=True)
    for model in options.models:
        rows = []
        with TemporaryDirectory(dir=cache_folder()) as scratch:
            comparison = Comparison(model, options, Path(scratch))
            for side in (comparison.kbit_rows, comparison.peer_rows):
                for row in side():
                    note(", ".join(row))
                    rows.append(dict(zip(COLUMNS, [Path(model).name, *row], strict=True)))
        text = f"{options.windows} windows of {options.text.name}"
        machine.report("encoders", rows, comparison.peer.version, text)


if __name__ == "__main__":
    main()
