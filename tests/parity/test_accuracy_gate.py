"""The fast arithmetic may cost only a small fraction of what 4-bit weights cost."""

import functools
import itertools
import shutil
from dataclasses import dataclass

import pytest
import torch
from safetensors import safe_open

MAX_KL_FRACTION = 0.02
MAX_PERPLEXITY_CHANGE = 0.006


@dataclass
class Gate:
    kl_fraction: float
    perplexity_change: float


@functools.cache
def mean_kl(first, second):
    """KL(first || second) for each position, from saved logits that may not fit in memory."""
    with safe_open(first, "pt") as first_file, safe_open(second, "pt") as second_file:
        sides = first_file.get_slice("logits"), second_file.get_slice("logits")
        windows = sides[0].get_shape()[0]
        total = 0.0
        for window in range(windows):
            p, q = (torch.log_softmax(side[window], -1) for side in sides)
            total += (p.exp() * (p - q)).sum(-1).mean().item()
    return total / windows


@pytest.fixture(scope="module")
def evaluate(kbit, smollm2, tmp_path_factory):
    """Gives a result and the file of its logits. Several cases share the exact ones."""
    folder = tmp_path_factory.mktemp("logits")
    names = itertools.count()

    @functools.cache
    def run(text, windows, quant, compute):
        file = folder / str(next(names))
        model = [smollm2, "--quant", quant]
        if quant == "q4_k_m":
            model = [folder / "model.gguf"]
            if not model[0].exists():
                kbit.json("export", smollm2, "--type", quant, "-o", model[0])
        options = ["--compute-dtype", compute, "--save-logits", file]
        result = kbit.json("eval", *model, "--text", text, "--max-windows", windows, *options)
        assert result["windows"] == windows
        return result, file

    yield run
    shutil.rmtree(folder)


@pytest.fixture
def measure(evaluate, figure):
    def run(*sample, quant="nf4", compute="auto"):
        _, unquantized_logits = evaluate(*sample, "none", "float32")
        exact, exact_logits = evaluate(*sample, quant, "float32")
        fast, fast_logits = evaluate(*sample, quant, compute)
        # Formats that lose less than NF4 are allowed as much as it is.
        _, yardstick = evaluate(*sample, quant if quant == "fp4" else "nf4", "float32")
        cost_of_weights = mean_kl(unquantized_logits, yardstick)
        cost_of_arithmetic = mean_kl(exact_logits, fast_logits)
        fast_logits.unlink()
        gate = Gate(
            cost_of_arithmetic / cost_of_weights, fast["perplexity"] / exact["perplexity"] - 1
        )
        figure(
            f"{sample[0].name}, {sample[1]} windows, {quant}, {fast['model']['isa']}: "
            f"KL(exact || {compute}) {cost_of_arithmetic:.5f} is {gate.kl_fraction:.2%} of "
            f"the 4-bit weights' KL {cost_of_weights:.4f}; perplexity {fast['perplexity']:.3f} "
            f"against {exact['perplexity']:.3f} ({gate.perplexity_change:+.2%})"
        )
        return gate

    return run


def test_the_short_form_on_the_repositorys_own_text(measure, prose):
    # Two windows are too few for the perplexity, whose sampling noise is near its limit.
    assert measure(prose, 2).kl_fraction <= MAX_KL_FRACTION


@pytest.mark.parametrize("quant", ["q4_k_m", "w4a16", "fp8", "none"])
def test_other_formats_on_the_repositorys_own_text(measure, prose, quant):
    assert measure(prose, 2, quant=quant).kl_fraction <= MAX_KL_FRACTION


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quant", "compute"),
    [
        *((quant, "auto") for quant in ("nf4", "fp4", "q4_k_m", "w4a16", "fp8", "none")),
        *(("nf4", compute) for compute in ("bfloat16", "float16")),
    ],
)
def test_forty_windows_of_wikitext(measure, wikitext, quant, compute):
    gate = measure(wikitext, 40, quant=quant, compute=compute)
    assert gate.kl_fraction <= MAX_KL_FRACTION
    assert abs(gate.perplexity_change) <= MAX_PERPLEXITY_CHANGE
