import functools
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import families, oracle
from support.program import SHARED_DATA


@pytest.fixture(scope="session")
def prose():
    """Something over a thousand tokens of plain English, written for these tests."""
    return Path(__file__).with_name("prose.txt")


@pytest.fixture(scope="session")
def wikitext():
    path = SHARED_DATA / "text/wikitext-2-test.txt"
    if not path.exists():
        pytest.skip("WikiText-2 is not present")
    return path


@pytest.fixture
def evaluate(kbit, prose, tmp_path):
    """The JSON result of `kbit eval` on the prose, with `input_ids` and `logits` added."""

    def run(model, *options, context, windows=1):
        saved = tmp_path / "logits.safetensors"
        size = ["--context", context, "--max-windows", windows]
        arguments = ["--text", prose, *size, "--save-logits", saved, "--overwrite", *options]
        return kbit.json("eval", model, *arguments) | load_file(saved)

    return run


@pytest.fixture
def logits_of(evaluate):
    """The bytes of kbit's logits for a short text, for comparing bit for bit."""

    def run(model, *options):
        logits = evaluate(model, *options, context=40)["logits"]
        assert np.isfinite(logits).all()
        assert np.ptp(logits) > 0
        # Adding zero makes -0 into +0.
        return (logits + 0.0).tobytes()

    return run


@pytest.fixture
def error_against(evaluate):
    """How far kbit's logits are from those of `original`, as a share of their range."""

    def measure(original, folder, *options):
        context, windows = (48, 1) if oracle.is_int8(original) else (150, 2)
        ours = evaluate(folder, *options, context=context, windows=windows)
        expected = oracle.logits(original, ours["input_ids"])
        return np.abs(ours["logits"] - expected).max() / np.ptp(expected)

    return measure


@pytest.fixture
def save(tmp_path):
    """Saves a random Llama, with the arguments of `oracle.save_llama`, and gives its folder."""
    return lambda *args, **changes: oracle.save_llama(tmp_path / "model", *args, **changes)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A random bfloat16 Llama with grouped heads and biases. Do not change it."""
    folder = tmp_path_factory.mktemp("llama")
    return oracle.save_llama(folder, num_key_value_heads=2, attention_bias=True)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the random model of one of `families.ALL`. Do not change it."""
    return functools.cache(lambda name: families.make(tmp_path_factory.mktemp(name), name))
