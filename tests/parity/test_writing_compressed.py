"""--quant w4a16 and fp8: what kbit writes, as transformers and compressed-tensors read it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_name
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from support import oracle, tiny_configs
from support.checkpoints import read_json
from support.oracle import EXACT, TOLERANCE
from support.program import ROOT, SHARED_DATA

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
each_format = pytest.mark.parametrize("quant", ["w4a16", "fp8"])
DOWN = "model.layers.0.mlp.down_proj"
#: The families whose quantized experts or Conv1D layers transformers has no loader for.
NOT_IN_TRANSFORMERS = ["gemma4", "gpt-oss", "granite-hybrid", "gpt2"]


def config_of(folder):
    return read_json(folder / "config.json")["quantization_config"]


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def methods(prose):
    return {
        "plain": [],
        "search": ["--quant-search"],
        "calibrated": ["--calibration-data", prose, "--calibration-tokens", 1024],
    }


@each_format
def test_each_method_loads_in_transformers_and_loses_less(
    llama, quantize, evaluate, logits_of, error_against, methods, quant
):
    truth = evaluate(llama, "--quant", "none", *EXACT, context=100)["logits"]
    original = oracle.load(llama).get_submodule(DOWN).weight
    weight_errors, logit_errors = {}, {}
    for method, options in methods.items():
        folder = quantize(llama, "--quant", quant, *options, "--threads", 3)
        model = oracle.load_compressed(folder)
        assert error_against(model, folder, *EXACT) <= TOLERANCE
        weight_errors[method] = (model.get_submodule(DOWN).weight - original).norm()
        logit_errors[method] = np.std(evaluate(folder, *EXACT, context=100)["logits"] - truth)

        scales = [t for name, t in tensors_of(folder).items() if name.endswith("weight_scale")]
        assert len(scales) == 14
        assert all(t.dtype == torch.bfloat16 and (t > 0).all() for t in scales)
        assert read_json(folder / "config.json").get("kbit_encoder", "plain") == method
        alone = quantize(llama, "--quant", quant, *options, "--threads", 1) / "model.safetensors"
        assert alone.read_bytes() == (folder / "model.safetensors").read_bytes()
        for arithmetic in ([], EXACT) if method != "calibrated" else ():
            at_load = logits_of(llama, "--quant", quant, *options, *arithmetic)
            assert at_load == logits_of(folder, *arithmetic)
    assert weight_errors["plain"] < (0.12 if quant == "w4a16" else 0.03) * original.norm()
    assert weight_errors["search"] < weight_errors["plain"]
    assert logit_errors["calibrated"] < 0.9 * logit_errors["plain"]


def test_fp8_codes_are_pytorchs(llama, quantize):
    saved = tensors_of(quantize(llama, "--quant", "fp8"))
    weight = tensors_of(llama)[f"{DOWN}.weight"].float()
    scale = (weight.abs().amax(1, keepdim=True) / 448).bfloat16()
    assert torch.equal(saved[f"{DOWN}.weight_scale"], scale)
    codes = (weight * (1 / scale.float())).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(saved[f"{DOWN}.weight"].view(torch.uint8), codes.view(torch.uint8))


@each_format
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("phi3", "qwen2", "mixtral") else pytest.mark.slow)
        for name in tiny_configs.ALL
    ],
)
def test_every_family(kbit, family, logits_of, error_against, tmp_path, name, quant):
    source, folder = family(name).folder, tmp_path / "saved"
    # transformers dequantizes W4A16 experts in the type of their scales.
    options = ["--quant", quant, "--dtype", "float32" if family(name).has_experts else "auto"]
    log = kbit("quantize", source, "-o", folder, *options, "--max-shard-size", "100KB").stderr
    assert (folder / "model.safetensors.index.json").exists()
    assert logits_of(folder, *EXACT) == logits_of(source, *options, *EXACT)
    assert ("transformers cannot" in log) == (name in NOT_IN_TRANSFORMERS)
    if name in tiny_configs.NATIVE and name not in NOT_IN_TRANSFORMERS:
        assert error_against(oracle.load_compressed(folder), folder, *EXACT) <= TOLERANCE


def test_a_vision_tower_is_copied(gemma_with_vision, quantize, error_against):
    folder = quantize(gemma_with_vision, "--quant", "w4a16")
    assert error_against(oracle.load_compressed(folder), folder, *EXACT) <= TOLERANCE
    # This is the module's name in vLLM.
    in_vllm = "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj"
    assert any(match_name(in_vllm, entry) for entry in config_of(folder)["ignore"])


@each_format
def test_a_quantized_head_and_skipped_modules(family, quantize, logits_of, error_against, quant):
    tied = family("qwen2").folder
    options = ["--quant", quant, "--quantize-head", "--skip-modules", "model.layers.1.mlp"]
    folder = quantize(tied, *options, "--dtype", "float16")
    assert tensors_of(folder)["lm_head.weight_scale"].dtype == torch.float16
    assert error_against(oracle.load_compressed(folder), folder, *EXACT) <= TOLERANCE
    assert logits_of(folder) == logits_of(tied, *options, "--dtype", "float16")
    # vLLM's head is not a Linear, so it must be named.
    targets = config_of(folder)["config_groups"]["group_0"]["targets"]
    assert any(match_name("lm_head", target) for target in targets)


def test_experts_are_described_as_vllm_looks_them_up(kbit, family, quantize, tmp_path):
    """vLLM asks for the scheme of expert 0, and runs FP8 experts only with FP8 inputs."""
    source, expert = family("qwen3-moe").folder, "model.layers.1.mlp.experts.0.gate_proj"
    groups = QuantizationConfig(**config_of(quantize(source, "--quant", "fp8"))).config_groups
    (own,) = (g for g in groups.values() if any(match_name(expert, t) for t in g.targets))
    assert (own.input_activations.strategy, own.input_activations.dynamic) == ("token", True)
    assert groups["group_0"].input_activations is None

    skipping = ["-o", tmp_path / "skipped", "--quant", "w4a16", "--skip-modules", "experts"]
    assert "transformers cannot" in kbit("quantize", source, *skipping).stderr
    ignored = config_of(tmp_path / "skipped")["ignore"]
    for name in (expert, "model.layers.1.mlp.gate"):
        assert any(match_name(name, entry) for entry in ignored)


@pytest.mark.parametrize(("width", "group_size"), [(256, 128), (192, 64), (160, 32), (200, 128)])
def test_the_group_size_divides_every_width(kbit, save, error_against, tmp_path, width, group_size):
    model, folder = save(intermediate_size=width), tmp_path / "saved"
    log = kbit("quantize", model, "-o", folder, "--quant", "w4a16").stderr
    assert config_of(folder)["config_groups"]["group_0"]["weights"]["group_size"] == group_size
    assert (DOWN in config_of(folder)["ignore"]) == (DOWN in log) == (width == 200)
    assert error_against(oracle.load_compressed(folder), folder, *EXACT) <= TOLERANCE


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--quant w4a16 --quant-block-size 128", "--quant-block-size 64"),
        ("--quant w4a16 --int8-threshold 3", "applies to int8"),
        ("--quant fp8 --quant-block-size 64", "applies to 4-bit weights"),
        ('--quant fp8 --quantization-config {"load_in_8bit":true}', "contradicts"),
    ],
)
def test_options_that_do_not_apply(kbit, llama, options, expected):
    assert expected in kbit.error("inspect", llama, *options.split())


def test_what_vllm_would_refuse_gets_a_warning(kbit, llama, tmp_path):
    options = ["--quant", "fp8", "--skip-modules", "k_proj"]
    assert "vLLM" in kbit("quantize", llama, "-o", tmp_path / "some", *options).stderr
    assert "warning" not in kbit("quantize", llama, "-o", tmp_path / "all", *options[:2]).stderr
    assert kbit.json("inspect", llama, "--quantization", "fp8")["model"]["quant"] == "fp8"


@each_format
def test_weights_that_are_not_finite_are_refused(kbit, save, tmp_path, quant):
    model = save()
    tensors = tensors_of(model)
    tensors[f"{DOWN}.weight"][3, 5] = torch.nan
    save_file({name: t.clone() for name, t in tensors.items()}, model / "model.safetensors")
    assert DOWN in kbit.error("quantize", model, "-o", tmp_path / "saved", "--quant", quant)


@each_format
def test_an_adapter_is_trained_on_the_codes_that_are_written(
    kbit, llama, quantize, train, logits_of, error_against, quant
):
    adapter, folder = train(llama, "--quant", quant), quantize(llama, "--quant", quant)
    assert kbit.json("inspect", adapter)["model"]["quant"] == quant
    assert f"quantized with `--quant {quant}`" in (adapter / "README.md").read_text()
    assert logits_of(adapter) == logits_of(folder, "--adapter", adapter)
    assert (
        "warning" not in kbit("run", folder, "Hi", "--adapter", adapter, "--max-tokens", 1).stderr
    )
    tuned = PeftModel.from_pretrained(oracle.load_compressed(folder), adapter)
    assert error_against(tuned, adapter, *EXACT, "-tp", 2) <= TOLERANCE


@pytest.mark.slow
def test_calibration_loses_no_more_than_llm_compressors_gptq(
    kbit, smollm2, quantize, wikitext, figure, tmp_path
):
    if "KBIT_GPTQ_PEER" not in os.environ:
        pytest.skip("`make test-full` installs llm-compressor")
    # The peer calibrates on all of the text, and kbit holds out 2,048 of its tokens.
    rows = json.loads((SHARED_DATA / "sft/alpaca-style.json").read_text())
    whole = "\n\n".join("\n".join(filter(None, row.values())) for row in rows)
    tokenizer, text = Tokenizer.from_file(str(smollm2 / "tokenizer.json")), tmp_path / "text.txt"
    text.write_text(tokenizer.decode(tokenizer.encode(whole).ids[: 16384 + 2048]))
    subprocess.run(
        [
            sys.executable,
            ROOT / "tests/support/gptq_peer.py",
            smollm2,
            text,
            "64",
            tmp_path / "peer",
        ],
        env=os.environ | {"PYTHONPATH": os.environ["KBIT_GPTQ_PEER"]},
        check=True,
    )

    def kl(model):
        score = ["--text", wikitext, "--max-windows", 10, "--against", smollm2, *EXACT]
        return kbit.json("eval", model, *score)["kl"]

    peer = kl(tmp_path / "peer")
    plain, search, calibrated = (
        kl(quantize(smollm2, "--quant", "w4a16", "--quant-block-size", 64, *options))
        for options in ([], ["--quant-search"], ["--calibration-data", text])
    )
    figure(
        f"W4A16's KL: plain {plain:.4f}, search {search:.4f}, calibrated {calibrated:.4f}, "
        f"llm-compressor's GPTQ {peer:.4f}"
    )
    assert calibrated <= peer
    assert calibrated < search < plain
