"""The special cases in the checkpoints and adapters of Gemma 4, OLMo 3 and Muse Glimmer."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import families, oracle, tiny_configs
from support.adapters import WEIGHTS, make_adapter
from support.checkpoints import edit_json, read_json

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
LAST_ATTENTION = "model.layers.3.self_attn"


def test_gemma_4_heads_as_they_are_published(family, logits_of, tmp_path):
    source = family("gemma4-unified").folder
    text = read_json(source / "config.json")["text_config"]
    del text["per_layer_config"]
    text |= {"global_head_dim": 32, "num_global_key_value_heads": 1, "rope_parameters": None}
    published = families.copy_with(source, tmp_path / "published", text_config=text)
    assert logits_of(published) == logits_of(source)


def test_unused_modules_of_shared_kv_layers_are_ignored(family, logits_of, tmp_path):
    source = family("gemma4-text").folder
    folder = shutil.copytree(source, tmp_path / "model")
    unused = {"k_proj": (64, 128), "v_proj": (64, 128), "k_norm": (32,)}
    tensors = {f"{LAST_ATTENTION}.{name}.weight": torch.ones(size) for name, size in unused.items()}
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    assert logits_of(folder) == logits_of(source)

    adapter = tmp_path / "adapter"
    make_adapter(oracle.load(source), adapter, target_modules=["q_proj", "v_proj"])
    expected = logits_of(adapter)
    tensors = {
        f"base_model.model.{LAST_ATTENTION}.v_proj.lora_{factor}.weight": torch.ones(size)
        for factor, size in {"A": (4, 128), "B": (64, 4)}.items()
    }
    save_file(load_file(adapter / WEIGHTS) | tensors, adapter / WEIGHTS)
    assert logits_of(adapter) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4-text", {"target_modules": ["embed_tokens", "embed_tokens_per_layer"]}),
        ("gemma4-text", {"target_modules": "all-linear", "use_dora": True}),
        ("gemma4-text", {"modules_to_save": ["per_layer_projection_norm", "q_norm", "k_norm"]}),
        ("gemma4-text", {"trainable_token_indices": [68, 3, 69]}),
        ("olmo3", {"modules_to_save": ["q_norm", "k_norm"]}),
        ("muse-glimmer", {"modules_to_save": ["embed_tokens", "post_attention_layernorm"]}),
    ],
)
def test_adapters_beyond_plain_lora(kbit, family, evaluate, tmp_path, name, settings):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    settings = {"target_modules": ["o_proj"]} | settings
    model = make_adapter(oracle.load(family(name).folder), adapter, **settings)
    kbit("merge", adapter, "-o", merged, "--output-dtype", "float32", "--quant", "none")
    for arguments in ([adapter], [adapter, "-tp", 4], [merged]):
        ours = evaluate(*arguments, "--quant", "none", *oracle.EXACT, context=60)
        expected = oracle.logits(model, ours["input_ids"])
        assert np.abs(ours["logits"] - expected).max() <= oracle.TOLERANCE * np.ptp(expected)


def test_lora_on_a_normalized_embedding_is_refused(kbit, family, tmp_path):
    model = oracle.load(family("muse-glimmer").folder)
    make_adapter(model, tmp_path, target_modules=["embed_tokens"])
    assert "normalizes its rows" in kbit.error("inspect", tmp_path)


def test_dora_on_the_per_layer_embeddings_is_refused(kbit, family, tmp_path):
    model = oracle.load(family("gemma4-text").folder)
    make_adapter(model, tmp_path, target_modules=["embed_tokens_per_layer"])
    edit_json(tmp_path / "adapter_config.json", use_dora=True)
    assert "embed_tokens_per_layer" in kbit.error("inspect", tmp_path)


def test_olmo_3_scales_only_the_rope_of_full_layers(family, logits_of, tmp_path):
    source = family("olmo3").folder
    old = {"rope_parameters": None, "rope_scaling": tiny_configs.YARN, "rope_theta": 500000}
    assert logits_of(families.copy_with(source, tmp_path / "old", **old)) == logits_of(source)
