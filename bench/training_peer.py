"""Prints the tokens a second of QLoRA with PEFT and bitsandbytes, on unpadded random rows."""

import sys
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def load_nf4(folder: str, dtype: torch.dtype) -> Any:
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=nf4, dtype=dtype, device_map="cpu"
    )
    # A pass without gradients would repack the weights for a kernel that cannot train.
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def main(folder: str, dtype_name: str, *numbers: str) -> None:
    threads, rows, length, steps = map(int, numbers)
    torch.set_num_threads(threads)
    dtype = getattr(torch, dtype_name)
    base = load_nf4(folder, dtype)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    model.train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, fused=True)

    def step(*size: int) -> None:
        ids = torch.randint(base.config.vocab_size, size)
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    # Whatever is compiled or allocated once is not timed.
    step(1, 2)
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        step(rows, length)
        seconds.append(time.perf_counter() - start)
    print(rows * length / min(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
