import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from support import families, oracle, tiny_configs
from support.checkpoints import write_byte_tokenizer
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
    """How far kbit's logits are from those of `original`, as a fraction of their range."""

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
    """Gives the random model of one of `tiny_configs.ALL`. Do not change it."""
    return functools.cache(lambda name: families.make(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def base(family, llama):
    """The folder of a family's model, or of the Llama for None."""
    return lambda name: family(name).folder if name else llama


@pytest.fixture(scope="session")
def gemma_with_vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_configs.SIZES | tiny_configs.GEMMA3,
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 32},
        mm_tokens_per_image=4,
    )
    oracle.randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


@pytest.fixture
def train(kbit, prose, tmp_path):
    """Takes one large step, and gives the adapter's folder."""
    data = tmp_path / "rows.jsonl"
    data.write_text(json.dumps({"text": prose.read_text()[:100]}))

    def run(model, *options, output="trained"):
        step = ["--max-steps", 1, "--learning-rate", 0.02, "--lora-r", 4]
        kbit("train", model, "--data", data, "-o", tmp_path / output, *step, *options)
        return tmp_path / output

    return run


@pytest.fixture
def export(kbit, tmp_path):
    """Runs `kbit export` into a new file, and gives that."""
    numbers = itertools.count()

    def run(model, *options):
        path = tmp_path / f"exported-{next(numbers)}.gguf"
        kbit("export", model, "-o", path, *options)
        return path

    return run


@pytest.fixture
def exportable(request, monkeypatch, tmp_path):
    """Saves the random model of one of `tiny_configs.EXPORTABLE`, and gives its folder."""

    def make(name):
        if name in tiny_configs.RUNNABLE:
            kind, settings = tiny_configs.RUNNABLE[name]
            return families.save_native(tmp_path / "model", kind, **settings)
        if name == "vision":
            return request.getfixturevalue("gemma_with_vision")
        # llama.cpp tells the two Baichuans apart by their depth.
        layers = {"baichuan2-13b": 40, "baichuan-32-layers": 32}.get(name, 2)
        monkeypatch.setitem(tiny_configs.SIZES, "num_hidden_layers", layers)
        return families.make(tmp_path, name).folder

    return make
