"""`--draft-model` and `--speculative-config`."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import SMOLLM2, download, edit_json, read_json
from support.serving import write_adapter

SAMPLED = ["--temperature", 0.8, "--top-p", 0.9, "--repetition-penalty", 1.1, "--seed", 1]


@pytest.fixture
def run(kbit, deep):
    def run(*options, tokens=128):
        words = ["run", deep, "Hi", "--max-tokens", tokens, "--ignore-eos", "--threads", 1]
        return kbit.json(*words, *options)

    return run


@pytest.mark.parametrize("sampling", [[], SAMPLED], ids=["greedy", "sampled"])
def test_a_draft_model_changes_no_token(run, tiny, sampling):
    plain = run("--no-speculative", *sampling)
    assert (plain["draft_tokens"], plain["accepted_tokens"]) == (0, 0)
    # Whether drafts are tried depends on the clock, so a busy machine may need another run.
    for _ in range(5):
        drafted = run("--no-speculative", "--draft-model", tiny, *sampling)
        assert (drafted["ids"], drafted["text"]) == (plain["ids"], plain["text"])
        if drafted["accepted_tokens"] > 0:
            break
    assert drafted["draft_tokens"] >= drafted["accepted_tokens"] > 0


def test_a_draft_is_no_longer_than_asked(run, tiny):
    config = json.dumps({"model": str(tiny), "num_speculative_tokens": 1, "method": "draft_model"})
    result = run("--speculative-config", config)
    assert result["draft_tokens"] <= len(result["ids"]) - result["accepted_tokens"]


def test_a_draft_model_may_be_quantized_padded_short_or_an_adapter(run, tiny, quantize, tmp_path):
    padded = shutil.copytree(tiny, tmp_path / "padded")
    tensors = load_file(padded / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.pad(tensors[name], [(0, 62), (0, 0)])
    save_file(tensors, padded / "model.safetensors", {"format": "pt"})
    edit_json(padded / "config.json", vocab_size=len(tensors[name]), max_position_embeddings=40)
    expected = run(tokens=64)["ids"]
    for draft in (padded, quantize(tiny), write_adapter(tmp_path / "adapter", tiny, 2, 0)):
        assert run("--draft-model", draft, tokens=64)["ids"] == expected


def test_another_vocabulary_is_refused(kbit, deep, tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    tokenizer = read_json(other / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    for command in (["run", deep, "Hi"], ["serve", deep, "--port", 0], ["inspect", deep]):
        message = kbit.error(*command, "--draft-model", other)
        assert "another vocabulary" in message
        assert f"token {vocabulary['b']} is 'b', not 'a'" in message
    assert "--draft-model" in kbit.error("run", deep, "Hi", "--draft-model", tmp_path / "absent")


def test_the_memory_plan_counts_the_draft_model(kbit, deep, tiny):
    limits = ["--max-memory", "60MB", "--max-num-seqs", 1]
    alone, both = (
        kbit.json("run", deep, "Hi", "--max-tokens", 1, *limits, *more)["model"]["context"]
        for more in ([], ["--draft-model", tiny])
    )
    assert 0.5 * alone < both < 0.9 * alone
    message = kbit.error(
        "run", deep, "Hi", *limits, "--max-model-len", alone, "--draft-model", tiny
    )
    assert re.search(r"less [\d.]+ MB for the draft model", message)


@pytest.mark.parametrize(
    ("config", "more", "expected"),
    [
        ("[1]", [], "a JSON object"),
        ('{"num_speculative_tokens": 3}', [], "a JSON object"),
        ('{"method": "ngram", "model": "m"}', [], "a JSON object"),
        ('{"method": "eagle", "model": "m"}', [], "draft_model"),
        ('{"model": "m", "num_speculative_tokens": 0}', [], "from 1"),
        ('{"model": "m", "tree": 1}', [], "tree in --speculative-config is not supported"),
        ('{"model": "m"}', ["--draft-model", "n"], "contradicts"),
        ('{"method": "ngram"}', ["--no-speculative"], "contradicts"),
    ],
)
def test_a_bad_speculative_config_is_refused(kbit, tiny, config, more, expected):
    assert expected in kbit.usage_error("run", tiny, "Hi", "--speculative-config", config, *more)


def test_options_without_an_effect_get_a_note(kbit, tiny):
    config = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'
    log = kbit("run", tiny, "Hi", "--max-tokens", 1, "--speculative-config", config).stderr
    assert "prompt_lookup_max in --speculative-config has no effect" in log
    words = ["--prompt-tokens", 1, "--max-tokens", 0, "--repetitions", 1, "--draft-model", "absent"]
    assert "--draft-model has no effect" in kbit("bench", tiny, *words).stderr


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [[], SAMPLED], ids=["greedy", "sampled"])
def test_smollm2_drafts_for_its_larger_sibling(kbit, smollm2, figure, sampling):
    large = download(SMOLLM2.replace("135M", "1.7B"))
    words = ["run", large, "Compare TCP and UDP.", "--max-tokens", 128, *sampling]
    drafted = kbit.json(*words, "--draft-model", smollm2)
    assert drafted["ids"] == kbit.json(*words, "--no-speculative")["ids"]
    figure(f"accepted {drafted['accepted_tokens']} of {drafted['draft_tokens']} draft tokens")
    assert drafted["accepted_tokens"] > len(drafted["ids"]) / 3
