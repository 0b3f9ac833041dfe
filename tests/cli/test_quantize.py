"""How `quantize` treats its output folder. tests/parity checks what it writes there."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import read_json


def test_the_result(kbit, tiny, tmp_path):
    folder = tmp_path / "new" / "\x1b[2J"
    line = kbit("quantize", tiny, "--output_dir", folder).stdout
    size = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert line.startswith(f"wrote {size / 1000:.0f} kB to {tmp_path}/new/\\x1b[2J in ")
    assert list(folder.parent.iterdir()) == [folder]


def test_shards_keep_to_their_size(kbit, tiny, tmp_path):
    result = kbit.json("quantize", tiny, "-o", tmp_path, "--max-shard-size", "40KB")
    shards = {file.name: load_file(file) for file in tmp_path.glob("*.safetensors")}
    for shard in shards.values():
        assert len(shard) == 1 or sum(tensor.nbytes for tensor in shard.values()) <= 40_000
    index = read_json(tmp_path / "model.safetensors.index.json")
    assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
    assert index["metadata"]["total_size"] == result["bytes"]


def test_overwriting_must_be_asked_for_and_spares_other_files(kbit, quantize, tiny):
    folder = quantize(tiny, "--max-shard-size", "40KB")
    (folder / "notes.txt").write_text("precious")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    arguments = ["quantize", tiny, "-o", folder, "--quant", "int8"]
    assert "--overwrite" in kbit.error(*arguments)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before

    kbit(*arguments, "--overwrite")
    assert [file.name for file in folder.glob("model*")] == ["model.safetensors"]
    assert (folder / "notes.txt").read_text() == "precious"
    assert kbit.json("inspect", folder)["model"]["quant"] == "int8"


def test_the_source_is_never_replaced(kbit, tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "model")
    kbit.error("quantize", source, "-o", source / ".", "--overwrite")
    assert (source / "model.safetensors").read_bytes() == (tiny / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("quant", "value"), [("nf4", np.nan), ("fp4", np.inf), ("int8", 1e5)])
def test_a_weight_that_cannot_be_encoded_leaves_nothing(kbit, tiny, tmp_path, quant, value):
    source = shutil.copytree(tiny, tmp_path / "model")
    weights = load_file(tiny / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][5, 7] = value
    save_file(weights, source / "model.safetensors")
    message = kbit.error("quantize", source, "-o", tmp_path / "output", "--quant", quant)
    assert "model.layers.1.mlp.up_proj" in message
    assert list(tmp_path.iterdir()) == [source]


def test_another_template_is_saved(kbit, quantize, tiny, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}!")
    folder = quantize(tiny, "--chat-template", tmp_path / "t.jinja")
    assert kbit.json("run", folder, "#", "--max-tokens", 1)["prompt_ids"][-2:] == [2, 0]


def test_limits_for_running_get_a_note(kbit, tiny, tmp_path):
    log = kbit("quantize", tiny, "-o", tmp_path, "--max-model-len", 64).stderr
    assert "note: --max-model-len has no effect" in log
