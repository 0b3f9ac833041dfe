"""Rows to train the tiny model on, and what a run leaves in its folder."""

ADAPTER = "adapter_model.safetensors"
WORDS = ["red", "green", "blue", "plum", "fig", "lime", "oak", "elm"]
ROWS = [{"prompt": f"{i}{i}{i}:", "completion": word} for i, word in enumerate(WORDS)]


def checkpoint_names(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def assert_same_run(first, second):
    for name in (ADAPTER, "trainer_state.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name
