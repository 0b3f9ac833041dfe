"""`--method classify` and `--method reward`, against Trainer, RewardTrainer and PEFT."""

import itertools
import re

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification, PeftModel
from transformers import DataCollatorWithPadding, Trainer, TrainingArguments
from trl import RewardConfig, RewardTrainer

from support import families, oracle
from support.checkpoints import END, START, read_json, write_rows
from support.classifiers import (
    CHAT_PAIRS,
    EXACT,
    LABELS,
    PAIRS,
    REVIEWS,
    assert_close,
    load_classifier,
    logits_of,
    save_classifier,
    save_peft_classifier,
    tokenizer_of,
)
from support.program import ROOT
from support.training import assert_same_run

STEPS = 6
TRAINER = {
    "learning_rate": 2e-3,
    "max_steps": STEPS,
    "per_device_train_batch_size": 2,
    "logging_steps": 1,
}
ON_CPU = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "gradient_checkpointing": False,
    "train_sampling_strategy": "sequential",
    "disable_tqdm": True,
}
CHATS = [
    {"messages": [{"role": "user", "content": r["text"]}], "label": r["label"]} for r in REVIEWS
]


@pytest.fixture
def fit(kbit, tmp_path):
    """Trains on `rows` with the settings of TRAINER, and gives the adapter's folder."""
    numbers = itertools.count()

    def run(model, method, rows, *options, status=0, **changes):
        data = write_rows(tmp_path / "fitted.jsonl", rows)
        folder = tmp_path / f"run-{next(numbers)}"
        settings = TRAINER | changes
        words = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        arguments = ["train", model, "--method", method, "--data", data, "-o", folder, *words]
        if status:
            return kbit.error(*arguments, *options, status=status)
        kbit(*arguments, "--no-shuffle", *EXACT, *options)
        return folder

    return run


def history_of(folder, key="loss"):
    return [
        entry for entry in read_json(folder / "trainer_state.json")["log_history"] if key in entry
    ]


def assert_same_history(folder, trainer, names):
    theirs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(theirs) == STEPS
    for ours, expected in zip(history_of(folder), theirs, strict=True):
        for name in names:
            assert ours[name] == pytest.approx(expected[name], abs=1e-3, rel=1e-3), name


def test_classification_follows_trainer(fit, llama, tmp_path):
    start = tmp_path / "start"
    save_peft_classifier(load_classifier(llama, num_labels=3), start)
    rows = [row | {"label": list(LABELS.values()).index(row["label"])} for row in REVIEWS]
    folder = fit(start, "classify", rows)

    tokenizer = tokenizer_of(llama)
    tokenizer.pad_token = tokenizer.eos_token
    base = load_classifier(llama, num_labels=3, pad_token_id=END)
    trainer = Trainer(
        PeftModel.from_pretrained(base, start, is_trainable=True),
        TrainingArguments(tmp_path / "trainer", **TRAINER, **ON_CPU),
        DataCollatorWithPadding(tokenizer),
        [{"input_ids": tokenizer(row["text"])["input_ids"], "label": row["label"]} for row in rows],
    )
    trainer.train()
    assert_same_history(folder, trainer, ["loss", "grad_norm"])


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (PAIRS, {}),
        (
            [row | {"margin": 0.3 * i} for i, row in enumerate(CHAT_PAIRS)],
            {"center_rewards_coefficient": 0.1, "gradient_accumulation_steps": 2},
        ),
    ],
    ids=["plain", "chats-with-margins"],
)
def test_reward_modeling_follows_reward_trainer(fit, llama, tmp_path, rows, settings):
    start = tmp_path / "start"
    save_peft_classifier(load_classifier(llama, num_labels=1), start)
    folder = fit(start, "reward", rows, **settings)

    trainer = RewardTrainer(
        PeftModel.from_pretrained(load_classifier(llama, num_labels=1), start, is_trainable=True),
        RewardConfig(tmp_path / "trl", **TRAINER, **ON_CPU, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer_of(llama),
    )
    trainer.train()
    metrics = ["accuracy", "margin", "min_reward", "mean_reward", "max_reward", "num_tokens"]
    assert_same_history(folder, trainer, ["loss", "grad_norm", *metrics])


@pytest.mark.parametrize("pad", [None, START], ids=["no-pad-token", "pad-token-in-config"])
@pytest.mark.parametrize("rows", [REVIEWS, CHATS], ids=["texts", "chats"])
def test_peft_gives_the_same_probabilities(kbit, fit, llama, tmp_path, rows, pad):
    base = families.copy_with(llama, tmp_path / "base", pad_token_id=pad) if pad else llama
    folder = fit(base, "classify", rows)
    assert read_json(folder / "adapter_config.json")["task_type"] == "SEQ_CLS"
    texts = [row["text"] for row in REVIEWS[:3]]
    results = [kbit.json("run", folder, text, *EXACT) for text in texts]
    assert list(results[0]["probabilities"]) == list(LABELS.values())
    ours = [list(result["probabilities"].values()) for result in results]

    tokenizer = tokenizer_of(folder)
    if rows is CHATS:
        texts = [tokenizer.apply_chat_template(r["messages"], tokenize=False) for r in rows[:3]]
    model = AutoPeftModelForSequenceClassification.from_pretrained(
        folder, num_labels=3, dtype=torch.float32
    )

    def theirs(batch):
        logits = logits_of(model, tokenizer, batch, add_special_tokens=rows is REVIEWS)
        return torch.tensor(logits).softmax(-1).numpy()

    assert_close(ours, np.concatenate([theirs([text]) for text in texts]))
    if not pad:
        model.config.pad_token_id = tokenizer.pad_token_id
    assert_close(ours, theirs(texts))


@pytest.mark.parametrize(("method", "rows"), [("classify", REVIEWS), ("reward", PAIRS)])
def test_the_code_in_the_card_gives_the_same_logits(kbit, fit, llama, method, rows):
    folder = fit(llama, method, rows)
    code = re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    names = {}
    exec(code.replace('"ADAPTER"', repr(str(folder))), names)
    text = "A fine film." + ("</s>" if method == "reward" else "")
    theirs = logits_of(names["model"].float(), names["tokenizer"], [text, "Dull."])[0]
    assert_close(kbit.json("run", folder, "A fine film.", *EXACT)["logits"], theirs, 2e-2)


def test_a_merged_classifier_keeps_its_labels_and_its_template(kbit, fit, llama, tmp_path):
    folder = fit(llama, "classify", CHATS)
    kbit("merge", folder, "-o", tmp_path / "merged", "--output-dtype", "float32")
    before, after = (kbit.json("run", m, "Dull.", *EXACT) for m in (folder, tmp_path / "merged"))
    assert after["probabilities"] == pytest.approx(before["probabilities"], abs=1e-4)
    assert load_classifier(tmp_path / "merged").config.id2label == LABELS


@pytest.mark.parametrize(("method", "rows"), [("classify", REVIEWS), ("reward", CHAT_PAIRS)])
def test_a_resumed_run_gives_the_same_bytes(fit, llama, method, rows):
    options = ["--save-steps", 2, "--lora-dropout", 0.1, "--eval-fraction", 0.3]
    whole = fit(llama, method, rows, *options)
    resumed = fit(llama, method, rows, *options, "--resume-from-checkpoint", whole / "checkpoint-2")
    assert_same_run(whole, resumed)


@pytest.mark.parametrize("ranks", ["-dp", "-tp"])
def test_ranks_train_as_one_does(fit, llama, ranks):
    alone, together = (history_of(fit(llama, "reward", PAIRS, ranks, n)) for n in (1, 2))
    for name in ("loss", "grad_norm"):
        assert_close([e[name] for e in together], [e[name] for e in alone], 1e-3)


def test_training_starts_from_a_classifier_or_from_an_sft_adapter(
    kbit, fit, train, llama, tmp_path
):
    names = {0: "good", 1: "bad", 2: "fair", 3: "unused"}
    checkpoint = save_classifier(llama, tmp_path / "classifier", id2label=names)
    kept = fit(checkpoint, "classify", REVIEWS, learning_rate=0)
    before, after = (kbit.json("run", model, "Dull.", *EXACT) for model in (checkpoint, kept))
    assert after["probabilities"] == pytest.approx(before["probabilities"], abs=1e-5)
    assert "score" in kbit.json("run", fit(checkpoint, "reward", PAIRS), "Dull.")

    reward = fit(train(llama, *EXACT, "--lora-modules-to-save", "lm_head"), "reward", PAIRS)
    theirs = logits_of(load_classifier(llama, reward, num_labels=1), tokenizer_of(llama), ["Dull."])
    assert_close(kbit.json("run", reward, "Dull.", *EXACT)["logits"], theirs[0])


def test_a_head_that_does_not_suit_the_method_is_refused(fit, llama):
    classifier = fit(llama, "classify", REVIEWS)
    assert "3 outputs" in fit(classifier, "reward", PAIRS, status=1)
    assert "classifier" in fit(classifier, "sft", [{"text": "Hello"}], status=1)
    assert "'awful'" in fit(classifier, "classify", [{"text": "a", "label": "awful"}], status=1)


def test_a_dry_run_marks_the_pooled_token(kbit, llama, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", PAIRS)
    preview = kbit.json("train", llama, "--method", "reward", "--data", data, "--dry-run")
    assert preview["examples"][0]["text"].endswith("⟦.⟧</s>")
    assert preview["memory"]["fits"]
    assert preview["estimated_seconds"] > 0


@pytest.mark.slow
def test_smollm2_learns_to_classify_and_peft_agrees(kbit, smollm2, tmp_path, figure):
    data, folder = ROOT / "examples/tickets.jsonl", tmp_path / "triage"
    options = ["--data", data, "--eval-fraction", 0.25, "--num-train-epochs", 3, "-o", folder]
    kbit("train", smollm2, "--method", "classify", "--no-double-quant", *options)
    accuracy = history_of(folder, "eval_loss")[-1]["eval_accuracy"]

    texts = ["The kettle came without its lid.", "Where is my parcel?", "You billed me twice."]
    ours = [kbit.json("run", folder, text, *oracle.EXACT)["probabilities"] for text in texts]
    quantized = oracle.quantization_config("nf4")
    model = load_classifier(smollm2, folder, num_labels=3, quantization_config=quantized)
    theirs = torch.tensor(logits_of(model, tokenizer_of(folder), texts)).softmax(-1).numpy()
    difference = np.abs([list(row.values()) for row in ours] - theirs).max()
    figure(
        f"classifier: held-out accuracy {accuracy:.0%}, {difference:.1e} from PEFT's probabilities"
    )
    assert accuracy >= 0.8
    assert difference < 1e-3


@pytest.mark.parametrize(
    ("method", "rows", "other"), [("classify", REVIEWS, "f1"), ("reward", CHAT_PAIRS, "margin")]
)
def test_eval_repeats_the_held_out_metrics(kbit, fit, llama, tmp_path, method, rows, other):
    folder = fit(llama, method, rows, "--eval-fraction", 0.4)
    last = history_of(folder, "eval_loss")[-1]
    result = kbit.json("eval", folder, "--data", tmp_path / "fitted.jsonl", "--held-out", *EXACT)
    for name in ("loss", "accuracy", other):
        assert result[name] == pytest.approx(last[f"eval_{name}"], abs=1e-5)
