"""Reward models as the rewards of GRPO, against the scores that TRL takes from them."""

import json
import sys

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from support import oracle
from support.checkpoints import TEMPLATE, edit_json, read_json, write_rows
from support.classifiers import EXACT, LABELS, PAIRS, save_classifier, tokenizer_of
from support.training import assert_same_run

PROMPTS = {"plain": "Count:", "chat": [{"role": "user", "content": "Count."}]}


@pytest.fixture
def judge(llama, tmp_path):
    """A reward model with a chat template of its own."""
    folder = save_classifier(llama, tmp_path / "judge", num_labels=1)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE.replace(":", " says "))
    return folder


@pytest.fixture
def grpo(tiny, tmp_path):
    """Gives the arguments of a short run on one prompt."""

    def words(prompt, *rewards):
        data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt}] * 2)
        sizes = ["--max-completion-length", 6, "--max-steps", 2, "--logging-steps", 1]
        options = ["--data", data, *sizes, *EXACT, "--reward-funcs", *rewards]
        return ["train", tiny, "--method", "grpo", *options]

    return words


@pytest.mark.parametrize("kind", PROMPTS)
def test_the_rewards_are_those_of_trl(kbit, grpo, judge, llama, tmp_path, kind):
    recorder, seen = tmp_path / "recorder.py", tmp_path / "seen.jsonl"
    recorder.write_text(
        "import sys\n"
        "for line in sys.stdin:\n"
        f"    with open({str(seen)!r}, 'a') as file: file.write(line)\n"
        "    print(0, flush=True)\n"
    )
    prompt = PROMPTS[kind]
    kbit(*grpo(prompt, judge, f"exec:{sys.executable} {recorder}"), "-o", tmp_path / "out")
    first = read_json(tmp_path / "out/trainer_state.json")["log_history"][0]

    texts = [json.loads(line)["completion"] for line in seen.read_text().splitlines()[:8]]
    rows = [{"prompt": prompt}] * 8
    trainer = GRPOTrainer(
        oracle.load(llama),
        str(judge),
        GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none"),
        Dataset.from_list(rows),
        processing_class=tokenizer_of(llama),
        reward_processing_classes=tokenizer_of(judge),
    )
    trainer.reward_funcs[0].float()
    completions = (
        texts if kind == "plain" else [[{"role": "assistant", "content": t}] for t in texts]
    )
    theirs = trainer._calculate_rewards(rows, [prompt] * 8, completions, [[]] * 8)
    assert first["rewards/judge/mean"] == pytest.approx(theirs.mean().item(), abs=1e-3)
    assert first["rewards/judge/std"] == pytest.approx(theirs.std().item(), abs=1e-3)


def test_an_adapter_is_a_reward_model_and_a_resumed_run_needs_the_same(kbit, grpo, llama, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    train_judge = ["train", llama, "--method", "reward", "--data", pairs, "-o", tmp_path / "judge"]
    kbit(*train_judge)
    words = [*grpo("Count:", tmp_path / "judge"), "--save-steps", 1]
    kbit(*words, "-o", tmp_path / "whole")
    resume = [*words, "--resume-from-checkpoint", tmp_path / "whole/checkpoint-1"]
    kbit(*resume, "-o", tmp_path / "resumed")
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    for file in (tmp_path / "whole").rglob("*.*"):
        assert str(tmp_path).encode() not in file.read_bytes(), file
    assert "an input" in kbit.error(*words, "-o", tmp_path / "judge", "--overwrite")
    kbit(*train_judge, "--seed", 1, "--overwrite")
    assert "reward_models" in kbit.error(*resume, "-o", tmp_path / "other")


def test_the_memory_plan_counts_it(kbit, grpo, judge):
    without, with_model = (
        kbit.json(*grpo("Count:", reward), "--dry-run")["memory"]
        for reward in ("think_format", judge)
    )
    size = (judge / "model.safetensors").stat().st_size
    assert with_model["weights"] > without["weights"] + size
    assert with_model["total"] > without["total"] + size


def test_a_model_that_gives_no_single_score_is_refused(kbit, grpo, judge, llama, tmp_path):
    def refusal(model):
        return kbit.error(*grpo(PROMPTS["chat"], model), "--dry-run")

    assert "no score head" in refusal(llama)
    assert "3 labels" in refusal(save_classifier(llama, tmp_path / "three", id2label=LABELS))
    edit_json(judge / "tokenizer_config.json", chat_template=None)
    assert "no chat template" in refusal(judge)
