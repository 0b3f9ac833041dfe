"""Every variant of the Llama family, as small random models that transformers saved."""

import numpy as np
import pytest
import torch

from support import oracle
from support.checkpoints import edit_json
from support.oracle import EXACT, STORAGE, TOLERANCE

# The wavelengths of a 32-wide head fall on both sides of this scaling's band, and inside it.
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LLAMA3_ROPE = {"rope_parameters": LLAMA3_SCALING | {"rope_theta": 5000.0}}

VARIANTS = {
    "plain": {},
    "grouped heads": {"num_key_value_heads": 2},
    "one key head": {"num_key_value_heads": 1},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "head_dim": {"head_dim": 48, "num_key_value_heads": 2},
    "llama3 rope": LLAMA3_ROPE,
    "large epsilon": {"rms_norm_eps": 0.1},
    "widths of 16": {"hidden_size": 80, "intermediate_size": 176},
    "odd widths": {"hidden_size": 66, "intermediate_size": 131, "num_attention_heads": 3},
}


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(save, error_against, variant, storage):
    folder = save(**VARIANTS[variant])
    original = oracle.load_decoded(folder, storage)
    options = [folder, *STORAGE[storage]]
    for device in ("cpu", "reference"):
        assert error_against(original, *options, *EXACT, "--device", device) <= TOLERANCE, device


@pytest.mark.parametrize("variant", VARIANTS)
def test_fast_arithmetic_costs_far_less_than_four_bits_do(save, evaluate, variant):
    folder = save(**VARIANTS[variant])
    unquantized, nested = (oracle.load_decoded(folder, name) for name in ("unquantized", "nested"))
    for storage, original in [("unquantized", unquantized), ("nested", nested)]:
        ours = evaluate(folder, *STORAGE[storage], context=150, windows=2)
        ids = ours["input_ids"]
        cost_of_weights = np.linalg.norm(
            oracle.logits(nested, ids) - oracle.logits(unquantized, ids)
        )
        cost_of_arithmetic = np.linalg.norm(ours["logits"] - oracle.logits(original, ids))
        # The accuracy gate's 2% of KL is about 14% of this distance. Wrong wiring exceeds 100%.
        assert cost_of_arithmetic <= 0.25 * cost_of_weights, storage


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_stored_types(save, error_against, dtype, storage):
    folder = save(getattr(torch, dtype))
    original = oracle.load(folder, storage)
    assert error_against(original, folder, *STORAGE[storage], *EXACT) <= TOLERANCE


@pytest.mark.parametrize("storage", ["unquantized", "nf4"])
@pytest.mark.parametrize(
    ("stored", "cast"),
    [
        ("float32", "bfloat16"),
        ("float32", "float16"),
        ("float16", "bfloat16"),
        ("bfloat16", "float32"),
    ],
)
def test_casts_come_before_anything_else(save, error_against, stored, cast, storage):
    folder = save(getattr(torch, stored), attention_bias=True)
    original = oracle.load_decoded(folder, storage, getattr(torch, cast))
    assert error_against(original, folder, "--dtype", cast, *STORAGE[storage], *EXACT) <= TOLERANCE


def test_shards(save, error_against):
    folder = save(max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert error_against(oracle.load(folder, "nested"), folder, *EXACT) <= TOLERANCE


def test_config_keys_from_before_transformers_5(save, error_against):
    folder = save(**LLAMA3_ROPE)
    original = oracle.load(folder, "nested")
    old = {"rope_scaling": LLAMA3_SCALING, "rope_theta": 5000.0, "torch_dtype": "bfloat16"}
    edit_json(folder / "config.json", rope_parameters=None, dtype=None, head_dim=None, **old)
    assert error_against(original, folder, *EXACT) <= TOLERANCE

    # The comparison does notice the scaling.
    edit_json(folder / "config.json", rope_scaling=None)
    assert error_against(original, folder, *EXACT) > 100 * TOLERANCE


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_greedy_decoding(kbit, save, device):
    folder = save(num_key_value_heads=2, **LLAMA3_ROPE)
    options = ["--raw", "--max-tokens", 80, "--device", device, *EXACT]
    ours = kbit.json("run", folder, "Once upon a time", *options)
    assert ours["ids"] == oracle.greedy(oracle.load(folder, "nested"), ours["prompt_ids"], 80)


def test_sampling_keys_in_the_config_count_without_a_generation_config(kbit, save):
    folder = save()
    edit_json(folder / "config.json", repetition_penalty=5.0, max_new_tokens=30)

    def answer():
        ours = kbit.json("run", folder, "Once upon a time", "--raw", *EXACT)
        prompt = torch.tensor([ours["prompt_ids"]])
        expected = oracle.load(folder, "nested").generate(prompt)[0, prompt.shape[1] :]
        assert ours["ids"] == expected.tolist()
        return ours["ids"]

    (folder / "generation_config.json").write_text('{"max_new_tokens": 30}')
    plain = answer()
    (folder / "generation_config.json").unlink()
    assert answer() != plain
