"""The tensors of checkpoints, and bitsandbytes' encoders and decoders for them."""

import json
import shutil

import bitsandbytes.functional as bnb
import torch
from safetensors.torch import load_file, save_file

BLOCK_SIZES = [32, 64, 128, 256, 512, 1024, 2048, 4096]


def read(folder):
    """The tensors of all shards."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def write(source, folder, tensors):
    """A copy of the checkpoint at `source`, with other tensors."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def matrices(tensors):
    """The names of the weights that are quantized by default."""
    return [name for name in tensors if name.endswith("_proj.weight")]


def under(tensors, prefix):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def as_json(blob):
    return json.loads(blob.numpy().tobytes())


def assert_same(ours, theirs):
    """Bit for bit, except that JSON may differ in white space and in how numbers are spelled."""
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        if ".quant_state." in name:
            assert as_json(tensor) == as_json(theirs[name]), name
            continue
        assert (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape), name
        bits = [side.reshape(-1).view(torch.uint8) for side in (tensor, theirs[name])]
        assert torch.equal(*bits), f"{name}: {(bits[0] != bits[1]).sum()} bytes differ"


def state_json(tensors, name):
    (blob,) = under(tensors, f"{name}.quant_state.").values()
    return as_json(blob)


def encode_4bit(name, weight, quant, block_size, nested, offset=None):
    """What bitsandbytes saves for one matrix. `offset` takes the place of its scales' mean."""
    settings = {"quant_type": quant, "blocksize": block_size}
    codes, state = bnb.quantize_4bit(weight, compress_statistics=nested, **settings)
    if offset is not None:
        scales = bnb.quantize_4bit(weight, **settings)[1].absmax
        state.offset = torch.tensor(offset)
        state.absmax, state.state2 = bnb.quantize_blockwise(scales - state.offset, blocksize=256)
    saved = state.as_dict(packed=True)
    return {name: codes} | {f"{name}.{key}": tensor.clone() for key, tensor in saved.items()}


def decode_4bit(tensors, name):
    """In float32."""
    state = bnb.QuantState.from_dict(under(tensors, f"{name}."), "cpu")
    shape = state.shape
    # One long column avoids the AVX-512 decoder, which is wrong for rows that end inside a block.
    state.shape, state.dtype = torch.Size([shape.numel(), 1]), torch.float32
    return bnb.dequantize_4bit(tensors[name], state).reshape(shape)


def encode_int8(name, weight):
    codes, scales, _ = bnb.int8_vectorwise_quant(weight.half())
    module = name.removesuffix(".weight")
    row_order = torch.tensor(0, dtype=torch.uint8)
    return {name: codes, f"{module}.SCB": scales, f"{module}.weight_format": row_order}


def decode_int8(tensors, name):
    return bnb.int8_vectorwise_dequant(tensors[name], tensors[name.replace(".weight", ".SCB")])
