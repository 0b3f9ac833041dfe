"""The rows of preference methods, against those that TRL's own trainers prepare."""

import json

import pytest
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer

from support import oracle
from support.checkpoints import read_json
from support.program import SHARED_DATA

MAX_LENGTH = 72
LONG = "word " * 80


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def chat_pair(prompt, chosen, rejected):
    return {
        "prompt": [user(prompt)],
        "chosen": [assistant(chosen)],
        "rejected": [assistant(rejected)],
    }


def implicit(row):
    return {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}


TEXTS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
    # Tokens merge across the boundary, on one side or on both.
    {"prompt": "The sky is ", "chosen": "blue.", "rejected": "1"},
    {"prompt": "The sk", "chosen": "y<|im_end|>", "rejected": "ies"},
    {"prompt": "Un caf", "chosen": "é noir", "rejected": "è nero"},
    {"prompt": "Say more:", "chosen": " No", "rejected": " No, thanks"},
    {"prompt": "Go on:", "chosen": LONG, "rejected": " no"},
    {"prompt": LONG, "chosen": "yes", "rejected": "no"},
]
CHATS = [
    chat_pair("Colour?", "Blue.", "Green."),
    chat_pair("Colour?", "\nBlue.", "Blue, I think."),
    chat_pair("Go on.", LONG, "No."),
    chat_pair(LONG, "Yes.", "No."),
    chat_pair("And?", "A", "B") | {"prompt": [user("Hi"), assistant("Hello"), user("And?")]},
]
PAIRS = {
    "texts": TEXTS,
    "implicit texts": [implicit(row) for row in TEXTS],
    "chats": CHATS,
    "implicit chats": [implicit(row) for row in CHATS],
}


@pytest.fixture(scope="module")
def rows_of_trl(smollm2, llama, tmp_path_factory):
    """TRL needs a model to prepare rows, but not the tokenizer's own."""

    def run(method, rows, template=None, max_length=MAX_LENGTH):
        # The class that the model names would drop the file's rule for digits.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(smollm2)
        tokenizer.chat_template = template or tokenizer.chat_template
        settings = {"use_cpu": True, "bf16": False, "max_length": max_length}
        settings["output_dir"] = tmp_path_factory.mktemp("trl")
        given = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
        if method == "reward":
            model = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
            return RewardTrainer(model, args=RewardConfig(**settings), **given).train_dataset
        trainer, config = {"dpo": (DPOTrainer, DPOConfig), "kto": (KTOTrainer, KTOConfig)}[method]
        models = oracle.load(llama), oracle.load(llama)
        return trainer(*models, args=config(**settings), **given).train_dataset

    return run


@pytest.fixture
def examples_of_kbit(kbit, smollm2):
    def run(method, rows, *options, max_length=MAX_LENGTH):
        words = ["train", smollm2, "--method", method, "--max-length", max_length, "--dry-run"]
        words += ["--preview", 2 * len(rows), "--data", "-", *options]
        return kbit.json(*words, piped=json.dumps(rows))["examples"]

    return run


def labelled(prompt, completion, max_length=MAX_LENGTH):
    # No position predicts the first token.
    labels = [-100, *([-100] * len(prompt) + completion)[1:]]
    return (prompt + completion)[:max_length], labels[:max_length]


def sides(rows, max_length=MAX_LENGTH):
    return [
        labelled(row["prompt_ids"], row[side], max_length)
        for row in rows
        for side in ("chosen_ids", "rejected_ids")
    ]


@pytest.mark.parametrize("name", PAIRS)
def test_pairs_are_tokenized_as_in_trl(rows_of_trl, examples_of_kbit, name):
    ours = examples_of_kbit("dpo", PAIRS[name])
    assert [(e["ids"], e["labels"]) for e in ours] == sides(rows_of_trl("dpo", PAIRS[name]))
    assert [e["label"] for e in ours[:2]] == ["chosen", "rejected"]


@pytest.mark.parametrize("name", ["implicit texts", "chats"])
def test_pairs_are_unpaired_as_in_trl(rows_of_trl, examples_of_kbit, name):
    ours = examples_of_kbit("kto", PAIRS[name])
    assert sorted((e["ids"], e["labels"], e["label"] == "desirable") for e in ours) == sorted(
        (*labelled(row["prompt_ids"], row["completion_ids"]), row["label"])
        for row in rows_of_trl("kto", PAIRS[name])
    )


@pytest.mark.parametrize("name", ["texts", "implicit chats"])
def test_pairs_for_a_reward_model_are_tokenized_as_in_trl(rows_of_trl, examples_of_kbit, name):
    theirs = rows_of_trl("reward", PAIRS[name])
    assert [e["ids"] for e in examples_of_kbit("reward", PAIRS[name])] == [
        row[side] for row in theirs for side in ("chosen_ids", "rejected_ids")
    ]


def test_tools_and_template_arguments_reach_a_pair(rows_of_trl, examples_of_kbit, tmp_path):
    template = (
        "{{ greeting }}{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    (tmp_path / "template.jinja").write_text(template)
    tools = [{"type": "function", "function": {"name": "look", "description": "Looks."}}]
    rows = [CHATS[0] | {"tools": json.dumps(tools), "chat_template_kwargs": {"greeting": "Hi"}}]
    ours = examples_of_kbit("dpo", rows, "--chat-template", tmp_path / "template.jinja")
    assert "Looks." in ours[0]["text"]
    assert [(e["ids"], e["labels"]) for e in ours] == sides(rows_of_trl("dpo", rows, template))


@pytest.mark.slow
def test_a_real_file_of_alpaca_pairs_is_read_as_it_is(rows_of_trl, examples_of_kbit):
    file = SHARED_DATA / "sft/preference.json"
    if not file.exists():
        pytest.skip(f"{file} is missing")
    rows = read_json(file)
    chats = [
        chat_pair(
            "\n\n".join(filter(str.strip, [row["instruction"], row["input"]])),
            row["chosen"],
            row["rejected"],
        )
        for row in rows
    ]
    ours = examples_of_kbit("dpo", rows, max_length=1024)
    theirs = rows_of_trl("dpo", chats, max_length=1024)
    assert [(e["ids"], e["labels"]) for e in ours] == sides(theirs, 1024)
