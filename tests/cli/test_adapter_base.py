"""One check of an adapter against its base, whichever command or route brings them together."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import edit_json, read_json
from support.serving import COMPLETIONS, serving

ANSWER = ["Hi", "--max-tokens", 4]
STRONG = ["--max-steps", 2, "--learning-rate", 0.01]


@pytest.fixture
def base(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "base")


def change_tensors(model, change):
    tensors = load_file(model / "model.safetensors")
    save_file(change(tensors), model / "model.safetensors", {"format": "pt"})


def replace_matrices(model):
    change_tensors(
        model, lambda old: {n: t[::-1].copy() if t.ndim == 2 else t for n, t in old.items()}
    )


@pytest.mark.parametrize("is_pefts", [False, True])
def test_an_adapter_is_never_applied_twice(
    kbit, train, adapter, data, quantize, tmp_path, is_pefts
):
    tuned = adapter if is_pefts else train("tuned", *STRONG)
    merged = tmp_path / "merged"
    kbit("merge", tuned, "-o", merged)
    for words in (
        ["run", merged, *ANSWER, "--adapter", tuned],
        ["run", quantize(merged), *ANSWER, "--adapter", tuned],
        ["eval", merged, "--adapter", tuned, "--data", data],
        ["train", merged, "--adapter", tuned, "--data", data, "-o", tmp_path / "further"],
        ["merge", merged, "--adapter", tuned, "-o", tmp_path / "again"],
        ["export", merged, "--adapter", tuned, "-o", tmp_path / "again.gguf"],
        ["serve", merged, "--port", 0, "--lora-modules", f"x={tuned}"],
    ):
        assert "applied twice" in kbit.error(*words), words
    with serving(kbit, merged, "--runtime-lora-dir", tmp_path) as server:
        body = {"lora_name": "x", "lora_path": str(tuned)}
        assert server.request("POST", "/v1/load_lora_adapter", body).status == 400


def test_nor_is_another_stage_of_its_training(kbit, train, tmp_path):
    tuned, merged = train("tuned", *STRONG, "--save-steps", 1), tmp_path / "merged"
    kbit("merge", tuned, "-o", merged)
    for stage in (tuned / "checkpoint-1", train("further", model=tuned)):
        assert "applied twice" in kbit.error("run", merged, *ANSWER, "--adapter", stage)
    again = train("again", *STRONG, "--quant", "nf4", model=merged)
    assert "warning" not in kbit("run", again, *ANSWER).stderr


def test_a_merged_model_that_lists_no_adapters(kbit, train, tmp_path):
    tuned, merged = train("tuned", *STRONG), tmp_path / "merged"
    kbit("merge", tuned, "-o", merged)
    edit_json(merged / "config.json", kbit_merged_adapters=None)
    assert "applied twice" in kbit.error("run", merged, *ANSWER, "--adapter", tuned)
    assert "warning" not in kbit("run", train("own", model=merged), *ANSWER).stderr


def test_two_merges_of_one_base_are_told_apart(kbit, train, tmp_path):
    merged = tmp_path / "merged"
    kbit("merge", train("first", *STRONG), "-o", merged)
    tuned = train("tuned", model=merged)
    assert "warning" not in kbit("run", tuned, *ANSWER).stderr
    kbit("merge", train("second", *STRONG, "--seed", 1), "-o", merged, "--overwrite")
    assert "has changed" in kbit.error("run", tuned, *ANSWER)
    assert "other weights" in kbit("run", merged, *ANSWER, "--adapter", tuned).stderr


@pytest.mark.parametrize("change", ["replaced", "replaced and quantized", "nudged"])
def test_other_matrices_under_the_same_norms(kbit, base, train, quantize, change):
    tuned = train("tuned", model=base)
    if change == "nudged":
        name = "model.layers.1.mlp.up_proj.weight"
        change_tensors(base, lambda old: old | {name: 1.01 * old[name]})
    else:
        replace_matrices(base)
    if change.endswith("quantized"):
        shutil.copytree(quantize(base), base, dirs_exist_ok=True)
    assert "other weights" in kbit.error("run", tuned, *ANSWER)
    assert "other weights" in kbit("run", base, *ANSWER, "--adapter", tuned).stderr


def test_a_base_that_was_only_stored_anew_passes(kbit, base, train, quantize):
    tuned = train("tuned", model=base)
    rope = {"rope_type": "default", "rope_theta": 10000.0}
    edit_json(base / "config.json", rope_parameters=rope, max_position_embeddings=4096, note="new")
    assert "warning" not in kbit("run", tuned, *ANSWER).stderr
    for options in (
        ["--quant", "fp4"],
        ["--quant", "int8"],
        ["--quant-search"],
        ["--quantize-head"],
    ):
        log = kbit("run", quantize(base, *options), *ANSWER, "--adapter", tuned).stderr
        assert "other weights" not in log
    shutil.copytree(quantize(base), base, dirs_exist_ok=True)
    assert "warning" not in kbit("run", tuned, *ANSWER).stderr


def test_a_changed_config_is_named(kbit, base, command, train):
    edit_json(base / "config.json", rope_theta=10000.0, _name_or_path="/home/someone/model")
    tuned = train("tuned", model=base)
    assert "someone" not in (tuned / "kbit_adapter.json").read_text()
    edit_json(base / "config.json", rope_theta=500000.0)
    change = "rope_theta was 10000.0 and is now 500000.0"
    assert change in kbit.error("run", tuned, *ANSWER)
    assert change in kbit.error(*command("tuned", "--resume-from-checkpoint", model=base))
    assert change in kbit("run", base, *ANSWER, "--adapter", tuned).stderr


def test_the_norms_of_an_adapter_from_the_first_release_are_checked(kbit, base, train):
    tuned = train("tuned", model=base)
    edit_json(tuned / "kbit_adapter.json", base=None)
    assert "warning" not in kbit("run", tuned, *ANSWER).stderr
    change_tensors(base, lambda old: old | {"model.norm.weight": 2 * old["model.norm.weight"]})
    assert "has changed" in kbit.error("run", tuned, *ANSWER)


def test_a_file_that_is_overwritten_under_a_server(kbit, base, tmp_path):
    other = shutil.copytree(base, tmp_path / "other")
    replace_matrices(other)
    request = {"model": "m", "prompt": "Hello", "max_tokens": 8, "temperature": 0}
    with serving(kbit, base) as server:
        before = server.complete("Hello", max_tokens=8, temperature=0)
        # Renaming is safe, and leaves the server with the file that it had.
        kept = (base / "model.safetensors").rename(tmp_path / "kept")
        shutil.copy(other / "model.safetensors", base)
        assert server.complete("Hello", max_tokens=8, temperature=0) == before
        shutil.copyfile(other / "model.safetensors", kept)
        assert server.request("POST", COMPLETIONS, request).status >= 500
        assert server.process.wait() == 1
        assert "written to while in use" in server.log()


@pytest.mark.parametrize(
    "name", ["model.layers.0.self_attn.q_proj.bias", "model.layers.2.input_layernorm.weight"]
)
def test_a_tensor_that_the_config_has_no_use_for(kbit, base, name):
    known = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32, np.float32)}
    change_tensors(base, lambda old: old | known)
    assert "warning" not in kbit("run", base, *ANSWER).stderr
    change_tensors(base, lambda old: old | {name: np.ones(128, np.float32)})
    assert name in kbit.error("run", base, *ANSWER)


def test_an_adapter_is_used_as_it_was_trained(kbit, train, tmp_path):
    def prompt(*words):
        return kbit.json("run", words[0], *ANSWER, *words[1:])["prompt_ids"]

    tuned = train("text", rows=[{"text": "Some words"}])
    chatty = train("chat", rows=[{"question": "Why?", "answer": "So"}])
    raw, chat = prompt(chatty, "--raw"), prompt(chatty)
    kbit("merge", tuned, "-o", tmp_path / "merged")
    assert prompt(tuned) == prompt(tmp_path / "merged") == raw != chat
    assert prompt(tuned, "--no-raw") == chat
    assert prompt(train("further", model=chatty, rows=[{"text": "Some words"}])) == chat
    assert prompt(train("rendered", rows=[{"text": "<s>user:Why?</s>assistant:So</s>"}])) == chat
    assert "plain text" in (tuned / "README.md").read_text()
    assert "plain text" not in (chatty / "README.md").read_text()
    for model, is_raw in ((tuned, True), (tmp_path / "merged", True), (chatty, False)):
        kbit("export", model, "-o", tmp_path / "x.gguf", "--overwrite")
        assert ('"""{{ .Prompt }}"""' in (tmp_path / "x.Modelfile").read_text()) == is_raw
    assert read_json(tmp_path / "merged/config.json")["kbit_plain_text"]
