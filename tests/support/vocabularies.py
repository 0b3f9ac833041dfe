"""Awkward texts, and small tokenizers that the original libraries train on them."""

import base64
import functools
import io
import json
import random
import re
import string
import unicodedata

import pytest
import sentencepiece
import tiktoken
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from support.program import ROOT, SHARED_DATA

FRAGMENTS = [
    *["'s", "'T", "'ll", "n't", "’re", "Hello", "hello", "WORLD", "x_1", "3.14159", "1,000,000"],
    *[" ", "  ", " " * 9, "\t", "\t\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\u2028"],
    *["\x00", "\x1b", "\x85", "\u180e", "\u200b", "\ufeff", "\ufffd", "▁", "Ġ", "e\u0301", "ﬁ"],
    *["日本語", "한국어", "привет", "مرحبا", "हिन्दी", "٣٤", "½", "²", "👩‍👩‍👧", "🇳🇴", "...", "->"],
    *["<|im_start|>", "<|endoftext|>", "<|im_end", "<s>", "</s>", "<|user|>", "<0x41>"],
    *["camelCase", "HTTPServer", "I'LL", "a/b", "/\n", "<think>", "<b>", "<br>", "people"],
]


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3_PATTERN = "|".join(
    [_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES]
)
QWEN3_5_PATTERN = "|".join(
    [_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES]
)
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    f"[{re.escape(string.punctuation)}][A-Za-z]+"
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
]
O200K_PATTERN = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ]
)


@functools.cache
def awkward_text(seed):
    """Fragments that sit on the edges of splitting rules, mixed with any assigned character."""
    # Those of Unicode 3.2, so that the text is the same under every version of Python.
    category = unicodedata.ucd_3_2_0.category
    assigned = [chr(c) for c in range(0x20000) if category(chr(c)) not in ("Cn", "Cs")]
    generator = random.Random(seed)
    pools = generator.choices([FRAGMENTS, assigned, assigned[:0x250]], [6, 2, 2], k=20_000)
    return "".join(generator.choice(pool) for pool in pools)


def shared_tokenizer(name):
    path = SHARED_DATA / "tokenizers" / name
    if not path.exists():
        pytest.skip("the outside tokenizers are not present")
    return path


def _corpus():
    # With few characters and no special token, so that ids are left for merges.
    awkward = re.sub(r"<\|\w+\|>|<think>", "", awkward_text(0))
    usual = set("".join(FRAGMENTS) + string.printable) - {"\0"}
    text = (ROOT / "tests/parity/prose.txt").read_text("utf-8") * 5
    text += "".join(character for character in awkward if character in usual)
    return [text[start : start + 200] for start in range(0, len(text), 200)]


@functools.cache
def _trained_bytes():
    """Trained without splitting, so that a wrong split shows as a wrong merge."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_corpus(), trainer)
    return tokenizer.to_str()


def byte_level(patterns, normalizer=None, ignore_merges=False, rstrip=False):
    tokenizer = Tokenizer.from_str(_trained_bytes())
    tokenizer.model.ignore_merges = ignore_merges
    tokenizer.normalizer = normalizer
    patterns = [patterns] if isinstance(patterns, str) else patterns
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, tokenizer.pre_tokenizer])
    tokenizer.add_special_tokens(["<|endoftext|>", AddedToken("<|user|>", rstrip=rstrip)])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


def _starting_with(token, tokenizer):
    known = [(token, tokenizer.token_to_id(token))]
    start = processors.TemplateProcessing(single=f"{token} $A", special_tokens=known)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), start])
    return tokenizer


def _byte_fallback(normalizer, pre_tokenizer):
    bpe = Tokenizer(models.BPE())
    bpe.normalizer = normalizers.Replace(" ", "▁")
    first = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    options = {"special_tokens": first, "show_progress": False}
    bpe.train_from_iterator(_corpus(), trainers.BpeTrainer(vocab_size=2000, **options))
    model = json.loads(bpe.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ["\n", "\n\n", "▁▁"]])
    return _starting_with("<s>", tokenizer)


def gemma4():
    """Gemma's pipeline, whose merges stay within lines, and whose template alone writes BOS."""
    saved = json.loads(PIPELINES["gemma"]().to_str()) | {"post_processor": None}
    saved["model"]["merges"] = [
        pair for pair in saved["model"]["merges"] if "\n" not in "".join(pair)
    ]
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_special_tokens(["<|tool_call>"])
    return tokenizer


#: The pipelines of families whose own files cannot be fetched without an account.
PIPELINES = {
    "llama-3": lambda: _starting_with(
        "<|endoftext|>", byte_level(LLAMA3_PATTERN, ignore_merges=True)
    ),
    "qwen": lambda: byte_level(LLAMA3_PATTERN.replace("{1,3}", ""), normalizers.NFC()),
    "qwen3.5": lambda: byte_level(QWEN3_5_PATTERN, normalizers.NFC()),
    "deepseek-v3": lambda: byte_level(DEEPSEEK_PATTERNS),
    "phi-4-mini": lambda: byte_level(O200K_PATTERN, rstrip=True),
    "gemma": lambda: _byte_fallback(
        normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous")
    ),
    "mistral": lambda: _byte_fallback(
        None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    ),
}


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@functools.cache
def _trained_sentencepiece(**changes):
    options = {
        "model_type": "bpe",
        "vocab_size": 1000,
        "character_coverage": 0.98,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "hard_vocab_limit": False,
        "num_threads": 1,
        "minloglevel": 2,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()), model_writer=model, **options | changes
    )
    return model.getvalue()


def write_sentencepiece(folder, **changes):
    """Writes tokenizer.model, with the trainer's options, and gives the original's reading."""
    model = _trained_sentencepiece(**changes)
    (folder / "tokenizer.model").write_bytes(model)
    return sentencepiece.SentencePieceProcessor(model_proto=model)


def _byte_ranks():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    vocabulary = json.loads(_trained_bytes())["model"]["vocab"]
    return {bytes(map(byte_of.get, token)): rank for token, rank in vocabulary.items()}


def write_tiktoken(folder):
    """Writes tokenizer.model as GLM-4 has it, and gives the original's reading."""
    ranks = _byte_ranks()
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
    return tiktoken.Encoding("", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})


def write_tekken(folder, version):
    """Writes Mistral's tekken.json, with more tokens than it uses, and gives its path."""
    ranks = _byte_ranks()
    tokens = [*(bytes([byte]) for byte in range(256)), *sorted(ranks, key=ranks.get)[256:]]
    sizes = {"num_vocab_tokens": len(tokens), "default_vocab_size": 2900}
    config = {"pattern": O200K_PATTERN, "default_num_special_tokens": 40, "version": version}
    content = {
        "config": config | sizes,
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
    }
    pairs = ["INST", "AVAILABLE_TOOLS", "TOOL_RESULTS", "SYSTEM_PROMPT", "THINK"]
    special = [
        "<unk>",
        "<s>",
        "</s>",
        "<pad>",
        "[TOOL_CALLS]",
        "[TOOL_CONTENT]",
        "[ARGS]",
        "[CALL_ID]",
    ]
    special += [f"[{slash}{name}]" for name in pairs for slash in ["", "/"]]
    special += ["[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
    # The first files list no special tokens.
    if version != "v3":
        content["special_tokens"] = [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(special)
        ]
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder / "tekken.json"
