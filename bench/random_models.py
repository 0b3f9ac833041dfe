"""Checkpoints with the text model's shape of a published model, and random weights.

They time a family without its real weights. Each is written once, into the cache folder.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

MOE = "Qwen3-30B-A3B-4-layers-random"
SHAPES: dict[str, dict[str, Any]] = {
    MOE: {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "Qwen3.5-0.8B-random": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "Gemma-4-E2B-random": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_key_value_heads": 1,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}
# Drawing billions of numbers would take minutes, so matrices repeat a pool. Its size is prime,
# which keeps their rows different.
POOL_SIZE = 16_777_259


def write_weights(settings: dict[str, Any], folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**settings, bos_token_id=0, eos_token_id=1)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    model.tie_weights()
    pool = torch.empty(POOL_SIZE, dtype=torch.bfloat16).normal_(std=0.02)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1)
            continue
        for part in tensor.view(-1).split(POOL_SIZE):
            part.copy_(pool.roll(int(torch.randint(POOL_SIZE, ())))[: len(part)])
    model.save_pretrained(folder)


def write_tokenizer(folder: Path) -> None:
    """A byte-level tokenizer. The benchmarks pass token ids, so it need not fill the vocabulary."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: i for i, token in enumerate(["<s>", "</s>", *alphabet, "ab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def random_checkpoint(name: str, cache: Path) -> Path:
    folder = cache / name
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache) as scratch:
            write_weights(SHAPES[name], Path(scratch, name))
            write_tokenizer(Path(scratch, name))
            Path(scratch, name).rename(folder)
    return folder
