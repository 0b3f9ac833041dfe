"""Gradients and training runs, against PEFT with bitsandbytes."""

import json
import math

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from support import oracle, tiny_configs
from support.adapters import GPT_OSS_STACKS
from support.checkpoints import read_json, write_rows
from support.oracle import EXACT, FORMATS
from support.program import SHARED_DATA

IN_ORDER = ["--no-shuffle", "--logging-steps", 1]
#: One such step subtracts the gradient from the adapter.
PLAIN_STEP = [
    *("--optim", "sgd", "--learning-rate", 1, "--lr-scheduler-type", "constant"),
    *("--max-grad-norm", 0, "--max-steps", 1, *IN_ORDER),
]


@pytest.fixture
def data(prose, tmp_path):
    """With a token for each byte, these run past the tiny models' windows and switch."""
    text = prose.read_text()
    spans = [(0, 30, 140), (200, 260, 280)]
    rows = [{"prompt": text[a:b], "completion": text[b:c]} for a, b, c in spans]
    return write_rows(tmp_path / "rows.jsonl", rows)


@pytest.fixture
def examples_of(kbit):
    def run(model, file, *options):
        plan = kbit.json("train", model, "--data", file, "--dry-run", "--preview", 1000, *options)
        return plan["examples"][:1000]

    return run


def adapt(base, folder, spread=0.05, **settings):
    """Saves an adapter whose B is not zero, so that every tensor has a gradient."""
    torch.manual_seed(1)
    model = get_peft_model(base, LoraConfig(**{"target_modules": "all-linear"} | settings))
    for name, weight in model.named_parameters():
        if weight.requires_grad and ("lora_B" in name or "lora_embedding_A" in name):
            weight.data.normal_(0, spread)
    for module in model.modules():
        if state := getattr(getattr(module, "weight", None), "quant_state", None):
            state.dtype = torch.float32
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.train()


def mean_loss(model, examples):
    """Over all trained tokens. Gradients add up a row at a time, if they are wanted."""
    count = sum(label != -100 for example in examples for label in example["labels"])
    total = 0.0
    for example in examples:
        logits = model.base_model.model(torch.tensor([example["ids"]])).logits[0, :-1]
        labels = torch.tensor(example["labels"][1:])
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / count
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total


def difference(before, after):
    """What one plain step took away, by tensor."""
    first, second = (load_file(folder / "adapter_model.safetensors") for folder in (before, after))
    return {name: first[name] - second[name] for name in first}


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()


@pytest.fixture
def gradient_error(kbit, data, examples_of, tmp_path):
    """The worst tensor's distance from PEFT's gradient, as a fraction of that one's length."""

    def measure(folder, base, *options, **settings):
        start, ours, theirs = (tmp_path / name for name in ("start", "ours", "theirs"))
        for module in base.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        model = adapt(base, start, **settings)
        mean_loss(model, examples_of(folder, data))
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1).step()
        model.save_pretrained(theirs, save_embedding_layers=False)
        arguments = ["--data", data, "--adapter", start, "-o", ours, *PLAIN_STEP, *EXACT]
        kbit("train", folder, *arguments, *options)
        actual, expected = difference(start, ours), difference(start, theirs)
        assert flat(expected).norm() > 0.1
        return max((actual[key] - expected[key]).norm() / expected[key].norm() for key in expected)

    return measure


@pytest.mark.parametrize("name", tiny_configs.NATIVE)
def test_gradients_of_every_family(family, gradient_error, name):
    """kbit takes both rows in one batch, and PEFT one at a time."""
    model = family(name)
    base, options = model.quantized("nested" if name in tiny_configs.QUICK else "nf4")
    assert gradient_error(model.folder, base, *options, **model.lora_settings()) <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["--packing --gradient-checkpointing", "--packing -tp 2", "--device reference"]
)
@pytest.mark.parametrize("name", tiny_configs.NATIVE)
def test_gradients_of_every_family_by_other_paths(family, gradient_error, name, how):
    model = family(name)
    base, options = model.quantized("nf4")
    settings = model.lora_settings()
    assert gradient_error(model.folder, base, *options, *how.split(), **settings) <= 1e-4


@pytest.mark.parametrize(
    "how",
    ["", *(pytest.param(how, marks=pytest.mark.slow) for how in ("-tp 3", "--device reference"))],
)
def test_gradients_of_transposed_stacks_and_their_router(family, gradient_error, how):
    model = family("gpt-oss")
    base, options = model.quantized("nf4")
    options = [*options, "--packing", "--gradient-checkpointing", *how.split()]
    assert gradient_error(model.folder, base, *options, target_parameters=GPT_OSS_STACKS) <= 1e-4


@pytest.mark.parametrize("name", tiny_configs.REMOTE)
def test_gradients_of_families_that_transformers_lacks(
    kbit, family, data, examples_of, tmp_path, name
):
    """The oracle splits q, k and v, so the adapter is on the matrices that both have."""
    model = family(name)
    start, ours = tmp_path / "start", tmp_path / "ours"
    targets = ["o_proj", "down_proj"]
    adapted = adapt(model.decoded(), start, target_modules=targets)
    file = start / "adapter_model.safetensors"

    def renamed(tensors):
        prefix = "base_model.model."
        return {prefix + model.rename(key.removeprefix(prefix)): t for key, t in tensors.items()}

    save_file(renamed(load_file(file)), file)
    config = read_json(start / "adapter_config.json")
    config["target_modules"] = [model.rename(target) for target in targets]
    (start / "adapter_config.json").write_text(json.dumps(config))

    mean_loss(adapted, examples_of(model.folder, data))
    gradients = {key: weight.grad for key, weight in adapted.named_parameters()}
    expected = flat(renamed(get_peft_model_state_dict(adapted, gradients, "default", False, False)))
    options = ["--data", data, "--adapter", start, "-o", ours, "--quant", "none"]
    kbit("train", model.folder, *options, *PLAIN_STEP, *EXACT)
    assert (flat(difference(start, ours)) - expected).norm() <= 1e-4 * expected.norm()


KINDS = {
    "rslora and patterns": {"use_rslora": True, "rank_pattern": {"up_proj": 3}},
    "dora": {"use_dora": True},
    "embeddings and head": {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
    "whole modules": {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_of_every_kind_of_adapter(llama, gradient_error, kind):
    assert gradient_error(llama, oracle.load(llama, "nested"), **KINDS[kind]) <= 1e-4


@pytest.mark.parametrize("storage", ["fp4", "int8"])
def test_gradients_through_other_formats(llama, gradient_error, storage):
    assert gradient_error(llama, oracle.load(llama, storage), *FORMATS[storage]) <= 1e-4


@pytest.fixture
def gsm8k(tmp_path):
    def first(split, count):
        source = SHARED_DATA / f"sft/gsm8k-{split}.jsonl"
        if not source.exists():
            pytest.skip("GSM8K is not present")
        rows = map(json.loads, source.read_text().splitlines()[:count])
        return write_rows(tmp_path / f"{split}-{count}.jsonl", rows)

    return first


def train_with_peft(model, examples, batch_size):
    """Trainer's loop with kbit's defaults. Gives each step's loss."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=2e-4, weight_decay=0)
    steps = math.ceil(len(examples) / batch_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    losses = []
    for first in range(0, len(examples), batch_size):
        losses.append(mean_loss(model, examples[first : first + batch_size]))
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return losses


def test_fast_gradients_pass_the_accuracy_gate(kbit, smollm2, prose, figure, tmp_path):
    start = tmp_path / "start"
    adapt(oracle.load(smollm2, "nested"), start, spread=0.005, r=16, lora_alpha=32)
    rows = [{"text": line} for line in prose.read_text().splitlines() if line][:6]
    options = ["--data", write_rows(tmp_path / "rows.jsonl", rows), "--adapter", start, *PLAIN_STEP]
    gradients = []
    for compute in ("float32", "auto"):
        kbit("train", smollm2, *options, "-o", tmp_path / compute, "--compute-dtype", compute)
        gradients.append(flat(difference(start, tmp_path / compute)))
    cosine = torch.cosine_similarity(*gradients, dim=0).item()
    figure(f"cosine of fast and exact gradients: {cosine:.4f}")
    assert cosine >= 0.99


@pytest.mark.slow
def test_twenty_steps_follow_peft(kbit, smollm2, gsm8k, examples_of, figure, tmp_path):
    start, ours, data = tmp_path / "start", tmp_path / "ours", gsm8k("train", 20)
    model = adapt(oracle.load(smollm2, "nested"), start, spread=0, r=16, lora_alpha=32)
    expected = train_with_peft(model, examples_of(smollm2, data), 1)
    options = ["--per-device-train-batch-size", 1, *IN_ORDER, *EXACT]
    kbit("train", smollm2, "--data", data, "--adapter", start, "-o", ours, *options)
    history = read_json(ours / "trainer_state.json")["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    worst = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
    figure(f"20 steps: losses within {worst:.1e} of PEFT's")
    assert worst <= 1e-3


@pytest.mark.slow
def test_an_epoch_reaches_pefts_held_out_loss(kbit, smollm2, gsm8k, examples_of, figure, tmp_path):
    start, ours = tmp_path / "start", tmp_path / "ours"
    data, held_out = gsm8k("train", 400), gsm8k("test", 40)
    model = adapt(oracle.load(smollm2, "nested"), start, spread=0, r=16, lora_alpha=32)
    options = ["--data", data, "--eval-data", held_out, "--adapter", start, *IN_ORDER]
    fast = kbit.json("train", smollm2, *options, "-o", ours)["eval_loss"]
    rows = examples_of(smollm2, held_out)
    with torch.no_grad():
        before = mean_loss(model, rows)
    train_with_peft(model, examples_of(smollm2, data), 8)
    with torch.no_grad():
        expected = mean_loss(model, rows)
        in_peft = mean_loss(PeftModel.from_pretrained(oracle.load(smollm2, "nested"), ours), rows)
    figure(
        f"held-out loss from {before:.4f}: PEFT {expected:.4f}, kbit {fast:.4f}, "
        f"kbit's adapter in PEFT {in_peft:.4f}"
    )
    assert expected < 0.9 * before
    assert fast == pytest.approx(expected, rel=0.01)
    assert in_peft == pytest.approx(expected, rel=0.01)
