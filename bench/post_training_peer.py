"""Prints the steps a second of TRL's DPO or GRPO, with PEFT and bitsandbytes."""

import json
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

# bitsandbytes would otherwise spend minutes compiling its CPU operations.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from bench.post_training_reward import checksum


class StepClock(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [checksum(ids) for ids in completion_ids]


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


def main(method: str, folder: str, data: str, dtype: str, threads: str, settings: str) -> None:
    torch.set_num_threads(int(threads))
    rows = [json.loads(line) for line in Path(data).read_text("utf-8").splitlines()]
    clock = StepClock()
    with TemporaryDirectory() as output:
        config = getattr(trl, f"{method.upper()}Config")(
            output,
            learning_rate=1e-5,
            use_cpu=True,
            bf16=dtype == "bfloat16",
            activation_checkpointing=False,
            save_strategy="no",
            **json.loads(settings),
        )
        getattr(trl, f"{method.upper()}Trainer")(
            model=load_nf4(folder, getattr(torch, dtype)),
            args=config,
            train_dataset=Dataset.from_list(rows),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=[clock],
            **({"reward_funcs": reward} if method == "grpo" else {}),
        ).train()
    print((len(clock.ends) - 1) / (clock.ends[-1] - clock.ends[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
