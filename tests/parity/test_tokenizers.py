"""Token ids against the `tokenizers` library."""

import random
import unicodedata

import pytest
from tokenizers import Tokenizer

from support.program import SHARED_DATA

FRAGMENTS = [
    *["'s", "'T", "'ll", "n't", "’re", "Hello", "hello", "WORLD", "x_1", "3.14159", "1,000,000"],
    *[" ", "  ", " " * 9, "\t", "\t\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\u2028"],
    *["\x00", "\x1b", "\x85", "\u180e", "\u200b", "\ufeff", "\ufffd", "▁", "Ġ", "e\u0301", "ﬁ"],
    *["日本語", "한국어", "привет", "مرحبا", "हिन्दी", "٣٤", "½", "²", "👩‍👩‍👧", "🇳🇴", "...", "->"],
    *["<|im_start|>", "<|endoftext|>", "<|im_end", "<s>", "</s>", "<|user|>", "<0x41>"],
]


def awkward_text(seed):
    """Fragments that sit on the edges of splitting rules, mixed with any assigned character."""
    # Those of Unicode 3.2, so that the text is the same under every version of Python.
    category = unicodedata.ucd_3_2_0.category
    assigned = [chr(c) for c in range(0x20000) if category(chr(c)) not in ("Cn", "Cs")]
    generator = random.Random(seed)
    pools = generator.choices([FRAGMENTS, assigned, assigned[:0x250]], [6, 2, 2], k=20_000)
    return "".join(generator.choice(pool) for pool in pools)


@pytest.fixture(params=["smollm2", "phi-2", "llama-2", "phi-3-mini"])
def folder(request):
    if request.param == "smollm2":
        return request.getfixturevalue("smollm2")
    path = SHARED_DATA / "tokenizers" / request.param
    if not path.exists():
        pytest.skip("the outside tokenizers are not present")
    return path


@pytest.fixture
def check(kbit, folder, tmp_path):
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def compare(text, special_tokens=True):
        (tmp_path / "text").write_bytes(text.encode())
        options = ["--text", tmp_path / "text", "--special-tokens", special_tokens]
        ours = kbit.json("tokenize", folder, *options)["ids"]
        expected = original.encode(text, add_special_tokens=special_tokens).ids
        # pytest would take minutes to show the difference between two long lists.
        pairs = enumerate(zip(ours, expected, strict=False))
        first = next((i for i, (a, b) in pairs if a != b), min(len(ours), len(expected)))
        around = slice(max(first - 5, 0), first + 5)
        assert ours[around] == expected[around], repr(original.decode(expected[around]))

    return compare


def test_all_of_wikitext(check, wikitext):
    check(wikitext.read_text("utf-8"))


def test_prose(check, prose):
    check(prose.read_text("utf-8"), special_tokens=False)


@pytest.mark.parametrize("seed", [1, 2])
def test_awkward_unicode(check, seed):
    check(awkward_text(seed))


def test_edges_of_a_text(check):
    for text in ["", " ", "\n", " a", "a  ", "<s>", "<|endoftext|> a", "a" * 5000]:
        check(text)
