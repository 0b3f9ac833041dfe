"""kbit applies PEFT's adapters, and PEFT applies kbit's, with the same logits."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file

from support import families, oracle, tiny_configs
from support.adapters import ALL_LINEAR, KINDS, WEIGHTS, load_in_peft, make_adapter
from support.checkpoints import edit_json
from support.oracle import EXACT, STORAGE, TOLERANCE
from support.serving import COMPLETIONS, message_of, serving, wait_until
from support.tiny_configs import NATIVE, PLAIN_MIXTURES, QUICK

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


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


@pytest.mark.parametrize("name", tiny_configs.each(NATIVE))
def test_every_family(family, assert_same_logits, tmp_path, name):
    model = make_adapter(oracle.load(family(name).folder), tmp_path, **family(name).lora_settings())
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


@pytest.mark.parametrize("name", PLAIN_MIXTURES)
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


@pytest.mark.parametrize(
    ("name", "size", "settings"),
    [
        (None, 300, {}),
        (None, 300, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (None, 258, {"target_modules": ["embed_tokens"]}),
        ("qwen2", 300, {"trainable_token_indices": [68, 299]}),
        ("gpt2", 300, {"target_modules": ["wte"]}),
    ],
)
def test_a_resized_vocabulary(
    kbit, base, assert_same_logits, train, tmp_path, name, size, settings
):
    source = base(name)
    if size == 258:
        source = oracle.save_llama(tmp_path / "padded", vocab_size=320)
    model = oracle.load(source)
    model.resize_token_embeddings(size, mean_resizing=False)
    if name != "gpt2":
        # As after training in the checkpoint's own type.
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data = table.weight.data.bfloat16().float()
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    model = make_adapter(model, adapter, **settings)
    if name != "gpt2":
        tensors = load_file(adapter / WEIGHTS)
        for key in tensors:
            if key.endswith("base_layer.weight") or (not settings and "lora" not in key):
                tensors[key] = tensors[key].bfloat16()
        save_file(tensors, adapter / WEIGHTS)
    assert_same_logits(model, adapter, "--quant", "none")
    assert_same_logits(model, adapter, "--quant", "none", "-tp", 2)
    kbit("merge", adapter, "-o", merged, "--output-dtype", "float32")
    assert_same_logits(model, merged)
    assert oracle.load(merged).config.vocab_size == size
    # With warm-up, the first step has a rate of 0.
    assert_same_logits(model, train(adapter, "--quant", "none", "--warmup-steps", 1))
    with serving(kbit, adapter) as server:
        assert server.complete([size - 1], max_tokens=1)


def test_a_lora_bias_is_scaled_with_the_logits(base, assert_same_logits, tmp_path):
    model = make_adapter(
        oracle.load(base("granite")), tmp_path, target_modules=["lm_head"], lora_bias=True
    )
    for ranks in (1, 2):
        assert_same_logits(model, tmp_path, "--quant", "none", "-tp", ranks)


def test_keys_that_change_nothing(llama, logits_of, tmp_path):
    make_adapter(oracle.load(llama), tmp_path)
    plain = logits_of(tmp_path)
    left_over = {"lora_ga_config": {"direction": "ArB2r"}, "astra_config": {"cache_file": "x"}}
    edit_json(tmp_path / "adapter_config.json", unsloth_training_method="qlora", **left_over)
    assert logits_of(tmp_path) == plain


def test_tensors_for_a_vision_tower(kbit, gemma_with_vision, assert_same_logits, tmp_path):
    model = make_adapter(oracle.load(gemma_with_vision), tmp_path, **ALL_LINEAR)
    assert_same_logits(model, tmp_path, "--quant", "none")
    assert "left out, since text does not pass" in kbit("inspect", tmp_path).stderr
    odd = {"base_model.model.lora_A.vision_tower.weight": torch.zeros(1)}
    save_file(load_file(tmp_path / WEIGHTS) | odd, tmp_path / WEIGHTS)
    assert "left out, since text does not pass" in kbit("inspect", tmp_path).stderr


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, "") for name in ("phi3", "gpt2", *PLAIN_MIXTURES)),
        *(pytest.param(name, "", marks=pytest.mark.slow) for name in NATIVE if name not in QUICK),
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


@pytest.mark.parametrize("name", [None, "gpt2", "gemma3", "mixtral", "phi3"])
def test_every_kind_in_one_batch(kbit, base, tmp_path, name):
    """Served together, each gives PEFT's log-probabilities, and the same bits as alone."""
    kinds = {kind: settings for kind, (own, settings) in KINDS.items() if own == name}
    kinds["plain"] = ALL_LINEAR
    ids = list(range(40, 100))
    expected = {"m": oracle.logits(oracle.load(base(name)), [ids])[0]}
    for kind, settings in kinds.items():
        model = make_adapter(oracle.load(base(name)), tmp_path / kind, **settings)
        expected[kind] = oracle.logits(model, [ids])[0]
    modules = [f"{kind}={tmp_path / kind}" for kind in kinds]
    options = [
        "--quant",
        "none",
        *EXACT,
        "--max-num-seqs",
        2 * len(expected),
        "--lora-modules",
        *modules,
    ]
    with serving(kbit, base(name), *options) as server, ThreadPoolExecutor(len(expected)) as pool:

        def ask(kind):
            return server.complete(ids, model=kind, echo=True, logprobs=0, ignore_eos=True)

        alone = list(map(ask, expected))
        # A request that fills the batch holds the others back, so that they all start together.
        blocker = {"prompt": [ids] * 4, "n": 128, "max_tokens": None, "ignore_eos": True}
        with server.connect(message_of(COMPLETIONS, blocker)):
            wait_until(lambda: server.metric("num_requests_waiting") > 0)
            together = pool.map(ask, expected)
            time.sleep(0.1)
        assert list(together) == alone
    for choice, logits in zip(alone, expected.values(), strict=True):
        scores = torch.tensor(logits).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        ours = choice["logprobs"]["token_logprobs"][1 : len(ids)]
        assert np.abs(ours - scores.numpy()).max() <= 2 * TOLERANCE * np.ptp(logits)
