"""Runs each fuzzer from its seeds. `make fuzz` builds the program and sets the variables."""

import gzip
import io
import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from support import gguf_models, tiny_configs, vocabularies
from support.program import ROOT, SHARED_DATA

FUZZER = Path(os.environ.get("KBIT_FUZZER", ""))
INPUTS = Path(__file__).with_name("inputs")
STORED = ROOT / "tests/stored/v1"
WEIGHTS = [
    {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32},
    {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]},
]
QUANTIZATION_CONFIGS = [
    {"quant_method": "gptq", "bits": 3, "group_size": -1, "dynamic": {"+:.*q_": {"bits": 8}}},
    {"quant_method": "awq", "bits": 4, "group_size": 32, "modules_to_not_convert": ["mlp"]},
    {"quant_method": "auto-round", "bits": 2, "extra_config": {"lm_head": {"group_size": 16}}},
    {"quant_method": "fp8", "weight_block_size": [32, 48], "ignored_layers": ["*.k_proj"]},
    {"quant_method": "mxfp4"},
    {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": {
            target: {"targets": [target], "weights": weights}
            for target, weights in zip(["Linear", "re:.*mlp"], WEIGHTS, strict=True)
        },
    },
]
pytestmark = pytest.mark.skipif(not FUZZER.name, reason="only `make fuzz` runs the fuzzers")


def files(folder, *patterns):
    return [(file.name, file.read_bytes()) for pattern in patterns for file in folder.glob(pattern)]


def pickles():
    base = torch.arange(24.0).reshape(4, 6)
    for tensors in (
        {"a": base.t(), "b": base[1:, ::2], "c": "row"},
        torch.nn.Linear(2, 2).state_dict(),
    ):
        for protocol in (2, 4):
            torch.save(tensors, saved := io.BytesIO(), pickle_protocol=protocol)
            yield "", saved.getvalue()


def configs():
    yield from files(STORED, "*/config.json", "*/model.safetensors", "*/*adapter*")
    small = tiny_configs.SIZES | {"hidden_size": 64, "intermediate_size": 64}
    for kind, settings in [*tiny_configs.NATIVE.values(), *tiny_configs.RUNNABLE.values()]:
        yield "config.json", small | settings | {"model_type": kind}
    llama = json.loads((STORED / "nf4/config.json").read_text())
    for settings in QUANTIZATION_CONFIGS:
        yield "config.json", llama | {"quantization_config": settings}
    for file in SHARED_DATA.glob("configs/**/*.json"):
        yield "config.json", file.read_bytes()


def tokenizers(folder):
    yield from files(STORED, "nf4/tokenizer*")
    for make in vocabularies.PIPELINES.values():
        whole = json.loads(make().to_str())
        vocabulary = {token: i for token, i in whole["model"]["vocab"].items() if i < 420}
        merges = [pair for pair in whole["model"]["merges"] if "".join(pair) in vocabulary]
        whole["model"] |= {"vocab": vocabulary, "merges": merges}
        yield "tokenizer.json", whole
    vocabularies.write_sentencepiece(folder, vocab_size=420)
    yield from files(folder, "tokenizer.model")
    tekken = json.loads(vocabularies.write_tekken(folder, "v13").read_text())
    tekken["config"]["default_vocab_size"] = 320
    yield "tekken.json", tekken | {"vocab": tekken["vocab"][:300]}
    vocabularies.write_tiktoken(folder)
    yield (
        "tokenizer.model",
        b"".join((folder / "tokenizer.model").read_bytes().splitlines(True)[:300]),
    )


def gguf_files(folder):
    """A model, each kind of tokenizer, and a block of each type."""
    yield "", gguf_models.write_llama(folder / "x.gguf", width=8).read_bytes()
    pieces = vocabularies.write_sentencepiece(folder, vocab_size=420)
    template = {"tokenizer.chat_template": "{{ messages[-1].content }}</s>"}
    for keys in (
        gguf_models.keys_of_sentencepiece(pieces),
        gguf_models.byte_tokenizer("<bos>", "</s>", model="gemma4", bos_token_id=257),
    ):
        yield "", gguf_models.write_gguf(folder / "x.gguf", keys | template).read_bytes()
    for kind, (_, size) in gguf.GGML_QUANT_SIZES.items():
        block = {"block": (np.ones((1, size), np.uint8), kind)}
        yield "", gguf_models.write_gguf(folder / "x.gguf", {}, block).read_bytes()


def templates():
    """Those of real models, and the strings in the unit tests."""
    yield from files(SHARED_DATA, "chat-templates/*.jinja")
    for source in ROOT.glob("tests/text/jinja/*.cpp"):
        yield from (("", piece) for piece in source.read_bytes().split(b'"') if b"{" in piece[:2])


def rows():
    for name, content in files(SHARED_DATA, "sft/*") + files(STORED, "rows.jsonl"):
        head = b"".join(content.splitlines(True)[:2])
        suffix = Path(name).suffix
        yield f"rows{suffix}", json.loads(content)[:1] if suffix == ".json" else head
    yield "rows.jsonl.gz", gzip.compress(head)
    yield "rows.txt", "Né\r\n\r\nb".encode("utf-16")


@pytest.mark.parametrize("target", sorted(folder.name for folder in INPUTS.iterdir()))
def test_no_input_does_harm(target, tmp_path, figure):
    seeds = {
        "safetensors": lambda: files(STORED, "adamw/*.safetensors"),
        "pickle": pickles,
        "gguf": lambda: gguf_files(tmp_path),
        "config": configs,
        "tokenizer": lambda: tokenizers(tmp_path),
        "jinja": templates,
        "data": rows,
        "checkpoint": lambda: files(STORED, "adamw/checkpoint-2/*"),
    }.get(target, list)()
    # It is kept, so that the next run goes on from there.
    corpus = FUZZER.parents[1] / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for number, (place, content) in enumerate(seeds):
        text = content if isinstance(content, bytes) else json.dumps(content).encode()
        (corpus / f"seed-{number}").write_bytes(place.encode() + b"\n" + text)

    limits = [
        f"-max_total_time={os.environ['KBIT_FUZZ_SECONDS']}",
        "-timeout=20",
        "-rss_limit_mb=3000",
    ]
    command = [FUZZER, *limits, f"-artifact_prefix={corpus}-", corpus, INPUTS / target]
    # The sanitizer's quarantine would count against the models' memory budget.
    variables = {
        "KBIT_FUZZ_TARGET": target,
        "ASAN_OPTIONS": "quarantine_size_mb=64",
        "HF_HUB_OFFLINE": "1",
    }
    result = subprocess.run(command, env=os.environ | variables, stderr=subprocess.PIPE)
    log = result.stderr.decode(errors="replace")
    assert result.returncode == 0, log[-6000:]
    figure(f"{target}: {log.splitlines()[-1]}")
