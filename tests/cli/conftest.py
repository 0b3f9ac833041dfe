import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import write_adapter_tensors, write_rows
from support.mock_hub import MockHub
from support.training import ROWS


@pytest.fixture
def adapter(tiny, tmp_path):
    """An adapter for the tiny model, as PEFT writes one."""
    folder = tmp_path / "adapter"
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "target_modules": ["q_proj"], "new_switch": False}
    config["base_model_name_or_path"] = str(tiny)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    write_adapter_tensors(folder)
    return folder


@pytest.fixture
def hub(tiny):
    with MockHub(tiny) as server:
        yield server


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", ROWS)


@pytest.fixture
def command(tiny, data, tmp_path):
    """The words that train into the folder of this name."""

    def words(name, *options, model=tiny, rows=None):
        file = write_rows(tmp_path / f"{name}.jsonl", rows) if rows else data
        return ["train", model, "--data", file, "-o", tmp_path / name, "--threads", 1, *options]

    return words


@pytest.fixture
def train(kbit, command, tmp_path):
    def run(name, *options, **sources):
        kbit(*command(name, *options, **sources))
        return tmp_path / name

    return run


@pytest.fixture
def changed_model(tiny, tmp_path):
    """A copy of the tiny model, with one row or element of a tensor set to a value."""

    def make(tensor, index, value):
        folder = shutil.copytree(tiny, tmp_path / "changed")
        tensors = load_file(folder / "model.safetensors")
        tensors[tensor][index] = value
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return make
