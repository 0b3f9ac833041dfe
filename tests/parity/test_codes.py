"""Codes and scales against bitsandbytes' CPU back end, through the files that hold them."""

import zlib

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch

from support import oracle, tensors
from support.checkpoints import edit_json
from support.oracle import EXACT, STORAGE
from support.tensors import BLOCK_SIZES

#: Of an MLP's first matrices. The last has more than 256 blocks, and so several nested groups.
SHAPES = [(3, 5), (7, 67), (65, 130), (192, 128)]


@pytest.fixture(scope="module", params=SHAPES, ids=lambda shape: "{}x{}".format(*shape))
def shaped(request, tmp_path_factory):
    """A float32 model."""
    rows, columns = request.param
    sizes = {"hidden_size": columns, "intermediate_size": rows, "head_dim": 6}
    folder = tmp_path_factory.mktemp("shaped")
    return oracle.save_llama(folder, torch.float32, num_attention_heads=1, **sizes)


def ties(quant, random, shape):
    """Values midway between two codes, and next to those, with enough peaks to fix every scale."""
    if quant == "int8":
        weight = random.integers(-127, 127, shape) + 0.5
        weight[:, 0] = 127
        return weight / 64
    book = np.sort(bnb.get_4bit_type(quant, device="cpu").numpy())
    middles = (book[:-1] + book[1:]) / 2
    beside = [np.nextafter(middles, np.float32(end)) for end in (-1, 1)]
    weight = random.choice(np.concatenate([middles, *beside, book]), shape)
    weight.flat[::32] = 1
    return weight


def hard_weights(folder, quant):
    """Two sets of the model's tensors, in which every matrix is hard to encode."""
    # int8 goes through float16.
    least, most = (1e-7, 1e4) if quant == "int8" else (1e-37, 1e30)

    def with_zeros(random, shape):
        weight = random.normal(size=shape) * (random.random(shape) < 0.5)
        weight[: shape[0] // 2] = 0
        weight.flat[-70:] = 0
        return weight

    def any_magnitude(random, shape):
        return np.exp(random.uniform(np.log(least), np.log(most), shape))

    kinds = [
        lambda random, shape: random.normal(size=shape),
        lambda random, shape: np.zeros(shape),
        lambda random, shape: np.full(shape, -0.3),
        lambda random, shape: random.normal(size=shape) * least,
        lambda random, shape: random.normal(size=shape) * most,
        lambda random, shape: random.normal(size=shape) * any_magnitude(random, (shape[0], 1)),
        lambda random, shape: random.choice([-1, 1], shape) * any_magnitude(random, shape),
        lambda random, shape: ties(quant, random, shape),
        with_zeros,
    ]
    weights = tensors.read(folder)
    # The large matrices come first, so that six kinds get one, and the others on the next turn.
    names = sorted(tensors.matrices(weights), key=lambda name: "mlp" not in name)
    for turn in (0, 6):
        for place, name in enumerate(names, turn):
            kind = kinds[place % len(kinds)]
            random = np.random.default_rng(zlib.crc32(name.encode()))
            weights[name] = torch.tensor(kind(random, weights[name].shape), dtype=torch.float32)
        yield dict(weights)


def four_bit_options(quant, block_size, nested):
    return ["--quant", quant, "--quant-block-size", block_size, f"--double-quant={nested}"]


def assert_encoded_as_bitsandbytes(written, name, weight, *settings):
    expected = tensors.encode_4bit(name, weight, *settings)
    offset = tensors.state_json(written, name).get("nested_offset")
    if offset is not None:
        # PyTorch's mean depends on its order of additions.
        mean = np.float32(tensors.state_json(expected, name)["nested_offset"])
        assert abs(offset - float(mean)) <= 4 * np.spacing(mean), name
        expected = tensors.encode_4bit(name, weight, *settings, offset)
    tensors.assert_same(tensors.under(written, name), expected)


@pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])
@pytest.mark.parametrize("quant", ["nf4", "fp4"])
def test_four_bit_encoding(quantize, shaped, tmp_path, quant, nested):
    for turn, weights in enumerate(hard_weights(shaped, quant)):
        source = tensors.write(shaped, tmp_path / f"hard-{turn}", weights)
        for block_size in BLOCK_SIZES:
            settings = quant, block_size, nested
            written = tensors.read(quantize(source, *four_bit_options(*settings)))
            for name in tensors.matrices(weights):
                assert_encoded_as_bitsandbytes(written, name, weights[name], *settings)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("quant", ["nf4", "fp4"])
def test_four_bit_encoding_after_a_cast(quantize, shaped, quant, dtype):
    weights = tensors.read(shaped)
    written = tensors.read(quantize(shaped, "--quant", quant, "--dtype", dtype))
    for name in tensors.matrices(weights):
        cast = weights[name].to(getattr(torch, dtype))
        assert_encoded_as_bitsandbytes(written, name, cast, quant, 64, True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int8_encoding(quantize, shaped, tmp_path, dtype):
    for turn, weights in enumerate(hard_weights(shaped, "int8")):
        source = tensors.write(shaped, tmp_path / f"hard-{turn}", weights)
        written = tensors.read(quantize(source, "--quant", "int8", "--dtype", dtype))
        for name in tensors.matrices(weights):
            expected = tensors.encode_int8(name, weights[name].to(getattr(torch, dtype)))
            tensors.assert_same(tensors.under(written, name.removesuffix("weight")), expected)


@pytest.mark.parametrize("quant", ["nf4", "fp4", "int8"])
def test_the_files_are_the_same_on_any_device(quantize, shaped, tmp_path, quant):
    source = tensors.write(shaped, tmp_path / "hard", next(hard_weights(shaped, quant)))
    expected = tensors.read(quantize(source, "--quant", quant, "--device", "reference"))
    for threads in (1, 3):
        written = tensors.read(quantize(source, "--quant", quant, "--threads", threads))
        tensors.assert_same(written, expected)


@pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])
@pytest.mark.parametrize("quant", ["nf4", "fp4"])
def test_four_bit_decoding(logits_of, shaped, tmp_path, quant, nested):
    weights = tensors.read(shaped)
    for block_size in BLOCK_SIZES:
        encoded, decoded = dict(weights), dict(weights)
        for name in tensors.matrices(weights):
            encoded |= tensors.encode_4bit(name, weights[name], quant, block_size, nested)
            decoded[name] = tensors.decode_4bit(encoded, name)
        packed = tensors.write(shaped, tmp_path / f"packed-{block_size}", encoded)
        config = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": quant,
            "bnb_4bit_use_double_quant": nested,
        }
        edit_json(packed / "config.json", quantization_config=config)
        plain = tensors.write(shaped, tmp_path / f"plain-{block_size}", decoded)
        for device in ("cpu", "reference"):
            exact = [*EXACT, "--device", device]
            same = logits_of(packed, *exact) == logits_of(plain, *exact, *STORAGE["unquantized"])
            assert same, (block_size, device)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_int8_decoding(error_against, shaped, tmp_path, device):
    weights = tensors.read(shaped)
    for name in tensors.matrices(weights):
        weights[name] = tensors.decode_int8(tensors.encode_int8(name, weights[name]), name)
    decoded = oracle.load(tensors.write(shaped, tmp_path / "plain", weights))
    # Every activation is an outlier, and so meets the decoded weights unrounded.
    options = ["--quant", "int8", "--int8-threshold", 1e-7, "--device", device, *EXACT]
    assert error_against(decoded, shaped, *options) <= oracle.TOLERANCE
