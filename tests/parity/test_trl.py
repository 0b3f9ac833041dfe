"""Labels, steps and rates against TRL's, and the real files of other people."""

import json
import runpy
import shlex
import sys

import pytest
from datasets import Dataset
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from support import oracle
from support.checkpoints import read_json
from support.program import SHARED_DATA

REAL_FILES = sorted((SHARED_DATA / "sft").glob("*"))


def as_chat(row):
    return {
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }


@pytest.fixture
def labels_of_trl(smollm2, llama, tmp_path):
    """TRL needs a model to prepare rows, but not the tokenizer's own."""

    def run(rows, template=None, **settings):
        # The class that the model names would drop the file's rule for digits.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(smollm2)
        tokenizer.chat_template = template or tokenizer.chat_template
        config = SFTConfig(tmp_path / "trl", use_cpu=True, bf16=False, max_length=2048, **settings)
        trainer = SFTTrainer(
            oracle.load(llama), config, None, Dataset.from_list(rows), processing_class=tokenizer
        )
        batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
        # No position predicts the first token.
        return [(b["input_ids"][0].tolist(), [-100, *b["labels"][0, 1:].tolist()]) for b in batches]

    return run


@pytest.fixture
def labels_of_kbit(kbit, smollm2):
    def run(rows, *options):
        words = ["train", smollm2, "--dry-run", "--preview", len(rows), "--data", "-", *options]
        examples = kbit.json(*words, piped=json.dumps(rows))["examples"]
        return [(example["ids"], example["labels"]) for example in examples]

    return run


@pytest.fixture
def rows_of():
    """All rows of a real file, or one of our own without it."""
    exchange = {"question": "What is 6 times 7?", "answer": "It is 42."}
    own = {
        "wikisql-test": {"text": "Q: 6 times 7?\nA: 42"},
        "prompt-completion": {"prompt": "6 times 7?", "completion": " 42"},
        "gsm8k-test": exchange,
        "messages": {"messages": [turn for side in as_chat(exchange).values() for turn in side]},
    }

    def read(name):
        file = SHARED_DATA / f"sft/{name}.jsonl"
        lines = file.read_text().splitlines() if file.exists() else []
        return [own[name], *map(json.loads, lines)]

    return read


@pytest.mark.parametrize("name", ["wikisql-test", "prompt-completion"])
def test_labels_of_plain_text(rows_of, labels_of_trl, labels_of_kbit, name):
    assert labels_of_kbit(rows_of(name)) == labels_of_trl(rows_of(name))


def test_labels_of_whole_chats(rows_of, labels_of_trl, labels_of_kbit):
    rows = rows_of("messages")
    assert labels_of_kbit(rows, "--no-assistant-only-loss") == labels_of_trl(rows)


def test_labels_of_answers_equal_those_that_generation_tags_give(
    rows_of, labels_of_trl, labels_of_kbit, smollm2
):
    own = PreTrainedTokenizerFast.from_pretrained(smollm2).chat_template
    opening = own[: own.index("{% endif %}") + len("{% endif %}")]
    tagged = opening + (
        "{{ '<|im_start|>' + message.role + '\\n' }}{% if message.role == 'assistant' %}"
        "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    )
    rows = rows_of("messages")
    rows.append({"messages": rows[0]["messages"] * 2})
    assert labels_of_kbit(rows) == labels_of_trl(rows, tagged, assistant_only_loss=True)


def test_labels_of_exchanges_stop_at_the_end_token(rows_of, labels_of_trl, labels_of_kbit):
    """TRL also trains the line break after it, which no model is ever asked to write."""
    rows = rows_of("gsm8k-test")
    theirs = labels_of_trl([as_chat(row) for row in rows])
    assert labels_of_kbit(rows) == [(ids, [*labels[:-1], -100]) for ids, labels in theirs]


def test_one_yaml_file_gives_the_same_steps_and_rates(kbit, tiny, tmp_path, monkeypatch):
    (tmp_path / "set").mkdir()
    rows = [as_chat({"question": f"{i}?", "answer": "x" * i}) for i in range(1, 12)]
    for split, part in [("train", rows), ("test", rows[:2])]:
        (tmp_path / f"set/{split}.jsonl").write_text("\n".join(map(json.dumps, part)))
    config = tmp_path / "qlora.yaml"
    config.write_text(f"""
model_name_or_path: {tiny}
dataset_name: {tmp_path / "set"}
load_in_4bit: true
bnb_4bit_quant_type: nf4
use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_modules: all-linear
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
num_train_epochs: 3
learning_rate: 2.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.2
max_length: 128
logging_steps: 1
eval_strategy: epoch
save_strategy: epoch
use_cpu: true
bf16: false
report_to: none
""")
    kbit("train", "--config", config, "-o", tmp_path / "ours")
    words = ["--config", str(config), "--output_dir", str(tmp_path / "theirs")]
    monkeypatch.setattr(sys, "argv", ["sft", *words])
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    # This is what `trl sft` launches.
    runpy.run_module("trl.scripts.sft", run_name="__main__")

    def log(name, key):
        entries = read_json(tmp_path / name / "checkpoint-9/trainer_state.json")["log_history"]
        return {entry["step"]: entry[key] for entry in entries if key in entry}

    assert log("ours", "learning_rate") == pytest.approx(log("theirs", "learning_rate"))
    assert log("ours", "epoch") == pytest.approx({0: 0} | log("theirs", "epoch"))
    assert list(log("ours", "eval_loss")) == [0, *log("theirs", "eval_loss")]


@pytest.mark.parametrize("file", REAL_FILES, ids=lambda file: file.name)
def test_real_files_lose_no_row(kbit, smollm2, file):
    words = ["train", smollm2, "--dry-run", "--data", file]
    if file.stem == "preference":
        words += ["--method", "sft"]
    if file.suffix == ".csv":
        words += shlex.split(kbit.error(*words).partition("as in ")[2])
    report = kbit.json(*words)
    text = file.read_text()
    rows = len(json.loads(text)) if file.suffix == ".json" else len(text.splitlines())
    assert (report["rows"], report["dropped"]) == (rows - (file.suffix == ".csv"), [])
