"""What `merge` and `export` refuse, and what they leave behind when they fail."""

import resource
import shutil
import signal
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from support.checkpoints import QUERY, edit_json, write_adapter_tensors
from support.program import interrupt

OUTPUTS = {"merge": "merged", "export": "tuned.gguf"}
both = pytest.mark.parametrize("command", OUTPUTS)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def results(tmp_path):
    (tmp_path / "results").mkdir()
    return tmp_path / "results"


@both
def test_an_adapter_that_matches_nothing(kbit, adapter, results, command):
    output = ["-o", results / OUTPUTS[command]]
    write_adapter_tensors(adapter, prefix="base_model.model.")
    message = kbit.error(command, adapter, *output)
    assert "match nothing: model.layers.0.self_attn.q_proj.lora_A" in message
    write_adapter_tensors(adapter, {QUERY.format(7, "A"): np.ones((2, 128), np.float32)})
    assert QUERY.format(7, "A") in kbit.error(command, adapter, *output)
    assert list(results.iterdir()) == []


@both
def test_an_output_is_replaced_only_when_asked(kbit, tiny, adapter, results, command):
    output = ["-o", results / "new folder" / OUTPUTS[command]]
    kbit(command, tiny, *output)
    before = contents(results)
    assert "--overwrite" in kbit.error(command, adapter, *output)
    assert contents(results) == before
    assert "kept 100%" in kbit(command, adapter, *output, "--overwrite").stdout
    assert contents(results).keys() == before.keys()
    assert contents(results) != before


@both
def test_threads_change_no_byte(kbit, adapter, results, command):
    outputs = []
    for threads in (1, 3):
        output = ["-o", results / OUTPUTS[command], "--overwrite", "--threads", threads]
        outputs.append((kbit.json(command, adapter, *output)["drift"], contents(results)))
    assert outputs[0] == outputs[1]


def test_inputs_are_never_outputs(kbit, tiny, adapter, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    (tmp_path / "link").symlink_to(base)
    linked = shutil.copytree(base, tmp_path / "linked")
    (linked / "model.safetensors").unlink()
    (linked / "model.safetensors").symlink_to(base / "model.safetensors")
    template = tmp_path / "x.Modelfile"
    template.write_text("{{ messages[0].content }}")
    before = contents(tmp_path)
    given = [base, "--adapter", adapter, "--overwrite", "--chat-template", template, "-o"]
    assert "is an input" in kbit.error("merge", *given, tmp_path / "link")
    assert "holds an adapter" in kbit.error("merge", *given, adapter)
    assert "does not end in .gguf" in kbit.error("export", *given, base / "model.safetensors")
    assert "an input" in kbit.error("export", *given, tmp_path / "x.gguf")
    assert "is an input" in kbit.error("merge", linked, *given[1:], base)
    assert contents(tmp_path) == before


@both
def test_a_disk_that_fills_up(kbit, tiny, adapter, results, command):
    output = ["-o", results / OUTPUTS[command], "--overwrite"]
    kbit(command, tiny, *output)
    before = contents(results) | contents(adapter) | contents(tiny)

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    with kbit.start(command, adapter, *output, preexec_fn=limit_files) as process:
        assert b"check that its disk has room" in process.communicate()[1]
        assert process.returncode == 1
    assert contents(results) | contents(adapter) | contents(tiny) == before


@pytest.fixture
def huge(tiny, tmp_path):
    """The options for a model of that many layers, each of 200 million dummy weights."""

    def make(layers):
        folder = shutil.copytree(tiny, tmp_path / "huge")
        sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
        edit_json(folder / "config.json", num_hidden_layers=layers, **sizes)
        return [folder, "--load-format", "dummy", "--quant", "none"]

    return make


@both
def test_a_disk_without_room_is_refused_at_once(kbit, huge, results, command):
    # llama.cpp allows no more layers.
    model = huge(512)
    edit_json(model[0] / "config.json", intermediate_size=1 << 24)
    assert "free" in kbit.error(command, *model, "-o", results / OUTPUTS[command])
    assert list(results.iterdir()) == []


@both
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_kill_leaves_nothing_that_looks_whole(kbit, huge, results, command, number):
    with kbit.start(command, *huge(2), "-o", results / OUTPUTS[command]) as process:
        while not any(path.stat().st_size > 1e6 for path in results.glob("**/*.????????.tmp")):
            assert process.poll() is None
            time.sleep(0.005)
        assert interrupt(process, number) == (130 if number == signal.SIGINT else -number)
    left = list(results.iterdir())
    assert all(path.suffix == ".tmp" and number == signal.SIGKILL for path in left)
    assert not any(results.glob("*/config.json"))
    assert not any(results.glob("*/*.safetensors"))


@both
def test_weights_that_are_no_numbers_or_too_large(kbit, tiny, results, tmp_path, command):
    model = shutil.copytree(tiny, tmp_path / "model")
    tensors = load_file(tiny / "model.safetensors")
    half = {"merge": ["--output-dtype", "float16"], "export": ["--type", "f16"]}[command]
    for value, complaint in ((np.nan, "infinite or NaN"), (1e6, "too large")):
        tensors["model.layers.1.mlp.up_proj.weight"][200, 7] = value
        save_file(tensors, model / "model.safetensors")
        output = ["-o", results / OUTPUTS[command], "--quant", "none", *half]
        message = kbit.error(command, model, *output)
        assert "model.layers.1.mlp.up_proj" in message
        assert complaint in message
    assert list(results.iterdir()) == []


def test_biases_that_are_no_numbers_or_too_large(kbit, tiny, results, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    edit_json(model / "config.json", attention_bias=True)
    tensors = load_file(tiny / "model.safetensors")
    for name in [name for name in tensors if "self_attn" in name]:
        tensors[name.replace("weight", "bias")] = np.zeros(len(tensors[name]), np.float32)
    for value, command, options, complaint in (
        (np.nan, "export", [], "infinite or NaN"),
        (np.inf, "merge", [], "infinite or NaN"),
        (1e6, "merge", ["--output-dtype", "float16"], "too large"),
    ):
        tensors["model.layers.1.self_attn.k_proj.bias"][7] = value
        save_file(tensors, model / "model.safetensors")
        message = kbit.error(command, model, "-o", results / OUTPUTS[command], *options)
        assert f"model.layers.1.self_attn.k_proj has biases that are {complaint}" in message
    assert list(results.iterdir()) == []


@pytest.mark.parametrize(
    ("normalizer", "warns"),
    [
        ({"type": "NFC"}, False),
        ({"type": "NFKC"}, True),
        ({"type": "Prepend", "prepend": " "}, True),
        ({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}, True),
    ],
)
def test_a_normalizer_that_llama_cpp_lacks(kbit, tiny, results, tmp_path, normalizer, warns):
    model = shutil.copytree(tiny, tmp_path / "model")
    edit_json(model / "tokenizer.json", normalizer=normalizer)
    assert ("other tokens" in kbit("export", model, "-o", results / "x.gguf").stderr) == warns


def test_a_start_token_that_the_model_lacks(kbit, tiny, results, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    edit_json(model / "config.json", vocab_size=200)
    message = kbit.error("export", model, "--load-format", "dummy", "-o", results / "x.gguf")
    assert "token 256, but the model has only 200" in message


def test_options_that_cannot_be_met(kbit, tiny, adapter, quantize, results):
    folder, file = ["-o", results / "merged"], ["-o", results / "x.gguf"]
    saved = [quantize(tiny), "--adapter", adapter]
    assert "already nf4" in kbit.error("merge", *saved, *folder, "--into", "original")
    assert "kbit quantize" in kbit.error("merge", tiny, *folder, "--requantize")
    assert "not quantized" in kbit.error("merge", adapter, *folder, "--requantize", "--quant=none")
    assert "needs an adapter" in kbit.error("export", tiny, *file, "--adapter-only")
    assert "needs an adapter" in kbit.error("export", tiny, *file, "--into", "original")
    assert "needs an adapter" in kbit.error("merge", tiny, *folder, "--into", "original")
    assert "f16" in kbit.error("export", adapter, *file, "--adapter-only", "--type", "q4_0")
    assert "q4_k_m" in kbit.usage_error("export", adapter, *file, "--type", "q3")
    assert "cannot name" in kbit.error("export", tiny, "-o", results / "a\nSYSTEM b.gguf")
    assert "-o" in kbit.usage_error("merge", tiny)
    assert list(results.iterdir()) == []


def test_a_space_that_llama_cpp_puts_after_added_tokens(kbit, tiny, results, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "tokenizer_config.json").write_text("{}")
    edit_json(model / "config.json", vocab_size=300)
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {word: number for number, word in enumerate(words)}
    for scheme in ("first", "always"):
        tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        tokenizer.add_tokens(["quay", AddedToken("dock", single_word=True)])
        tokenizer.save(str(model / "tokenizer.json"))
        output = ["-o", results / f"{scheme}.gguf", "--load-format", "dummy"]
        is_spaced = tokenizer.encode("quaya").tokens[-1] == "▁a"
        assert is_spaced == (scheme == "always")
        notes = kbit("export", model, *output).stderr
        assert ("puts none after quay;" in notes) != is_spaced
        assert "dock" not in notes


def test_the_advice_for_an_adapter_alone(kbit, adapter, results):
    advice = kbit("export", adapter, "--adapter-only", "-o", results / "x.gguf").stdout
    assert f"llama-server -m {results}/x.base.gguf --lora {results}/x.gguf" in advice
    assert "ollama create" not in advice
