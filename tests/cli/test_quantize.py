"""How `quantize` treats its output folder. tests/parity checks what it writes there."""

import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import edit_json, read_json
from support.program import interrupt
from support.terminal import wait_until


def test_the_result(kbit, tiny, tmp_path):
    folder = tmp_path / "new" / "\x1b[2J"
    line = kbit("quantize", tiny, "--output_dir", folder).stdout
    size = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert line.startswith(f"wrote {size / 1000:.0f} kB to {tmp_path}/new/\\x1b[2J in ")
    assert list(folder.parent.iterdir()) == [folder]


def test_the_template_for_tools_is_copied(quantize, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    name = "additional_chat_templates/tool_use.jinja"
    (model / name).parent.mkdir()
    (model / name).write_text("tools")
    (model / "chat_template.jinja").write_text("plain")
    assert (quantize(model) / name).read_text() == "tools"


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


def test_files_that_transformers_needs_come_along(quantize, tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "model")
    code, others = {"modeling_x.py", "helper.py"}, {"preprocessor_config.json", "MODEL_LICENSE"}
    for name in code | others:
        (source / name).write_text(name)

    def copied():
        folder = quantize(source)
        return {name for name in code | others if (folder / name).exists()}

    assert copied() == others
    edit_json(source / "config.json", auto_map={"AutoModel": "modeling_x.X"})
    assert copied() == code | others


def test_a_tied_pair_that_is_stored_twice_is_saved_once(quantize, tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "model")
    edit_json(source / "config.json", tie_word_embeddings=True)
    weights = load_file(tiny / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    for is_tied in (True, False):
        save_file(weights, source / "model.safetensors")
        folder = quantize(source)
        assert read_json(folder / "config.json")["tie_word_embeddings"] == is_tied
        assert ("lm_head.weight" in load_file(folder / "model.safetensors")) != is_tied
        weights["lm_head.weight"][-1, -1] += 1


def test_limits_for_running_get_a_note(kbit, tiny, tmp_path):
    log = kbit("quantize", tiny, "-o", tmp_path, "--max-model-len", 64).stderr
    assert "note: --max-model-len has no effect" in log


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--quant fp4", "--quant fp4"),
        ("--quant none", "--quant none"),
        ("--no-load-in-4bit", "--no-load-in-4bit"),
        ("--no-double-quant", "--no-double-quant"),
        ("--quant-block-size 128", "--quant-block-size"),
        ("--int8-threshold 3", "--int8-threshold"),
        ("--quantize-head", "--quantize-head"),
        ("--skip-modules up_proj", "model.layers.0.mlp.up_proj"),
        ("--keep-in-fp32 up_proj", "model.layers.0.mlp.up_proj"),
        ('--quantization-config {"load_in_8bit":true}', "int8"),
    ],
)
def test_a_quantized_checkpoint_cannot_change(kbit, quantize, tiny, tmp_path, options, named):
    source = quantize(tiny)
    log = kbit("quantize", source, "-o", tmp_path / "again", *options.split(), status=1).stderr
    assert "already quantized to nf4" in log
    assert named in log
    assert "warning" not in log
    assert list(tmp_path.iterdir()) == [source]


def test_options_that_a_quantized_checkpoint_meets_are_accepted(kbit, quantize, tiny, tmp_path):
    options = ["--quant", "fp4", "--quant-block-size", 128, "--skip-modules", "up_proj"]
    source = quantize(tiny, *options)
    for name, again in [("same", options), ("trl", ["--load-in-4bit"])]:
        assert "warning" not in kbit("quantize", source, "-o", tmp_path / name, *again).stderr


def test_random_weights_get_a_warning(kbit, tiny, tmp_path):
    log = kbit("quantize", tiny, "-o", tmp_path, "--load-format", "dummy", "-q").stderr
    assert log.startswith("warning: --load-format dummy writes random weights")


def test_no_tokenizer_gets_a_warning_and_inherits_none(kbit, quantize, tiny, tmp_path):
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    folder = quantize(tiny)
    for name in ["added_tokens.json", "special_tokens_map.json", "tokenizer.model", "merges.txt"]:
        (folder / name).write_text("of another model")
    log = kbit("quantize", bare, "-o", folder, "--overwrite", "-q").stderr
    assert log.startswith(f"warning: {bare} has no tokenizer")
    assert {file.name for file in folder.iterdir()} == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(kbit, tiny, tmp_path, number):
    source = shutil.copytree(tiny, tmp_path / "model")
    edit_json(source / "config.json", num_hidden_layers=4096, intermediate_size=4096)
    arguments = ["quantize", source, "-o", tmp_path / "output", "--load-format", "dummy"]
    # The tests themselves may be running under nohup.
    heed_hangups = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    with kbit.start(*arguments, **heed_hangups) as process:
        wait_until(lambda: any(tmp_path.glob("output.*/*/config.json")))
        assert interrupt(process, number) == 128 + number
    assert list(tmp_path.iterdir()) == [source]
