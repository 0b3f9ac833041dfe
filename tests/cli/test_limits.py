"""Past a limit the refusal is cheap, and large jobs below the limits work."""

import json
import os
import resource
import shutil
import signal
import subprocess

import pytest

from support.checkpoints import edit_json, write_rows
from support.program import PATIENCE_SECONDS, interrupt
from support.serving import serving, write_adapter

DEEP = "[" * 100_000
HUGE = 1 << 33


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def refusal_under_caps(kbit, *arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    with kbit.start(*arguments, "--threads", 1, preexec_fn=cap) as process:
        log = process.communicate(timeout=PATIENCE_SECONDS)[1].decode()
    assert process.returncode == 1, log
    assert "out of memory" not in log
    return log


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("config.json", HUGE, "more than 32 MB"),
        ("config.json", DEEP, "200 levels"),
        ("generation_config.json", HUGE, "more than 32 MB"),
        ("tokenizer.json", HUGE, "more than 256 MB"),
        ("tokenizer.json", DEEP, "tokenizer.json"),
        ("model.safetensors", HUGE, "model.safetensors"),
        ("config.json", {"num_hidden_layers": 2_000_000_000}, "num_hidden_layers"),
        ("config.json", {"num_attention_heads": 1 << 30}, "num_attention_heads"),
        ("config.json", {"vocab_size": 2_000_000_000}, "2000000000"),
        ("chat_template.jinja", HUGE, "more than"),
        ("chat_template.jinja", "{{" + DEEP, "nested"),
        ("chat_template.jinja", "{{ 'x' * 10**12 }}", "line 1"),
        ("chat_template.jinja", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "line 1"),
        ("chat_template.jinja", "{% for i in range(99999) %}" * 3 + "{% endfor %}" * 3, "steps"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_model_past_a_limit(kbit, copy, name, content, expected):
    if isinstance(content, dict):
        edit_json(copy / name, **content)
    else:
        (copy / name).write_text("{" if content == HUGE else content)
        if content == HUGE:
            os.truncate(copy / name, HUGE)
    assert expected in refusal_under_caps(kbit, "run", copy, "Hi", "--max-model-len", 64)


def test_inputs_past_a_limit(kbit, tiny, tmp_path):
    assert "more than 256 MB" in refusal_under_caps(kbit, "eval", tiny, "--text", "/dev/zero")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "x" * 17_000_000}))
    assert "16 MB" in refusal_under_caps(kbit, "eval", tiny, "--data", tmp_path / "rows.jsonl")


@pytest.mark.slow
def test_32000_tokens_of_context(kbit, tiny):
    text = "".join(chr(33 + i * i % 94) for i in range(32_000))
    answers = [
        kbit.json("run", tiny, text, "--raw", "--max-tokens", 4, "--max-num-batched-tokens", chunk)
        for chunk in (512, 3000)
    ]
    assert len(answers[0]["prompt_ids"]) > 32_000
    assert answers[0]["ids"] == answers[1]["ids"]


def test_a_vocabulary_of_262000(kbit, copy, tmp_path):
    edit_json(copy / "config.json", vocab_size=262_144)
    dummy = ["--load-format", "dummy", "--max-model-len", 2048]
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "word " * 100}] * 2)
    train = ["train", copy, "--data", rows, "-o", tmp_path / "out", *dummy]
    plan = kbit.json(*train, "--dry-run")["memory"]["total"]
    assert kbit.peak_memory(*train) < 1.1 * plan


def test_100_adapters(kbit, tiny, tmp_path):
    folders = [write_adapter(tmp_path / f"a{i}", tiny, 2, i) for i in range(100)]
    with serving(kbit, tiny, "--lora-modules", *(f"{f.name}={f}" for f in folders)) as server:
        answers = [server.complete(model=folder.name)["text"] for folder in folders]
    assert len(set(answers)) > 50
    assert answers[-1] + "\n" == kbit("run", folders[-1], "Hi", "--raw", "--max-tokens", 16).stdout


def test_exporting_an_adapter_takes_no_square_of_its_rank(kbit, tiny, tmp_path):
    rank = 8192
    adapter = write_adapter(tmp_path / "adapter", tiny, rank, 0)
    peak = kbit.peak_memory("export", adapter, "--adapter-only", "-o", tmp_path / "lora.gguf")
    assert peak < 4 * rank**2


def test_a_budget_that_barely_fits(kbit, smollm2):
    context = ["--max-model-len", 1024]
    needed = kbit.json("inspect", smollm2, *context)["memory"]["total"]
    run = ["run", smollm2, "word " * 1000, "--raw", "--ignore-eos", *context, "--max-memory"]
    assert kbit.peak_memory(*run, needed) <= needed
    assert "budget" in kbit.error(*run, needed - 1)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.parametrize("command", ["eval", "bench", "quantize", "export"])
def test_a_signal_ends_a_long_command_and_leaves_nothing(
    kbit, tiny, tmp_path, command, number, status
):
    text, out = tmp_path / "long.txt", tmp_path / "results"
    text.write_text("Some words. " * 40_000)
    out.mkdir()
    calibrate = ["--calibration-data", text, "--calibration-tokens", 400_000]
    options = {
        "eval": ["--text", text, "--save-logits", out / "logits"],
        "bench": ["--repetitions", 100, "--max-tokens", 50_000],
        "quantize": ["-o", out / "model", *calibrate],
        "export": ["-o", out / "model.gguf", *calibrate],
    }[command]
    with kbit.start(command, tiny, *options, stdout=subprocess.DEVNULL) as process:
        assert process.stderr.readline()
        assert interrupt(process, number) == status
    assert list(out.iterdir()) == []
