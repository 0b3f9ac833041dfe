"""Mixtures of experts: their layouts on disk, and adapters on stacked experts and routers."""

import shutil

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from support import families, oracle
from support.adapters import GPT_OSS_STACKS, WEIGHTS, make_adapter
from support.checkpoints import edit_json, read_json
from support.oracle import EXACT, TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

UNQUANTIZED = ["--quant", "none", *EXACT]


@pytest.mark.slow
def test_square_transposed_stacks_and_default_keys(tmp_path, error_against):
    """Real gpt-oss models have square down projections, so no shape betrays a missed transpose."""
    settings = {"intermediate_size": 128, "head_dim": 64, "num_local_experts": 5}
    folder = families.save_native(tmp_path / "model", "gpt_oss", **settings)
    expected = oracle.load(folder)
    absent = ["rope_parameters", "layer_types", "swiglu_alpha", "swiglu_limit", "attention_bias"]
    edit_json(folder / "config.json", **dict.fromkeys(absent))
    assert error_against(expected, folder, *UNQUANTIZED) <= TOLERANCE


@pytest.mark.slow
def test_some_experts_of_a_transposed_stack_stay_unquantized(family, quantize, logits_of):
    source = family("gpt-oss").folder
    skip = ["--skip-modules", "layers.0.mlp.experts", "down_projs.2"]
    folder = quantize(source, *skip)
    saved = load_file(folder / "model.safetensors")
    assert saved["model.layers.0.mlp.experts.gate_up_proj"].shape == (6, 128, 384)
    assert saved["model.layers.1.mlp.experts.down_projs.2.weight"].shape == (128, 192)
    skipped = read_json(folder / "config.json")["quantization_config"]["llm_int8_skip_modules"]
    assert [path for path in skipped if "experts" in path] == [
        "model.layers.0.mlp.experts",
        "model.layers.1.mlp.experts.down_projs.2",
    ]
    assert logits_of(folder, *EXACT) == logits_of(source, *skip, *EXACT)


def test_gpt_oss_with_a_linear_layer_for_each_expert(family, quantize, logits_of, tmp_path):
    source = family("gpt-oss").folder
    folder = shutil.copytree(quantize(source, "--no-double-quant"), tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    stack = load_file(source / "model.safetensors")["model.layers.1.mlp.experts.gate_up_proj"]
    codes, _ = bnb.functional.quantize_4bit(stack[3].T.contiguous(), quant_type="nf4")
    assert torch.equal(tensors["model.layers.1.mlp.experts.gate_up_projs.3.weight"], codes)
    renamed = {key.replace(".router.", ".router.linear."): value for key, value in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    assert logits_of(folder) == logits_of(source, "--no-double-quant")


@pytest.mark.parametrize(
    ("key", "value"),
    [("n_group", 3), ("topk_group", 5), ("num_experts_per_tok", 5), ("scoring_func", "softmax")],
)
def test_impossible_routing_is_refused_by_name(kbit, family, tmp_path, key, value):
    folder = families.copy_with(family("glm4-moe").folder, tmp_path / "copy", **{key: value})
    assert key in kbit.error("inspect", folder)


@pytest.mark.slow
def test_a_prediction_layer_after_the_last_is_ignored(family, logits_of, tmp_path):
    source = family("glm4-moe").folder
    folder = shutil.copytree(source, tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.2.eh_proj.weight"] = torch.ones(4, 4)
    save_file(tensors, folder / "model.safetensors")
    assert logits_of(folder) == logits_of(source)


def test_peft_loads_a_new_adapter_on_transposed_stacks(family, train, error_against):
    source = family("gpt-oss").folder
    folder = train(source, "--quant", "none", "--lora-target-parameters", *GPT_OSS_STACKS)
    tensors = load_file(folder / WEIGHTS)
    for module in ("experts.base_layer", "experts", "router"):
        assert tensors[f"base_model.model.model.layers.0.mlp.{module}.lora_B.weight"].any()
    model = PeftModel.from_pretrained(oracle.load(source), folder).eval()
    assert error_against(model, folder, *EXACT) <= TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters"),
    {
        "qwen3.5-moe": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"],
        "gemma4": ["experts.gate_up_proj", "experts.down_proj"],
        "granite-hybrid": ["experts.gate_up_proj", "experts.down_proj", "router.weight"],
        "nemotron-h": ["experts.up_proj", "experts.down_proj", "gate.weight"],
    }.items(),
)
def test_target_parameters_both_ways(
    kbit, family, train, error_against, tmp_path, name, parameters
):
    source, theirs = family(name).folder, tmp_path / "theirs"
    settings = {"target_modules": ["q_proj"], "exclude_modules": ".*vision.*"}
    model = make_adapter(oracle.load(source), theirs, target_parameters=parameters, **settings)
    assert error_against(model, theirs, *UNQUANTIZED) <= TOLERANCE
    kbit("merge", theirs, "-o", tmp_path / "merged", "--quant", "none", "--dtype", "float32")
    assert error_against(oracle.load(tmp_path / "merged"), theirs, *UNQUANTIZED) <= TOLERANCE

    targets = ["--lora-target-modules", "q_proj", "--lora-target-parameters", *parameters]
    ours = train(source, "--quant", "none", *targets)
    assert set(load_file(ours / WEIGHTS)) == set(load_file(theirs / WEIGHTS))
    model = PeftModel.from_pretrained(oracle.load(source), ours).eval()
    assert error_against(model, ours, *EXACT) <= TOLERANCE


@pytest.mark.slow
def test_all_linear_takes_in_experts_only_where_peft_does(family, train):
    for name, has_stacks in {"gpt-oss": False, "glm4-moe": True}.items():
        source = family(name).folder
        ours = train(source, output=name)
        theirs = ours.with_name(f"{name}-peft")
        make_adapter(oracle.load(source), theirs, target_modules="all-linear")
        shapes = [
            {key: value.shape for key, value in load_file(folder / WEIGHTS).items()}
            for folder in (ours, theirs)
        ]
        assert shapes[0] == shapes[1]
        assert any(".experts." in key for key in shapes[0]) == has_stacks


@pytest.mark.slow
def test_a_merge_of_quantized_experts_has_stacks_again(
    kbit, family, quantize, train, evaluate, tmp_path
):
    base = quantize(family("gpt-oss").folder)
    adapter = train(base, "--lora-target-parameters", *GPT_OSS_STACKS)
    kbit("merge", adapter, "-o", tmp_path / "merged", "--dtype", "float32")
    ours = evaluate(adapter, *EXACT, context=60)
    expected = oracle.logits(oracle.load(tmp_path / "merged"), ours["input_ids"])
    assert np.abs(ours["logits"] - expected).max() <= TOLERANCE * np.ptp(expected)


def test_a_target_that_is_a_parameter_names_the_option(kbit, family, prose):
    arguments = ["--data", prose, "--dry-run", "--lora-target-modules", "gate_up_proj"]
    message = kbit.error("train", family("gpt-oss").folder, *arguments)
    assert "--lora-target-parameters can be any of router.weight, experts.gate_up_proj" in message
