"""DPO and KTO, against TRL's own trainers."""

import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

from support import oracle
from support.checkpoints import read_json, write_rows
from support.oracle import EXACT, FORMATS
from support.program import SHARED_DATA
from support.training import ADAPTER, training_log

TRAINERS = {"dpo": (DPOConfig, DPOTrainer), "kto": (KTOConfig, KTOTrainer)}
DPO_LOSSES = "sigmoid sigmoid_norm ipo hinge robust apo_zero apo_down bco_pair sft".split()
QUIET = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}


def as_options(settings):
    return [
        word
        for name, value in settings.items()
        for word in (f"--{name}", *(value if isinstance(value, list) else [value]))
    ]


@pytest.fixture
def pairs(prose):
    text = prose.read_text()
    return [
        {
            "prompt": text[at : at + 9 + 3 * i].strip() + ":",
            "chosen": " " + text[at + 50 : at + 58 + i % 4].strip(),
            "rejected": " " + text[at + 70 : at + 75 + 2 * i].strip().upper(),
        }
        for i, at in enumerate(range(0, 1100, 100))
    ]


@pytest.fixture
def labelled(pairs):
    """The good answers are alike, so the mismatched rows gain too, and the KL term is positive."""
    return [
        {"prompt": pair["prompt"], "completion": pair["rejected"][:4], "label": False}
        if i % 4 == 1
        else {"prompt": pair["prompt"], "completion": " yes, sure" + "!" * i, "label": True}
        for i, pair in enumerate(pairs)
    ]


@pytest.fixture
def follow(kbit, llama, tmp_path):
    """Trains one adapter further with both, and compares every logged value and the result."""

    def run(method, rows, *options, steps=10, lora=None, **changes):
        settings = {
            "max_steps": steps,
            "per_device_train_batch_size": 3,
            "gradient_accumulation_steps": 2,
            "learning_rate": 1e-3,
            "logging_steps": 1,
        } | changes
        start, ours = tmp_path / "start", tmp_path / "ours"
        torch.manual_seed(1)
        config = LoraConfig(**{"r": 4, "target_modules": "all-linear"} | (lora or {}))
        model = get_peft_model(oracle.load(llama, "nf4"), config)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, 0.02)
        model.save_pretrained(start)

        # TRL shuffles KTO's rows once, whatever the sampler.
        data = Dataset.from_list(rows)
        in_order = list(data.shuffle(seed=42)) if method == "kto" else rows
        held_out = rows[:3]
        files = [
            *("--data", write_rows(tmp_path / "rows.jsonl", in_order)),
            *("--eval-data", write_rows(tmp_path / "held-out.jsonl", held_out)),
        ]
        words = ["--method", method, "--adapter", start, "-o", ours, "--no-shuffle", *files]
        kbit("train", llama, *words, *as_options(settings), *FORMATS["nf4"], *EXACT, *options)

        make_config, make_trainer = TRAINERS[method]
        trainer = make_trainer(
            model,
            args=make_config(
                tmp_path / "theirs", train_sampling_strategy="sequential", **QUIET | settings
            ),
            train_dataset=data,
            eval_dataset=Dataset.from_list(held_out),
            processing_class=PreTrainedTokenizerFast.from_pretrained(llama),
        )
        trainer.train()
        expected = [entry for entry in trainer.state.log_history if "loss" in entry]
        assert len(expected) == steps
        for actual, entry in zip(training_log(ours), expected, strict=True):
            assert actual == pytest.approx(entry, rel=1e-3, abs=1e-3)
        assert abs(expected[-1]["rewards/margins"]) > 0.05

        evaluation = read_json(ours / "trainer_state.json")["log_history"][-1]
        theirs = trainer.evaluate()
        assert len(evaluation) >= 10
        for name in evaluation.keys() - {"step", "epoch"}:
            assert evaluation[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-3), name

        model.save_pretrained(tmp_path / "theirs", selected_adapters=["default"])
        first, actual, wanted = (
            torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])
            for path in (start / ADAPTER, ours / ADAPTER, tmp_path / "theirs" / ADAPTER)
        )
        assert (actual - wanted).norm() <= 5e-3 * (wanted - first).norm()
        return ours, model

    return run


def test_dpo_follows_trl_and_peft_loads_the_result(follow, pairs, llama):
    ours, theirs = follow("dpo", pairs)
    loaded = PeftModel.from_pretrained(oracle.load(llama, "nf4"), ours)
    ids = [list(range(40, 60))]
    assert oracle.logits(loaded, ids) == pytest.approx(oracle.logits(theirs, ids), abs=5e-3)


def test_all_losses_of_dpo_added_up(follow, pairs):
    weights = [1.0, 0.7, 0.01, 0.4, 0.9, 1.3, 0.6, 0.5, 0.2]
    follow("dpo", pairs, steps=4, loss_type=DPO_LOSSES, loss_weights=weights, label_smoothing=0.2)


def test_kto_follows_trl(follow, labelled):
    ours, _ = follow("kto", labelled, desirable_weight=0.6, undesirable_weight=1.4)
    assert max(entry["kl"] for entry in training_log(ours)) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("loss", DPO_LOSSES[1:])
def test_each_loss_of_dpo(follow, pairs, loss):
    smoothing = 0.1 if loss == "robust" else 0.0
    follow("dpo", pairs, loss_type=[loss], beta=0.3, label_smoothing=smoothing)


@pytest.mark.slow
def test_kto_without_a_reference_point(follow, labelled):
    follow("kto", labelled, loss_type="apo_zero_unpaired")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["-tp 2", "-dp 2", "--device reference"])
@pytest.mark.parametrize("method", TRAINERS)
def test_other_paths(follow, pairs, labelled, method, how):
    follow(method, pairs if method == "dpo" else labelled, *how.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "lora", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=["dora", "head"]
)
def test_other_adapters(follow, pairs, lora):
    follow("dpo", pairs, lora=lora)


@pytest.mark.slow
def test_dpo_of_a_real_model_reaches_the_reward_accuracy_of_trl(kbit, smollm2, tmp_path, figure):
    """TRL gets the NF4 weights as float32, which is the same model and several times as fast."""
    file = SHARED_DATA / "sft/preference.json"
    if not file.exists():
        pytest.skip("the preference data is not present")
    rows = [
        {
            "prompt": [
                {"role": "user", "content": f"{row['instruction']}\n{row['input']}".strip()}
            ],
            "chosen": [{"role": "assistant", "content": row["chosen"]}],
            "rejected": [{"role": "assistant", "content": row["rejected"]}],
        }
        for row in json.loads(file.read_text())
        if row["chosen"] != row["rejected"]
    ]
    train, held_out = rows[:128], rows[-64:]
    settings = {"per_device_train_batch_size": 8, "num_train_epochs": 1, "learning_rate": 5e-4}
    files = [
        *("--data", write_rows(tmp_path / "rows.jsonl", train)),
        *("--eval-data", write_rows(tmp_path / "held-out.jsonl", held_out)),
    ]
    torch.manual_seed(0)
    model = get_peft_model(
        oracle.load_decoded(smollm2, "nested", torch.bfloat16),
        LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )
    model.save_pretrained(tmp_path / "start")
    words = ["--method", "dpo", "--adapter", tmp_path / "start", "-o", tmp_path / "ours"]
    words += ["--no-shuffle", *files]
    kbit("train", smollm2, *words, *as_options(settings), *FORMATS["nested"])
    ours = read_json(tmp_path / "ours/trainer_state.json")["log_history"][-1]

    trainer = DPOTrainer(
        model,
        args=DPOConfig(
            tmp_path / "theirs", train_sampling_strategy="sequential", **QUIET | settings
        ),
        train_dataset=Dataset.from_list(train),
        eval_dataset=Dataset.from_list(held_out),
        processing_class=PreTrainedTokenizerFast.from_pretrained(smollm2),
    )
    trainer.train()
    theirs = trainer.evaluate()
    accuracy = "eval_rewards/accuracies"
    figure(
        f"DPO's held-out reward accuracy and loss: {ours[accuracy]:.1%} and "
        f"{ours['eval_loss']:.4f}; TRL's: {theirs[accuracy]:.1%} and {theirs['eval_loss']:.4f}"
    )
    assert theirs[accuracy] > 0.6
    # The rounding of fast arithmetic may decide a close pair or two.
    assert ours[accuracy] >= theirs[accuracy] - 2 / len(held_out)
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], rel=0.1)
