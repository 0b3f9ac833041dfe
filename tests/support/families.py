"""A small random model of each family, and the oracle that says what it should compute."""

import functools
import json
import math
import shutil

import bitsandbytes as bnb
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support import oracle
from support.checkpoints import END, VOCABULARY, edit_json, read_json, write_byte_tokenizer
from support.tiny_configs import NATIVE, PLAIN_MIXTURES, REMOTE, SIZES, WRAPPERS


def save_native(folder, model_type, **changes):
    is_wrapper = "text_config" in changes
    sized = (
        changes | {"text_config": SIZES | changes["text_config"]} if is_wrapper else SIZES | changes
    )
    settings = json.loads(json.dumps(sized))
    if model_type == "gpt2":
        del settings["intermediate_size"], settings["num_key_value_heads"]
    auto_class = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    model = auto_class.from_config(AutoConfig.for_model(model_type, **settings))
    oracle.randomize(model).to(torch.bfloat16).save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


def through_nf4(weight, nested):
    codes, state = bnb.functional.quantize_4bit(
        weight.float(), quant_type="nf4", compress_statistics=nested
    )
    return bnb.functional.dequantize_4bit(codes, state)


def through_int8(weight):
    codes, scales, _ = bnb.functional.int8_vectorwise_quant(weight.half())
    return bnb.functional.int8_vectorwise_dequant(codes, scales)


def is_quantized(name, tensor):
    return ".layers." in name and tensor.ndim == 2 and not name.endswith(".gate.weight")


def stacks_of(model):
    """The weights of the routed experts, as [experts, outputs, inputs]."""
    return [
        weight.data.mT if getattr(module, "is_transposed", False) else weight.data
        for name, module in model.named_modules()
        if name.endswith("experts")
        for weight in module.parameters(recurse=False)
        if weight.ndim == 3
    ]


class Native:
    def __init__(self, root, name):
        self.root = root
        model_type, settings = NATIVE[name]
        self.folder = save_native(root / "model", model_type, **settings)
        self.name = name

    @functools.cached_property
    def has_experts(self):
        return bool(stacks_of(self.load(self.root / "model")))

    def quantized(self, storage):
        """An oracle for one of `oracle.STORAGE`, and the options that give kbit the same weights.

        transformers quantizes no routed experts, so they pass through NF4 here. With nested scales
        the result depends on how the stacks are divided, so then kbit skips them instead.
        """
        options = oracle.STORAGE[storage]
        if storage == "unquantized":
            return self.load(self.root / "model"), options
        if self.name in [*REMOTE, *PLAIN_MIXTURES]:
            return self.decoded(lambda weight: through_nf4(weight, storage == "nested")), options
        skipped = ["lm_head", *oracle.SENSITIVE]
        model = oracle.load(self.folder, storage, llm_int8_skip_modules=skipped)
        if storage == "nested" and self.has_experts:
            return model, [*options, "--skip-modules", "experts"]
        for stack in stacks_of(model):
            stack.copy_(torch.stack([through_nf4(matrix.contiguous(), False) for matrix in stack]))
        return model, options

    def lora_settings(self):
        """The widest LoRA targets that PEFT accepts in the text model."""
        model_type, _ = NATIVE[self.name]
        if model_type == "nemotron_h":
            return {"target_modules": r".*\.(in|[qkvo]|up|down|fc._latent)_proj"}
        towers = ".*(visual|vision|audio|multi_modal|connector).*"
        return {"target_modules": "all-linear"} | (
            {"exclude_modules": towers} if self.name in WRAPPERS else {}
        )

    def unfused(self, tensors):
        return tensors

    def load(self, folder):
        return oracle.load(folder)

    def decoded(self, decode=None):
        """The oracle, with each matrix on disk passed through `decode` first."""
        tensors = load_file(self.folder / "model.safetensors")
        for name, tensor in tensors.items():
            quantize = decode and is_quantized(name, tensor)
            tensors[name] = decode(tensor) if quantize else tensor.float()
        folder = self.root / "decoded"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.root / "model", folder)
        save_file(self.unfused(tensors), folder / "model.safetensors", {"format": "pt"})
        return self.load(folder)


class Remote(Native):
    """Holds q, k and v as one matrix."""

    def convert(self, config):
        self.folder = self.root / "remote"
        self.folder.mkdir()
        tensors = load_file(self.root / "model/model.safetensors")
        self.parts = {}
        for name in sorted(tensors, key=lambda name: ".k_" in name or 2 * (".v_" in name)):
            self.parts.setdefault(self.rename(name), {})[name] = len(tensors[name])
        fused = {
            name: torch.cat([tensors[part] for part in parts]) for name, parts in self.parts.items()
        }
        save_file(fused, self.folder / "model.safetensors", {"format": "pt"})
        (self.folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
        write_byte_tokenizer(self.folder)

    def rename(self, name):
        for old, new in self.NAMES:
            name = name.replace(old, new)
        return name

    def unfused(self, tensors):
        return {
            part: rows.clone()
            for name, parts in self.parts.items()
            for part, rows in zip(parts, tensors[name].split(list(parts.values())), strict=True)
        }


class Baichuan(Remote):
    NAMES = tuple((f"{letter}_proj", "W_pack") for letter in "qkv")

    def __init__(self, root, name):
        self.root, self.name, self.second = root, name, name == "baichuan2-13b"
        # Six heads have slopes from both of ALiBi's series.
        sizes = SIZES | {"hidden_size": 192, "num_attention_heads": 6}
        save_native(root / "model", "llama", **sizes | {"num_key_value_heads": 6})
        del sizes["num_key_value_heads"]
        if self.second:
            sizes |= {"model_max_length": sizes.pop("max_position_embeddings"), "z_loss_weight": 0}
        self.convert(sizes | {"model_type": "baichuan", "architectures": ["BaichuanForCausalLM"]})

    def load(self, folder):
        model = oracle.load(folder)
        if self.second:
            model.lm_head.weight.data = torch.nn.functional.normalize(model.lm_head.weight)
            model.register_forward_pre_hook(self.with_alibi, with_kwargs=True)
        return model

    @staticmethod
    def with_alibi(model, args, kwargs):
        positions = torch.arange(args[0].shape[1])
        offsets = positions[None, :] - positions[:, None]
        slopes = torch.tensor([2.0**-power for power in (2, 4, 6, 8, 1, 3)])
        bias = (slopes[:, None, None] * offsets).masked_fill(offsets > 0, -math.inf)
        # At position 0 nothing rotates.
        return args, kwargs | {"attention_mask": bias[None], "position_ids": 0 * positions[None]}


class ChatGlm(Remote):
    NAMES = (
        ("model.embed_tokens", "transformer.embedding.word_embeddings"),
        ("model.layers", "transformer.encoder.layers"),
        ("model.norm", "transformer.encoder.final_layernorm"),
        ("lm_head", "transformer.output_layer"),
        ("self_attn", "self_attention"),
        ("o_proj", "dense"),
        ("gate_up_proj", "dense_h_to_4h"),
        ("down_proj", "dense_4h_to_h"),
        *((f"{letter}_proj", "query_key_value") for letter in "qkv"),
    )

    def __init__(self, root, name):
        self.root, self.name = root, name
        rope = {"partial_rotary_factor": 0.5}
        rope |= (
            {"rope_type": "linear", "factor": 4.0} if name == "chatglm2" else {"rope_theta": 4e4}
        )
        save_native(root / "model", "glm", head_dim=32, rms_norm_eps=1e-5, rope_parameters=rope)
        self.convert(
            {
                "_name_or_path": f"THUDM/{name}-6b-32k",
                "model_type": "chatglm",
                "architectures": ["ChatGLMModel"],
                "padded_vocab_size": VOCABULARY,
                "hidden_size": 128,
                "ffn_hidden_size": 192,
                "num_layers": 2,
                "num_attention_heads": 4,
                "kv_channels": 32,
                "multi_query_attention": True,
                "multi_query_group_num": 2,
                "add_qkv_bias": True,
                "seq_length": 512,
                "rope_ratio": 4,
                "eos_token_id": END,
            }
        )


def make(root, name):
    kind = Native if name in NATIVE else Baichuan if name.startswith("baichuan") else ChatGlm
    return kind(root, name)


def copy_with(source, folder, **changes):
    """A copy of a checkpoint, with changes to its config."""
    shutil.copytree(source, folder)
    edit_json(folder / "config.json", **changes)
    assert read_json(folder / "config.json") != read_json(source / "config.json")
    return folder
