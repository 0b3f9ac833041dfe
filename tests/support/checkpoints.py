"""Models to run the program on."""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]

QUERY = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"
START, END, VOCABULARY = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def download(model, files=FILES):
    """The model's folder in the cache. Uses the network only for files that are not there."""
    for name in files:
        cached = try_to_load_from_cache(model, name)
        file = cached if isinstance(cached, str) else hf_hub_download(model, name)
    return Path(file).parent


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    """Sets keys in a JSON file. None removes one."""
    content = read_json(path) | changes
    removed = {key for key, value in changes.items() if value is None}
    path.write_text(json.dumps({key: content[key] for key in content if key not in removed}))


def write_byte_tokenizer(folder):
    """One token for each byte, then <s>, which starts every text, and </s>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", START)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tiny_model(folder):
    """A random Llama, made without PyTorch. Greedy decoding gives printable ASCII, without end."""
    hidden, width, layers = 128, 256, 2
    random = np.random.default_rng(0)

    def matrix(rows, columns):
        return random.normal(0, columns**-0.5, (rows, columns)).astype(np.float32)

    tensors = {
        "model.embed_tokens.weight": matrix(VOCABULARY, hidden),
        "model.norm.weight": np.ones(hidden, np.float32),
        "lm_head.weight": matrix(VOCABULARY, hidden),
    }
    # The first 94 tokens are "!" to "~".
    tensors["lm_head.weight"][94:] = 0
    for layer in range(layers):
        parts = {f"self_attn.{name}_proj": matrix(hidden, hidden) for name in "qkvo"} | {
            "mlp.gate_proj": matrix(width, hidden),
            "mlp.up_proj": matrix(width, hidden),
            "mlp.down_proj": matrix(hidden, width),
            "input_layernorm": np.ones(hidden, np.float32),
            "post_attention_layernorm": np.ones(hidden, np.float32),
        }
        tensors |= {f"model.layers.{layer}.{name}.weight": part for name, part in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": VOCABULARY,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": 131072,
        "bos_token_id": START,
        "eos_token_id": END,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_byte_tokenizer(folder)
    return folder


def write_deep_model(folder, tiny, layers=32):
    """The tiny model with more layers that add nothing: a slow model that it can draft for."""
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    first = {name: part for name, part in tensors.items() if ".layers.0." in name}
    for layer in range(2, layers):
        for name, part in first.items():
            is_output = name.endswith(("o_proj.weight", "down_proj.weight"))
            tensors[name.replace(".0.", f".{layer}.")] = part * (0 if is_output else 1)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", num_hidden_layers=layers)
    return folder


def write_adapter_tensors(folder, changes=None, prefix=""):
    """A rank-2 update of both query projections. None removes a tensor."""
    random = np.random.default_rng(0)
    tensors = {
        QUERY.format(layer, factor): random.normal(0, 1, shape).astype(np.float32)
        for layer in range(2)
        for factor, shape in {"A": (2, 128), "B": (128, 2)}.items()
    } | (changes or {})
    kept = {name.removeprefix(prefix): t for name, t in tensors.items() if t is not None}
    save_file(kept, folder / "adapter_model.safetensors")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
