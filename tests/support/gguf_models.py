"""Small GGUF models and tokenizers, which the gguf package writes from scratch."""

import json

import gguf
import numpy as np
from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

PREFIX = "tokenizer.ggml."


def tokenizer_keys(**keys):
    return {PREFIX + name: value for name, value in keys.items()}


def byte_tokenizer(*special, **keys):
    """One token for each byte, and then the control tokens in `special`."""
    usual = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*sorted(ByteLevel.alphabet()), "ab", *special],
        "token_type": [1] * 257 + [3] * len(special),
        "merges": ["a b"],
    }
    return tokenizer_keys(**usual | keys)


def keys_of_tokenizer(tokenizer, **keys):
    """Describes a `tokenizers.Tokenizer` as llama.cpp's converter does, with padding at the end."""
    added, size = tokenizer.get_added_tokens_decoder(), tokenizer.get_vocab_size()
    kinds = {True: TokenType.CONTROL, False: TokenType.USER_DEFINED}
    types = [kinds[added[i].special] if i in added else TokenType.NORMAL for i in range(size)]
    return tokenizer_keys(
        tokens=[*map(tokenizer.id_to_token, range(size)), f"[PAD{size}]"],
        token_type=[*map(int, types), int(TokenType.UNUSED)],
        merges=[" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        **keys,
    )


def keys_of_sentencepiece(model, **keys):
    tests = {2: model.is_unknown, 3: model.is_control, 5: model.is_unused, 6: model.is_byte}
    ids = range(model.vocab_size())
    return tokenizer_keys(
        model="llama",
        tokens=[model.id_to_piece(i) for i in ids],
        scores=[model.get_score(i) for i in ids],
        token_type=[next((kind for kind, test in tests.items() if test(i)), 1) for i in ids],
        **keys,
    )


def write_gguf(path, keys, tensors=None, alignment=None, **options):
    """`tensors` has arrays, or pairs of blocks and their type. None removes a key."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_llama(path, keys=None, tensors=None, width=64, layers=1, **options):
    """A random float32 Llama with square matrices, but for the given `tensors`."""
    keys = keys or byte_tokenizer("</s>", eos_token_id=257)
    random = np.random.default_rng(0)

    def matrix(rows=width):
        return random.normal(0, width**-0.5, (rows, width)).astype(np.float32)

    ones = np.ones(width, np.float32)
    usual = {"token_embd": matrix(len(keys[PREFIX + "tokens"])), "output_norm": ones}
    for layer in range(layers):
        usual |= {f"blk.{layer}.{name}_norm": ones for name in ["attn", "ffn"]}
        usual |= {f"blk.{layer}.attn_{name}": matrix() for name in ["q", "k", "v", "output"]}
        usual |= {f"blk.{layer}.ffn_{name}": matrix() for name in ["gate", "up", "down"]}
    sizes = {
        "block_count": layers,
        "context_length": 256,
        "embedding_length": width,
        "feed_forward_length": width,
        "attention.head_count": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    keys = {f"llama.{name}": value for name, value in sizes.items()} | keys
    tensors = {f"{name}.weight": tensor for name, tensor in (usual | (tensors or {})).items()}
    return write_gguf(path, keys, tensors, **options)
