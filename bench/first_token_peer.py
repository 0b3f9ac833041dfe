"""Prints the first token of an answer, the way a user of transformers and bitsandbytes would."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def main(name: str, prompt: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4, device_map="cpu")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=1, do_sample=False)
    print(tokenizer.decode(ids[0, -1]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
