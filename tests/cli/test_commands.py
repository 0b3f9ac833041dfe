"""What `eval`, `tokenize`, `bench` and `doctor` take and give. tests/parity checks the numbers."""

import json
import math
import re
import shutil
import statistics

import pytest
from safetensors.numpy import load_file

from support.checkpoints import START, VOCABULARY, edit_json
from support.mock_hub import COMMIT, MODEL, MockHub


@pytest.fixture
def text(tmp_path):
    """100 tokens."""
    (tmp_path / "text.txt").write_text("0123456789" * 10)
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    ("options", "windows", "tokens"),
    [
        # A window holds the start token and 31 of the text's, all of which are scored.
        ("--context 32", 3, 93),
        ("--context 32 --max-windows 2", 2, 62),
        ("--context 512", 1, 100),
    ],
)
def test_eval_cuts_windows(kbit, tiny, text, options, windows, tokens):
    arguments = ["eval", tiny, "--text", text, *options.split()]
    result = kbit.json(*arguments)
    assert (result["windows"], result["tokens"]) == (windows, tokens)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert f"perplexity {result['perplexity']:.4f}" in kbit(*arguments).stdout


def test_eval_saves_logits_but_overwrites_only_when_asked(kbit, tiny, text, tmp_path):
    saved = tmp_path / "logits.safetensors"
    saved.write_text("precious")
    arguments = ["eval", tiny, "--text", text, "--context", 32, "--save-logits", saved]
    assert "--overwrite" in kbit.error(*arguments)
    assert saved.read_text() == "precious"
    kbit(*arguments, "--overwrite")
    tensors = load_file(saved)
    assert (tensors["input_ids"].shape, tensors["input_ids"].dtype) == ((3, 32), "int64")
    assert (tensors["logits"].shape, tensors["logits"].dtype) == ((3, 32, VOCABULARY), "float32")
    assert (tensors["input_ids"][:, 0] == START).all()


def test_eval_of_a_bad_text(kbit, tiny, text):
    text.write_bytes(b"caf\xe9")
    assert f"{text} is not valid UTF-8" in kbit.error("eval", tiny, "--text", text)
    text.write_bytes(b"")
    assert "token" in kbit.error("eval", tiny, "--text", text)
    text.unlink()
    assert str(text) in kbit.error("eval", tiny, "--text", text)


def test_the_other_model_may_split_text_differently(kbit, tiny, text, tmp_path):
    """transformers can change the pre-tokenizer when it saves a quantized copy of a model."""
    other = shutil.copytree(tiny, tmp_path / "other")
    splitting = json.loads((other / "tokenizer.json").read_text())["pre_tokenizer"]
    edit_json(other / "tokenizer.json", pre_tokenizer=splitting | {"add_prefix_space": True})
    text.write_text("0123456789" * 20)
    arguments = ["eval", tiny, "--text", text, "--against"]
    assert kbit.json(*arguments, other)["kl"] == kbit.json(*arguments, tiny)["kl"]


def test_the_limits_of_the_other_model_are_told_apart(kbit, tiny, text, tmp_path):
    text.write_text("0123456789" * 200)
    budget = kbit.json("inspect", tiny, "--context", 1024)["memory"]["total"] + 2_000_000
    arguments = ["eval", tiny, "--text", text, "--max-memory", budget, "--against"]
    message = kbit.error(*arguments, tiny, "--context", 1024)
    assert message.startswith(f"the --against model {tiny} needs")
    assert "--max-model-len" not in message
    kbit(*arguments, tiny, "--context", re.search(r"set --context to (\d+) or less", message)[1])

    short = shutil.copytree(tiny, tmp_path / "short")
    edit_json(short / "config.json", max_position_embeddings=64)
    assert re.match("the --against model .* set --context to 64", kbit.error(*arguments, short))


def test_a_model_is_compared_with_the_same_revision_of_itself(kbit, tiny, text, tmp_path):
    with MockHub(tiny) as hub:
        hub.revisions = {COMMIT}
        online = kbit.with_variables(HF_HOME=tmp_path, HF_HUB_OFFLINE=0, HF_ENDPOINT=hub.url)
        assert online.json("eval", MODEL, "--text", text, "--revision", COMMIT, "--against", MODEL)


def test_tokenize_needs_no_weights(kbit, tiny, text, tmp_path):
    folder = tmp_path / "tokenizer"
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("config.json", "model.*"))
    assert kbit("tokenize", folder, "--prompt", "!#").stdout == f"{START} 0 2\n"
    assert kbit.json("tokenize", folder, "--prompt", "!#", "--no-special-tokens") == {
        "ids": [0, 2],
        "text": "!#",
    }
    assert len(kbit.json("tokenize", folder, "--text", text)["ids"]) == 101


def test_tokenize_takes_one_input(kbit, tiny, text):
    assert "contradicts" in kbit.usage_error("tokenize", tiny, "--prompt", "a", "--text", text)


def test_tokenize_notes_options_for_weights(kbit, tiny):
    result = kbit("tokenize", tiny, "--prompt", "a", "--quant", "none")
    assert "--quant has no effect" in result.stderr


def test_options_that_do_not_suit_the_input_get_a_note(kbit, tiny, text, tmp_path):
    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "Hi"}]')
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    options = ["--chat-template", tmp_path / "t.jinja", "--chat-template-kwargs", "{}"]
    options += ["--allow-special-tokens"]

    def noted(command, *more):
        return re.findall(r"note: (\S+) has no effect", kbit(command, tiny, *options, *more).stderr)

    plain = "--no-special-tokens"
    assert noted("tokenize", "--messages", tmp_path / "chat.json", plain) == [plain]
    assert noted("tokenize", "--prompt", "Hi", plain) == options[::2]
    assert noted("eval", "--text", text) == noted("inspect") == options[::2]


def test_bench_needs_only_a_config(kbit, tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    bench = ["bench", tmp_path, "--load-format", "dummy", "--max-tokens", 4, "--repetitions", 4]
    result = kbit.json(*bench, "--prompt-tokens", 16, "--batch", 2)
    for phase in ("prefill", "decode"):
        samples = result[f"{phase}_samples"]
        assert len(samples) == 4
        assert result[f"{phase}_tokens_per_second"] == pytest.approx(statistics.median(samples))
    assert result["memory_bandwidth_share"] > 0
    assert result["dot_rate_share"] > 0
    assert kbit(*bench, "--prompt-tokens", 0).stdout.startswith("decode:")


def test_bench_counts_no_prefill_work_in_layers_that_share_a_kv_cache(kbit, tmp_path):
    def operations_per_token(shared_layers):
        layer_types = ["sliding_attention", "full_attention"] * (1 + shared_layers // 2)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 64}
        config = sizes | {
            "model_type": "gemma4_text",
            "global_head_dim": 16,
            "hidden_size_per_layer_input": 0,
            "layer_types": layer_types,
            "num_hidden_layers": len(layer_types),
            "num_kv_shared_layers": shared_layers,
        }
        (tmp_path / "config.json").write_text(json.dumps(config))
        work = ["--prompt-tokens", 8, "--max-tokens", 0, "--repetitions", 1]
        result = kbit.json("bench", tmp_path, "--load-format", "dummy", *work)
        return result["prefill_operations_per_second"] / result["prefill_tokens_per_second"]

    assert operations_per_token(4) == pytest.approx(operations_per_token(0))


def test_bench_gives_the_time_by_operation(kbit, tiny):
    bench = ["bench", tiny, "--profile", "--repetitions", 1, "--prompt-tokens", 16]
    result = kbit.json(*bench, "--max-tokens", 4) | kbit.json(*bench, "--train")
    for phase in ("prefill", "decode", "train"):
        shares = result[f"{phase}_profile"]
        assert sum(shares.values()) == pytest.approx(1)
        assert shares.keys() >= {"matmul", "attention", "head"}
        assert ("matmul, backward" in shares) == (phase == "train")


def test_doctor(kbit):
    report = kbit.json("doctor")
    assert report["ok"] is True
    assert report["device"] == "cpu"
    assert report["isa"] in report["isas"]
    assert report["cache"].startswith(kbit.environment["HF_HOME"])
    assert all(report["reasons"].values())
    real = {isa for isa in report["isas"] if not isa.endswith("-twin")}
    assert {check["isa"] for check in report["checks"]} >= real | {report["isa"]}
    assert report["reasons"]["threads"] in kbit("doctor").stdout


def test_an_instruction_set_can_be_forced(kbit, tiny):
    run = ["run", tiny, "Hi", "--max-tokens", 1]
    for isa in kbit.json("doctor")["isas"]:
        assert kbit.with_variables(KBIT_ISA=isa).json(*run)["model"]["isa"] == isa
    assert "KBIT_ISA" in kbit.with_variables(KBIT_ISA="mmx").error(*run)
