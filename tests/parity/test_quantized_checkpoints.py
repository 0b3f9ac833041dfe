"""Quantized checkpoints go both ways between transformers and kbit."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from support import oracle, tensors
from support.checkpoints import TEMPLATE, edit_json, read_json
from support.oracle import EXACT, FORMATS, INT8_TOLERANCE, TOLERANCE, tolerance

SHARD_SIZES = ["1GB", "20KB"]

#: Changes to the model, and options.
POLICIES = {
    "tied": ({"tie_word_embeddings": True}, []),
    "quantized head": ({}, ["--quantize-head"]),
    "quantized tied head": ({"tie_word_embeddings": True}, ["--quantize-head"]),
    "skip list": ({"mlp_bias": True}, ["--skip-modules", "k_proj", "model.layers.1.mlp"]),
    "float32 parts": ({}, ["--keep-in-fp32", "up_proj", "lm_head"]),
    "float32 tied head": ({"tie_word_embeddings": True}, ["--keep-in-fp32", "lm_head"]),
    "cast": ({"dtype": torch.float32, "attention_bias": True}, ["--dtype", "float16"]),
}


def is_sharded(folder):
    return (folder / "model.safetensors.index.json").exists()


@pytest.mark.parametrize("shard_size", SHARD_SIZES)
@pytest.mark.parametrize("storage", FORMATS)
def test_what_transformers_wrote(kbit, llama, error_against, tmp_path, storage, shard_size):
    folder = oracle.save_quantized(llama, tmp_path / "theirs", storage, shard_size)
    assert is_sharded(folder) == (shard_size == "20KB")
    assert error_against(oracle.load(folder), folder, *EXACT) <= tolerance(storage)
    assert kbit("run", folder, "Hi", "--max-tokens", 1, "--quiet").stderr == ""


@pytest.mark.parametrize("shard_size", SHARD_SIZES)
@pytest.mark.parametrize("storage", FORMATS)
def test_what_kbit_wrote(llama, quantize, error_against, storage, shard_size):
    folder = quantize(llama, *FORMATS[storage], "--max-shard-size", shard_size)
    assert is_sharded(folder) == (shard_size == "20KB")
    assert error_against(oracle.load(folder), folder, *EXACT) <= tolerance(storage)


@pytest.mark.parametrize("storage", FORMATS)
def test_both_write_the_same_tensors(llama, quantize, tmp_path, storage):
    theirs = oracle.save_quantized(llama, tmp_path / "theirs", storage)
    ours = quantize(llama, *FORMATS[storage])
    tensors.assert_same(tensors.read(ours), tensors.read(theirs))
    configs = [
        read_json(folder / "config.json")["quantization_config"] for folder in (ours, theirs)
    ]
    assert configs[0].keys() >= configs[1].keys()


@pytest.mark.parametrize("storage", ["nested", "int8"])
@pytest.mark.parametrize("policy", POLICIES)
def test_transformers_follows_kbits_policy(save, quantize, error_against, policy, storage):
    changes, options = POLICIES[policy]
    folder = quantize(save(**changes), *FORMATS[storage], *options)
    assert error_against(oracle.load(folder), folder, *EXACT) <= tolerance(storage)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_saved_copy_equals_quantizing_online(save, quantize, logits_of, policy):
    changes, options = POLICIES[policy]
    source = save(**changes)
    others = [
        ["--quant", "fp4", "--quant-block-size", 256],
        ["--load-in-8bit", "--int8-threshold", 2],
    ]
    for storage in [*FORMATS.values(), *others]:
        copy = quantize(source, *storage, *options, "--max-shard-size", "50KB")
        for compute in ([], EXACT):
            same = logits_of(copy, *compute) == logits_of(source, *storage, *options, *compute)
            assert same, (storage, compute)


@pytest.mark.parametrize("storage", FORMATS)
def test_a_quantized_checkpoint_is_copied_as_it_is(llama, quantize, storage):
    first = quantize(llama, *FORMATS[storage])
    second = quantize(first, "--max-shard-size", "20KB")
    tensors.assert_same(tensors.read(second), tensors.read(first))


@pytest.mark.parametrize("threshold", [6.0, 2.0, 0.0])
def test_int8_thresholds(llama, error_against, figure, threshold):
    original = oracle.load(llama, "int8", llm_int8_threshold=threshold)
    error = error_against(original, llama, *FORMATS["int8"], "--int8-threshold", threshold, *EXACT)
    figure(f"tiny int8 model, threshold {threshold}: logits within {error:.1e} of their range")
    assert error <= INT8_TOLERANCE


@pytest.mark.parametrize(("threshold", "wrong"), [(6.0, 2.0), (2.0, 6.0), (0.0, 2.0)])
def test_int8_matches_tightly_where_no_rounding_flips(llama, evaluate, tmp_path, threshold, wrong):
    # Without a start token in common, one flip cannot spoil every window.
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_json(folder / "tokenizer.json", post_processor=None)
    options = [*FORMATS["int8"], "--int8-threshold", threshold, *EXACT]
    ours = evaluate(folder, *options, context=2, windows=60)

    def share_matching(oracles_threshold):
        original = oracle.load(llama, "int8", llm_int8_threshold=oracles_threshold)
        expected = oracle.logits(original, ours["input_ids"])
        errors = np.abs(ours["logits"] - expected)[:, -1].max(-1) / np.ptp(expected)
        return np.mean(errors <= TOLERANCE)

    assert share_matching(threshold) >= 0.8
    assert share_matching(wrong) <= 0.05


def test_a_checkpoints_threshold_is_used(llama, logits_of, tmp_path):
    folder = oracle.save_quantized(llama, tmp_path / "theirs", "int8", llm_int8_threshold=2.0)
    online = [logits_of(llama, "--quant", "int8", "--int8-threshold", limit) for limit in (2, 6)]
    assert online.index(logits_of(folder)) == 0
    assert len(set(online)) == 2


@pytest.mark.parametrize("label", ["int8", "float16", "bfloat16", "float32", "float64"])
def test_storage_types_only_relabel_the_bytes(llama, quantize, logits_of, tmp_path, label):
    folder = oracle.save_quantized(llama, tmp_path / "theirs", "nf4", bnb_4bit_quant_storage=label)
    assert tensors.read(folder)["model.layers.0.mlp.up_proj.weight"].dtype == getattr(torch, label)
    same = logits_of(folder) == logits_of(llama, *FORMATS["nf4"])
    assert same

    ours = quantize(llama, "--quantization-config", folder / "config.json")
    tensors.assert_same(tensors.read(ours), tensors.read(folder))


def test_a_dynamic_checkpoint(kbit, llama, error_against, storages, tmp_path):
    skipped = ["lm_head", "model.layers.1.mlp", "model.layers.0.self_attn.k_proj"]
    folder = oracle.save_quantized(
        llama, tmp_path / "theirs", "nested", llm_int8_skip_modules=skipped
    )
    original = oracle.load(folder)
    # Such lists name absent modules and use old prefixes, so only the tensors can be trusted.
    config = read_json(folder / "config.json")["quantization_config"]
    config["llm_int8_skip_modules"] = ["merger", "language_model.model.layers.1.mlp", "o_proj"]
    edit_json(folder / "config.json", quantization_config=config)

    assert error_against(original, folder, *EXACT) <= TOLERANCE
    assert kbit("run", folder, "Hi", "--max-tokens", 1, "--quiet").stderr == ""
    for name, storage in storages(folder).items():
        if name.endswith(("_proj", "lm_head")):
            assert storage == ("bfloat16" if name.startswith(tuple(skipped)) else "nf4"), name


@pytest.mark.parametrize("storage", ["nested", "int8"])
def test_a_config_from_before_quant_method(llama, quantize, logits_of, storage):
    folder = quantize(llama, *FORMATS[storage])
    expected = logits_of(folder)
    config = read_json(folder / "config.json")["quantization_config"]
    for key in ("quant_method", "_load_in_4bit", "_load_in_8bit", "bnb_4bit_quant_storage"):
        del config[key]
    config |= {"bnb_4bit_compute_dtype": None, "a_key_from_the_future": 1}
    edit_json(folder / "config.json", quantization_config=config)
    same = logits_of(folder) == expected
    assert same


def tiled(codes, layout):
    """int8 codes in the order that bitsandbytes kept for Turing (2) and Ampere (3) GPUs."""
    r, c = torch.meshgrid(*map(torch.arange, codes.shape), indexing="ij")
    if layout == 2:
        step = 8
        place = 256 * (r // 8) + 128 * (r % 2) + 16 * (c % 32 // 4) + 4 * (r % 8 // 2) + c % 4
    else:
        step = 32
        place = 1024 * (r // 32) + 32 * (8 * (r % 8 // 2) + 2 * (r % 32 // 8) + r % 2) + c % 32
    rows, columns = (-(-n // unit) * unit for n, unit in zip(codes.shape, (step, 32), strict=True))
    tiles = torch.zeros(rows * columns, dtype=torch.int8)
    tiles[32 * rows * (c // 32) + place] = codes
    return tiles.reshape(rows, columns)


@pytest.mark.parametrize("layout", [2, 3, None], ids=["turing", "ampere", "unmarked rows"])
@pytest.mark.parametrize(("hidden", "width"), [(128, 192), (66, 131)])
def test_old_int8_layouts(save, logits_of, tmp_path, layout, hidden, width):
    source = save(hidden_size=hidden, intermediate_size=width, num_attention_heads=1)
    weights = tensors.read(source)
    for name in tensors.matrices(weights):
        weights |= tensors.encode_int8(name, weights[name])
        if layout is None:
            del weights[f"{name}_format"]
        else:
            weights[name] = tiled(weights[name], layout)
            weights[f"{name}_format"] = torch.tensor(layout, dtype=torch.uint8)
    folder = tensors.write(source, tmp_path / "old", weights)
    edit_json(folder / "config.json", quantization_config={"load_in_8bit": True})
    same = logits_of(folder) == logits_of(source, "--quant", "int8")
    assert same


@pytest.mark.parametrize("storage", ["nested", "int8"])
def test_a_missing_or_short_part_is_named(kbit, llama, quantize, tmp_path, storage):
    folder = quantize(llama, *FORMATS[storage])
    whole = tensors.read(folder)
    module = "model.layers.1.mlp.up_proj"
    # Nothing reads the stored code book, and the format may be left out.
    needless = (".quant_map", ".weight_format")
    parts = [name for name in tensors.under(whole, module) if not name.endswith(needless)]
    for name, damage in itertools.product(parts, ["missing", "short"]):
        broken = whole | {name: whole[name][: len(whole[name]) // 2].clone()}
        if damage == "missing":
            del broken[name]
        copy = tensors.write(folder, tmp_path / f"{damage}-{name[len(module) :]}", broken)
        assert module in kbit.error("run", copy, "Hi", "--max-tokens", 1), (name, damage)


@pytest.mark.parametrize("method", ["hqq", "aqlm", "quanto"])
def test_other_methods_are_refused_by_name(kbit, llama, tmp_path, method):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"quant_method": method, "bits": 4})
    for command in (
        ["run", "Hi", "--max-tokens", 1],
        ["inspect"],
        ["quantize", "-o", tmp_path / "o"],
    ):
        message = kbit.error(command[0], folder, *command[1:])
        assert method in message.replace(str(tmp_path), "").lower()
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize("place", ["config", "file", "both"])
def test_the_tokenizer_and_template_are_kept(kbit, llama, quantize, tmp_path, place):
    source = shutil.copytree(llama, tmp_path / "model")
    if place != "config":
        (source / "chat_template.jinja").write_text("From the file. " + TEMPLATE)
    if place == "file":
        edit_json(source / "tokenizer_config.json", chat_template=None)
    edit_json(source / "generation_config.json", repetition_penalty=1.5)
    folder = quantize(source)

    ours, before = (kbit.json("run", model, "Hi", "--max-tokens", 20) for model in (folder, source))
    assert (ours["prompt_ids"], ours["ids"]) == (before["prompt_ids"], before["ids"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids == ours["prompt_ids"]
    assert tokenizer.decode(ids).startswith("From the file") == (place != "config")
    assert read_json(folder / "generation_config.json")["repetition_penalty"] == 1.5
