"""GRPO and RLOO from the command line: sampling, resuming, limits and failures."""

import re

import pytest

from support.checkpoints import edit_json, write_rows
from support.rollouts import PROMPTS, history, reward, sampled, small_steps, with_many_stop_tokens
from support.training import ADAPTER, assert_same_run, checkpoint_names


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return with_many_stop_tokens(tiny, tmp_path_factory.mktemp("stops"))


@pytest.fixture
def grpo(command, model):
    """The words that train with GRPO into the folder of this name."""

    def words(name, *options, rewards=(), rows=PROMPTS, method="grpo", base=model):
        chosen = ["--reward-funcs", *(rewards or [reward("checksum")])]
        return command(
            name, "--method", method, *chosen, *small_steps(*options), model=base, rows=rows
        )

    return words


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("grpo", ["--lora-dropout", 0.1]),
        ("grpo", ["--num-iterations", 3, "--beta", 0.1]),
        ("rloo", ["--steps-per-generation", 3, "--gradient-accumulation-steps", 2]),
    ],
)
def test_a_resumed_run_changes_no_bit(kbit, grpo, tmp_path, method, options):
    options = [*options, "--max-steps", 5, "--save-steps", 1, "--eval-fraction", 0.2]
    kbit(*grpo("whole", *options, method=method))
    for step in (1, 3, 4):
        checkpoint = tmp_path / f"whole/checkpoint-{step}"
        kbit(*grpo(f"from-{step}", *options, "--resume-from-checkpoint", checkpoint, method=method))
        assert_same_run(tmp_path / "whole", tmp_path / f"from-{step}")


def test_a_failing_reward_leaves_a_checkpoint_within_a_generation_batch(kbit, grpo, tmp_path):
    """Step 2 ends the first generation batch, and samples the second, whose reward fails."""
    options = ["--steps-per-generation", 3, "--gradient-accumulation-steps", 2, "--max-steps", 3]
    kbit(*grpo("whole", *options))
    log = tmp_path / "log.jsonl"
    failing = [reward("checksum", log, 24)]
    assert "reward_child.py" in kbit.error(*grpo("broken", *options, rewards=failing))
    assert checkpoint_names(tmp_path / "broken") == ["checkpoint-1"]

    # A failure while that batch is sampled again must not save the older policy.
    saved = (tmp_path / "broken/checkpoint-1" / ADAPTER).read_bytes()
    again = [*options, "--resume-from-checkpoint"]
    kbit.error(*grpo("broken", *again, rewards=failing))
    assert (tmp_path / "broken/checkpoint-1" / ADAPTER).read_bytes() == saved
    assert sampled(log)[24:] == sampled(log)[:24]


def test_a_resumed_run_keeps_its_stop_token(kbit, grpo):
    kbit(*grpo("run", "--max-steps", 1, "--save-steps", 1, "--lr-scheduler-type", "constant"))
    longer = ["--max-steps", 2, "--lr-scheduler-type", "constant", "--resume-from-checkpoint"]
    assert "eos_token was unset" in kbit.error(*grpo("run", "--eos-token", "<s>", *longer))


def test_the_best_metric_may_be_named_as_in_trl(kbit, grpo):
    named = ["--metric-for-best-model", "eval_reward", "--greater-is-better"]
    assert "highest held-out reward" not in kbit(*grpo("run", *named, "--dry-run")).stderr
    other = kbit(*grpo("run", "--metric-for-best-model", "eval_loss", "--dry-run"))
    assert "highest held-out reward" in other.stderr


def test_completions_differ_by_step_prompt_and_place(kbit, grpo, tmp_path):
    log = tmp_path / "log.jsonl"
    rows = [{"prompt": "Same"}] * 2
    options = ["--max-steps", 2, "--learning-rate", 0]
    kbit(*grpo("run", *options, rewards=[reward("checksum", log)], rows=rows))
    completions = [tuple(line["completion_ids"]) for line in sampled(log)]
    assert len(completions) == len(set(completions)) == 16
    for ids in completions:
        stops = [i for i, token in enumerate(ids) if token % 8 == 0 or token == 257]
        assert stops == [len(ids) - 1] or (len(ids) == 10 and not stops)


def test_a_chat_ends_at_the_templates_end_of_turn(kbit, grpo, tiny, tmp_path):
    """This template ends a turn with <s>, which no config names as a stop token."""
    base = with_many_stop_tokens(tiny, tmp_path / "base")
    (base / "generation_config.json").unlink()
    template = "{% for m in messages %}{{ m.content }}<s>\n{% endfor %}"
    edit_json(base / "tokenizer_config.json", chat_template=template)
    log = tmp_path / "log.jsonl"
    rows = [{"prompt": [{"role": "user", "content": "Hi"}]}]
    options = ["--max-steps", 1, "--max-completion-length", 200]
    kbit(*grpo("run", *options, rewards=[reward("checksum", log)], rows=rows, base=base))
    completions = [line["completion_ids"] for line in sampled(log)]
    assert any(ids[-1] == 256 for ids in completions)
    assert not any(256 in ids[:-1] for ids in completions)


def test_the_reward_leads_and_only_the_terminal_shows_completions(kbit, grpo, tmp_path):
    rows = [{"prompt": f"secret {i}", "answer": "7"} for i in range(12)]
    rewards = ["last_number", "max_length:5"]
    options = ["--max-steps", 2, "--eval-fraction", 0.3, "--num-iterations", 3]
    log = kbit(*grpo("run", *options, "--report-to", "tensorboard", rewards=rewards, rows=rows))
    assert re.search(r"step 1/2 +reward ", log.stderr)
    assert "secret" in log.stderr
    for file in (tmp_path / "run").rglob("*"):
        assert file.is_dir() or b"secret" not in file.read_bytes(), file

    first, last = history(tmp_path / "run", "eval_loss")
    for entry in (first, last):
        parts = [entry[f"eval_rewards/{name}/mean"] for name in ("last_number", "max_length")]
        assert entry["eval_reward"] == pytest.approx(sum(parts))
    assert 0 < first["eval_reward"] < 1


@pytest.mark.parametrize("method", ["grpo", "rloo"])
def test_a_run_without_signal_says_so(kbit, grpo, tmp_path, method):
    silent = kbit(*grpo("silent", "--max-steps", 17, rewards=["regex:never"], method=method))
    assert silent.stderr.count("none of 32 groups so far had any signal") == 1
    assert "no group had any signal" in silent.stderr
    assert history(tmp_path / "silent")[0]["reward"] == 0
    assert "any signal" not in kbit(*grpo("usual", "--max-steps", 2, method=method)).stderr


def test_the_plan_covers_the_kv_cache_and_refuses_before_the_first_step(kbit, grpo, tmp_path):
    long = ["--max-completion-length", 4000, "--num-generations", 8]
    plan = kbit.json(*grpo("run", *long, "--dry-run"))
    assert plan["steps"] == len(PROMPTS)
    assert plan["estimated_seconds"] > 0
    # Two layers have 128 keys and 128 values of two bytes for each token.
    memory = plan["memory"]
    assert memory["rollouts"] > 8 * 4000 * 1024
    rest = sum(memory[part] for part in ("program", "weights", "adapter", "optimizer"))
    assert memory["total"] == rest + max(memory["rollouts"], memory["activations"])

    message = kbit.error(*grpo("run", *long, "--max-memory", rest + 1_000_000))
    assert "not enough memory" in message
    assert "--max-completion-length" in message
    assert not checkpoint_names(tmp_path / "run")


def test_a_smaller_kv_cache_changes_no_bit(kbit, grpo, tmp_path):
    options = ["--max-completion-length", 2000, "--per-device-train-batch-size", 48]
    options += ["--max-steps", 1, "--gradient-checkpointing"]
    roomy = kbit.json(*grpo("roomy", *options))["memory"]
    budget = roomy["total"] - roomy["rollouts"] + roomy["activations"]
    tight = kbit.json(*grpo("tight", *options, "--max-memory", budget))["memory"]
    assert tight["rollouts"] == tight["activations"] < roomy["rollouts"] / 2
    assert_same_run(tmp_path / "roomy", tmp_path / "tight")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--num-generations", 3], "no whole number of groups of 3"),
        (["--num-generations", 1], "--num-generations"),
        (["--generation-batch-size", 12], "--generation-batch-size is 12"),
        (["--generation-batch-size", 16, "--steps-per-generation", 3], "only one of them"),
        (["--temperature", 0], "--temperature is 0"),
        (["--loss-type", "vespo"], "'vespo'"),
        (["--loss-type", "dapo", "grpo"], "'dapo grpo'"),
        (["--normalize-advantages"], "--normalize-advantages"),
        (["--packing"], "--packing"),
        (["--lora-task-type", "SEQ_CLS"], "--method reward"),
        (["--reward-funcs", "exact_match"], "answer"),
    ],
)
def test_what_cannot_work_is_refused(kbit, grpo, options, words):
    with kbit.start(*grpo("run", *options, "--dry-run")) as process:
        assert words in process.communicate()[1].decode().partition("error: ")[2]
    assert process.returncode in (1, 2)


def test_rloo_refuses_the_options_of_grpo(kbit, tiny, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    words = ["train", tiny, "--data", data, "--dry-run", "--method", "rloo"]
    words += ["--reward-funcs", "max_length:3"]
    with kbit.start(*words, "--scale-rewards", "none") as process:
        assert "--scale-rewards" in process.communicate()[1].decode().partition("error: ")[2]
    assert "--reward-clip-range is 2 1" in kbit.error(*words, "--reward-clip-range", 2, 1)
