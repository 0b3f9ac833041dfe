"""Other tools' code for packing quantized matrices, and for dequantizing them.

A packer has a `config`, and is called with a matrix's module name and its weight. It gives the
module's tensors and their values in float32, or None to leave the module unquantized.
"""

import contextlib
import functools
import importlib
import io
import json
import sys
import tempfile
import types
import warnings
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor, pack_to_int32, unpack_from_int32
from compressed_tensors.compressors.base import compress_module, decompress_module
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert.converters.modelopt import ModelOptConverter
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

#: Where scripts/install-python puts scripts/requirements-no-deps.txt.
NO_DEPS = Path(sys.prefix) / "no-deps"


@functools.cache
def import_alone(name):
    """Imports a module of auto-round or AutoAWQ without running its packages' `__init__`."""
    packages = [
        *("awq", "awq.utils", "awq.modules", "awq.modules.linear"),
        *("auto_round", "auto_round.utils", "auto_round_extension", "auto_round_extension.torch"),
    ]
    for package in packages:
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(NO_DEPS / package.replace(".", "/"))]
    sys.modules["auto_round.utils"].get_packing_device = lambda _: torch.device("cpu")
    try:
        return importlib.import_module(name)
    finally:
        for loaded in [key for key in sys.modules if key.partition(".")[0] in packages]:
            del sys.modules[loaded]


def linear_with(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return linear


def in_blocks(weight, rows, cols):
    """[blocks down, rows, blocks across, cols], with the edge blocks filled up with zeros."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % cols, 0, -len(weight) % rows))
    return padded.reshape(len(padded) // rows, rows, -1, cols)


def round_to_nearest(weight, bits, group_size, symmetric):
    """The codes, and each group's scale and zero point."""
    groups = in_blocks(weight.float(), 1, group_size)[:, 0]
    low, high = groups.amin(-1), groups.amax(-1)
    top = 2**bits - 1
    if symmetric:
        # As in AutoRound, the scale's sign gives the largest weight the longer side of the range.
        scales = (-torch.where(high > -low, high, low) / 2 ** (bits - 1)).half().float()
        zeros = torch.full_like(scales, 2 ** (bits - 1))
    else:
        scales = ((high - low) / top).half().float()
        zeros = (-low / scales).round().clamp(0, top)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, top)
    return codes.flatten(1)[:, : weight.shape[1]], scales, zeros


def gptq_layer(version, bits, group_size, rows, cols):
    name = "qlinear_torch_zp" if version == 1 else "qlinear_torch"
    kind = import_alone(f"auto_round_extension.torch.{name}").QuantLinear
    layer = kind(bits, group_size, cols, rows, bias=False)
    layer.device = "cpu"
    return layer


def dequantize_gptq(tensors, version, bits, group_size):
    rows, cols = tensors["scales"].shape[1], len(tensors["qweight"]) * 32 // bits
    layer = gptq_layer(version, bits, group_size, rows, cols)
    layer.qweight, layer.qzeros = tensors["qweight"], tensors["qzeros"]
    layer.scales = tensors["scales"].float()
    # The layer needs `g_idx` for a shorter last group, and a copy of it for every `cols` outputs.
    layer.g_idx = tensors.get("g_idx", torch.arange(cols) // group_size).repeat(-(-rows // cols))
    return layer(torch.eye(cols)).T


def dequantize_awq(tensors, group_size):
    unpack = import_alone("awq.utils.packing_utils").dequantize_gemm
    return unpack(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, group_size).T


class Gptq:
    """auto-round's packing. `special` maps the last part of a module's name to other settings."""

    def __init__(self, version=1, special=None, **settings):
        self.version, self.special = version, special or {}
        self.config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}
        self.config |= {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"} | settings

    def __call__(self, name, weight):
        special = self.special.get(name.rpartition(".")[2], {})
        # auto-round packs only sizes that are multiples of 32.
        if special is None or len(weight) % 32:
            return None
        settings = self.config | special
        bits, (rows, cols) = settings["bits"], weight.shape
        size = cols if settings["group_size"] == -1 else settings["group_size"]
        order = torch.randperm(cols) if settings.get("desc_act") else torch.arange(cols)
        codes, scales, zeros = round_to_nearest(weight[:, order], bits, size, settings["sym"])
        # The packer rounds the weights itself, and knows only contiguous groups.
        group = torch.arange(cols) // size
        exact = (codes[:, order.argsort()] - zeros[:, group]) * scales[:, group]
        layer = gptq_layer(self.version, bits, size, rows, cols)
        with warnings.catch_warnings(action="ignore"):
            layer.pack(linear_with(exact), scales, zeros)
        tensors = {key: value.contiguous() for key, value in layer.state_dict().items()}
        if "desc_act" in settings:
            tensors["g_idx"] = group[order.argsort()].int()
        return tensors, dequantize_gptq(tensors, self.version, bits, size)


class Awq:
    def __init__(self, group_size=64, zero_point=True):
        self.config = {"quant_method": "awq", "bits": 4, "group_size": group_size}
        self.config |= {"zero_point": zero_point, "version": "GEMM", "modules_to_not_convert": None}

    def __call__(self, name, weight):
        size = self.config["group_size"]
        codes, scales, zeros = round_to_nearest(weight, 4, size, not self.config["zero_point"])
        group = torch.arange(weight.shape[1]) // size
        exact = linear_with((codes - zeros[:, group]) * scales[:, group])
        layer = import_alone("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
            exact, 4, size, scales=scales.T.contiguous(), zeros=zeros.T
        )
        return layer.state_dict(), dequantize_awq(layer.state_dict(), size)


class AutoRound:
    """Another packer under AutoRound's own config."""

    def __init__(self, packing_format, packer, **settings):
        self.packer = packer
        self.config = {"quant_method": "auto-round", "packing_format": packing_format}
        self.config |= {key: packer.config.get(key, False) for key in ("bits", "group_size", "sym")}
        self.config |= {"data_type": "int"} | settings

    def __call__(self, name, weight):
        return self.packer(name, weight)


def scheme(preset, targets=("Linear",), **weights):
    """One of compressed-tensors' presets, with changes to what it says of the weights."""
    settings = preset_name_to_scheme(preset, list(targets)).model_dump()
    return settings | {"weights": settings["weights"] | weights}


def observe(module):
    """Sets a module's scales from the range of its weights, as llm-compressor's observer does."""
    args, weight = module.quantization_scheme.weights, module.weight.data
    rows, cols = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    blocks, overall = in_blocks(weight, rows, cols), None
    if args.strategy == "tensor_group":
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    module.weight_scale.data = scales.reshape(module.weight_scale.shape).to(weight.dtype)
    module.weight_zero_point.data = zeros.reshape(module.weight_zero_point.shape)
    for key, value in module.named_parameters():
        if key.startswith("input_"):
            value.data = torch.ones_like(value)


def dequantize_nvfp4(tensors, args):
    """The package's own `decompress` rounds to bfloat16."""
    packed = tensors["weight_packed"]
    codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    overall = tensors["weight_global_scale"]
    return dequantize(codes, tensors["weight_scale"].float(), args=args, global_scale=overall)


class CompressedTensors:
    def __init__(self, *schemes, g_idx=False):
        groups = {f"group_{number}": group for number, group in enumerate(schemes)}
        self.settings = QuantizationConfig(config_groups=groups, ignore=["lm_head"])
        self.g_idx, self.model = g_idx, torch.nn.Module()

    @property
    def config(self):
        compressor = ModelCompressor.from_pretrained_model(self.model)
        with tempfile.TemporaryDirectory() as folder:
            compressor.update_config(folder)
            config = json.loads((Path(folder) / "config.json").read_text())["quantization_config"]
        if self.g_idx:
            config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        # The package sees only the modules that were given to it.
        return config | {"ignore": ["lm_head"], "quantization_status": "compressed"}

    def add_module(self, name, weight):
        parent = self.model
        *path, last = name.split(".")
        for part in path:
            if part not in parent._modules:
                parent.add_module(part, torch.nn.Module())
            parent = parent._modules[part]
        if last == "embed_tokens":
            parent.add_module(last, torch.nn.Embedding.from_pretrained(weight.clone()))
        else:
            parent.add_module(last, linear_with(weight))
        return parent._modules[last]

    def __call__(self, name, weight):
        order = torch.randperm(weight.shape[1]) if self.g_idx else torch.arange(weight.shape[1])
        module = self.add_module(name, weight[:, order])
        with contextlib.redirect_stderr(io.StringIO()):
            apply_quantization_config(self.model, self.settings, allowed_modules=[module])
        if not hasattr(module, "quantization_scheme"):
            return None
        # Modules with the same scheme must share one object to make one group of the config.
        module.quantization_scheme = next(
            group
            for group in self.settings.config_groups.values()
            if group.targets == module.quantization_scheme.targets
        )
        observe(module)
        compress_module(module)
        tensors = {key: value.clone() for key, value in module.state_dict().items()}
        args = module.quantization_scheme.weights
        if args.strategy == "tensor_group":
            return tensors, dequantize_nvfp4(tensors, args)
        # The package multiplies in the type of the scales.
        if module.weight_scale.dtype != torch.uint8:
            module.weight_scale.data = module.weight_scale.float()
        decompress_module(module)
        if self.g_idx:
            # The package no longer writes activation ordering, so its codes are moved back here.
            codes = unpack_from_int32(tensors["weight_packed"], args.num_bits, weight.shape)
            tensors["weight_packed"] = pack_to_int32(codes[:, order.argsort()], args.num_bits)
            tensors["weight_g_idx"] = (order.argsort() // args.group_size).int()
        return tensors, module.weight.data.float()[:, order.argsort()]


class ModelOpt:
    """compressed-tensors' codes under ModelOpt's names. Its converter reads them back."""

    def __init__(self, algorithm):
        self.config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
        self.packer = CompressedTensors(scheme(algorithm))

    def __call__(self, name, weight):
        packed, _ = self.packer(name, weight)
        args = self.packer.settings.config_groups["group_0"].weights
        tensors = {"input_scale": torch.tensor(0.5)}
        if "weight" in packed:
            tensors |= {"weight": packed["weight"]}
            tensors |= {"weight_scale": packed["weight_scale"].float().reshape(())}
        else:
            tensors |= {"weight": packed["weight_packed"], "weight_scale": packed["weight_scale"]}
            tensors |= {"weight_scale_2": 1 / packed["weight_global_scale"].reshape(())}
        named = {f"{name}.{key}": value for key, value in tensors.items()}
        converted = ModelOptConverter(self.config).process(named)
        converted = {key.rpartition(".")[2]: value for key, value in converted.items()}
        if "weight" in converted:
            return tensors, dequantize(converted["weight"], converted["weight_scale"], args=args)
        return tensors, dequantize_nvfp4(converted, args)


class Fp8:
    """transformers' fine-grained FP8, for a matrix or a stack of experts."""

    def __init__(self, block=(128, 128), method="fp8", scale_name="weight_scale_inv", **settings):
        self.settings = FineGrainedFP8Config(weight_block_size=block, **settings)
        self.scale_name = scale_name
        self.config = json.loads(self.settings.to_json_string(use_diff=False))
        self.config["quant_method"] = method

    def __call__(self, name, weight):
        quantizer = types.SimpleNamespace(quantization_config=self.settings)
        *_, rows, cols = weight.shape
        height, width = self.settings.weight_block_size or (rows, cols)
        # transformers takes only whole blocks.
        padded = torch.nn.functional.pad(weight, (0, -cols % width, 0, -rows % height))
        codes, scales = Fp8Quantize(quantizer).convert({"weight": padded}).values()
        if self.config["quant_method"] == "mxfp8":
            scales = scales.view(torch.uint8)
        values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        if self.settings.weight_block_size is None:
            scales = scales.reshape(weight.shape[:-2])
        tensors = {"weight": codes[..., :rows, :cols].contiguous(), self.scale_name: scales}
        if self.settings.activation_scheme == "static":
            tensors["activation_scale"] = torch.ones(weight.shape[:-2])
        return tensors, values[..., :rows, :cols]
