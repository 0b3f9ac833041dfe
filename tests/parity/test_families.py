"""Every family, as a small random model, against transformers."""

import shutil

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from support import families, oracle, tiny_configs
from support.checkpoints import edit_json, write_byte_tokenizer
from support.families import copy_with
from support.oracle import EXACT, FORMATS, INT8_TOLERANCE, STORAGE, TOLERANCE
from support.tiny_configs import ALL, NATIVE, PLAIN_MIXTURES, SWITCH, each


@pytest.mark.parametrize("storage", ["unquantized", "nf4"])
@pytest.mark.parametrize("name", ALL)
def test_logits(family, error_against, name, storage):
    expected, options = family(name).quantized(storage)
    for device in ("cpu", "reference"):
        error = error_against(expected, family(name).folder, *options, *EXACT, "--device", device)
        assert error <= TOLERANCE, device


@pytest.mark.parametrize("name", each(ALL))
def test_logits_with_nested_scales(family, error_against, name):
    test_logits(family, error_against, name, "nested")


@pytest.mark.parametrize("name", each(name for name in NATIVE if name not in tiny_configs.QUICK))
def test_a_quantization_config_means_what_it_does_in_transformers(family, error_against, name):
    folder = family(name).folder
    options = ["--quantization-config", oracle.quantization_config("nf4").to_json_string()]
    options += ["--skip-modules", "experts"] if family(name).has_experts else []
    assert error_against(oracle.load(folder, "nf4"), folder, *options) <= TOLERANCE


@pytest.mark.parametrize("name", each(ALL))
def test_fast_arithmetic_costs_far_less_than_four_bits_do(family, evaluate, name):
    def logits(*options):
        return evaluate(family(name).folder, *options, context=150, windows=2)["logits"]

    exact = logits(*EXACT)
    # The median, because rounding now and then sends a token to another expert.
    cost_of_arithmetic = np.median(np.abs(logits() - exact))
    assert cost_of_arithmetic <= 0.25 * np.median(np.abs(logits("--quant", "none") - exact))


@pytest.mark.parametrize("storage", ["nested", "int8"])
@pytest.mark.parametrize("name", each(NATIVE))
def test_checkpoints_by_transformers(family, error_against, tmp_path, name, storage):
    source = family(name).folder
    if storage == "int8" and name in tiny_configs.LATENT_ATTENTION:
        # transformers rounds each latent, and kbit their weighted sum. With every expert chosen,
        # that difference cannot send a token to another one. test_mla.py keeps the routing.
        every = {"num_experts_per_tok": tiny_configs.SIGMOID_EXPERTS["n_routed_experts"]}
        source = copy_with(source, tmp_path / "dense", n_group=1, topk_group=1, **every)
    folder = oracle.save_quantized(source, tmp_path / "saved", storage)
    limit = 0.1 if storage == "int8" and family(name).has_experts else oracle.tolerance(storage)
    assert error_against(oracle.load(folder), folder, *EXACT) <= limit


@pytest.mark.parametrize("name", each(ALL))
def test_checkpoints_by_kbit(kbit, family, logits_of, error_against, tmp_path, name):
    source, folder = family(name).folder, tmp_path / "saved"
    log = kbit("quantize", source, "-o", folder).stderr
    assert ("transformers cannot use quantized experts" in log) == family(name).has_experts
    assert logits_of(folder, *EXACT) == logits_of(source, *EXACT)
    if family(name).has_experts:
        kbit("quantize", source, "-o", folder, "--overwrite", "--skip-modules", "experts")
    if name in NATIVE:
        assert error_against(oracle.load(folder), folder, *EXACT) <= TOLERANCE


@pytest.mark.parametrize("storage", ["nf4", "nested", "int8"])
@pytest.mark.parametrize("name", [*tiny_configs.FUSED, *PLAIN_MIXTURES])
def test_matrices_are_quantized_whole_and_keep_their_names(family, quantize, name, storage):
    source = load_file(family(name).folder / "model.safetensors")
    saved = load_file(quantize(family(name).folder, *FORMATS[storage]) / "model.safetensors")
    assert set(source) == {key for key in saved if key.endswith((".weight", ".bias"))}
    quantized = [key for key in source if saved[key].dtype in (torch.uint8, torch.int8)]
    assert len(quantized) >= 8
    for key in quantized:
        weight = source[key].T.contiguous() if name == "gpt2" else source[key]
        if storage == "int8":
            codes, scales, _ = bnb.functional.int8_vectorwise_quant(weight.half())
            assert torch.equal(saved[key.replace(".weight", ".SCB")], scales), key
        else:
            codes, state = bnb.functional.quantize_4bit(
                weight, quant_type="nf4", compress_statistics=storage == "nested"
            )
            assert torch.equal(saved[f"{key}.absmax"], state.absmax), key
        assert torch.equal(saved[key], codes), key


@pytest.mark.parametrize("name", [*tiny_configs.REMOTE, *PLAIN_MIXTURES])
def test_int8_where_transformers_has_none(family, evaluate, name):
    ours = evaluate(family(name).folder, "--quant", "int8", *EXACT, context=100)
    expected = oracle.logits(family(name).decoded(families.through_int8), ours["input_ids"])
    # The oracle does not round its activations, so a few tokens meet other experts.
    worst_by_token = np.abs(ours["logits"] - expected).max(-1)
    assert np.quantile(worst_by_token, 0.8) <= INT8_TOLERANCE * np.ptp(expected)


@pytest.mark.parametrize("name", each(ALL))
def test_cached_decoding_equals_full_passes(kbit, family, name):
    model = family(name)
    options = ["--raw", "--ignore-eos", "--max-tokens", 100, "--quant", "none", *EXACT]
    ours = kbit.json("run", model.folder, "In the beginning was a prompt of some length", *options)
    ids, start = ours["prompt_ids"] + ours["ids"], len(ours["prompt_ids"])
    assert start < SWITCH < 130 < len(ids)
    expected, _ = model.quantized("unquantized")
    # Past the switch of a long rotation, every earlier position changes too.
    before, after = (oracle.logits(expected, [ids[:end]])[0] for end in (SWITCH, -1))
    assert np.concatenate([before, after[SWITCH:]]).argmax(-1)[start - 1 :].tolist() == ours["ids"]


@pytest.mark.parametrize("context", [SWITCH, SWITCH + 1])
def test_a_long_rotation_follows_the_whole_length_not_the_chunk(family, evaluate, context):
    folder = family("phi4-mini").folder
    options = ["--quant", "none", *EXACT, "--max-num-batched-tokens", 16]
    ours = evaluate(folder, *options, context=context)
    expected = oracle.logits(oracle.load(folder), ours["input_ids"])
    assert np.abs(ours["logits"] - expected).max() <= TOLERANCE * np.ptp(expected)


@pytest.mark.parametrize(
    "scaling",
    [
        {"truncate": False, "beta_fast": 8, "beta_slow": 2},
        {"attention_factor": 0.8},
        {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_yarn(tmp_path, error_against, scaling):
    folder = families.save_native(tmp_path, "llama", rope_parameters=tiny_configs.YARN | scaling)
    assert error_against(oracle.load(folder), folder, "--quant", "none", *EXACT) <= TOLERANCE


@pytest.mark.parametrize("interval", [None, 2])
def test_nope_layers_by_interval(tmp_path, error_against, interval):
    sizes = {"num_hidden_layers": 5, "use_sliding_window": True, "sliding_window": 23}
    folder = families.save_native(
        tmp_path, "smollm3", **sizes, no_rope_layer_interval=interval or 4
    )
    expected = oracle.load(folder)
    edit_json(
        folder / "config.json",
        no_rope_layers=None,
        layer_types=None,
        no_rope_layer_interval=interval,
    )
    assert error_against(expected, folder, "--quant", "none", *EXACT) <= TOLERANCE


OLD_KEYS = {
    "gemma2": {"layer_types": None},
    "gemma3": {
        "layer_types": None,
        "sliding_window_pattern": 2,
        "rope_parameters": None,
        "rope_theta": 20000.0,
        "rope_local_base_freq": 500.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "qwen2": {"layer_types": None, "rope_parameters": None, "rope_scaling": tiny_configs.YARN},
    "qwen3-moe": {"num_local_experts": None, "num_experts": 6},
    "phi4-mini": {
        "rope_parameters": None,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "su"}
        | {key: tiny_configs.LONG_ROPE[key] for key in ("short_factor", "long_factor")},
    },
}


@pytest.mark.parametrize("name", OLD_KEYS)
def test_keys_from_before_transformers_5(family, evaluate, tmp_path, name):
    folders = (
        family(name).folder,
        copy_with(family(name).folder, tmp_path / "old", **OLD_KEYS[name]),
    )
    new, old = (evaluate(folder, context=150)["logits"] for folder in folders)
    assert np.array_equal(new, old)


@pytest.mark.parametrize("name", PLAIN_MIXTURES)
def test_stacked_experts_are_the_same_model(family, logits_of, tmp_path, name):
    folder = shutil.copytree(family(name).folder, tmp_path / "stacked")
    tensors = oracle.load(folder).to(torch.bfloat16).state_dict()
    assert tensors["model.layers.1.mlp.experts.gate_up_proj"].ndim == 3
    save_file(tensors, folder / "model.safetensors")
    assert logits_of(folder) == logits_of(family(name).folder)


def test_gemma_3_beside_a_vision_tower(kbit, error_against, tmp_path):
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_configs.SIZES | tiny_configs.GEMMA3,
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 32},
        mm_tokens_per_image=4,
    )
    source, saved = tmp_path / "source", tmp_path / "saved"
    model = oracle.randomize(AutoModelForImageTextToText.from_config(config))
    model.to(torch.bfloat16).save_pretrained(source)
    write_byte_tokenizer(source)
    assert error_against(oracle.load(source), source, "--quant", "none", *EXACT) <= TOLERANCE

    assert "warning" not in kbit("quantize", source, "-o", saved).stderr
    assert error_against(oracle.load(saved), saved, *EXACT) <= TOLERANCE
    by_transformers = oracle.save_quantized(source, tmp_path / "theirs", "nf4")
    assert error_against(oracle.load(by_transformers), by_transformers, *EXACT) <= TOLERANCE


def test_gpt2_keeps_skipped_matrices_transposed(family, quantize, error_against):
    folder = quantize(family("gpt2").folder, "--skip-modules", "c_fc")
    assert error_against(oracle.load(folder), folder, *EXACT) <= TOLERANCE


def test_baichuan_can_be_told_what_it_is(family, logits_of, tmp_path):
    source = family("baichuan2-13b").folder
    folder = copy_with(source, tmp_path / "copy", z_loss_weight=None, max_position_embeddings=512)
    assert logits_of(folder) != logits_of(source)
    edit_json(folder / "config.json", alibi=True, normalize_head=True)
    assert logits_of(folder) == logits_of(source)


@pytest.mark.slow
def test_real_gpt2(error_against, quantize, figure):
    folder = snapshot_download(
        "openai-community/gpt2", allow_patterns=["[cgtv]*.json", "merges.txt", "model.safetensors"]
    )
    for storage, options in STORAGE.items():
        error = error_against(oracle.load(folder, storage), folder, *options, *EXACT)
        figure(f"GPT-2, {storage}: logits within {error:.1e} of their range")
        assert error <= TOLERANCE
    saved = quantize(folder)
    assert error_against(oracle.load(saved), saved, *EXACT) <= TOLERANCE


def test_requantizing_warns_that_transformers_cannot_use_the_experts(kbit, family, train, tmp_path):
    adapter = train(family("gpt-oss").folder)
    for name, options in {"plain": [], "requantized": ["--requantize"]}.items():
        log = kbit("merge", adapter, "-o", tmp_path / name, *options).stderr
        assert ("transformers cannot use quantized experts" in log) == bool(options)
