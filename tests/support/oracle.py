"""transformers and bitsandbytes, set up to compute in float32 throughout."""

from pathlib import Path

import bitsandbytes as bnb
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
)

from support.checkpoints import END, START, VOCABULARY, read_json, write_byte_tokenizer

#: kbit's options for each of bitsandbytes' formats.
FORMATS = {
    "nf4": ["--quant", "nf4", "--no-double-quant"],
    "nested": ["--quant", "nf4", "--double-quant"],
    "fp4": ["--quant", "fp4", "--no-double-quant"],
    "int8": ["--quant", "int8"],
}
#: The ways of storing weights that every variant of a model is checked in.
STORAGE = {"unquantized": ["--quant", "none"], "nf4": FORMATS["nf4"], "nested": FORMATS["nested"]}
EXACT = ["--compute-dtype", "float32"]

#: For tiny models, as a fraction of the largest logit minus the smallest.
TOLERANCE = 1e-4
#: In int8, float rounding flips a rounded activation now and then, and the flips multiply.
INT8_TOLERANCE = 3e-2


#: The tiny linear modules that kbit leaves unquantized by default, as transformers' skip list.
SENSITIVE = ["in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate", "router.proj", "g_proj"]


def tolerance(storage):
    return INT8_TOLERANCE if storage == "int8" else TOLERANCE


def randomize(model):
    """transformers' own start has zero biases, unit norms and nearly even attention, all of which
    would hide mistakes."""
    torch.manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        spread = 1.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
        is_factor = "norm" in name or ".ln_" in name or name.endswith("scale")
        weight.normal_(1 if is_factor else 0, spread)
        if name.endswith("A_log"):
            # Some heads forget within a few tokens, and others remember over many chunks.
            weight.uniform_(-5, 0.5)
        elif name.endswith("dt_bias"):
            weight.uniform_(-3, 1)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.4)
        elif name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
    return model


def auto_class(folder):
    """The loader for the class that a checkpoint names."""
    is_wrapper = "vision_config" in read_json(Path(folder) / "config.json")
    return AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM


def save_llama(folder, dtype=torch.bfloat16, max_shard_size="1GB", **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "bos_token_id": START,
        "eos_token_id": END,
    }
    model = randomize(LlamaForCausalLM(LlamaConfig(**settings | changes)))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    write_byte_tokenizer(folder)
    return folder


def quantization_config(storage, **changes):
    if storage == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, **changes)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="fp4" if storage == "fp4" else "nf4",
        bnb_4bit_use_double_quant=storage == "nested",
        **changes,
    )


def one_token_at_a_time(forward):
    """bitsandbytes finds outliers over all the tokens of a call, and kbit for each token alone."""

    def run(x):
        tokens = x.reshape(-1, 1, x.shape[-1])
        return torch.cat([forward(token) for token in tokens]).reshape(*x.shape[:-1], -1)

    return run


def load(folder, storage=None, **changes):
    """The model as a user of bitsandbytes gets it. Widths must be multiples of 64.

    Without `storage`, it is loaded as it was saved. No tensor may be missing or left over.
    """
    quantizing = storage not in (None, "unquantized")
    model, report = auto_class(folder).from_pretrained(
        folder,
        dtype=torch.float32,
        device_map="cpu",
        attn_implementation="eager",
        output_loading_info=True,
        **({"quantization_config": quantization_config(storage, **changes)} if quantizing else {}),
    )
    assert not any(report.values()), report
    # A quantized checkpoint keeps its own types, whatever the caller asks for.
    for weight in model.parameters():
        if not isinstance(weight, bnb.nn.Params4bit | bnb.nn.Int8Params):
            weight.data = weight.data.float()
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.compute_dtype = torch.float32
            # Otherwise, on some CPUs, the first pass repacks the layer with bfloat16 scales.
            module.support_avx512bf16_for_cpu = False
        if isinstance(module, bnb.nn.Linear8bitLt):
            module.forward = one_token_at_a_time(module.forward)
    return model


def load_compressed(folder):
    """A compressed-tensors checkpoint as transformers loads it, dequantized with float32 scales."""
    model, report = auto_class(folder).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    for weight in model.parameters():
        if weight.dtype in (torch.bfloat16, torch.float16):
            weight.data = weight.data.float()
    # The first pass decompresses the weights.
    logits(model, [[START]])
    return model


def save_quantized(source, folder, storage, max_shard_size="1GB", **changes):
    """The checkpoint that transformers writes."""
    config = quantization_config(storage, **changes)
    model = auto_class(source).from_pretrained(source, device_map="cpu", quantization_config=config)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    write_byte_tokenizer(folder)
    return folder


def load_decoded(folder, storage, cast=torch.float32):
    """A float model whose weights were cast, then encoded and decoded by bitsandbytes.

    It computes what `load` does, but at any width.
    """
    model = load(folder, "unquantized").requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.copy_(weight.to(cast))
        if storage != "unquantized" and name.endswith("_proj.weight"):
            # One long column makes the same blocks, and avoids the AVX-512 decoder, which is wrong
            # for rows that end inside a block.
            codes, state = bnb.functional.quantize_4bit(
                weight.reshape(-1, 1), quant_type="nf4", compress_statistics=storage == "nested"
            )
            weight.copy_(bnb.functional.dequantize_4bit(codes, state).reshape(weight.shape))
    return model


def is_int8(model):
    return any(isinstance(module, bnb.nn.Linear8bitLt) for module in model.modules())


def logits(model, ids):
    with torch.no_grad():
        return model(torch.as_tensor(ids)).logits.numpy()


def greedy(model, prompt_ids, count):
    prompt = torch.tensor([prompt_ids])
    ids = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False
    )
    return ids[0, len(prompt_ids) :].tolist()
