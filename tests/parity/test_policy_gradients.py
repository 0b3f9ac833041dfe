"""GRPO and RLOO against TRL's trainers, which get the completions that kbit sampled."""

import re
import shlex
import time

import pytest
import torch
import trl
from datasets import Dataset
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast

from support import oracle, reward_child
from support.adapters import ALL_LINEAR, WEIGHTS, load_in_peft, make_adapter
from support.checkpoints import write_rows
from support.oracle import EXACT
from support.program import ROOT
from support.rollouts import PROMPTS, history, reward, sampled, small_steps, with_many_stop_tokens
from support.training import as_options

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:::torch", "ignore:::trl")

#: Plain SGD moves the adapter by the sum of its gradients, and far enough for ratios to be clipped.
COMMON = {
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "max_steps": 2,
    "logging_steps": 1,
    "shuffle_dataset": False,
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_completion_length": 10,
    "reward_weights": [1.0, 0.5],
}
REUSED = {"num_iterations": 3, "max_steps": 4}
ACCUMULATED = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
QUICK = {
    "grpo": {},
    "grpo with a reference": REUSED | {"beta": 0.3, "temperature": 0.7, "epsilon_high": 0.28},
    "rloo": {"learning_rate": 0.005},
}
SLOW = {
    "grpo by completion": ACCUMULATED | {"loss_type": "grpo", "scale_rewards": "batch"},
    "grpo as bnpo": ACCUMULATED | {"loss_type": "bnpo", "mask_truncated_completions": True},
    "grpo done right": ACCUMULATED | {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "grpo as cispo": REUSED | {"loss_type": "cispo", "epsilon_high": 1.1},
    "grpo as cispo by sequence": REUSED
    | {"loss_type": "cispo", "importance_sampling_level": "sequence"},
    "grpo as gspo": REUSED | {"importance_sampling_level": "sequence", "beta": 0.2},
    "grpo with delta": REUSED | {"delta": 1.3, "epsilon": 0.1},
    "grpo with the plain kl": REUSED | {"beta": 0.3, "use_bias_correction_kl": False},
    "grpo masked": {"mask_truncated_completions": True, "beta": 0.1},
    "grpo normalized first": {"multi_objective_aggregation": "normalize_then_sum"},
    "grpo over steps": {"steps_per_generation": 3, "per_device_train_batch_size": 4}
    | {"gradient_accumulation_steps": 2, "max_steps": 7},
    "grpo with filters": {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2},
    "rloo reused": REUSED | {"learning_rate": 0.002, "temperature": 1.3},
    "rloo normalized": ACCUMULATED
    | {"learning_rate": 0.005, "beta": 0.0, "normalize_advantages": True}
    | {"reward_clip_range": [1.0, 4.0]},
    "rloo masked": {"learning_rate": 0.005, "beta": 0.5, "mask_truncated_completions": True},
}
#: These cover a whole generation batch in kbit as in TRL, whichever completions get a pass.
COMPARED = re.compile(r"loss|grad_norm|reward|reward_std|frac_reward_zero_std|completions/.*")


def replay_in_trl(method, model, folder, lines, settings, output):
    """Trains `model` on the logged completions, and gives the trainer."""
    remaining = iter(lines)

    class Replay(getattr(trl, f"{method.upper()}Trainer")):
        def _generate_single_turn(self, prompt_ids, *_):
            rows = [next(remaining) for _ in prompt_ids]
            assert prompt_ids == tokenizer([row["prompt"] for row in rows])["input_ids"]
            ids = [row["completion_ids"] for row in rows]
            return (ids, None, None) if method == "grpo" else ids

    def checksum(completion_ids, kind, **_):
        return list(map(reward_child.checksum, completion_ids, kind))

    def length(completion_ids, kind, **_):
        return list(map(reward_child.length, completion_ids, kind))

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, pad_token="</s>")
    quiet = {"save_strategy": "no", "disable_tqdm": True, "activation_checkpointing": False}
    config = getattr(trl, f"{method.upper()}Config")(
        output, use_cpu=True, bf16=False, **quiet, **settings
    )
    data = Dataset.from_list(PROMPTS)
    trainer = Replay(model, [checksum, length], config, data, processing_class=tokenizer)
    trainer.train()
    assert next(remaining, None) is None
    return trainer


@pytest.fixture
def compare(kbit, tmp_path, monkeypatch):
    """Checks kbit's log against TRL's, and gives the relative error of the adapter's change."""

    def run(source, method, settings, *options, targets=ALL_LINEAR):
        folder = with_many_stop_tokens(source, tmp_path / "model")
        start, ours, log = tmp_path / "start", tmp_path / "ours", tmp_path / "log.jsonl"
        model = make_adapter(oracle.load(folder), start, **targets)
        kbit(
            *("train", folder, "--method", method, "--adapter", start, "-o", ours),
            *("--data", write_rows(tmp_path / "rows.jsonl", PROMPTS), "--quant", "none", *EXACT),
            *("--reward-funcs", reward("checksum", log), reward("length")),
            *as_options(settings),
            *options,
        )
        # kbit keeps the completions of a prompt in the same step.
        monkeypatch.setattr(f"trl.trainer.{method}_trainer.shuffle_sequence_dict", dict)
        trainer = replay_in_trl(method, model, folder, sampled(log), settings, tmp_path / "trl")

        for own, theirs in zip(history(ours), trainer.state.log_history, strict=False):
            names = [name for name in theirs if COMPARED.fullmatch(name)]
            if "gradient_accumulation_steps" not in settings:
                is_skipping = settings.get("beta", 0) == 0 or method == "rloo"
                names += [name for name in ("kl", "num_tokens") if name in theirs]
                names += [] if is_skipping else [n for n in theirs if re.match("entropy|clip", n)]
            elif "steps_per_generation" in settings:
                names = ["loss", "grad_norm"]
            if method == "rloo" and settings.get("mask_truncated_completions"):
                # TRL logs a constant for each masked completion, which has no gradient.
                names.remove("loss")
            expected = {name: theirs[name] for name in names}
            assert {name: own[name] for name in names} == pytest.approx(expected, 2e-3, 1e-4)
        assert len(history(ours)) == settings["max_steps"]

        before, actual = load_file(start / WEIGHTS), load_file(ours / WEIGHTS)
        wanted = get_peft_model_state_dict(trainer.model)
        load_in_peft(oracle.load(folder), ours)
        return max((actual[k] - wanted[k]).norm() / (before[k] - wanted[k]).norm() for k in before)

    return run


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_updates_and_metrics_follow_trl(llama, compare, figure, tmp_path, name):
    settings = COMMON | (QUICK | SLOW)[name]
    error = compare(llama, name[:4], settings)
    figure(f"{name}: the update is {error:.1e} from TRL's")
    assert error <= 1e-3
    log = history(tmp_path / "ours")
    assert 0 < log[0]["completions/clipped_ratio"] + log[-1]["completions/clipped_ratio"] < 2
    assert max(entry.get("sampling/sampling_logp_difference/max", 0) for entry in log) < 1e-3
    if settings.get("num_iterations") and settings.get("loss_type") != "cispo":
        assert max(entry["clip_ratio/region_mean"] for entry in log) > 0


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["-tp", 2], ["-dp", 2]], ids=["one", "tp", "dp"])
@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_recurrent_states_and_windows_follow_trl(family, compare, tmp_path, name, options):
    model = family(name)
    assert compare(model.folder, "grpo", COMMON, *options, targets=model.lora_settings()) <= 1e-3
    for entry in history(tmp_path / "ours"):
        assert entry["sampling/sampling_logp_difference/max"] < 1e-3


def test_the_correction_weights_each_token_by_its_truncated_ratio(kbit, llama, tmp_path):
    """In float32 every ratio is 1, so a bound of 1/2 halves the gradient."""

    def gradient(name, *options):
        kbit(
            *("train", llama, "--method", "grpo", "-o", tmp_path / name, *small_steps(), *EXACT),
            *("--data", write_rows(tmp_path / "rows.jsonl", PROMPTS), "--max-steps", 1),
            *("--reward-funcs", reward("checksum"), *options),
        )
        return history(tmp_path / name)[0]

    plain = gradient("plain", "--no-importance-sampling-correction")
    halved = gradient("halved", "--importance-sampling-clip-max", 0.5)
    assert halved["grad_norm"] == pytest.approx(plain["grad_norm"] / 2, 1e-4)
    assert halved["sampling/frac_modified_importance_sampling_ratio"] == 1
    assert halved["sampling/raw_importance_sampling_ratio/mean"] == pytest.approx(1, 1e-4)
    assert "sampling/importance_sampling_ratio/mean" not in plain


@pytest.mark.slow
def test_the_example_learns_to_answer_briefly_and_rightly(kbit, smollm2, figure, tmp_path):
    page = (ROOT / "docs/post-training.md").read_text().replace("\\\n", "")
    example = re.search(r"^kbit train \S+ (--method grpo .*)", page, re.M)[1]
    held_out, output = tmp_path / "held-out.jsonl", tmp_path / "ages"
    words = shlex.split(example.replace("examples/", f"{ROOT}/examples/"))
    words[words.index("-o") + 1] = output
    started = time.monotonic()
    kbit("train", smollm2, *words, "--threads", 2, "--save-held-out", held_out)
    seconds = time.monotonic() - started

    # PEFT answers the held-out prompts. The right age must be the only number, within 12 tokens.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(smollm2)
    model = load_in_peft(oracle.load_decoded(smollm2, "nf4", torch.bfloat16), output)
    rows = sampled(held_out)
    right = 0
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)
        ids = oracle.greedy(model, prompt["input_ids"], 12)
        numbers = re.findall(r"\d+", tokenizer.decode(ids))
        right += numbers == [row["answer"]] and ids[-1] == tokenizer.eos_token_id
    steps = history(output, "sampling/sampling_logp_difference/mean")
    gap = steps[0]["sampling/sampling_logp_difference/mean"]
    figure(f"GRPO: {right} of {len(rows)} right after {seconds:.0f} s; sampler's gap {gap:.3f}")
    assert len(history(output)) <= 30
    assert len(rows) >= 40
    assert right >= 0.8 * len(rows)
    assert history(output, "eval_loss")[-1]["eval_rewards/last_number/mean"] >= 0.8
