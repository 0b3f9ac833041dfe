"""Times a Python stack on the shape of a config, as `kbit bench` times kbit.

Training is LoRA of rank 16 on all linear layers, without activation checkpointing. Each figure is
the median of three steps. Status 77 means that the stack cannot run here.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

PACKAGES = {
    "peft-bf16": ["torch", "transformers", "peft"],
    "peft-nf4": ["torch", "transformers", "peft", "bitsandbytes"],
    "unsloth-nf4": ["torch", "transformers", "peft", "bitsandbytes", "unsloth"],
}
DECODED_TOKENS = 16


def skip(reason: str) -> None:
    print(reason)
    sys.exit(77)


def nf4_checkpoint(kbit: Path, model: Path) -> str:
    """Random weights in bitsandbytes' format, which the stacks share."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    folder = model.with_name("nf4")
    if not folder.exists():
        subprocess.run([kbit, "quantize", model, "--load-format=dummy", "-o", folder], check=True)
    # Unsloth loads no model without a tokenizer.
    words = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2, "<pad>": 3}, "<unk>"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return str(folder)


def load_unsloth(options: argparse.Namespace) -> Any:
    os.environ |= {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_AUTO_INSTALL": "0"}
    # It patches transformers, and so is imported first.
    loader = importlib.import_module("unsloth").FastLanguageModel
    longest = max(int(size.partition("x")[2]) for size in options.sizes)
    checkpoint = nf4_checkpoint(options.kbit, options.model)
    base, _ = loader.from_pretrained(checkpoint, max_seq_length=longest, load_in_4bit=True)
    return loader.get_peft_model(base, r=16, lora_alpha=32, use_gradient_checkpointing=False)


def load_base(options: argparse.Namespace) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if options.stack == "peft-bf16":
        config = AutoConfig.from_pretrained(options.model)
        with torch.device(options.device):
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    checkpoint = nf4_checkpoint(options.kbit, options.model)
    config = AutoConfig.from_pretrained(checkpoint)
    config.quantization_config["bnb_4bit_compute_dtype"] = "bfloat16"
    return AutoModelForCausalLM.from_pretrained(
        checkpoint, config=config, dtype=torch.bfloat16, device_map=options.device
    )


def add_lora(base: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    # PEFT's default is float32, which is slower.
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.bfloat16()
    return model


def median_seconds(work: Callable[[], object]) -> float:
    """`work` must wait for the device. Its first run warms up."""
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def time_decoding(base: Any) -> None:
    import torch

    def generate(count: int) -> None:
        prompt = torch.ones((1, 1), dtype=torch.long, device=base.device)
        base.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False).cpu()

    seconds = median_seconds(partial(generate, 1 + DECODED_TOKENS))
    print(
        f"decode:  {DECODED_TOKENS / (seconds - median_seconds(partial(generate, 1))):.1f} tokens/s"
    )


def time_training(model: Any, options: argparse.Namespace) -> None:
    import torch

    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-5, fused=True)
    is_gpu = options.device == "cuda"

    def step(ids: Any) -> None:
        with torch.autocast(options.device, torch.bfloat16, options.stack == "unsloth-nf4"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite().item():
            sys.exit("the loss is not finite")

    for size in options.sizes:
        shape = tuple(map(int, size.split("x")))
        ids = torch.randint(model.config.vocab_size, shape, device=options.device)
        if is_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        rate = ids.numel() / median_seconds(partial(step, ids))
        peak = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at the peak" if is_gpu else ""
        print(f"training: {rate:.1f} tokens/s on {size}{peak}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stack", choices=PACKAGES, required=True)
    parser.add_argument("--model", type=Path, required=True, help="a folder with a config.json")
    parser.add_argument("--sizes", nargs="+", required=True, help="rows x tokens of a step")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--kbit", type=Path, required=True, help="writes the NF4 checkpoint")
    options = parser.parse_args()

    if missing := [name for name in PACKAGES[options.stack] if find_spec(name) is None]:
        skip(f"{sys.executable} lacks {', '.join(missing)}")
    print(", ".join(f"{name} {version(name)}" for name in PACKAGES[options.stack]))
    if options.stack == "unsloth-nf4":
        time_training(load_unsloth(options), options)
        return

    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        skip("PyTorch finds no GPU")
    base = load_base(options)
    time_decoding(base.eval())
    time_training(add_lora(base), options)


if __name__ == "__main__":
    main()
