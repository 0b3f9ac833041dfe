"""GGUF as a container: its blocks, its names on disk and on the hub, and its text settings."""

import json
import shutil
from contextlib import chdir

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file
from transformers import AutoTokenizer, GenerationConfig

from support import vocabularies
from support.checkpoints import read_json
from support.gguf_models import (
    byte_tokenizer,
    keys_of_sentencepiece,
    keys_of_tokenizer,
    write_gguf,
    write_llama,
)
from support.mock_hub import COMMIT, MODEL, MockHub, put_in_cache
from support.vocabularies import awkward_text

QUANTIZED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4".split()
GREEDY = ["--prompt", "Hi", "--raw", "--max-tokens", 4, "--temperature", 0]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = [{"role": "user", "content": "Hi"}]


def random_blocks(kind, width):
    """Random bytes, less the blocks whose scales are NaN or huge."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = width * width // weights
    blocks = np.random.default_rng(kind).integers(0, 256, (4 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        is_sound = (np.abs(gguf.dequantize(blocks, kind)) < 1e12).all(axis=1)
    if kind == Type.NVFP4:
        is_sound &= (blocks[:, :4] & 127 != 127).all(axis=1)
    if kind == Type.MXFP4:
        is_sound &= blocks[:, 0] != 255
    return blocks[is_sound][:count].reshape(width, -1)


def test_every_type_has_the_values_of_the_gguf_package(kbit, tmp_path):
    places = [(layer, name) for layer in range(6) for name in ["gate", "up", "down"]]
    stored = [(random_blocks(Type[name], 512), Type[name]) for name in QUANTIZED]
    values = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    stored += [(gguf.quantize(values, kind), kind) for kind in [Type.F16, Type.BF16]]
    given = dict(zip(places, stored, strict=False))
    tensors = {f"blk.{layer}.ffn_{name}": pair for (layer, name), pair in given.items()}
    path = write_llama(tmp_path / "x.gguf", tensors=tensors, width=512, layers=6, alignment=256)
    kbit("merge", path, "-o", tmp_path / "out", "--output-dtype", "float32")
    ours = load_file(tmp_path / "out/model.safetensors")
    for (layer, name), (blocks, kind) in given.items():
        weights = ours[f"model.layers.{layer}.mlp.{name}_proj.weight"]
        assert np.array_equal(weights, gguf.dequantize(blocks, kind)), kind.name


def test_files_that_cannot_be_used(kbit, tmp_path):
    def error(**options):
        return kbit.error("run", write_llama(tmp_path / "x.gguf", width=256, **options), *GREEDY)

    assert "big-endian" in error(endianess=gguf.GGUFEndian.BIG)
    grid = error(tensors={"blk.0.ffn_up": (np.zeros((256, 66), np.uint8), Type.IQ2_XXS)})
    assert "'blk.0.ffn_up.weight' has the type IQ2_XXS" in grid
    nan = error(tensors={"blk.0.ffn_up": (np.full((256, 144), 255, np.uint8), Type.Q4_K)})
    assert "blk.0.ffn_up.weight" in nan
    assert "NaN" in nan


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A repository as people publish them: F16 whole, F32 in two parts, and files of no use."""
    folder = tmp_path_factory.mktemp("published")
    (folder / "F32").mkdir()
    write_llama(folder / "F32/tiny-F32.gguf", split_max_tensors=6)
    write_llama(folder / "tiny.f16.gguf")
    for name in ["mmproj-F16.gguf", "tiny-Q4_K_M.gguf", "config.json"]:
        (folder / name).write_text("{}")
    return folder


@pytest.fixture
def online(kbit, published, tmp_path):
    with MockHub(published) as hub:
        yield kbit.with_variables(HF_HOME=tmp_path, HF_HUB_OFFLINE=0, HF_ENDPOINT=hub.url)


def test_a_tag_downloads_only_its_files(kbit, online, published, tmp_path):
    def cached():
        return sorted(file.name for file in tmp_path.glob("hub/*/snapshots/*/**/*.*"))

    expected = kbit("run", published / "tiny.f16.gguf", *GREEDY).stdout
    assert "F32, Q4_K_M, F16" in online.error("run", MODEL, *GREEDY)
    assert "no GGUF model for 'Q8_0'" in online.error("run", f"{MODEL}:Q8_0", *GREEDY)
    assert "no GGUF model for 'x.gguf'" in online.error("run", f"{MODEL}/x.gguf", *GREEDY)
    assert cached() == []
    assert online("run", f"{MODEL}:f32", *GREEDY).stdout == expected
    assert cached() == ["tiny-F32-00001-of-00002.gguf", "tiny-F32-00002-of-00002.gguf"]

    offline = online.with_variables(HF_HUB_OFFLINE=1)
    for name in [f"hf.co/{MODEL}:F32", f"{MODEL}/F32/tiny-F32-00002-of-00002.gguf"]:
        assert offline("run", name, *GREEDY).stdout == expected
    assert "HF_HUB_OFFLINE" in offline.error("run", f"{MODEL}:F16", *GREEDY)


def test_a_hub_cache_that_has_no_listing(kbit, published, tmp_path):
    put_in_cache(tmp_path, MODEL, published)
    kbit.with_variables(HF_HOME=tmp_path)("run", f"{MODEL}:F32", *GREEDY)


def test_an_adapter_finds_its_base_on_the_hub(online, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "One step is enough."}))
    adapter, data = tmp_path / "adapter", ["--data", tmp_path / "rows.jsonl"]
    online("train", f"{MODEL}:f16", *data, "-o", adapter, "--max-steps", 1)
    config = read_json(adapter / "adapter_config.json")
    assert config["base_model_name_or_path"] == f"{MODEL}/tiny.f16.gguf"
    assert config["revision"] == COMMIT
    assert f"base_model: {MODEL}\n" in (adapter / "README.md").read_text()
    offline = online.with_variables(HF_HUB_OFFLINE=1)
    offline("run", adapter, *GREEDY)
    assert "warning" not in offline("run", f"{MODEL}:F16", "--adapter", adapter, *GREEDY).stderr


def test_an_adapter_finds_its_base_from_another_folder(kbit, train, published):
    with chdir(published):
        adapter = train("F32")
        expected = kbit("run", ".:f32", "--adapter", adapter, *GREEDY).stdout
    assert kbit("run", adapter, *GREEDY).stdout == expected


def test_no_output_touches_the_file_or_its_neighbours(kbit, published, train, tmp_path):
    folder = shutil.copytree(published / "F32", tmp_path / "models")
    (folder / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    first, second = sorted(folder.glob("*.gguf"))
    adapter = train(first)
    for model in [first, folder, adapter]:
        assert "an input" in kbit.error("export", model, "-o", second, "--overwrite")
    for _ in range(2):
        kbit("merge", adapter, "-o", folder, "--overwrite")
    assert all(file.read_bytes() == content for file, content in before.items())


@pytest.fixture
def chat_ids(kbit, tmp_path):
    def run(model, **request):
        (tmp_path / "chat.json").write_text(json.dumps({"messages": QUESTION} | request))
        return kbit.json("tokenize", model, "--messages", tmp_path / "chat.json")["ids"]

    return run


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_transformers_reads_the_tokenizer_of_a_merge(kbit, chat_ids, tmp_path, kind):
    if kind == "sentencepiece":
        keys = keys_of_sentencepiece(vocabularies.write_sentencepiece(tmp_path))
    else:
        keys = keys_of_tokenizer(vocabularies.PIPELINES["qwen"](), model="gpt2", pre="qwen2")
    path = write_llama(tmp_path / "x.gguf", keys | {"tokenizer.chat_template": CHATML})
    kbit("merge", path, "-o", tmp_path / "out")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out")
    text = awkward_text(1)[:5000]
    (tmp_path / "text").write_bytes(text.encode())
    chat = theirs.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    for model in [path, tmp_path / "out"]:
        assert kbit.json("tokenize", model, "--text", tmp_path / "text")["ids"] == theirs.encode(
            text
        )
        assert chat_ids(model) == chat


SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|over|>", "<|endoftext|>", "<|end|>", "<|return|>"]
SPECIAL += ["<|call|>", "<|tool_response>"]
ID = {token: 257 + number for number, token in enumerate(SPECIAL)}


def test_stop_tokens_and_sampling(kbit, tmp_path):
    keys = byte_tokenizer(*SPECIAL, eos_token_id=ID["</s>"]) | {
        "tokenizer.chat_template": CHATML,
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
    }
    kbit("merge", write_llama(tmp_path / "x.gguf", keys), "-o", tmp_path / "out")
    config = GenerationConfig.from_pretrained(tmp_path / "out")
    ends = ["</s>", "<|over|>", "<|endoftext|>", "<|return|>", "<|call|>", "<|tool_response>"]
    assert config.eos_token_id == [ID[token] for token in ends]
    assert (config.do_sample, config.temperature, config.top_k) == (True, 0.7, 20)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_has_at_most_one_bos(chat_ids, tmp_path, adds_bos, start):
    keys = byte_tokenizer(*SPECIAL, bos_token_id=ID["<s>"], add_bos_token=adds_bos)
    ids = chat_ids(
        write_gguf(tmp_path / "x.gguf", keys | {"tokenizer.chat_template": start + CHATML})
    )
    expected = [ID["<s>"]] * (adds_bos or start != "") + [ID["<|im_start|>"]]
    assert ids[: len(expected)] == expected


def test_named_templates(kbit, chat_ids, tmp_path):
    templates = {
        "tokenizer.chat_template": "chatml",
        "tokenizer.chat_template.tool_use": "{{ 'ab' }}",
    }
    path = write_gguf(tmp_path / "x.gguf", byte_tokenizer() | templates)
    assert chat_ids(path, tools=[{"type": "function", "function": {"name": "f"}}]) == [256]
    (tmp_path / "plain.json").write_text(json.dumps({"messages": QUESTION}))
    assert "only a name" in kbit.error("tokenize", path, "--messages", tmp_path / "plain.json")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pre": "kimi-k2"}, "tokenizer.ggml.pre is 'kimi-k2'"),
        ({"pre": None}, "tokenizer.ggml.pre does not say"),
        ({"model": "t5"}, "tokenizer.ggml.model is 't5'"),
        ({"tokens": None}, "lacks tokenizer.ggml.tokens"),
        ({"tokens": ["a", "a"]}, "has 'a' twice"),
        ({"tokens": [b"\xff"]}, "invalid UTF-8"),
        ({"token_type": [1]}, "has 1 items for 257 tokens"),
        ({"merges": None}, "lacks the key tokenizer.ggml.merges"),
        ({"merges": ["ab"]}, "not a pair"),
        ({"add_eos_token": "yes"}, "add_eos_token is not a boolean"),
        ({"normalizer.lowercase": True}, "lowercase is set"),
    ],
)
def test_tokenizers_that_cannot_be_used(kbit, tmp_path, changes, words):
    path = write_gguf(tmp_path / "x.gguf", byte_tokenizer(**changes))
    assert words in kbit.error("tokenize", path, "--prompt", "Hi")
