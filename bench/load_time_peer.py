"""Prints the seconds that transformers and bitsandbytes take to load a model in nested NF4."""

import sys
import time
from functools import partial

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def main(folder: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    load = partial(
        AutoModelForCausalLM.from_pretrained, folder, quantization_config=nf4, device_map="cpu"
    )
    # Much is imported, and some tables are built, only when a model is first loaded.
    load(num_hidden_layers=1)

    start = time.perf_counter()
    model = load()
    seconds = time.perf_counter() - start

    # bitsandbytes quantizes a layer when it is moved to a device, which a loader could put off.
    head = model.get_output_embeddings()
    layers = [m for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not head]
    if not layers or any(layer.weight.dtype != torch.uint8 for layer in layers):
        sys.exit("loading ended before every layer was quantized")
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
