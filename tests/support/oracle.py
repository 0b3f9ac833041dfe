"""transformers and bitsandbytes, set up to compute in float32 throughout."""

import bitsandbytes as bnb
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

#: kbit's options for each way of storing weights.
STORAGE = {
    "unquantized": ["--quant", "none"],
    "nf4": ["--quant", "nf4", "--no-double-quant"],
    "nested": ["--quant", "nf4", "--double-quant"],
}
EXACT = ["--compute-dtype", "float32"]


def load(folder, storage):
    """The model as a user of bitsandbytes gets it. Widths must be multiples of 64."""
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=storage == "nested",
        bnb_4bit_compute_dtype=torch.float32,
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        device_map="cpu",
        attn_implementation="eager",
        **({} if storage == "unquantized" else {"quantization_config": nf4}),
    )
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            # Otherwise, on some CPUs, the first pass repacks the layer with bfloat16 scales.
            module.support_avx512bf16_for_cpu = False
    return model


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


def logits(model, ids):
    with torch.no_grad():
        return model(torch.as_tensor(ids)).logits.numpy()


def greedy(model, prompt_ids, count):
    prompt = torch.tensor([prompt_ids])
    ids = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False
    )
    return ids[0, len(prompt_ids) :].tolist()
