"""Raw tensors, sensitive matrices and fused projections, through checkpoints and adapters."""

import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support import oracle
from support.adapters import WEIGHTS, make_adapter
from support.checkpoints import read_json
from support.oracle import EXACT, TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
slow = pytest.mark.slow

UNQUANTIZED = ["--quant", "none", *EXACT]
GATE = "model.language_model.layers.0.linear_attn.in_proj_a"


def test_float32_tensors_beside_bfloat16_ones_are_never_rounded(
    kbit, family, quantize, train, error_against, tmp_path
):
    folder = shutil.copytree(family("nemotron-h").folder, tmp_path / "mixed")
    tensors = load_file(folder / "model.safetensors")
    endings = (".A_log", ".D", ".dt_bias", ".e_score_correction_bias", ".gate.weight")
    precise = {key: 1.003 * t.float() for key, t in tensors.items() if key.endswith(endings)}
    assert len(precise) == len(endings)
    save_file(tensors | precise, folder / "model.safetensors", {"format": "pt"})
    assert error_against(oracle.load(folder), folder, *UNQUANTIZED) <= TOLERANCE

    adapter = train(folder, "--lora-target-modules", "in_proj")
    kbit("merge", adapter, "-o", tmp_path / "merged", "--output-dtype", "bfloat16")
    for result in (quantize(folder), tmp_path / "merged"):
        saved = load_file(result / "model.safetensors")
        assert all(torch.equal(saved[key], tensor) for key, tensor in precise.items())


def test_sensitive_matrices_are_in_the_skip_list_for_either_class(family, quantize, storages):
    source = family("qwen3.5").folder
    assert storages(source)[GATE] == "bfloat16"
    assert storages(source, "--quantize-sensitive")[GATE] == "nf4"
    folder = quantize(source)
    assert GATE in read_json(folder / "config.json")["quantization_config"]["llm_int8_skip_modules"]
    text, report = AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", output_loading_info=True
    )
    assert not any(report.values()), report
    mixer = text.model.layers[0].linear_attn
    assert (mixer.in_proj_a.weight.dtype, mixer.in_proj_z.weight.dtype) == (
        torch.bfloat16,
        torch.uint8,
    )


def test_an_adapter_remembers_that_sensitive_matrices_were_quantized(family, train, storages):
    config = oracle.quantization_config("nf4").to_json_string()
    adapter = train(family("qwen3.5").folder, "--quantization-config", config)
    assert storages(adapter)[GATE] == "nf4"


def test_all_linear_reaches_the_mixers_that_peft_accepts(kbit, family, train, tmp_path):
    def adapted(name):
        tensors = load_file(train(family(name).folder, output=name) / WEIGHTS)
        return {key.split(".")[-3] for key in tensors}

    assert adapted("qwen3.5") >= {"in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"}
    assert adapted("nemotron-h") & {"in_proj", "out_proj"} == {"in_proj"}
    run = ["train", family("nemotron-h").folder, "--data", tmp_path / "rows.jsonl", "--dry-run"]
    assert "PEFT cannot load" in kbit.error(*run, "--lora-target-modules", "out_proj")
    assert "conv1d" in kbit.error(*run, "--lora-target-modules", "conv1d")
    assert "cannot train or replace" in kbit.error(*run, "--lora-modules-to-save", "mixer")


@slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("granite-hybrid", {"target_modules": ["in_proj"], "use_dora": True}),
        ("granite-hybrid", {"target_modules": ["out_proj"], "modules_to_save": ["in_proj"]}),
        ("nemotron-h", {"target_modules": ["in_proj"], "modules_to_save": ["mixer.norm"]}),
        ("qwen3.5", {"target_modules": ["in_proj_qkv"], "lora_bias": True}),
    ],
)
def test_adapters_on_sections_and_sharded_norms(family, error_against, tmp_path, name, settings):
    model = make_adapter(oracle.load(family(name).folder), tmp_path, **settings)
    for ranks in (1, 3):
        assert error_against(model, tmp_path, *UNQUANTIZED, "-tp", ranks) <= TOLERANCE


def test_adapters_of_the_causal_class_of_a_wrapper(family, train, error_against, tmp_path):
    folder = family("qwen3.5").folder
    loading = {"dtype": torch.float32, "attn_implementation": "eager"}
    text = AutoModelForCausalLM.from_pretrained(folder, **loading)
    model = make_adapter(text, tmp_path / "theirs", target_modules="all-linear")
    assert error_against(model, tmp_path / "theirs", *UNQUANTIZED) <= TOLERANCE

    ours = train(folder, "--quant", "none")
    text = AutoModelForCausalLM.from_pretrained(folder, **loading)
    model = PeftModel.from_pretrained(text, ours, key_mapping={"model.language_model": "model"})
    assert error_against(model, ours, *EXACT) <= TOLERANCE
