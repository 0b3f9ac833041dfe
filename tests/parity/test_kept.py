"""A fine-tune survives every way out, as transformers and gguf read the result."""

import json

import gguf
import numpy as np
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import load_file, save_file

from support import oracle
from support.adapters import ALL_LINEAR, WEIGHTS, make_adapter
from support.checkpoints import edit_json, read_json
from support.oracle import EXACT
from support.program import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

LAYERS = range(2)
#: Those that GGUF holds in the same order.
PATHS = {
    f"model.layers.{layer}.{path}": f"blk.{layer}.{name}.weight"
    for layer in LAYERS
    for path, name in {
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }.items()
}


def dense(folder):
    """The adapted weights as transformers loads them, in one vector."""
    config = read_json(folder / "config.json").get("quantization_config", {})
    is_compressed = config.get("quant_method") == "compressed-tensors"
    model = oracle.load_compressed(folder) if is_compressed else oracle.load(folder)

    def values(weight):
        if hasattr(weight, "quant_state"):
            weight.quant_state.dtype = torch.float32
            # bitsandbytes' AVX-512 kernel is wrong where a block spans rows, so make a row a block.
            size = weight.quant_state.blocksize
            weight.quant_state.shape = torch.Size([weight.quant_state.shape.numel() // size, size])
            return dequantize_4bit(weight.data, weight.quant_state)
        return weight.data * weight.SCB[:, None] / 127 if hasattr(weight, "SCB") else weight.data

    return torch.cat([values(model.get_submodule(p).weight).double().flatten() for p in PATHS])


def dense_gguf(file):
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    parts = [gguf.dequantize(tensors[n].data, tensors[n].tensor_type) for n in PATHS.values()]
    return torch.tensor(np.concatenate([part.flatten() for part in parts])).double()


class Tuned:
    """An adapter whose update is `size` times the weights, on a base saved with `options`."""

    def __init__(self, kbit, llama, folder, size, *options):
        self.adapter, self.merged = folder / "adapter", folder / "merged"
        make_adapter(oracle.load(llama), self.adapter, target_modules=list(PATHS))
        base = llama
        if options:
            base = folder / "base"
            kbit("quantize", llama, "-o", base, *options)
        edit_json(self.adapter / "adapter_config.json", base_model_name_or_path=str(base))
        self.base = dense(base)
        tensors = load_file(self.adapter / WEIGHTS)

        def factor(path, name):
            return tensors[f"base_model.model.{path}.lora_{name}.weight"].double()

        update = torch.cat([(1.5 * factor(p, "B") @ factor(p, "A")).flatten() for p in PATHS])
        scale = float(size * self.base.norm() / update.norm())
        self.update = scale * update
        scaled = {name: scale * t if "lora_B" in name else t for name, t in tensors.items()}
        save_file(scaled, self.adapter / WEIGHTS)

    def kept(self, written):
        return float((written - self.base) @ self.update / self.update.square().sum())

    def noise(self, written):
        target = self.base + self.update
        return float((written - target).norm() / target.norm())


@pytest.fixture
def tuned(kbit, llama, tmp_path):
    return lambda size, *options: Tuned(kbit, llama, tmp_path, size, *options)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ("--quant nf4", 0.01),
        ("--quant fp4 --no-double-quant", 0.01),
        ("--quant nf4 --quant-block-size 256", 0.03),
        ("--quant nf4 --quant-search", 0.01),
        ("--quant int8", 0.001),
        ("--quant w4a16", 0.01),
        ("--quant w4a16 --quant-block-size 32 --quant-search", 0.01),
        ("--quant fp8", 0.002),
        pytest.param("--quant fp8 --quant-search", 0.002, marks=pytest.mark.slow),
    ],
)
def test_every_route_back_to_the_bases_format(
    kbit, tuned, quantize, logits_of, tmp_path, options, size
):
    options = options.split()
    case = tuned(size, *options)
    result = kbit.json("merge", case.adapter, "-o", tmp_path / "direct", "--requantize")
    written = dense(tmp_path / "direct")
    assert case.kept(written) == pytest.approx(1, abs=0.08)
    assert result["kept"] == pytest.approx(case.kept(written), abs=1e-3)
    assert result["noise"] == pytest.approx(case.noise(written), rel=1e-2)

    kbit("merge", case.adapter, "-o", case.merged)
    again = quantize(case.merged, *options)
    assert case.kept(dense(again)) == pytest.approx(1, abs=0.08)
    assert logits_of(again, *EXACT) == logits_of(case.merged, *options, *EXACT)
    one_thread = quantize(case.merged, *options, "--threads", 1) / "model.safetensors"
    assert one_thread.read_bytes() == (again / "model.safetensors").read_bytes()


@pytest.mark.parametrize("quant", ["w4a16", "fp8"])
@pytest.mark.parametrize(
    "base",
    ["--quant nf4"]
    + [
        pytest.param(other, marks=pytest.mark.slow)
        for other in ("", "--quant fp4", "--quant int8", "--quant fp8", "--quant w4a16")
    ],
)
def test_compressed_tensors_from_any_base(kbit, tuned, quantize, tmp_path, base, quant):
    case = tuned(0.02, *base.split())
    direct = ["-o", tmp_path / "direct", "--requantize", "--quant", quant]
    result = kbit("merge", case.adapter, *direct, "--json")
    assert "cannot apply" not in result.stderr
    assert kbit.json("inspect", tmp_path / "direct")["model"]["quant"] == quant
    written = dense(tmp_path / "direct")
    assert case.kept(written) == pytest.approx(1, abs=0.1)
    # For PEFT's adapter on an unquantized model, --quant also describes the base that kept is from.
    reported = json.loads(result.stdout)["kept"]
    assert reported == pytest.approx(case.kept(written), abs=1e-3 if base else 0.05)
    kbit("merge", case.adapter, "-o", case.merged)
    assert case.kept(dense(quantize(case.merged, "--quant", quant))) == pytest.approx(1, abs=0.1)


def test_another_format_is_written_from_the_base_that_was_trained(kbit, llama, train, tmp_path):
    direct = ["-o", tmp_path / "direct", "--requantize", "--quant", "fp8"]
    result = kbit.json("merge", train(llama, "--quant", "nf4"), *direct)
    assert result["kept"] == pytest.approx(1, abs=0.05)
    # Starting from the original weights would miss the trained ones by NF4's error, about 0.09.
    assert result["noise"] < 0.04


def test_a_calibrated_w4a16_base(kbit, tuned, quantize, export, prose, tmp_path):
    case = tuned(0.003, "--quant", "w4a16", "--calibration-data", prose)
    kbit("merge", case.adapter, "-o", tmp_path / "direct", "--requantize")
    kbit("merge", case.adapter, "-o", case.merged)
    for folder in (tmp_path / "direct", quantize(case.merged, "--quant", "w4a16")):
        assert case.kept(dense(folder)) == pytest.approx(1, abs=0.1)
        # On another grid, it would be about 0.1.
        assert case.noise(dense(folder)) < 0.05
    assert case.kept(dense_gguf(export(case.merged))) == pytest.approx(1, abs=0.15)


def test_a_model_that_the_first_release_merged(kbit, tuned, quantize, train, logits_of):
    case = tuned(0.01, "--quant", "nf4")
    kbit("merge", case.adapter, "-o", case.merged)
    edit_json(case.merged / "config.json", kbit_merged_adapters=None)
    assert case.kept(dense(quantize(case.merged))) == pytest.approx(1, abs=0.08)

    # That release trained its adapters on such a model rounded to nearest.
    further = train(case.merged, "--quant", "nf4")
    assert logits_of(further) == logits_of(quantize(case.merged), "--adapter", further)
    edit_json(further / "kbit_adapter.json", base=None)
    as_trained = logits_of(further)
    edit_json(case.merged / "config.json", kbit_merged=None)
    assert as_trained == logits_of(quantize(case.merged), "--adapter", further)


@pytest.mark.parametrize(("size", "options"), [(0.01, []), (0.5, ["--quant", "nf4"])])
def test_weights_off_the_grid_get_bitsandbytes_codes(kbit, tuned, quantize, size, options):
    case = tuned(size, *options)
    kbit("merge", case.adapter, "-o", case.merged)
    marked = quantize(case.merged) / "model.safetensors"
    edit_json(case.merged / "config.json", kbit_merged=None)
    assert marked.read_bytes() == (quantize(case.merged) / "model.safetensors").read_bytes()


@pytest.mark.parametrize("options", [["--quant-search"], ["--quant-block-size", 32]])
def test_a_merged_model_knows_its_bases_format(kbit, tuned, quantize, export, options):
    case = tuned(0.0005, *options)
    kbit("merge", case.adapter, "-o", case.merged)
    # On another grid, it would be about 0.09.
    assert case.noise(dense(quantize(case.merged))) < 0.05
    assert case.kept(dense_gguf(export(case.merged))) == pytest.approx(1, abs=0.15)


def test_each_merge_moves_other_codes(kbit, tuned):
    case = tuned(0.003, "--quant", "nf4")
    moved = []
    for alpha in (6, 6.1):
        edit_json(case.adapter / "adapter_config.json", lora_alpha=alpha)
        kbit("merge", case.adapter, "-o", case.merged, "--requantize", "--overwrite")
        moved.append(dense(case.merged) != case.base)
    assert 0 < (moved[0] & moved[1]).sum() < 0.2 * moved[0].sum()


def test_calibration_keeps_it_too(kbit, tuned, quantize, prose):
    case = tuned(0.01, "--quant", "nf4")
    kbit("merge", case.adapter, "-o", case.merged)
    calibrated = quantize(case.merged, "--calibration-data", prose)
    assert case.kept(dense(calibrated)) == pytest.approx(1, abs=0.1)


def test_sixteen_bits(kbit, tuned, export):
    case = tuned(0.0003)
    kbit("merge", case.adapter, "-o", case.merged, "--output-dtype", "bfloat16")
    assert case.kept(dense(case.merged)) == pytest.approx(1, abs=0.08)
    assert case.kept(dense_gguf(export(case.adapter, "--type", "bf16"))) == pytest.approx(
        1, abs=0.08
    )


@pytest.mark.parametrize(("kind", "size"), [("q8_0", 0.0005), ("q4_k_m", 0.01), ("q4_0", 0.01)])
def test_gguf(kbit, tuned, export, tmp_path, kind, size):
    case = tuned(size, "--quant", "nf4")
    file = tmp_path / "direct.gguf"
    result = kbit("export", case.adapter, "-o", file, "--type", kind)
    assert "warning" not in result.stderr
    kept = case.kept(dense_gguf(file))
    assert kept == pytest.approx(1, abs=0.15)
    assert f"kept {100 * kept:.0f}%" in result.stdout
    kbit("merge", case.adapter, "-o", case.merged)
    assert case.kept(dense_gguf(export(case.merged, "--type", kind))) == pytest.approx(1, abs=0.15)


def test_calibration_lowers_the_noise_that_is_shown(kbit, tuned, prose, tmp_path):
    words = ["export", tuned(0.03, "--quant", "nf4").adapter, "-o", tmp_path / "x.gguf"]
    words += ["--type", "q4_0", "--overwrite"]
    assert kbit.json(*words, "--calibration-data", prose)["noise"] < kbit.json(*words)["noise"]


def test_an_unquantized_model_is_merged_as_it_is_stored(kbit, llama, tmp_path):
    assert kbit.json("merge", llama, "-o", tmp_path / "same")["kept"] is None
    assert torch.equal(dense(tmp_path / "same"), dense(llama))
    assert kbit.json("quantize", llama, "-o", tmp_path / "nf4")["kept"] is None

    model = make_adapter(oracle.load(llama), tmp_path / "adapter", **ALL_LINEAR)
    kbit("merge", tmp_path / "adapter", "-o", tmp_path / "merged", "--output-dtype", "float32")
    expected = model.merge_and_unload().state_dict()
    for name, tensor in load_file(tmp_path / "merged/model.safetensors").items():
        assert torch.allclose(tensor, expected[name], atol=1e-6), name


def test_a_dequantized_model_gets_its_codes_back(kbit, llama, quantize, tmp_path):
    saved = quantize(llama, "--no-double-quant")
    kbit("merge", saved, "-o", tmp_path / "merged")
    edit_json(tmp_path / "merged/config.json", kbit_merged_adapters=None)
    assert torch.equal(dense(quantize(tmp_path / "merged", "--no-double-quant")), dense(saved))
    assert read_json(tmp_path / "merged/config.json")["kbit_merged"]


@pytest.mark.slow
def test_the_demos_loss_gain_survives_in_four_bits(kbit, smollm2, quantize, tmp_path, figure):
    data = ["--data", ROOT / "examples/about-kbit.jsonl"]
    adapter, merged, direct = (tmp_path / name for name in ("adapter", "merged", "direct"))
    options = "--num-train-epochs 4 --per-device-train-batch-size 4 --learning-rate 1e-3".split()
    kbit("train", smollm2, *data, "-o", adapter, *options)
    kbit("merge", adapter, "-o", merged)
    kbit("merge", adapter, "-o", direct, "--requantize")
    scores = kbit.json("eval", adapter, *data)
    base = scores["base"]["loss"]
    for route in ([direct], [quantize(merged)], [merged, "--quant", "nf4"]):
        gain = (base - kbit.json("eval", *route, *data)["loss"]) / (base - scores["loss"])
        figure(f"{route[0].name} keeps {gain:.1%} of the demo's loss gain")
        assert gain >= 0.9
