"""Token ids against tokenizers, sentencepiece, tiktoken and transformers."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, Qwen3_5Tokenizer
from transformers.integrations.mistral.tokenizer import MistralConverter

from support import checkpoints, gguf_models, vocabularies
from support.program import SHARED_DATA
from support.vocabularies import awkward_text, shared_tokenizer, write_settings

EDGES = ["", " ", "\n", " a", "  a  b ", "a▁", "<s>", "<|endoftext|> a", "<b>a", "a" * 5000]
NO_SPACES = "".join(random.Random(0).choices("aeinrst", k=20_000))


@pytest.fixture
def ids_of(kbit, tmp_path):
    def run(folder, text, *options):
        (tmp_path / "text").write_bytes(text.encode())
        return kbit.json("tokenize", folder, "--text", tmp_path / "text", *options)["ids"]

    return run


@pytest.fixture
def check(ids_of, prose):
    """Compares with `encode` on every kind of text, less the matches of the regex `without`."""

    def compare(folder, encode, *options, without=None, whole_wikitext=False):
        wikitext = SHARED_DATA / "text/wikitext-2-test.txt"
        english = (wikitext if wikitext.exists() else prose).read_text("utf-8")
        english = english if whole_wikitext else english[:50_000]
        for given in [
            *EDGES,
            NO_SPACES,
            " " * 5000 + "a",
            awkward_text(1),
            awkward_text(2),
            english,
        ]:
            text = re.sub(without, "_", given) if without else given
            ours, expected = ids_of(folder, text, *options), encode(text)
            # pytest would take minutes to show the difference between two long lists.
            pairs = enumerate(zip(ours, expected, strict=False))
            first = next((i for i, (a, b) in pairs if a != b), min(len(ours), len(expected)))
            around = slice(max(first - 5, 0), first + 5)
            assert ours[around] == expected[around], f"at id {first} of {text[:20]!r}"

    return compare


@pytest.fixture(scope="module")
def gpt2():
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]
    return checkpoints.download("openai-community/gpt2", files)


def encoder_of(folder):
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: original.encode_batch_fast([text])[0].ids


@pytest.mark.parametrize("name", ["smollm2", "gpt2", "phi-2", "llama-2", "phi-3-mini"])
def test_real_tokenizer_json(check, request, name):
    from_hub = name in ("smollm2", "gpt2")
    folder = request.getfixturevalue(name) if from_hub else shared_tokenizer(name)
    check(folder, encoder_of(folder), whole_wikitext=True)


@pytest.mark.parametrize("name", vocabularies.PIPELINES)
def test_the_pipelines_of_other_families(check, tmp_path, name):
    vocabularies.PIPELINES[name]().save(str(tmp_path / "tokenizer.json"))
    check(tmp_path, encoder_of(tmp_path))


def test_real_vocab_and_merges(check, gpt2, tmp_path):
    for name in ["config.json", "vocab.json", "merges.txt"]:
        shutil.copy(gpt2 / name, tmp_path)
    check(tmp_path, encoder_of(gpt2), whole_wikitext=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "add_bos_token": True},
        {"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": ["<|im_start|>"]},
    ],
    ids=["gpt2", "qwen2"],
)
def test_vocab_and_merges_by_class(check, tmp_path, settings):
    vocabularies.PIPELINES["qwen"]().model.save(str(tmp_path))
    size = len(checkpoints.read_json(tmp_path / "vocab.json"))
    added = {"<|endoftext|>": size, "<think>": size + 1, "<|im_start|>": size + 2}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    write_settings(tmp_path, **settings)
    check(tmp_path, AutoTokenizer.from_pretrained(tmp_path).encode)


def test_qwen3_5_counts_combining_marks_as_letters_whatever_class_it_names(check, ids_of, tmp_path):
    # Only the split pattern decides whether this merge, of a letter and a mark, can apply.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: i for i, token in enumerate([*alphabet, "xÌ", "<|endoftext|>"])}
    models.BPE(vocabulary, [("x", "Ì")]).save(str(tmp_path))
    write_settings(tmp_path, tokenizer_class="Qwen2Tokenizer")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5"}))
    encode = Qwen3_5Tokenizer(vocab=vocabulary, merges=[("x", "Ì")]).encode
    assert ids_of(tmp_path, "x\u0301")[0] == encode("x\u0301")[0] == vocabulary["xÌ"]
    check(tmp_path, encode)


NAMED = "</?s>|<unk>"


@pytest.mark.parametrize(
    ("name", "start", "added"),
    [
        ("llama-2", [1], NAMED),
        ("baichuan2", [], NAMED),
        ("chatglm3", [64790, 64792], r"<\|user\|>"),
    ],
)
def test_real_sentencepiece(check, tmp_path, name, start, added):
    for file in ["tokenizer.model", "tokenizer_config.json"]:
        shutil.copy(shared_tokenizer(name) / file, tmp_path)
    original = SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    check(tmp_path, lambda text: start + original.encode(text), without=added, whole_wikitext=True)


@pytest.mark.parametrize(
    "options",
    [
        {"user_defined_symbols": "<b>,<br>,<,▁▁,'s", "control_symbols": "<think>"},
        {"remove_extra_whitespaces": True, "byte_fallback": False},
        {"add_dummy_prefix": False, "split_by_whitespace": False},
    ],
    ids=["symbols", "spaces and unknowns", "no prefix"],
)
def test_options_of_sentencepiece(check, tmp_path, options):
    original = vocabularies.write_sentencepiece(tmp_path, **options)
    write_settings(tmp_path, tokenizer_class="LlamaTokenizer")
    check(tmp_path, original.encode, "--no-special-tokens", without=NAMED)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"model_type": "unigram"}, "unigram"),
        ({"normalization_rule_name": "nmt_nfkc"}, "character map"),
        ({"treat_whitespace_as_suffix": True}, "treat_whitespace_as_suffix"),
    ],
)
def test_other_sentencepiece_models_are_refused(kbit, tmp_path, options, name):
    vocabularies.write_sentencepiece(tmp_path, **options)
    write_settings(tmp_path, tokenizer_class="LlamaTokenizer")
    assert name in kbit.error("tokenize", tmp_path, "--prompt", "Hi")


@pytest.mark.parametrize(
    ("settings", "pieces"),
    [
        ({}, "<s> ▁a </s> ▁b"),
        ({"legacy": False}, "<s> ▁a </s> b"),
        ({"add_prefix_space": False}, "<s> a </s> b"),
        ({"add_bos_token": False, "add_eos_token": True}, "▁a </s> ▁b </s>"),
        ({"eos_token": {"content": "</s>", "normalized": True}}, "<s> ▁a </s> ▁b"),
    ],
)
def test_settings_around_sentencepiece(ids_of, tmp_path, settings, pieces):
    original = vocabularies.write_sentencepiece(tmp_path)
    write_settings(tmp_path, tokenizer_class="LlamaTokenizerFast", **settings)
    assert original.id_to_piece(ids_of(tmp_path, "a</s>b")) == pieces.split()


def test_added_tokens_keep_their_ids_beside_sentencepiece(ids_of, tmp_path):
    original = vocabularies.write_sentencepiece(tmp_path)
    listed = {"5000": {"content": "<|end|>", "rstrip": True}, "7": {"content": "<|tool|>"}}
    write_settings(tmp_path, tokenizer_class="LlamaTokenizer", added_tokens_decoder=listed)
    assert ids_of(tmp_path, "<|end|>\n a<|tool|>") == [1, 5000, *original.encode("a"), 7]


def test_tiktoken(check, tmp_path):
    original = vocabularies.write_tiktoken(tmp_path)
    write_settings(tmp_path, tokenizer_class="ChatGLM4Tokenizer")
    start, added = [original.n_vocab + 2, original.n_vocab + 4], r"<\|(user|endoftext)\|>"
    check(tmp_path, lambda text: start + original.encode(text), without=added, whole_wikitext=True)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama-3", {"pre": "llama3", "bos_token_id": 3000}),
        ("qwen", {"pre": "deepseek-r1-qwen"}),
        pytest.param("qwen3.5", {"pre": "qwen35"}, marks=pytest.mark.slow),
        pytest.param("deepseek-v3", {"pre": "deepseek-v3"}, marks=pytest.mark.slow),
        ("gemma", {"model": "gemma4", "bos_token_id": 1, "add_bos_token": False}),
    ],
)
def test_the_pipelines_in_gguf(check, tmp_path, name, keys):
    original = vocabularies.PIPELINES[name]()
    keys = gguf_models.keys_of_tokenizer(original, **{"model": "gpt2"} | keys)
    path = gguf_models.write_gguf(tmp_path / "x.gguf", keys)
    check(path, lambda text: original.encode(text).ids)


def test_sentencepiece_in_gguf(check, tmp_path):
    original = vocabularies.write_sentencepiece(tmp_path)
    keys = gguf_models.keys_of_sentencepiece(original)
    path = gguf_models.write_gguf(tmp_path / "x.gguf", keys)
    check(path, lambda text: [1, *original.encode(text)], without=NAMED)


def llama_cpp_vocabulary(name):
    path = Path(os.environ.get("LLAMA_CPP", "/")) / f"models/ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("LLAMA_CPP does not name a checkout of llama.cpp")
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *["command-r", "deepseek-coder", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt"],
        *["deepseek-llm", "phi-3", "qwen2", "qwen35", "refact", "starcoder"],
    ],
)
def test_the_cases_of_llama_cpp(ids_of, name):
    path = llama_cpp_vocabulary(name)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        assert ids_of(path, text, "--no-special-tokens") == [*map(int, line.split())], text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "original"), [("llama-spm", "llama-2"), ("phi-3", "phi-3-mini"), ("gpt-2", None)]
)
def test_real_vocabularies_in_gguf(check, gpt2, name, original):
    folder = shared_tokenizer(original) if original else gpt2
    theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))

    # Phi-3 has been published both with and without BOS.
    def encode(text):
        return theirs.encode(text, add_special_tokens=False).ids

    check(llama_cpp_vocabulary(name), encode, "--no-special-tokens")


def test_tekken(check, tmp_path):
    original = MistralConverter(str(vocabularies.write_tekken(tmp_path, "v7"))).converted()
    check(tmp_path, lambda text: [1, *original.encode(text).ids])
