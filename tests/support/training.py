"""Rows to train the tiny model on, and what a run leaves in its folder."""

import json

from support.checkpoints import read_json

ADAPTER = "adapter_model.safetensors"
WORDS = ["red", "green", "blue", "plum", "fig", "lime", "oak", "elm"]
ROWS = [{"prompt": f"{i}{i}{i}:", "completion": word} for i, word in enumerate(WORDS)]
PAIRS = [
    {"prompt": f"Name thing {i}:", "chosen": f" a {word}", "rejected": f" no {word} " * (1 + i % 3)}
    for i, word in enumerate(WORDS)
]


def checkpoint_names(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def assert_same_run(first, second):
    for name in (ADAPTER, "trainer_state.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name


def training_log(folder):
    """The entries of the steps, without the evaluations."""
    entries = read_json(folder / "trainer_state.json")["log_history"]
    return [entry for entry in entries if "loss" in entry]


def as_options(settings):
    """The command line for the settings of a TRL config."""
    for name, value in settings.items():
        yield "--" + name.replace("_", "-")
        yield from value if isinstance(value, list) else [json.dumps(value).strip('"')]
