"""Prompts, rewards and models for the methods that train on their own completions."""

import json
import shlex
import shutil
import sys

from support import reward_child
from support.checkpoints import END, read_json

#: With a token for each byte, these prompts fill from none to two blocks of the KV cache.
PROMPTS = [
    {"prompt": f"{i}: " + "so it goes " * (i % 7), "kind": "flat" if i % 4 == 1 else "plain"}
    for i in range(12)
]
#: Two groups of four completions in each step.
SMALL_STEPS = {
    "--num-generations": 4,
    "--per-device-train-batch-size": 8,
    "--max-completion-length": 10,
    "--lora-r": 4,
    "--learning-rate": 0.01,
    "--logging-steps": 1,
}


def small_steps(*options):
    """`options`, and those of SMALL_STEPS that are not among them."""
    rest = [word for pair in SMALL_STEPS.items() if pair[0] not in options for word in pair]
    return [*rest, *options]


def reward(name, *arguments):
    """The value of --reward-funcs for a function of `reward_child`."""
    words = [sys.executable, "-S", reward_child.__file__, name, *arguments]
    return "exec:" + shlex.join(map(str, words))


def with_many_stop_tokens(model, folder):
    """A copy of a random model whose completions end after a few tokens, but not all of them."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [END, *range(0, 256, 8)]})
    )
    return folder


def sampled(log):
    """The lines that `reward_child` has logged."""
    return [json.loads(line) for line in log.read_text().splitlines()]


def history(folder, key="loss"):
    """The entries of a run's log that have `key`."""
    entries = read_json(folder / "trainer_state.json")["log_history"]
    return [entry for entry in entries if key in entry]
