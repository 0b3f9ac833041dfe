from pathlib import Path

import pytest
from safetensors.numpy import load_file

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
