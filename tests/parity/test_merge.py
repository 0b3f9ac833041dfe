"""transformers loads what `kbit merge` writes, and gets the logits that PEFT gets."""

import json
import logging
import shutil
import warnings

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support import families, oracle, tiny_configs
from support.adapters import ALL_LINEAR, KINDS, WEIGHTS, make_adapter
from support.checkpoints import END, edit_json, read_json
from support.oracle import EXACT, FORMATS, TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

IDS = [list(range(3, 250, 4))]
FLOAT32 = ["--output-dtype", "float32"]
QUERY = "model.layers.1.self_attn.q_proj"


@pytest.fixture
def merged(tmp_path):
    return tmp_path / "merged"


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


def load_quietly(folder):
    """As a user loads it. Any warning or logged complaint fails the test."""
    complaints = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: complaints.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            model = oracle.auto_class(folder).from_pretrained(folder, attn_implementation="eager")
    finally:
        logging.getLogger("transformers").removeHandler(handler)
    assert complaints == []
    return model


def assert_same_logits(folder, model):
    expected = oracle.logits(model, IDS)
    error = np.abs(oracle.logits(load_quietly(folder), IDS) - expected).max()
    assert error <= TOLERANCE * np.ptp(expected)


def shrink_update(adapter, factor):
    tensors = load_file(adapter / WEIGHTS)
    scaled = {name: factor * t if "lora_B" in name else t for name, t in tensors.items()}
    save_file(scaled, adapter / WEIGHTS)


def drift_of(written, base, adapter):
    """By its definition, for plain LoRA. `base` gives a module's weight as it was trained on."""
    tensors = load_file(adapter / WEIGHTS)
    error = update = 0
    for name, a in tensors.items():
        if "lora_A" in name:
            path = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            change = 1.5 * tensors[name.replace("lora_A", "lora_B")].double() @ a.double()
            error += (written(path).double() - base(path).double() - change).square().sum()
            update += change.square().sum()
    return float(error / update) ** 0.5


def weights_in(folder):
    tensors = load_file(folder / "model.safetensors")
    return lambda path: tensors[f"{path}.weight"]


@pytest.mark.parametrize("name", tiny_configs.each(tiny_configs.NATIVE))
def test_every_family(kbit, base, family, adapter, merged, name):
    test_every_kind(kbit, base, adapter, merged, name, family(name).lora_settings())


@pytest.mark.parametrize(("name", "settings"), KINDS.values(), ids=KINDS)
def test_every_kind(kbit, base, adapter, merged, name, settings):
    model = make_adapter(oracle.load(base(name)), adapter, **settings)
    result = kbit.json("merge", adapter, "-o", merged, "--quant", "none", *FLOAT32)
    assert result["drift"] == 0
    assert_same_logits(merged, model)


@pytest.mark.parametrize("name", [*tiny_configs.REMOTE, "mixtral", "gpt2"])
def test_four_bit_families_against_kbit(kbit, base, train, evaluate, merged, name):
    adapter = train(base(name))
    kbit("merge", adapter, "-o", merged, *FLOAT32)
    expected, ours = (evaluate(each, *EXACT, context=60)["logits"] for each in (adapter, merged))
    assert np.abs(ours - expected).max() <= TOLERANCE * np.ptp(expected)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(("storage", "use_dora"), [("nested", True), ("fp4", False)])
def test_on_four_bits(kbit, llama, adapter, merged, tmp_path, storage, use_dora, is_saved):
    source = oracle.save_quantized(llama, tmp_path / "saved", storage) if is_saved else llama
    base = oracle.load(source, None if is_saved else storage)
    for module in base.modules():
        if hasattr(getattr(module, "weight", None), "quant_state"):
            module.weight.quant_state.dtype = torch.float32
    model = make_adapter(base, adapter, use_dora=use_dora, **ALL_LINEAR)
    kbit("merge", adapter, "-o", merged, *FLOAT32, *([] if is_saved else FORMATS[storage]))
    assert_same_logits(merged, model)


def test_on_eight_bits(kbit, llama, quantize, adapter, merged):
    make_adapter(oracle.load(llama), adapter, **ALL_LINEAR)
    kbit("merge", quantize(llama, "--quant", "int8"), "--adapter", adapter, "-o", merged, *FLOAT32)
    original = weights_in(llama)
    assert (
        drift_of(weights_in(merged), lambda p: families.through_int8(original(p)), adapter) < 1e-5
    )


def test_an_update_far_below_one_step(kbit, llama, adapter, tmp_path):
    make_adapter(oracle.load(llama), adapter, **ALL_LINEAR)
    shrink_update(adapter, 0.01)
    original = weights_in(llama)

    def trained_on(path):
        return families.through_nf4(original(path), False)

    def run(name, *options):
        result = kbit("merge", adapter, "-o", tmp_path / name, *FORMATS["nf4"], *options, "--json")
        drift = json.loads(result.stdout)["drift"]
        assert "warning" not in result.stderr
        return drift

    assert run("default") < 1e-3
    assert drift_of(weights_in(tmp_path / "default"), trained_on, adapter) < 1e-3
    assert_same_logits(
        tmp_path / "default", PeftModel.from_pretrained(oracle.load(llama, "nf4"), adapter)
    )
    for name, options in {
        "bfloat16": ["--output-dtype", "bfloat16"],
        "original": ["--into", "original", *FLOAT32],
    }.items():
        drift = run(name, *options)
        assert drift > 0.5
        assert drift == pytest.approx(
            drift_of(weights_in(tmp_path / name), trained_on, adapter), 1e-3
        )
    assert drift_of(weights_in(tmp_path / "original"), original, adapter) < 1e-3

    drift = run("again", "--requantize")
    kbit("merge", tmp_path / "again", "-o", tmp_path / "decoded", *FLOAT32)
    assert drift > 0.9
    assert drift == pytest.approx(
        drift_of(weights_in(tmp_path / "decoded"), trained_on, adapter), 1e-3
    )


@pytest.mark.parametrize("storage", ["nested", "int8"])
def test_requantizing_changes_only_adapted_codes(kbit, llama, quantize, adapter, merged, storage):
    make_adapter(oracle.load(llama), adapter)
    saved = quantize(llama, *FORMATS[storage])
    assert (
        kbit.json("merge", saved, "--adapter", adapter, "-o", merged, "--requantize")["drift"] > 0
    )
    before, after = (load_file(folder / "model.safetensors") for folder in (saved, merged))
    assert before.keys() == after.keys()
    changed = {name.split(".")[4] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"q_proj", "v_proj"}
    assert oracle.load(merged).is_quantized


def test_without_an_adapter_it_dequantizes(kbit, llama, merged, tmp_path, storages):
    saved = oracle.save_quantized(llama, tmp_path / "saved", "nf4")
    assert kbit.json("merge", saved, "-o", merged, "--max-shard-size", "300KB")["drift"] == 0
    assert "quantization_config" not in read_json(merged / "config.json")
    weight = load_quietly(merged).get_submodule(QUERY).weight
    assert weight.dtype == torch.bfloat16
    assert torch.equal(weight, families.through_nf4(weights_in(llama)(QUERY), False).bfloat16())

    assert storages(merged)[QUERY] == "bfloat16"
    assert storages(merged, "--quant", "nf4")[QUERY] == "nf4"
    kbit("quantize", merged, "-o", tmp_path / "again")
    assert storages(tmp_path / "again")[QUERY] == "nf4"


def test_a_quantized_head_parts_from_its_embedding(kbit, base, evaluate, merged):
    kbit("merge", base("qwen2"), "--quantize-head", "-o", merged, *FLOAT32)
    ours = evaluate(base("qwen2"), "--quantize-head", *EXACT, context=60)
    theirs = oracle.logits(load_quietly(merged), ours["input_ids"])
    assert np.abs(ours["logits"] - theirs).max() <= TOLERANCE * np.ptp(theirs)


def test_a_vision_tower_is_kept(kbit, gemma_with_vision, train, merged):
    adapter = train(gemma_with_vision, "--quant", "none", "--lora-modules-to-save", "lm_head")
    kbit("merge", adapter, "-o", merged)
    assert_same_logits(merged, PeftModel.from_pretrained(oracle.load(gemma_with_vision), adapter))


def test_gpt2_as_published_gains_a_head(kbit, base, adapter, merged, tmp_path):
    model = make_adapter(oracle.load(base("gpt2")), adapter, target_modules=["wte", "c_attn"])
    published = shutil.copytree(base("gpt2"), tmp_path / "published")
    tensors = load_file(published / "model.safetensors")
    short = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    save_file(short, published / "model.safetensors", {"format": "pt"})
    kbit("merge", published, "--adapter", adapter, "-o", merged, "--quant", "none", *FLOAT32)
    assert_same_logits(merged, model)


def test_a_bias_that_the_family_cannot_hold(kbit, base, adapter, merged):
    make_adapter(oracle.load(base("mistral")), adapter, lora_bias=True)
    assert "q_proj a bias" in kbit.error("merge", adapter, "-o", merged)
    assert not merged.exists()


def test_the_template_and_the_stop_tokens_of_training_are_kept(kbit, llama, adapter, merged):
    make_adapter(oracle.load(llama), adapter)
    (adapter / "chat_template.jinja").write_text("\n{{ tone.a[1] }}|{{ messages[0].content }}")
    (adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    (adapter / "kbit_adapter.json").write_text('{"version": 1, "quant": "none"}')
    words = '"}} {% \\ \n é'
    edit_json(adapter / "kbit_adapter.json", chat_template_kwargs={"tone": {"a": [None, words]}})
    kbit("merge", adapter, "-o", merged)
    chat = [{"role": "user", "content": "Hi"}]
    tokenizer = AutoTokenizer.from_pretrained(merged)
    assert tokenizer.apply_chat_template(chat, tokenize=False) == f"\n{words}|Hi"
    assert tokenizer.apply_chat_template(chat, tokenize=False, tone={"a": "xy"}) == "\ny|Hi"
    assert sorted(load_quietly(merged).generation_config.eos_token_id) == [7, END]
