"""Classifiers and reward models, as transformers and PEFT make and run them."""

import bitsandbytes as bnb
import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

from support import oracle
from support.checkpoints import write_byte_tokenizer

LABELS = {0: "bad", 1: "fair", 2: "good"}
EXACT = ["--quant", "none", "--dtype", "float32", *oracle.EXACT]
_WORDS = {"bad": "Dull", "fair": "Passable", "good": "A real joy"}
REVIEWS = [
    {"text": f"{_WORDS[label]}, {noun} and all.", "label": label}
    for noun in ("plot", "music", "scenery", "cast")
    for label in ("good", "bad", "fair")
]
PAIRS = [
    {
        "prompt": f"What is {n} + {n}?",
        "chosen": f" It is {2 * n}.",
        "rejected": " No idea" + "!" * n,
    }
    for n in range(1, 13)
]
CHAT_PAIRS = [
    {
        key: [{"role": "user" if key == "prompt" else "assistant", "content": text}]
        for key, text in pair.items()
    }
    for pair in PAIRS
]


def load_classifier(folder, adapter=None, **settings):
    """In float32. Without `settings` or an adapter, no tensor may be missing or left over."""
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder,
        dtype=torch.float32,
        device_map="cpu",
        attn_implementation="eager",
        output_loading_info=True,
        **settings,
    )
    assert settings or adapter or not any(report.values()), report
    for weight in model.parameters():
        if not isinstance(weight, bnb.nn.Params4bit):
            weight.data = weight.data.float()
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.compute_dtype = torch.float32
            module.support_avx512bf16_for_cpu = False
    return PeftModel.from_pretrained(model, adapter) if adapter else model


def save_classifier(base, folder, **settings):
    """The language model in `base`, with a random score head."""
    model = load_classifier(base, **settings)
    torch.manual_seed(1)
    model.score.weight.data.normal_(0, 0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


def save_peft_classifier(model, folder, **settings):
    """A SEQ_CLS adapter whose factors and head are random."""
    config = LoraConfig(task_type="SEQ_CLS", r=4, target_modules="all-linear", **settings)
    adapted = get_peft_model(model, config)
    torch.manual_seed(2)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.05)
    adapted.save_pretrained(folder)
    return adapted.eval()


def tokenizer_of(folder):
    return PreTrainedTokenizerFast.from_pretrained(folder)


def logits_of(model, tokenizer, texts, **settings):
    """The logits of one batch, which is padded if it has several texts."""
    inputs = tokenizer(texts, padding=len(texts) > 1, return_tensors="pt", **settings)
    with torch.no_grad():
        output = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
    return output.logits.numpy()


def assert_close(ours, theirs, tolerance=2e-4):
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance)
