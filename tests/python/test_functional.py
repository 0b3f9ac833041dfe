"""kbit.functional against bitsandbytes.functional."""

import tracemalloc

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
from bitsandbytes import functional as theirs
from numpy.testing import assert_allclose, assert_array_equal

import kbit
from kbit import functional as ours

TYPES = [torch.float32, torch.float16, torch.bfloat16]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "blocksize"), [((96, 256), 64), ((1001, 1), 128)])
@pytest.mark.parametrize("nested", [False, True])
def test_four_bits(dtype, quant_type, shape, blocksize, nested):
    x = normal(*shape, dtype=dtype)
    options = {"quant_type": quant_type, "blocksize": blocksize, "compress_statistics": nested}
    codes, state = ours.quantize_4bit(x, **options)
    their_codes, their_state = theirs.quantize_4bit(x, **options)
    assert_array_equal(codes, their_codes)
    assert_array_equal(state.absmax, their_state.absmax)
    assert_array_equal(state.code, their_state.code)

    expected = theirs.dequantize_4bit(their_codes, their_state).float()
    for given in ((codes, state), (their_codes, their_state)):
        out = torch.empty_like(x)
        assert ours.dequantize_4bit(*given, out=out) is out
        assert_allclose(out.float(), expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize("shape", [(192,), (1, 192), (2, 35, 192)])
def test_the_product(shape):
    x, bias = normal(*shape), normal(70)
    codes, state = theirs.quantize_4bit(normal(70, 192), quant_type="nf4", compress_statistics=True)
    expected = torch.nn.functional.linear(x, theirs.dequantize_4bit(codes, state), bias)
    assert_allclose(ours.matmul_4bit(x.numpy(), codes.t(), state, bias=bias), expected, atol=1e-4)
    if len(shape) == 3:
        assert_allclose(
            ours.matmul_4bit(x, codes, state), bnb.matmul_4bit(x, codes.t(), state), atol=1e-4
        )


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("code", [None, theirs.create_linear_map()])
def test_eight_bit_blocks(nested, code):
    x = normal(33, 100)
    codes, state = ours.quantize_blockwise(x, code, blocksize=256, nested=nested)
    their_codes, their_state = theirs.quantize_blockwise(x, code, blocksize=256, nested=nested)
    assert_array_equal(codes, their_codes)
    expected = theirs.dequantize_blockwise(their_codes, their_state)
    assert_allclose(ours.dequantize_blockwise(codes, state), expected, rtol=1e-6)


@pytest.mark.parametrize("threshold", [0.0, 3.0])
def test_int8(threshold):
    x = normal(40, 130, dtype=torch.float16)
    results = ours.int8_vectorwise_quant(x, threshold)
    for our, their in zip(results, theirs.int8_vectorwise_quant(x.clone(), threshold), strict=True):
        assert_array_equal(our, their)
    expected = theirs.int8_vectorwise_dequant(*map(torch.from_numpy, results[:2]))
    assert_allclose(ours.int8_vectorwise_dequant(*results[:2]), expected, rtol=1e-6)


def test_inputs_are_read_where_they_lie():
    x = normal(1024, 1024).numpy()
    x.flags.writeable = False
    tracemalloc.start()
    codes, _ = ours.quantize_nf4(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * x.nbytes
    assert_array_equal(ours.quantize_nf4(np.asfortranarray(x))[0], codes)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, codes, state: ours.quantize_4bit(x, blocksize=48),
        lambda x, codes, state: ours.quantize_4bit(x, quant_type="int4"),
        lambda x, codes, state: ours.quantize_4bit(x.astype(np.int32)),
        lambda x, codes, state: ours.quantize_4bit(x.tolist()),
        lambda x, codes, state: ours.dequantize_4bit(codes[:-1], state),
        lambda x, codes, state: ours.dequantize_4bit(codes, state, out=x.T),
        lambda x, codes, state: ours.matmul_4bit(x.T, codes, state),
        lambda x, codes, state: ours.quantize_blockwise(x, np.zeros(3, np.float32)),
    ],
)
def test_mistakes(call):
    x = normal(4, 64).numpy()
    with pytest.raises(kbit.Error):
        call(x, *ours.quantize_4bit(x))
