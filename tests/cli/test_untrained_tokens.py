"""A fine-tune learns the tokens that its base never did, and so can stop."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import END, START, edit_json, read_json
from support.training import ADAPTER, assert_same_run

CHATS = [{"question": f"Berth {i}?", "answer": "Yes"} for i in range(8)]
TABLES = ["model.embed_tokens.weight", "lm_head.weight"]


@pytest.fixture
def base(tiny, tmp_path):
    """The tiny model with distinct rows, but for what `change` does to each table."""

    def make(change=lambda table: None, is_tied=False):
        folder = shutil.copytree(tiny, tmp_path / "base", dirs_exist_ok=True)
        tensors = load_file(folder / "model.safetensors")
        for seed, name in enumerate(TABLES):
            table = np.random.default_rng(seed).normal(0, 0.09, tensors[name].shape)
            tensors[name] = table.astype(np.float32)
            change(tensors[name])
        if is_tied:
            del tensors["lm_head.weight"]
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        edit_json(folder / "config.json", tie_word_embeddings=is_tied)
        return folder

    return make


def zero(table):
    table[END] = 0


def equal(table):
    table[200:210] = table[END]


def nearly_equal(table):
    table[200:210] = table[END] * np.random.default_rng(2).normal(1, 0.002, (10, 128))


def trained_tokens(folder):
    return read_json(folder / "adapter_config.json").get("trainable_token_indices")


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("change", [zero, equal, nearly_equal])
def test_it_learns_to_stop(kbit, base, train, tmp_path, change, is_tied):
    options = ["--max-steps", 60, "--learning-rate", 0.01, "--lora-r", 4]
    tuned = train("out", *options, model=base(change, is_tied), rows=CHATS)
    assert trained_tokens(tuned) == {"embed_tokens": [END]} | (
        {} if is_tied else {"lm_head": [END]}
    )
    kbit("merge", tuned, "-o", tmp_path / "merged", "--requantize")
    assert read_json(tmp_path / "merged/config.json")["tie_word_embeddings"] == is_tied
    for model in (tuned, tmp_path / "merged"):
        answer = kbit.json("run", model, "Berth 3?", "--max-tokens", 9)
        assert (answer["text"], answer["finish_reason"]) == ("Yes", "stop")


def test_only_rows_that_need_it_are_trained(base, train):
    assert trained_tokens(train("sound", model=base(), rows=CHATS)) is None

    def unused(table):
        table[200:210] = 0

    assert trained_tokens(train("unused", model=base(unused), rows=CHATS)) is None

    def read_and_written(table):
        table[[START, ord("Y") - 33]] = 0

    assert trained_tokens(train("both", model=base(read_and_written), rows=CHATS)) == {
        "embed_tokens": [ord("Y") - 33, START],
        "lm_head": [ord("Y") - 33],
    }
    saved = train("saved", "--lora-modules-to-save", "lm_head", model=base(zero), rows=CHATS)
    assert trained_tokens(saved) == {"embed_tokens": [END]}


def test_a_run_resumes_with_the_parameters_that_it_began_with(base, train):
    sources = {"model": base(zero), "rows": CHATS}
    for name, switch in (("on", []), ("off", ["--no-train-untrained-tokens"])):
        options = ["--max-steps", 4, "--save-steps", 2]
        whole = train(name, *options, *switch, **sources)
        options += ["--resume-from-checkpoint", whole / "checkpoint-2"]
        assert_same_run(train(f"{name}-resumed", *options, **sources), whole)
        assert (trained_tokens(whole) is None) == bool(switch)


def test_an_adapter_that_is_trained_further_gains_rows(base, train):
    def two(table):
        table[[END, ord("N") - 33]] = 0

    first = train("first", "--learning-rate", 0.01, model=base(two), rows=CHATS)
    rows = [{"question": "Berth 9?", "answer": "No"}]
    # With warm-up, the first step has a learning rate of 0.
    second = train("second", "--warmup-steps", 1, model=first, rows=rows)
    assert trained_tokens(second)["lm_head"] == [END, ord("N") - 33]
    name = "base_model.model.lm_head.token_adapter.trainable_tokens_delta"
    (learned,) = load_file(first / ADAPTER)[name]
    assert learned.any()
    assert np.array_equal(load_file(second / ADAPTER)[name], [learned, 0 * learned])
