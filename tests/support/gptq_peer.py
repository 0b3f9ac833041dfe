"""Quantizes a model to W4A16 with llm-compressor's GPTQ, under its default settings.

Usage: gptq_peer.py MODEL TEXT GROUP_SIZE OUTPUT
"""

import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


def main(source, text, group_size, output):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(Path(text).read_text())["input_ids"]
    windows = [ids[first : first + WINDOW] for first in range(0, len(ids), WINDOW)]
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = int(group_size)
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_list(
            [{"input_ids": window, "attention_mask": [1] * len(window)} for window in windows]
        ),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        max_seq_length=WINDOW,
        num_calibration_samples=len(windows),
    )
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
