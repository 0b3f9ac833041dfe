"""What each format costs on a text: kbit beside transformers with bitsandbytes.

Both score the same windows of ids. KL is from that side's own unquantized model in float32. kbit
uses its default, fast arithmetic. Its peer computes in float32, and takes a window in one call,
so in int8 it finds outliers over the whole window. Logits wait on disk, at most two sets at once:
4 GB each for 40 windows of SmolLM2.
"""

import argparse
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from bench.common import (
    SMALL_MODEL,
    TRANSFORMERS,
    Command,
    Machine,
    cache_folder,
    checkpoint_folder,
    json_of,
    make_parser,
    note,
    positive,
    versions,
)


@dataclass(frozen=True)
class Format:
    quant: str
    nested: bool = False


UNQUANTIZED = Format("none")
FORMATS = {
    "NF4": Format("nf4"),
    "NF4, nested": Format("nf4", nested=True),
    "FP4": Format("fp4"),
    "int8": Format("int8"),
}


@dataclass(frozen=True)
class Sample:
    #: [windows, context]
    ids: torch.Tensor
    #: How many ids at the end of each window are scored.
    scored: int

    def score(self, logits: Iterable[torch.Tensor], reference: Iterable[torch.Tensor]) -> list[str]:
        """Perplexity, and KL(reference || logits). Both come one window at a time."""
        loss = kl = 0.0
        for ids, *sides in zip(self.ids, logits, reference, strict=True):
            log_q, log_p = (side[-self.scored - 1 : -1].log_softmax(-1) for side in sides)
            loss += torch.nn.functional.nll_loss(log_q, ids[-self.scored :]).item()
            kl += (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()
        return [f"{math.exp(loss / len(self.ids)):.3f}", f"{kl / len(self.ids):.4f}"]


def saved(file: Path, name: str = "logits") -> Iterator[torch.Tensor]:
    """A saved tensor, one window at a time."""
    with safe_open(file, "pt") as tensors:
        windows = tensors.get_slice(name)
        for window in range(windows.get_shape()[0]):
            yield windows[window]


def measure_kbit(evaluate: Command, scratch: Path) -> tuple[Sample, list[list[str]]]:
    """The windows that kbit cut, and its scores: unquantized, then in each format."""
    reference, other = scratch / "reference", scratch / "other"
    note("  kbit, unquantized")
    exact = ["--quant", "none", "--compute-dtype", "float32"]
    result = json_of([*evaluate, *exact, "--save-logits", reference])
    ids = torch.stack(list(saved(reference, "input_ids")))
    sample = Sample(ids, result["tokens"] // result["windows"])
    scores = [sample.score(saved(reference), saved(reference))]
    for name, form in FORMATS.items():
        note(f"  kbit, {name}")
        storage = ["--quant", form.quant, f"--double-quant={form.nested}"]
        json_of([*evaluate, *storage, "--save-logits", other])
        scores.append(sample.score(saved(other), saved(reference)))
        other.unlink()
    reference.unlink()
    return sample, scores


def peer_logits(folder: Path, form: Format, sample: Sample) -> Iterator[torch.Tensor]:
    settings: dict[str, Any] = {"dtype": torch.float32, "device_map": "cpu"}
    if form.quant == "int8":
        settings["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    elif form != UNQUANTIZED:
        settings["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=form.quant,
            bnb_4bit_use_double_quant=form.nested,
            bnb_4bit_compute_dtype=torch.float32,
        )
    model = AutoModelForCausalLM.from_pretrained(folder, **settings)
    for module in model.modules():
        # Otherwise, on some CPUs, the first pass repacks 4-bit layers with bfloat16 scales.
        module.support_avx512bf16_for_cpu = False
    for ids in sample.ids:
        yield model(ids[None], use_cache=False).logits[0]


def measure_peer(folder: Path, sample: Sample, scratch: Path) -> list[list[str]]:
    note("  transformers, unquantized")
    files = [scratch / f"window-{window}" for window in range(len(sample.ids))]
    for file, logits in zip(files, peer_logits(folder, UNQUANTIZED, sample), strict=True):
        torch.save(logits, file)
    scores = [sample.score(map(torch.load, files), map(torch.load, files))]
    for name, form in FORMATS.items():
        note(f"  transformers, {name}")
        scores.append(sample.score(peer_logits(folder, form, sample), map(torch.load, files)))
    return scores


def report(model: str, options: argparse.Namespace, machine: Machine) -> None:
    note(model)
    folder = checkpoint_folder(model)
    size: Command = ["--context", options.context, "--max-windows", options.windows]
    evaluate: Command = [options.kbit, "eval", folder, "--text", options.text, *size]
    # The system's temporary folder may be in memory.
    cache_folder().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=cache_folder()) as scratch:
        how: Command = ["--threads", machine.threads, "--json"]
        sample, ours = measure_kbit([*evaluate, *how], Path(scratch))
        theirs = measure_peer(folder, sample, Path(scratch))

    windows, context = sample.ids.shape
    rows = [
        {
            "Model": Path(model).name,
            "Format": name,
            "Perplexity, kbit": our[0],
            "Perplexity, bitsandbytes": their[0],
            "KL, kbit": our[1],
            "KL, bitsandbytes": their[1],
        }
        for name, our, their in zip(["Unquantized", *FORMATS], ours, theirs, strict=True)
    ]
    text = f"{windows} windows of {context} tokens of {options.text.name}"
    machine.report("quality", rows, *versions(*TRANSFORMERS), text)


def main() -> None:
    parser = make_parser(__doc__, [SMALL_MODEL], timed=False)
    add = parser.add_argument
    add("--text", type=Path, required=True, help="a UTF-8 file, such as WikiText-2's test set")
    add("--windows", type=positive, default=40, help="the most to score (default: %(default)s)")
    add("--context", type=positive, default=512, help="ids in a window (default: %(default)s)")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"--text {options.text} is not a file")

    # bitsandbytes would otherwise spend minutes compiling its CPU operations.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    machine = Machine.probe(options)
    torch.set_num_threads(machine.threads)
    torch.set_grad_enabled(False)
    for model in options.models:
        report(model, options, machine)


if __name__ == "__main__":
    main()
