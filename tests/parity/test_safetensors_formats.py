"""Checkpoints in compressed-tensors, GPTQ, AWQ, AutoRound, FP8, MXFP4 and ModelOpt."""

import functools
import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from support import adapters, families, oracle, packers, tensors
from support.checkpoints import edit_json, read_json
from support.packers import AutoRound, Awq, CompressedTensors, Fp8, Gptq, ModelOpt, scheme
from support.quantized_models import MATRICES, save_gpt_oss_mxfp4, save_packed

#: For `--compute-dtype auto`. This is twice the error that it gives NF4 on the same random model.
FAST_TOLERANCE = 0.06
DOWN = "model.layers.1.mlp.down_proj"
DYNAMIC = {r"+:.*\.q_proj": {"bits": 8, "group_size": 32}, r"-:.*\.up_proj": {}}
SPECIAL = {"q_proj": {"bits": 8, "group_size": 32}, "up_proj": None}
EXTRA = {"q_proj": {"bits": 8, "group_size": 32}, ".*up_proj": {"bits": 16, "data_type": "float"}}


def compressed(preset, **weights):
    return lambda: CompressedTensors(scheme(preset, **weights))


#: What makes the packer, and how `kbit inspect` says that DOWN is stored. Its 192 inputs end in a
#: partial group or block of 128.
TYPES = {
    "w4a16": (compressed("W4A16", group_size=64), "w4a16"),
    "w4a16 asymmetric": (compressed("W4A16_ASYM", group_size=32), "int4"),
    "w4a16 g_idx": (lambda: CompressedTensors(scheme("W4A16", group_size=32), g_idx=True), "int4"),
    "w4a16 channels": (compressed("W4A16_ASYM", strategy="channel", group_size=None), "int4"),
    "w3a16 asymmetric": (compressed("W3A16", group_size=64, symmetric=False), "int3"),
    "w6a16": (compressed("W6A16", group_size=64), "int6"),
    "w8a16": (compressed("W8A16", strategy="channel", group_size=None), "int8"),
    "w8a8": (compressed("W8A8"), "int8"),
    "w8a8 asymmetric": (compressed("W8A8", symmetric=False), "int8"),
    "fp8 tensors": (compressed("FP8"), "fp8"),
    "fp8 channels": (compressed("FP8_DYNAMIC"), "fp8"),
    "fp8 blocks": (compressed("FP8_BLOCK"), "block fp8"),
    "nvfp4": (compressed("NVFP4"), "nvfp4"),
    "mxfp4": (compressed("MXFP4A16"), "mxfp4"),
    "mxfp8": (compressed("MXFP8A16"), "mxfp8"),
    "mixed": (
        lambda: CompressedTensors(
            scheme("FP8_DYNAMIC", ["re:.*self_attn.*"]),
            scheme("W4A16", ["re:.*up_proj"], group_size=32),
            scheme("NVFP4A16", ["re:.*down_proj"]),
        ),
        "nvfp4",
    ),
    "gptq": (lambda: Gptq(group_size=128), "gptq int4"),
    "gptq asymmetric": (lambda: Gptq(sym=False, desc_act=False), "gptq int4"),
    "gptq desc_act": (lambda: Gptq(sym=False, desc_act=True, group_size=128), "gptq int4"),
    "gptq whole rows": (lambda: Gptq(group_size=-1, desc_act=True), "gptq int4"),
    "gptq 2 bits": (lambda: Gptq(bits=2, sym=False, group_size=16), "gptq int2"),
    "gptq 3 bits": (lambda: Gptq(bits=3, sym=False), "gptq int3"),
    "gptq 8 bits": (lambda: Gptq(bits=8, sym=False), "gptq int8"),
    "gptq v2": (lambda: Gptq(2, sym=False), "gptq int4"),
    "gptq v2 3 bits": (lambda: Gptq(2, bits=3), "gptq int3"),
    "gptq dynamic": (lambda: Gptq(special=SPECIAL, dynamic=DYNAMIC), "gptq int4"),
    "awq": (Awq, "awq int4"),
    "auto-round v1": (
        lambda: AutoRound("auto_round:auto_gptq", Gptq(special=SPECIAL), extra_config=EXTRA),
        "auto-round int4",
    ),
    "auto-round v2": (lambda: AutoRound("auto_round", Gptq(2, sym=False)), "auto-round int4"),
    "auto-round awq": (
        lambda: AutoRound("auto_round:auto_awq", Awq(zero_point=False), sym=True),
        "auto-round int4",
    ),
    "block fp8": (Fp8, "block fp8"),
    "block fp8 ue8m0": (lambda: Fp8((64, 64), scale_fmt="ue8m0"), "block fp8"),
    "plain fp8": (lambda: Fp8(None, scale_name="weight_scale", activation_scheme="static"), "fp8"),
    "plain mxfp8": (lambda: Fp8((1, 32), "mxfp8", scale_fmt="ue8m0"), "mxfp8"),
    "modelopt nvfp4": (lambda: ModelOpt("NVFP4"), "nvfp4"),
    "modelopt fp8": (lambda: ModelOpt("FP8"), "fp8"),
}
CONTAINERS = ["w4a16 asymmetric", "gptq desc_act", "awq", "block fp8", "modelopt nvfp4"]
#: The quick tests take one type for each way of unpacking codes, scales or zero points.
QUICK = [
    *CONTAINERS,
    *("w4a16", "w4a16 g_idx", "w3a16 asymmetric", "w8a8 asymmetric", "mixed", "plain mxfp8"),
    *("gptq 2 bits", "gptq 3 bits", "gptq dynamic", "auto-round v2", "plain fp8"),
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def packed(llama, family, tmp_path_factory):
    """Gives the Llama, or a family's model, in one of TYPES. Do not change it."""

    @functools.cache
    def make(kind, name=None):
        source, root = family(name).folder if name else llama, tmp_path_factory.mktemp("packed")
        if (kind, name) == ("mxfp4", "gpt-oss"):
            return save_gpt_oss_mxfp4(source, root)
        return save_packed(source, root, TYPES[kind][0]())

    return make


@pytest.fixture
def changed(tmp_path):
    """Copies a checkpoint, with some tensors added or replaced. None removes one."""

    def copy(folder, changes):
        kept = {k: v for k, v in (tensors.read(folder) | changes).items() if v is not None}
        return tensors.write(folder, tmp_path / f"changed-{len(list(tmp_path.iterdir()))}", kept)

    return copy


@pytest.fixture
def dequantize(kbit, tmp_path):
    """Has kbit write a checkpoint's weights in float32, and gives the folder."""

    def run(folder):
        kbit("merge", folder, "-o", tmp_path / "merged", "--output-dtype", "float32")
        return tmp_path / "merged"

    return run


@pytest.fixture
def check(dequantize, error_against):
    """Compares kbit's dequantized weights, and then its logits, with those of the twin."""

    def run(model):
        twin = oracle.load(model.twin)
        ours = oracle.load(dequantize(model.folder))
        # Only the order of float32 operations may differ.
        torch.testing.assert_close(ours.state_dict(), twin.state_dict(), rtol=3e-7, atol=0)
        assert error_against(twin, model.folder, *oracle.EXACT) < oracle.TOLERANCE
        return twin

    return run


@pytest.mark.parametrize("kind", [kind if kind in QUICK else slow(kind) for kind in TYPES])
def test_each_type_has_its_packages_values(packed, check, error_against, storages, kind):
    model = packed(kind)
    twin = check(model)
    assert error_against(twin, model.folder) < FAST_TOLERANCE
    stored = storages(model.folder)
    assert stored[DOWN] == TYPES[kind][1]
    if kind != "w4a16 g_idx":
        assert storages(model.folder, "--load-format", "dummy") == stored


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gptq desc_act", "phi3"),
        ("awq", "qwen3-moe"),
        ("block fp8", "deepseek-v3"),
        ("mxfp4", "gpt-oss"),
        slow("block fp8", "qwen3-moe"),
        slow("block fp8", "qwen3.5-moe"),
        slow("plain mxfp8", "gemma4"),
        slow("gptq desc_act", "mixtral"),
        slow("gptq desc_act", "deepseek-v3"),
        slow("gptq", "gpt2"),
        slow("w4a16", "mixtral"),
        slow("w4a16 asymmetric", "mistral3"),
        slow("nvfp4", "phi3"),
        slow("modelopt nvfp4", "nemotron-h"),
    ],
)
def test_fused_matrices_and_experts(packed, check, kind, name):
    check(packed(kind, name))


@pytest.mark.parametrize(
    "packer",
    [Fp8((48, 64)), slow(Fp8()), slow(Fp8(None, activation_scheme="static"))],
    ids=["blocks that straddle gate and up", "blocks", "tensors"],
)
def test_stacked_experts_in_fp8(family, check, tmp_path, packer):
    source = shutil.copytree(family("qwen3-moe").folder, tmp_path / "stacked")
    oracle.load(source).save_pretrained(tmp_path / "saved", save_original_format=False)
    shutil.copy(tmp_path / "saved/model.safetensors", source)
    model = save_packed(source, tmp_path, packer)
    assert "model.layers.1.mlp.experts.gate_up_proj_scale_inv" in tensors.read(model.folder)
    check(model)


@pytest.mark.parametrize(
    ("kind", "name"), [("w4a16", None), ("block fp8 ue8m0", "qwen3-moe"), ("mxfp4", "gpt-oss")]
)
def test_transformers_reads_the_same_files_alike(packed, kind, name):
    model = packed(kind, name)
    theirs = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32)
    ids = [list(range(40))]
    expected = oracle.logits(oracle.load(model.twin), ids)
    assert abs(oracle.logits(theirs, ids) - expected).max() < 1e-3


@pytest.mark.parametrize("packer", [Gptq(sym=False, desc_act=True), Awq()], ids=["gptq", "awq"])
def test_transposed_matrices_larger_than_a_tile(save, check, tmp_path, packer):
    source = save(hidden_size=64, intermediate_size=1088, num_hidden_layers=1)
    check(save_packed(source, tmp_path, packer))


def test_a_quantized_head(save, check, storages, tmp_path):
    source = save(vocab_size=288)
    model = save_packed(source, tmp_path, Gptq(lm_head=True), f"{MATRICES}|lm_head")
    check(model)
    assert storages(model.folder, "--load-format", "dummy")["lm_head"] == "gptq int4"


def test_a_quantized_embedding(llama, check, tmp_path):
    packer = CompressedTensors(scheme("W4A16", ["Linear", "Embedding"], group_size=32))
    check(save_packed(llama, tmp_path, packer, f"{MATRICES}|.*embed_tokens"))


def test_the_zero_points_decide_whether_gptq_is_symmetric(packed, changed, error_against):
    model = packed("gptq")
    parts = {
        key.rpartition(".")[2]: value
        for key, value in tensors.under(tensors.read(model.folder), DOWN).items()
    }
    parts["qzeros"][-1, -1] = 0x17777777
    folder = changed(model.folder, {f"{DOWN}.qzeros": parts["qzeros"]})
    twin = changed(
        model.twin, {f"{DOWN}.weight": packers.dequantize_gptq(parts, 1, 4, 128).contiguous()}
    )
    assert error_against(oracle.load(twin), folder, *oracle.EXACT) < oracle.TOLERANCE


def test_gptq_v1_zero_points_borrow_as_in_gptqmodel(packed, changed, logits_of):
    folder = packed("gptq v2").folder
    zeros = {k: v & ~0xF0 for k, v in tensors.read(folder).items() if k.endswith("qzeros")}
    first = changed(folder, {key: value - 0x11111111 for key, value in zeros.items()})
    edit_json(first / "config.json", quantization_config=Gptq(sym=False).config)
    assert logits_of(first) == logits_of(changed(folder, zeros))


@pytest.mark.parametrize(
    ("kind", "file", "settings"),
    [
        ("gptq desc_act", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("modelopt nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_older_checkpoints_have_their_config_in_a_file_of_its_own(
    packed, logits_of, tmp_path, kind, file, settings
):
    folder = families.copy_with(packed(kind).folder, tmp_path / "old", quantization_config=None)
    (folder / file).write_text(json.dumps(settings))
    assert logits_of(folder) == logits_of(packed(kind).folder)


@pytest.mark.parametrize(
    ("kind", "name", "tensor"),
    [
        ("gptq", f"{DOWN}.bias", torch.zeros(128, dtype=torch.float16)),
        ("fp8 channels", "model.layers.0.self_attn.k_scale", torch.ones(1)),
        ("modelopt fp8", "model.layers.0.self_attn.v_proj.v_scale", torch.ones(())),
        ("w8a8", f"{DOWN}.weight_zero_point", torch.zeros(128, 1, dtype=torch.int8)),
        ("w4a16", f"{DOWN}.weight_g_idx", torch.full((192,), -1, dtype=torch.int32)),
    ],
)
def test_needless_tensors_change_nothing(packed, changed, logits_of, kind, name, tensor):
    folder = packed(kind).folder
    assert logits_of(changed(folder, {name: tensor})) == logits_of(folder)


def test_a_quantized_mtp_layer_is_left_out(packed, changed, logits_of, dequantize):
    folder = packed("block fp8", "deepseek-v3").folder
    last = tensors.under(tensors.read(folder), "model.layers.1.")
    copy = changed(
        folder, {k.replace("layers.1.", "layers.2."): v.clone() for k, v in last.items()}
    )
    assert logits_of(copy) == logits_of(folder)
    assert not tensors.under(tensors.read(dequantize(copy)), "model.layers.2.")


def one_group(layout="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"g": group}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "format": "gptq_p"}, "gptq_p"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "int16"),
        ({"quant_method": "gptq", "bits": 1}, "'bits'"),
        ({"quant_method": "gptq", "group_size": 0}, "'group_size'"),
        ({"quant_method": "gptq", "dynamic": {"-:(": {}}}, "regular expression"),
        ({"quant_method": "awq", "version": "gemv_fast"}, "gemv_fast"),
        ({"quant_method": "awq", "bits": 8}, "'bits'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:fp8"}, "auto_round:fp8"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        (one_group("marlin-24"), "marlin-24"),
        (one_group("lut-b"), "lut-b"),
        (one_group("dense"), "dense"),
        (one_group(type="float", num_bits=6), "num_bits"),
        (one_group(strategy="attn_head"), "attn_head"),
        (one_group() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (one_group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_what_is_not_implemented_is_refused_without_weights(kbit, llama, tmp_path, config, named):
    settings = read_json(llama / "config.json") | {"quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert named in kbit.error("run", tmp_path, "Hi").replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("kind", "part", "value"),
    [
        ("gptq", "scales", math.nan),
        ("awq", "scales", math.inf),
        ("gptq desc_act", "g_idx", 2),
        ("gptq desc_act", "g_idx", -1),
        ("gptq asymmetric", "g_idx", 0),
        ("w4a16", "weight_scale", math.nan),
        ("block fp8", "weight", math.nan),
        ("block fp8", "weight_scale_inv", math.nan),
        ("mxfp4", "weight_scale", 255),
        ("nvfp4", "weight_scale", math.nan),
        ("nvfp4", "weight_global_scale", 0),
        ("modelopt nvfp4", "weight_scale_2", math.nan),
    ],
)
def test_impossible_values_are_refused_by_tensor(kbit, packed, changed, kind, part, value):
    folder, name = packed(kind).folder, f"{DOWN}.{part}"
    tensor = tensors.read(folder)[name]
    tensor.view(-1)[-1:] = torch.tensor([value]).to(tensor.dtype)
    copy = changed(folder, {name: tensor})
    for options in ([], oracle.EXACT):
        assert f"tensor {name} " in kbit.error("run", copy, "Hi", "--max-tokens", 1, *options)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_missing_and_short_tensors_are_refused(kbit, packed, changed, kind):
    folder = packed(kind).folder
    for name, tensor in tensors.under(tensors.read(folder), DOWN).items():
        if name.endswith(("input_scale", "weight_shape")):
            continue
        if not name.endswith("g_idx"):
            assert DOWN in kbit.error("inspect", changed(folder, {name: None}))
        if tensor.ndim > 0:
            assert DOWN in kbit.error("inspect", changed(folder, {name: tensor[..., 1:].clone()}))


def test_a_bias_that_the_config_lacks_is_refused(kbit, packed, changed):
    copy = changed(packed("gptq").folder, {f"{DOWN}.bias": torch.ones(128)})
    assert f"{DOWN}.bias" in kbit.error("inspect", copy)


def test_stacked_experts_in_compressed_tensors_are_refused(kbit, packed, changed):
    stack = {"model.layers.1.mlp.experts.down_proj.weight_scale": torch.ones(6, 128, 1)}
    assert "stack of experts" in kbit.error("inspect", changed(packed("w4a16").folder, stack))


def test_transposed_fp8_stacks_are_refused(kbit, family, tmp_path):
    model = save_packed(family("gpt-oss").folder, tmp_path, Fp8((64, 64)))
    assert "transposed" in kbit.error("inspect", model.folder)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gptq desc_act", None),
        ("mxfp4", "gpt-oss"),
        *(slow(kind, None) for kind in CONTAINERS if kind != "gptq desc_act"),
        slow("auto-round v1", None),
        slow("gptq desc_act", "phi3"),
        slow("block fp8", "deepseek-v3"),
    ],
)
def test_an_adapter_that_was_trained_on_it_loads_in_peft(packed, train, error_against, kind, name):
    model = packed(kind, name)
    adapter = train(model.folder)
    tuned = adapters.load_in_peft(oracle.load(model.twin), adapter)
    assert (
        error_against(tuned, model.folder, "--adapter", adapter, *oracle.EXACT) < oracle.TOLERANCE
    )
    assert error_against(tuned, model.folder, *oracle.EXACT) > 10 * oracle.TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*CONTAINERS, "w4a16", "fp8 channels", "nvfp4", "auto-round v2"])
def test_smollm2_has_the_oracles_logits(smollm2, error_against, figure, tmp_path, kind):
    model = save_packed(smollm2, tmp_path, TYPES[kind][0]())
    error = error_against(oracle.load(model.twin), model.folder, *oracle.EXACT)
    figure(f"SmolLM2-135M in {kind}: logits within {error:.1e} of their range")
    assert error < oracle.TOLERANCE


#: AutoRound's name of a format, and GPTQ's version. Asymmetric weights get AWQ's layout instead.
AUTO_ROUND_FORMATS = [("auto_round", 1), ("auto_round", None), ("auto_gptq", 1), ("auto_awq", None)]
AUTO_ROUND = f"""
from auto_round import AutoRound
for number, (packing, version) in enumerate({AUTO_ROUND_FORMATS}):
    options = dict(bits=4, group_size=32, sym=version == 1, iters=0, disable_opt_rtn=True)
    quantizer = AutoRound("./source", device_map="cpu", disable_model_free=True, **options)
    quantizer.quantize_and_save(str(number), format=packing)
"""


@pytest.fixture(scope="module")
def saved_by_auto_round(llama, tmp_path_factory):
    """Runs in a process of its own, since importing the package patches transformers."""
    root = tmp_path_factory.mktemp("auto-round")
    shutil.copytree(llama, root / "source")
    variables = os.environ | {"PYTHONPATH": str(packers.NO_DEPS), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", AUTO_ROUND], check=True, cwd=root, env=variables)
    return root


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(AUTO_ROUND_FORMATS)))
def test_what_auto_round_itself_saves(saved_by_auto_round, dequantize, number):
    (config,) = (saved_by_auto_round / str(number)).rglob("config.json")
    saved, ours = tensors.read(config.parent), tensors.read(dequantize(config.parent))
    _, version = AUTO_ROUND_FORMATS[number]
    for name in tensors.matrices(ours):
        module = tensors.under(saved, name.removesuffix("weight"))
        parts = {key.rpartition(".")[2]: value for key, value in module.items()}
        if version:
            assert torch.equal(ours[name], packers.dequantize_gptq(parts, version, 4, 32))
        else:
            assert torch.equal(ours[name], packers.dequantize_awq(parts, 32))
