"""bitsandbytes' functions, with its names and the codes that it makes on a CPU.

They take NumPy arrays and anything with DLPack, such as PyTorch's tensors, in float32, float16 or
bfloat16. An input in row-major order is read where it lies. Results are NumPy arrays, which
`torch.from_numpy` wraps without a copy; where NumPy lacks the type, bfloat16, they are float32.
To have a result in your own memory and type, give `out`.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbit import _native
from kbit.errors import Error, KeywordError

#: A NumPy array, or anything with DLPack.
Array = Any
FourBitType = Literal["nf4", "fp4"]


@dataclass
class QuantState:
    """The state that dequantizes an array. Functions take bitsandbytes' own `QuantState` too.

    With double quantization, `absmax` holds codes too, which `state2` and `offset` dequantize.
    """

    absmax: Array
    shape: tuple[int, ...] | None = None
    code: Array = None
    blocksize: int = 64
    quant_type: FourBitType | None = None
    dtype: Any = "float32"
    offset: float | None = None
    state2: "QuantState | None" = None

    @property
    def nested(self) -> bool:
        return self.state2 is not None


class _Input(NamedTuple):
    array: Array
    dtype: str
    shape: tuple[int, ...]


def _input(array: Array) -> _Input:
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        dtype, shape, _ = _native.describe(array)
    except TypeError:
        raise KeywordError(f"expected an array, not {type(array).__name__}") from None
    return _Input(array, dtype, tuple(shape))


def _call(function: Any, *arguments: Any) -> None:
    try:
        function(*arguments)
    except TypeError:
        raise KeywordError("an argument has the wrong type: scales must be float32") from None


def _output(out: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    if out is None:
        is_half = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.") == "float16"
        return np.empty(shape, np.float16 if is_half else np.float32)
    _, actual, is_dense = _native.describe(_input(out).array)
    if not is_dense or tuple(actual) != shape:
        raise Error(f"out must have the shape {shape}, in row-major order, and has {tuple(actual)}")
    return out


def _new_scales(values: int, blocksize: int) -> NDArray[np.float32]:
    if not isinstance(blocksize, int | np.integer) or not 0 < blocksize <= 4096:
        raise Error(f"the block size is {blocksize!r}; choose a power of two from 32 to 4096")
    return np.empty(-(-values // blocksize), np.float32)


def _book(name: str) -> NDArray[np.float32]:
    return np.array(_native.code_book(str(name)), np.float32)


def _nest(state: QuantState, blocksize: int) -> QuantState:
    offset = np.float32(state.absmax.mean(dtype=np.float64) if state.absmax.size else 0)
    state.absmax, state.state2 = quantize_blockwise(state.absmax - offset, blocksize=blocksize)
    state.offset = float(offset)
    return state


def _scales(state: QuantState) -> Array:
    if not hasattr(state, "absmax"):
        raise KeywordError(f"expected a QuantState, not {type(state).__name__}")
    if state.state2 is None:
        return state.absmax
    return dequantize_blockwise(state.absmax, state.state2) + np.float32(float(state.offset or 0))


def _shape(state: QuantState) -> tuple[int, ...]:
    if getattr(state, "shape", None) is None or state.quant_type is None:
        raise Error("the state is not one of 4-bit codes; give the one from quantize_4bit")
    return tuple(state.shape or ())


def quantize_4bit(
    A: Array,
    *,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: FourBitType = "fp4",
) -> tuple[NDArray[np.uint8], QuantState]:
    """Returns the codes, two in a byte and as one column, and the state that dequantizes them.

    `blocksize` is 64 by default. `compress_statistics` quantizes the scales too.
    """
    x, blocksize = _input(A), 64 if blocksize is None else blocksize
    count = math.prod(x.shape)
    codes = np.empty(((count + 1) // 2, 1), np.uint8)
    scales = _new_scales(count, blocksize)
    _call(_native.quantize_4bit, x.array, str(quant_type), codes, scales, blocksize)
    state = QuantState(scales, x.shape, _book(quant_type), blocksize, quant_type, x.dtype)
    return codes, _nest(state, 256) if compress_statistics else state


def dequantize_4bit(A: Array, quant_state: QuantState, *, out: Array = None) -> Array:
    """Dequantizes the codes of `quantize_4bit`, to their original shape."""
    state = quant_state
    scales = _scales(state)
    out = _output(out, _shape(state), state.dtype)
    _call(_native.dequantize_4bit, _input(A).array, scales, state.blocksize, state.quant_type, out)
    return out


quantize_nf4 = partial(quantize_4bit, quant_type="nf4")
quantize_fp4 = partial(quantize_4bit, quant_type="fp4")
dequantize_nf4 = dequantize_fp4 = dequantize_4bit


def matmul_4bit(
    A: Array, B: Array, quant_state: QuantState, out: Array = None, bias: Array = None
) -> Array:
    """`A @ W.T + bias` in float32, where `B` holds the codes of the matrix W of [outputs, inputs].

    W is decoded a few rows at a time. `B` may be given transposed, as bitsandbytes wants it.
    """
    x, state = _input(A), quant_state
    scales, shape = _scales(state), _shape(state)
    if len(shape) != 2 or x.shape[-1:] != shape[1:]:
        raise Error(f"cannot multiply {x.shape} by the transpose of {shape}; the last sizes differ")
    out = _output(out, (*x.shape[:-1], shape[0]), "float32")
    if _input(out).dtype != "float32":
        raise Error("out must be float32")
    blocks = _input(B).array, scales, state.blocksize, state.quant_type
    _call(_native.matmul_4bit, x.array, *blocks, *shape, out)
    if bias is not None:
        terms = _input(bias)
        if terms.shape != shape[:1]:
            raise Error(f"the bias has the shape {terms.shape}, and the outputs {shape[:1]}")
        wide = terms.array.float() if terms.dtype == "bfloat16" else terms.array
        sums: Array = np.from_dlpack(out)
        sums += np.from_dlpack(wide)
    return out


def gemv_4bit(A: Array, B: Array, out: Array = None, *, state: QuantState) -> Array:
    """`matmul_4bit`, under bitsandbytes' name for one token."""
    return matmul_4bit(A, B, state, out)


def quantize_blockwise(
    A: Array, code: Array = None, *, blocksize: int = 4096, nested: bool = False
) -> tuple[NDArray[np.uint8], QuantState]:
    """Returns one 8-bit code for each value, and the state that dequantizes them.

    `code` is a book of 256 ascending values, by default bitsandbytes' dynamic one.
    """
    x = _input(A)
    code = _book("dynamic") if code is None else code
    codes, scales = np.empty(x.shape, np.uint8), _new_scales(math.prod(x.shape), blocksize)
    _call(_native.quantize_blockwise, x.array, code, codes, scales, blocksize)
    state = QuantState(scales, code=code, blocksize=blocksize, dtype=x.dtype)
    return codes, _nest(state, blocksize) if nested else state


def dequantize_blockwise(A: Array, quant_state: QuantState, *, out: Array = None) -> Array:
    """Dequantizes the codes of `quantize_blockwise`."""
    codes, state = _input(A), quant_state
    scales = _scales(state)
    out = _output(out, codes.shape, state.dtype)
    _call(_native.dequantize_blockwise, codes.array, scales, state.blocksize, state.code, out)
    return out


def int8_vectorwise_quant(
    A: Array, threshold: float = 0.0
) -> tuple[NDArray[np.int8], NDArray[np.float32], NDArray[np.int64] | None]:
    """LLM.int8: returns the codes, each row's absmax, and the outlier columns.

    A column with a value of `threshold` or more gets codes of 0. With a threshold of 0 there are no
    outliers, and the third result is None.
    """
    x = _input(A)
    if not x.shape:
        raise Error("the array has no rows; give one with at least one dimension")
    codes = np.empty(x.shape, np.int8)
    scales = np.zeros(math.prod(x.shape[:-1]), np.float32)
    flags = np.empty(x.shape[-1], np.uint8)
    _call(_native.quantize_int8, x.array, threshold, codes, scales, flags)
    columns = np.flatnonzero(flags)
    codes[..., columns] = 0
    return codes, scales, columns if threshold > 0 else None


def int8_vectorwise_dequant(A: Array, stats: Array) -> NDArray[np.float32]:
    """Dequantizes the codes of `int8_vectorwise_quant`, given each row's absmax."""
    codes: Array = np.from_dlpack(_input(A).array)
    scales: Array = np.from_dlpack(_input(stats).array)
    if scales.size != math.prod(codes.shape[:-1]):
        raise Error(f"there are {scales.size} scales for codes of the shape {codes.shape}")
    values: NDArray[np.float32] = codes * scales.reshape(*codes.shape[:-1], 1)
    values *= np.float32(1 / 127)
    return values
