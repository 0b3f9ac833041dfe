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
from transformers import TrainerCallback

from bench.post_training_reward import checksum
from bench.training_peer import load_nf4


class StepClock(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [checksum(ids) for ids in completion_ids]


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
