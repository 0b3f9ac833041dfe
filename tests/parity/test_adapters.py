"""kbit applies PEFT's adapters, and PEFT applies kbit's, with the same logits."""

import json
import warnings

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from support import families, oracle
from support.checkpoints import edit_json, write_byte_tokenizer
from support.families import NATIVE, WITH_EXPERTS
from support.oracle import EXACT, STORAGE, TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

WEIGHTS = "adapter_model.safetensors"
ALL_LINEAR = {"target_modules": "all-linear"}
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}

#: A family's name or None for Llama, and the settings of LoraConfig.
KINDS = {
    "default targets": (None, {}),
    "regex": (None, {"target_modules": r".*\.1\..*(k|up)_proj"}),
    "exclusion": (None, ALL_LINEAR | {"exclude_modules": ["0.mlp.gate_proj", "k_proj"]}),
    "layers": (None, {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]}),
    "patterns": (
        None,
        ALL_LINEAR | {"rank_pattern": {"[qk]_proj": 7}, "alpha_pattern": {r"1\.mlp\..*": 2.5}},
    ),
    "rslora": (None, ALL_LINEAR | {"use_rslora": True, "lora_dropout": 0.3}),
    "dora": (None, ALL_LINEAR | {"use_dora": True}),
    "dora fused": ("phi3", ALL_LINEAR | {"use_dora": True}),
    "dora conv1d": ("gpt2", ALL_LINEAR | {"use_dora": True}),
    "lora bias": (None, ALL_LINEAR | {"lora_bias": True}),
    "adapted biases": (None, {"bias": "lora_only"}),
    "all biases": ("gpt2", {"bias": "all", "modules_to_save": ["ln_f"]}),
    "ends": (None, ENDS),
    "ends dora": (None, ENDS | {"use_dora": True}),
    "ends scaled, tied and capped": ("gemma2", ENDS),
    "positions": ("gpt2", {"target_modules": ["wte", "wpe"]}),
    "saved ends": (None, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "saved norms": ("gemma3", {"modules_to_save": ["embed_tokens", "q_norm", "input_layernorm"]}),
    "saved conv1d": ("gpt2", {"modules_to_save": ["0.attn", "c_fc", "wpe", "ln_1"]}),
    "saved fused": ("phi3", {"target_modules": ["o_proj"], "modules_to_save": ["gate_up_proj"]}),
    "one stack": ("mixtral", {"target_parameters": ["mlp.experts.gate_up_proj"]}),
    "other stack": ("qwen3-moe", {"target_modules": ["down_proj"], "use_rslora": True}),
}


def make_adapter(model, folder, **settings):
    """Saves an adapter whose every tensor has moved, and gives PEFT's model."""
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def load_in_peft(model, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # PEFT says this of any adapter on a tied embedding or head.
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
        model = PeftModel.from_pretrained(model, folder).eval()
    # Loading alone passes over tensors that PEFT has no place for.
    assert not model.load_adapter(folder, "default").unexpected_keys
    return model


@pytest.fixture
def base(family, llama):
    return lambda name: family(name).folder if name else llama


@pytest.fixture
def assert_same_logits(evaluate):
    def check(model, *arguments):
        ours = evaluate(*arguments, *EXACT, context=60)
        expected = oracle.logits(model, ours["input_ids"])
        assert np.abs(ours["logits"] - expected).max() <= TOLERANCE * np.ptp(expected)
        with model.disable_adapter():
            without = oracle.logits(model, ours["input_ids"])
        assert np.abs(without - expected).max() > 30 * TOLERANCE * np.ptp(expected)

    return check


@pytest.mark.parametrize("name", NATIVE)
def test_every_family(base, assert_same_logits, tmp_path, name):
    model = make_adapter(oracle.load(base(name)), tmp_path, **ALL_LINEAR)
    for device in ("cpu", "reference"):
        assert_same_logits(model, tmp_path, "--quant", "none", "--device", device)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind(base, assert_same_logits, tmp_path, kind):
    name, settings = KINDS[kind]
    model = make_adapter(oracle.load(base(name)), tmp_path, **settings)
    assert_same_logits(model, base(name), "--adapter", tmp_path, "--quant", "none")


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("name", [None, "phi3"])
def test_on_four_bits(base, assert_same_logits, tmp_path, name, use_dora):
    model = make_adapter(
        oracle.load(base(name), "nested"), tmp_path, use_dora=use_dora, **ALL_LINEAR
    )
    assert_same_logits(model, tmp_path, *STORAGE["nested"])


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_pairs_under_each_experts_name(base, assert_same_logits, tmp_path, name):
    torch.manual_seed(1)
    tensors, targets = {}, set()
    for key, weight in load_file(base(name) / "model.safetensors").items():
        if families.is_quantized(key, weight) or key.endswith(".gate.weight"):
            path = key.removesuffix(".weight")
            targets.add(path.rpartition(".")[2])
            for factor, shape in {"A": (4, weight.shape[1]), "B": (len(weight), 4)}.items():
                tensors[f"base_model.model.{path}.lora_{factor}.weight"] = 0.1 * torch.randn(shape)
    save_file(tensors, tmp_path / WEIGHTS)
    LoraConfig(r=4, target_modules=sorted(targets)).save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(oracle.load(base(name)), tmp_path)
    assert_same_logits(model, base(name), "--adapter", tmp_path, "--quant", "none")


def test_a_stored_embedding_replaces_both_of_a_tied_pair(base, assert_same_logits, tmp_path):
    model = oracle.load(base("qwen2"))
    model.lm_head.weight.data *= 1.5
    model = make_adapter(model, tmp_path, target_modules=["embed_tokens"])
    assert_same_logits(model, tmp_path, "--quant", "none")


def test_other_types_and_pytorchs_file(llama, logits_of, tmp_path):
    make_adapter(oracle.load(llama), tmp_path)
    # Every type holds these values exactly.
    tensors = {key: (128 * t).round() / 128 for key, t in load_file(tmp_path / WEIGHTS).items()}
    answers = set()
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        save_file({key: tensor.to(dtype) for key, tensor in tensors.items()}, tmp_path / WEIGHTS)
        answers.add(logits_of(tmp_path))
    (tmp_path / WEIGHTS).unlink()
    torch.save(tensors, tmp_path / "adapter_model.bin")
    assert answers == {logits_of(tmp_path)} != {logits_of(llama)}


def test_an_older_peft_saved_modules_without_a_dot(llama, assert_same_logits, tmp_path):
    norms = ["input_layernorm", "post_attention_layernorm", "norm"]
    model = make_adapter(oracle.load(llama), tmp_path, modules_to_save=norms)
    edit_json(tmp_path / "adapter_config.json", modules_to_save=["norm"])
    assert_same_logits(model, tmp_path, "--quant", "none")


def test_a_resized_vocabulary_is_refused(kbit, llama, tmp_path):
    model = oracle.load(llama)
    model.resize_token_embeddings(300, mean_resizing=False)
    make_adapter(model, tmp_path)
    assert "resized vocabulary" in kbit.error("inspect", tmp_path)


@pytest.fixture(scope="module")
def gemma_with_vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=families.SIZES | families.GEMMA3,
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 32},
        mm_tokens_per_image=4,
    )
    oracle.randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


def test_tensors_for_a_vision_tower(kbit, gemma_with_vision, assert_same_logits, tmp_path):
    model = make_adapter(oracle.load(gemma_with_vision), tmp_path, **ALL_LINEAR)
    assert_same_logits(model, tmp_path, "--quant", "none")
    assert "left out, since text does not pass" in kbit("inspect", tmp_path).stderr


@pytest.fixture
def train(kbit, prose, tmp_path):
    """Takes one large step, and gives the adapter's folder."""
    data = tmp_path / "rows.jsonl"
    data.write_text(json.dumps({"text": prose.read_text()[:100]}))

    def run(model, *options, output="trained"):
        step = ["--max-steps", 1, "--learning-rate", 0.02, "--lora-r", 4]
        kbit("train", model, "--data", data, "-o", tmp_path / output, *step, *options)
        return tmp_path / output

    return run


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, "") for name in ("phi3", "gpt2", *WITH_EXPERTS)),
        (None, "--use-dora --use-rslora --lora-dropout 0.1"),
        (None, "--lora-target-modules embed_tokens lm_head k_proj"),
        (None, "--lora-target-modules .*1.self_attn.* --lora-modules-to-save lm_head norm"),
        ("gpt2", "--lora-modules-to-save wte c_fc ln_1"),
        ("qwen3-moe", "--lora-target-modules .*1.mlp.*"),
    ],
)
def test_peft_loads_what_kbit_trains(base, train, assert_same_logits, name, options):
    folder = train(base(name), "--quant", "none", *options.split())
    assert_same_logits(load_in_peft(oracle.load(base(name)), folder), folder)


def test_peft_leaves_the_vision_tower_alone(gemma_with_vision, train, assert_same_logits):
    folder = train(gemma_with_vision, "--quant", "none")
    assert_same_logits(load_in_peft(oracle.load(gemma_with_vision), folder), folder)


def test_a_trained_adapter_brings_its_quantization(llama, train, assert_same_logits):
    folder = train(llama, *oracle.FORMATS["fp4"], "--skip-modules", "down_proj")
    model = oracle.load(llama, "fp4", llm_int8_skip_modules=["lm_head", "down_proj"])
    assert_same_logits(load_in_peft(model, folder), folder)


@pytest.mark.parametrize("storage", ["nf4", "int8"])
def test_a_saved_module_starts_as_the_decoded_base(llama, train, storage):
    options = [*oracle.FORMATS[storage], "--lora-modules-to-save", "o_proj"]
    # With warm-up, the first step has a rate of 0.
    folder = train(llama, *options, "--warmup-steps", 1)
    name = "model.layers.1.self_attn.o_proj.weight"
    weight = load_file(llama / "model.safetensors")[name]
    decoded = (
        families.through_nf4(weight, False) if storage == "nf4" else families.through_int8(weight)
    )
    assert torch.allclose(load_file(folder / WEIGHTS)[f"base_model.model.{name}"], decoded)
