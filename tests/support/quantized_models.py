"""Whole checkpoints in other tools' formats, each with a float32 twin that is its oracle."""

import dataclasses
import re
from pathlib import Path

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import packers, tensors
from support.checkpoints import edit_json

#: The matrices of the text model's layers, and the stacks of experts, but no router.
MATRICES = r"(?!.*vis(ion|ual)).*\.(layers|h)\.\d+\..*(_proj|_proj_with_mqa|c_attn|c_fc|\.w[123])"


@dataclasses.dataclass
class Quantized:
    folder: Path
    #: The same model, dequantized by the package that packed it.
    twin: Path


def save_pair(source, root, stored, values, config):
    assert values
    folder = tensors.write(source, root / "quantized", stored)
    edit_json(folder / "config.json", quantization_config=config)
    floats = {name: tensor.float() for name, tensor in tensors.read(source).items()} | values
    twin = tensors.write(source, root / "twin", {k: v.contiguous() for k, v in floats.items()})
    return Quantized(folder, twin)


def save_packed(source, root, packer, modules=MATRICES):
    """Quantizes the modules of the checkpoint `source` whose names match."""
    torch.manual_seed(0)
    stored, values = {}, {}
    for name, weight in tensors.read(source).items():
        module = name.removesuffix(".weight")
        is_conv1d = ".h." in name
        packed = re.fullmatch(modules, module) and packer(module, weight.T if is_conv1d else weight)
        if not packed:
            stored[name] = weight
            continue
        parts, values[name] = packed[0], packed[1].T if is_conv1d else packed[1]
        for key, part in parts.items():
            # A stack is a bare parameter, and its scales are others beside it.
            stacked = name + ("_" + key).removeprefix("_weight")
            stored[stacked if weight.ndim == 3 else f"{module}.{key}"] = part.contiguous()
    return save_pair(source, root, stored, values, packer.config)


def save_gpt_oss_mxfp4(source, root):
    """The published layout. compressed-tensors makes the codes, and transformers reads them."""
    stored, values = tensors.read(source), {}
    for name in [name for name, tensor in stored.items() if tensor.ndim == 3]:
        stack = stored.pop(name).mT
        packer = packers.CompressedTensors(packers.scheme("MXFP4A16"))
        packed, _ = packer("experts", stack.flatten(0, 1))
        blocks = packed["weight_packed"].reshape(*stack.shape[:2], -1, 16)
        scales = packed["weight_scale"].reshape(blocks.shape[:3])
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": [*skipped, "lm_head"]}
    return save_pair(source, root, stored, values, config)
