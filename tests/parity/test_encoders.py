"""Searched and calibrated checkpoints: ordinary files, which lose less."""

import bitsandbytes as bnb
import gguf
import numpy as np
import pytest
from peft import PeftModel
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from support import oracle, tiny_configs
from support.checkpoints import read_json, write_rows
from support.oracle import EXACT, FORMATS, TOLERANCE
from support.program import SHARED_DATA

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
ENCODERS = ["search", "calibrated"]


@pytest.fixture
def options(prose):
    """What asks for each encoder."""
    return {
        "plain": [],
        "search": ["--quant-search"],
        "calibrated": ["--calibration-data", prose, "--calibration-tokens", 2048],
    }


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def weight_errors(source, folder, is_transposed):
    """The mean squared error of each 4-bit matrix in `folder`, as bitsandbytes dequantizes it."""
    original, saved = (load_file(f / "model.safetensors") for f in (source, folder))
    errors = {}
    for name in (name for name in original if f"{name}.absmax" in saved):
        parts = {key: value for key, value in saved.items() if key.startswith(f"{name}.")}
        state = bnb.functional.QuantState.from_dict(parts, "cpu")
        weight = bnb.functional.dequantize_4bit(saved[name], state).float()
        errors[name] = ((weight.T if is_transposed else weight) - original[name]).square().mean()
    return errors


@pytest.mark.parametrize("storage", ["nf4", "nested", "fp4"])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_transformers_gives_the_same_logits(
    llama, quantize, error_against, options, encoder, storage
):
    plain = quantize(llama, *FORMATS[storage])
    folder = quantize(llama, *FORMATS[storage], *options[encoder])
    assert error_against(oracle.load(folder), folder, *EXACT) <= TOLERANCE

    ours, theirs = (load_file(f / "model.safetensors") for f in (folder, plain))
    assert ours.keys() == theirs.keys()
    for name in (name for name in ours if "quant_state" not in name):
        assert (ours[name].shape, ours[name].dtype) == (theirs[name].shape, theirs[name].dtype)
    if storage == "nf4":
        assert (ours["model.layers.0.mlp.up_proj.weight.absmax"] < 0).any()
    config = read_json(folder / "config.json")
    assert config.pop("kbit_encoder") == encoder
    assert config == read_json(plain / "config.json")


@pytest.mark.parametrize("name", tiny_configs.each(tiny_configs.ALL))
def test_every_family(kbit, family, quantize, evaluate, error_against, options, name):
    source = family(name).folder
    folders = [quantize(source, *chosen) for chosen in options.values()]
    truth = evaluate(source, "--quant", "none", *EXACT, context=100, windows=4)["logits"]
    # The median, because rounding now and then sends a token to another expert.
    plain, calibrated = (
        np.median(np.abs(evaluate(folder, *EXACT, context=100, windows=4)["logits"] - truth))
        for folder in (folders[0], folders[2])
    )
    assert calibrated < 0.8 * plain
    # The search minimizes the error of the weights, so it must lower that of every matrix.
    plain, searched = (weight_errors(source, folder, name == "gpt2") for folder in folders[:2])
    assert len(plain) >= 8
    for matrix, error in plain.items():
        assert searched[matrix] < 0.9 * error, matrix
    if name in tiny_configs.NATIVE and not family(name).has_experts:
        assert error_against(oracle.load(folders[-1]), folders[-1], *EXACT) <= TOLERANCE


def test_searching_while_loading_equals_the_checkpoint(llama, quantize, logits_of):
    saved = quantize(llama, "--quant-search", "--threads", 1)
    for arithmetic in ([], EXACT):
        searched = logits_of(llama, "--quant-search", *arithmetic)
        assert searched == logits_of(saved, *arithmetic) != logits_of(llama, *arithmetic)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_training_merging_and_ranks(
    kbit, llama, quantize, train, evaluate, error_against, options, tmp_path, encoder
):
    base = quantize(llama, *options[encoder])
    adapter = train(base)
    tuned = PeftModel.from_pretrained(oracle.load(base), adapter)
    assert error_against(tuned, adapter, *EXACT) <= TOLERANCE
    assert error_against(tuned, adapter, *EXACT, "-tp", 2) <= TOLERANCE
    kbit("merge", adapter, "-o", tmp_path / "merged", "--output-dtype", "float32")
    assert error_against(tuned, tmp_path / "merged", *EXACT) <= TOLERANCE
    assert "kbit_encoder" not in read_json(tmp_path / "merged/config.json")

    assert kbit.json("inspect", adapter)["model"]["encoder"] == encoder
    log = kbit(
        "run", llama, "Hi", "--adapter", adapter, "--no-quant-search", "--max-tokens", 1
    ).stderr
    assert "warning" in log
    assert encoder in log


def test_an_adapter_brings_its_search(llama, quantize, train, logits_of):
    adapter = train(llama, "--quant-search")
    assert "transformers would round" in (adapter / "README.md").read_text()
    assert logits_of(adapter) == logits_of(quantize(llama, "--quant-search"), "--adapter", adapter)


def test_calibration_lowers_the_kl_of_held_out_text(kbit, llama, options, tmp_path):
    result = kbit.json("quantize", llama, "-o", tmp_path / "out", *options["calibrated"])
    report = result["calibration"]
    assert report["tokens"] == pytest.approx(2048, abs=1)
    assert report["held_out_tokens"] > 100
    assert report["kl"] < 0.8 * report["plain_kl"]


def test_the_report_is_what_eval_measures(kbit, llama, prose, tmp_path):
    # Every window is the start token and the same 63 bytes, whichever are held out.
    text = tmp_path / "periodic.txt"
    text.write_text(prose.read_text()[:63] * 300)
    calibrate = [
        "--calibration-data",
        text,
        "--calibration-tokens",
        512,
        "--max-length",
        64,
        *EXACT,
    ]
    report = kbit.json("quantize", llama, "-o", tmp_path / "out", *calibrate)["calibration"]
    assert report["held_out_tokens"] == 32 * 64
    score = ["--text", text, "--context", 64, "--max-windows", 1, "--against", llama, *EXACT]
    for model, key in ((tmp_path / "out", "kl"), (llama, "plain_kl")):
        assert report[key] == pytest.approx(kbit.json("eval", model, *score)["kl"], rel=1e-3)


def test_threads_and_the_budget_change_no_bit(kbit, save, quantize, options, tmp_path):
    model = save(intermediate_size=2048, num_hidden_layers=1)
    calibrate = [model, *options["calibrated"], "--threads", 1]
    expected = weights(quantize(model, *options["calibrated"], "--threads", 3))
    # Each refusal names what the next stage needs.
    budget = 1
    for _ in range(3):
        with kbit.start(
            "quantize", *calibrate, "-o", tmp_path / "tight", "--max-memory", budget
        ) as process:
            log = process.communicate()[1].decode()
        if process.returncode == 0:
            break
        assert not (tmp_path / "tight").exists()
        budget = int(float(log.split("calibrating needs ")[1].split(" MB")[0]) * 1.005e6)
    assert weights(tmp_path / "tight") == expected
    limited = ["-o", tmp_path / "measured", "--max-memory", budget]
    assert kbit.peak_memory("quantize", *calibrate, *limited) <= budget


def test_any_training_file_calibrates(kbit, llama, prose, tmp_path):
    lines = [line for line in prose.read_text().splitlines() if line]
    rows = [{"question": line[:20], "answer": line[20:]} for line in lines if len(line) > 30]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    result = kbit(
        "quantize",
        llama,
        "-o",
        tmp_path / "out",
        "--calibration-data",
        data,
        "--calibration-tokens",
        50000,
    )
    assert "with round-to-nearest" in result.stdout
    assert "more data would do better" in result.stderr


@pytest.mark.parametrize(
    ("content", "extra", "expected"),
    [
        ("Too short.", [], "64 or more"),
        (None, [], "data.txt"),
        ("word " * 100, ["--quant", "int8"], "int8"),
        ("word " * 100, ["--calibration-tokens", 5], "--calibration-tokens is 5"),
        ("word " * 100, ["--max-length", 9999], "from 8 to 512"),
    ],
)
def test_refusals(kbit, llama, tmp_path, content, extra, expected):
    data = tmp_path / "data.txt"
    if content:
        data.write_text(content)
    command = ["quantize", llama, "-o", tmp_path / "out", "--calibration-data", data]
    assert expected in kbit.error(*command, *extra)
    assert not (tmp_path / "out").exists()


def test_a_quantized_checkpoint_is_not_encoded_again(kbit, llama, quantize, options, tmp_path):
    saved = quantize(llama)
    for encoder in ENCODERS:
        assert "quantized" in kbit.error(
            "quantize", saved, "-o", tmp_path / "out", *options[encoder]
        )


@pytest.mark.parametrize("kind", ["q4_0", "q4_k_m", "q6_k"])
def test_calibrated_exports_lose_less(save, export, prose, options, tmp_path, kind):
    model = save(hidden_size=256, intermediate_size=256, num_key_value_heads=2)
    ids = [Tokenizer.from_file(str(model / "tokenizer.json")).encode(prose.read_text()[:400]).ids]
    truth = oracle.logits(oracle.load(model), ids)
    plain, calibrated = (
        export(model, "--type", kind, *options[e]) for e in ("plain", "calibrated")
    )

    def error(path):
        read = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
        return np.std(oracle.logits(read, ids) - truth)

    def types(path):
        return [(tensor.name, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors]

    assert types(calibrated) == types(plain)
    assert error(calibrated) < 0.8 * error(plain)


def test_a_fine_tune_of_a_quantized_base_is_exported_calibrated(
    llama, quantize, train, export, options
):
    def values(model, *choices):
        tensors = gguf.GGUFReader(export(model, "--type", *choices)).tensors
        return np.concatenate([gguf.dequantize(t.data, t.tensor_type).ravel() for t in tensors])

    base = quantize(llama)
    adapter = train(base)
    before, after = values(base, "f32"), values(adapter, "f32")
    plain, calibrated = (values(adapter, "q4_0", *options[e]) for e in ("plain", "calibrated"))
    update = after - before
    assert (calibrated - before) @ update / (update @ update) == pytest.approx(1, abs=0.03)
    assert np.std(calibrated - after) <= 2 * np.std(plain - after)
    assert (plain != calibrated).any()


@pytest.mark.slow
def test_what_smollm2_gains(kbit, smollm2, quantize, wikitext, figure):
    def kl(*options):
        text = ["--text", wikitext, "--max-windows", 20, "--against", smollm2]
        return kbit.json("eval", quantize(smollm2, *options), *text)["kl"]

    plain, search = kl(), kl("--quant-search")
    calibrated = kl("--calibration-data", SHARED_DATA / "sft/alpaca-style.json")
    figure(f"KL: plain {plain:.4f}, search {search:.4f}, calibrated {calibrated:.4f}")
    assert search <= 0.8 * plain
    assert calibrated <= 0.55 * plain
