"""Every command works on a checkpoint in another tool's format, as on its dequantized twin."""

import functools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support import families, oracle, packers, tensors
from support.adapters import ALL_LINEAR, ENDS, WEIGHTS, load_in_peft, make_adapter
from support.checkpoints import edit_json, read_json
from support.oracle import EXACT, TOLERANCE
from support.quantized_models import MATRICES, save_packed
from support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
slow = pytest.mark.slow
BOTH = ["desc_act", "embedding"]


def desc_act():
    return packers.Gptq(1, desc_act=True, sym=False)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return oracle.save_llama(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def packed(llama, tied, tmp_path_factory):
    """Gives a quantized Llama by name. "embedding" has a quantized table that is also its head."""

    @functools.cache
    def make(name):
        root = tmp_path_factory.mktemp(name)
        if name == "desc_act":
            return save_packed(llama, root, desc_act())
        if name == "embedding":
            scheme = packers.scheme("W4A16_ASYM", ["Linear", "Embedding"], group_size=32)
            return save_packed(
                tied, root, packers.CompressedTensors(scheme), MATRICES + "|.*tokens"
            )
        # AWQ's search has moved a scale from the MLP's inputs into the norm before them.
        weights = tensors.read(llama)
        weights["model.layers.0.post_attention_layernorm.weight"] /= 2
        for part in ("gate", "up"):
            weights[f"model.layers.0.mlp.{part}_proj.weight"] *= 2
        return save_packed(tensors.write(llama, root / "scaled", weights), root, packers.Awq())

    return make


@pytest.fixture
def error_from(evaluate):
    """How far kbit's exact logits are from those of a model in transformers, as part of a range."""

    def measure(model, *arguments):
        ours = evaluate(*arguments, *EXACT, context=40)
        expected = oracle.logits(model, ours["input_ids"])
        return np.abs(ours["logits"] - expected).max() / np.ptp(expected)

    return measure


@pytest.mark.parametrize("name", BOTH)
def test_an_adapter_trained_on_it_loads_in_peft(kbit, packed, train, error_from, name):
    base = packed(name)
    adapter = train(base.folder, "--use-dora")
    tuned = load_in_peft(oracle.load(base.twin), adapter)
    assert error_from(tuned, adapter) <= TOLERANCE
    assert error_from(tuned, adapter, "-tp", 2) <= TOLERANCE
    assert error_from(tuned, base.folder) > 30 * TOLERANCE
    assert "warning" not in kbit("run", adapter, "Hi", "--max-tokens", 1).stderr


@pytest.mark.parametrize("name", BOTH)
def test_fast_arithmetic_on_one_rank_and_on_two(packed, evaluate, name):
    folder = packed(name).folder
    exact = evaluate(folder, *EXACT, context=40)["logits"]
    for ranks in (1, 2):
        fast = evaluate(folder, "-tp", ranks, context=40)["logits"]
        assert np.abs(fast - exact).max() <= 0.03 * np.ptp(exact)


@pytest.mark.parametrize(
    "settings",
    [
        ENDS | {"use_dora": True},
        {"modules_to_save": ["embed_tokens", "down_proj"]},
        {"trainable_token_indices": [68, 3, 69]},
    ],
    ids=["dora", "saved", "tokens"],
)
def test_peft_adapters_on_a_quantized_embedding(kbit, packed, error_from, tmp_path, settings):
    base = packed("embedding")
    tuned = make_adapter(oracle.load(base.twin), tmp_path / "adapter", **settings)
    arguments = [base.folder, "--adapter", tmp_path / "adapter"]
    assert error_from(tuned, *arguments) <= TOLERANCE
    kbit("merge", *arguments, "-o", tmp_path / "merged", "--output-dtype", "float32")
    assert error_from(tuned, tmp_path / "merged") <= TOLERANCE


def test_training_a_quantized_embedding(packed, train, error_from):
    base = packed("embedding")
    for output, options in {
        "lora": ["--lora-target-modules", "embed_tokens", "q_proj", "--use-dora"],
        "saved": ["--lora-modules-to-save", "embed_tokens"],
    }.items():
        adapter = train(base.folder, *options, output=output)
        assert error_from(load_in_peft(oracle.load(base.twin), adapter), adapter) <= TOLERANCE


def test_an_adapter_that_resizes_a_quantized_embedding(packed, error_from, tmp_path):
    base = packed("embedding")
    model = oracle.load(base.twin)
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    tuned = make_adapter(model, tmp_path, target_modules=["q_proj", "embed_tokens"])
    assert error_from(tuned, base.folder, "--adapter", tmp_path) <= TOLERANCE


@pytest.mark.parametrize("name", BOTH)
def test_merge_without_an_adapter_dequantizes(kbit, packed, tmp_path, name):
    base = packed(name)
    kbit("merge", base.folder, "-o", tmp_path / "merged", "--output-dtype", "float32")
    assert "quantization_config" not in read_json(tmp_path / "merged/config.json")
    ours, theirs = tensors.read(tmp_path / "merged"), tensors.read(base.twin)
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        torch.testing.assert_close(ours[key], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", BOTH)
def test_quantize_converts_it(kbit, packed, quantize, error_from, tmp_path, name):
    base = packed(name)
    options = ["--dtype", "float32", "--no-double-quant"]
    log = kbit("quantize", base.folder, "-o", tmp_path / "nf4", *options).stderr
    assert "already quantized" in log
    expected = oracle.load(quantize(base.twin, *options))
    # A weight on the border between two codes may round either way.
    assert error_from(expected, tmp_path / "nf4") <= 0.02
    assert error_from(oracle.load(tmp_path / "nf4"), tmp_path / "nf4") <= TOLERANCE


def test_requantizing_needs_a_format_that_kbit_writes(kbit, packed, train, storages, tmp_path):
    adapter = train(packed("desc_act").folder)
    merge = ["merge", adapter, "-o", tmp_path / "merged", "--requantize"]
    message = kbit.error(*merge)
    assert "cannot write gptq" in message
    assert "--quant" in message
    assert 0.9 < kbit.json(*merge, "--quant", "nf4")["kept"] < 1.1
    assert storages(tmp_path / "merged")["model.layers.1.mlp.down_proj"] == "nf4"


def test_export_keeps_the_update(kbit, packed, train, tmp_path):
    adapter = train(packed("embedding").folder)
    assert 0.95 < kbit.json("export", adapter, "-o", tmp_path / "tuned.gguf")["kept"] < 1.05
    kbit("export", adapter, "-o", tmp_path / "lora.gguf", "--adapter-only")


def test_options_that_would_quantize_it_get_a_warning(kbit, packed, logits_of):
    folder = packed("desc_act").folder
    result = kbit("inspect", folder, "--quant", "int8")
    assert "--quant int8 cannot apply" in result.stderr
    assert "gptq from" in result.stdout
    assert logits_of(folder, "--quant", "int8") == logits_of(folder)


def test_inspect_says_how_modules_are_held(kbit, packed):
    def reasons(name, *options):
        modules = kbit.json("inspect", packed(name).folder, *options)["modules"]
        return {module["name"].rpartition(".")[2]: module["reason"] for module in modules}

    assert reasons("desc_act")["down_proj"] == "quantized in the checkpoint"
    assert "held in 8 bits" in reasons("desc_act")["lm_head"]
    assert "held in 8 bits" in reasons("desc_act", "-tp", 2)["down_proj"]
    assert "dequantized to float32" in reasons("desc_act", *EXACT)["up_proj"]
    assert "dequantized as it is looked up" in reasons("embedding")["embed_tokens"]


def test_the_config_alone_gives_the_plan_and_dummy_weights(kbit, packed, logits_of):
    folder, dummy = packed("desc_act").folder, ["--load-format", "dummy"]
    stored, declared = kbit.json("inspect", folder), kbit.json("inspect", folder, *dummy)
    assert declared["memory"]["weights"] == stored["memory"]["weights"]
    assert logits_of(folder, *dummy) == logits_of(folder, *dummy, "--threads", 1)


def test_another_quantization_of_the_base_gets_a_warning(kbit, llama, packed, train, tmp_path):
    gptq = packed("desc_act").folder
    on_gptq, on_nf4 = train(gptq), train(llama, output="on-nf4")

    def log(base, adapter):
        return kbit("run", base, "--adapter", adapter, "Hi", "--max-tokens", 1).stderr

    assert "trained on a checkpoint in gptq, but is applied to a base with" in log(llama, on_gptq)
    assert "--quant nf4, but is applied to a checkpoint in gptq" in log(gptq, on_nf4)
    assert log(gptq, on_nf4).count("warning") == 1
    into = ["-o", tmp_path / "merged", "--into", "original"]
    assert "already gptq" in kbit.error("merge", on_gptq, *into)
    kbit("merge", llama, "--adapter", on_gptq, *into)


def test_an_adapter_does_not_carry_over_from_awq(kbit, llama, packed, train, tmp_path):
    adapter = train(packed("awq").folder)
    on_original = [llama, "--adapter", adapter]
    assert "does not fit" in kbit("run", *on_original, "Hi", "--max-tokens", 1).stderr
    output = ["-o", tmp_path / "merged"]
    assert "rescale" in kbit.error("merge", *on_original, *output)
    assert "rescale" in kbit.error("merge", adapter, *output, "--into", "original")
    kbit("merge", adapter, *output)


def test_a_changed_base_is_noticed(kbit, packed, train, tmp_path):
    source = packed("desc_act").folder
    weights = tensors.read(source)
    adapter = train(tensors.write(source, tmp_path / "base", weights))
    weights["model.layers.1.mlp.up_proj.qweight"] ^= 1
    other = tensors.write(source, tmp_path / "other", weights)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(other))
    assert "other weights" in kbit.error("run", adapter, "Hi", "--max-tokens", 1)


def test_eval_against_the_original(kbit, llama, packed, prose, tmp_path):
    base = packed("desc_act")
    text = ["--text", prose, "--context", 40, "--max-windows", 1, *EXACT]
    twin = families.copy_with(base.twin, tmp_path / "twin", dtype="float32")
    assert kbit.json("eval", base.folder, "--against", twin, *text)["kl"] < 1e-6
    assert kbit.json("eval", base.folder, "--against", llama, *text)["kl"] > 1e-4


def test_serving_it_with_an_adapter(kbit, packed, train):
    adapter = train(packed("embedding").folder)
    expected = kbit("run", adapter, "Hi", "--raw", "--max-tokens", 8, "--temperature", 0).stdout
    with serving(kbit, packed("embedding").folder, "--lora-modules", f"tuned={adapter}") as server:
        answer = server.client.completions.create(
            model="tuned", prompt="Hi", max_tokens=8, temperature=0
        )
    assert answer.choices[0].text.strip() == expected.strip()


@slow
def test_training_experts_with_activation_ordering(family, train, tmp_path):
    base = save_packed(family("qwen3-moe").folder, tmp_path, desc_act())
    # The first step of Adam moves each value by the sign of its gradient.
    fast, exact = (
        load_file(train(base.folder, *options, output=output) / WEIGHTS)
        for output, options in {"fast": [], "exact": EXACT}.items()
    )
    moved = [key for key in exact if "lora_B" in key]
    a, b = (torch.cat([values[key].flatten() for key in moved]) for values in (fast, exact))
    assert torch.cosine_similarity(a, b, dim=0) > 0.85


@pytest.mark.parametrize(
    "name",
    ["phi3", *(pytest.param(name, marks=slow) for name in ("gpt2", "qwen3-moe", "deepseek-v3"))],
)
def test_activation_ordering_in_fused_matrices_experts_and_mla(family, error_from, tmp_path, name):
    # GPTQ cannot pack the 80 rows of this MLA's down projection.
    modules = r"(?!.*kv_a_proj)" + MATRICES
    base = save_packed(family(name).folder, tmp_path, desc_act(), modules)
    settings = ALL_LINEAR if name == "phi3" else family(name).lora_settings()
    tuned = make_adapter(oracle.load(base.twin), tmp_path / "adapter", **settings)
    for ranks in (1, 2):
        options = ["--adapter", tmp_path / "adapter", "-tp", ranks]
        assert error_from(tuned, base.folder, *options) <= TOLERANCE
