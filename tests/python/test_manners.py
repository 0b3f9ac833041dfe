"""Threads, signals, memory and neighbours."""

import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kbit
from support.serving import write_adapter

#: It would take minutes.
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_threads_share_a_model(model):
    def answer(number):
        return model.generate(str(number), max_tokens=20, temperature=1, seed=number)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(24))) == list(map(answer, range(24)))


@pytest.mark.parametrize("job", ["generate", "stream", "train"])
def test_another_thread_runs_and_its_ctrl_c_is_honoured(model, rows, tmp_path, job):
    expected = model.generate("a", max_tokens=5)
    call = {
        "generate": lambda: model.generate("a", **ENDLESS),
        "stream": lambda: list(model.generate("a", stream=True, **ENDLESS)),
        "train": lambda: kbit.train(model, rows, tmp_path, max_steps=10**6),
    }[job]
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        call()
    assert model.generate("a", max_tokens=5) == expected


def test_a_callback_stops_a_run_that_then_resumes(model, rows, tmp_path):
    def stop(entry):
        if entry["step"] == 2:
            raise LookupError

    options = {"max_steps": 6, "logging_steps": 1}
    with pytest.raises(LookupError):
        kbit.train(model, rows, tmp_path / "cut", callback=stop, **options)
    assert list(tmp_path.glob("cut/checkpoint-*"))
    resumed = kbit.train(model, rows, tmp_path / "cut", resume_from_checkpoint=True, **options)
    assert resumed.loss == kbit.train(model, rows, tmp_path / "whole", **options).loss


def test_any_exception_of_a_callback_leaves_a_checkpoint(tiny, rows, tmp_path):
    def fail(entry):
        raise ValueError("mine")

    kbit.train(tiny, rows, tmp_path / "first", max_steps=1)
    with pytest.raises(ValueError, match="mine"):
        kbit.train(tmp_path / "first", rows, tmp_path / "cut", callback=fail, max_steps=9)
    assert list((tmp_path / "cut").glob("checkpoint-*/adapter_model.safetensors"))


def test_a_callback_may_use_the_model(model, rows, tmp_path):
    answers = []

    def answer(_=None):
        answers.append(model.generate("a", max_tokens=9).text)
        assert "".join(model.generate("a", max_tokens=9, stream=True)) == answers[-1]

    answer()
    options = {"max_steps": 3, "logging_steps": 1, "learning_rate": 0.1}
    run = kbit.train(model, rows, tmp_path / "a", callback=answer, **options)
    assert answers == answers[:1] * 4
    assert run.loss == kbit.train(model, rows, tmp_path / "b", **options).loss


def test_a_dropped_stream_frees_the_model(model):
    for _ in model.generate("a", stream=True, **ENDLESS):
        break
    assert model.generate("a", max_tokens=1).ids


def test_closing_a_stream_wakes_its_reader():
    def silent(_on_text, poll):
        while True:
            poll()
            time.sleep(0.01)

    stream = kbit.Stream(silent)
    threading.Timer(0.1, stream.close).start()
    assert list(stream) == []


def test_a_model_with_adapters_can_be_closed_during_a_call(python, tiny, tmp_path):
    script = """
import kbit, sys
model = kbit.load(sys.argv[1])
model.load_adapter(sys.argv[2])
stream = model.generate("a", max_tokens=100_000, ignore_eos=True, stream=True)
next(stream)
model.close()
next(stream)
"""
    python("-c", script, tiny, write_adapter(tmp_path / "adapter", tiny, 4, 0))


def test_close_ends_a_stream(model):
    stream = model.generate("a", stream=True, **ENDLESS)
    next(stream)
    model.close()
    with pytest.raises(kbit.Error, match="closed"):
        list(stream)


def test_training_gives_its_memory_back(model, tmp_path):
    model.generate("a", max_tokens=1)
    before = resident_bytes()
    run = [{"text": "word " * 200}] * 32
    peaks = []
    kbit.train(
        model,
        run,
        tmp_path,
        per_device_train_batch_size=32,
        callback=lambda _: peaks.append(resident_bytes()),
    )
    assert resident_bytes() - before < 0.25 * (max(peaks) - before)


def test_close_frees_the_memory(smollm2):
    model = kbit.load(smollm2)
    model.chat("Hi", max_tokens=2)
    loaded = resident_bytes()
    model.close()
    assert loaded - resident_bytes() > 0.9 * model.memory_bytes
    with pytest.raises(kbit.Error, match="closed"):
        model.chat("Hi")


def test_a_model_stays_in_its_process(python, tiny, model):
    with pytest.raises(kbit.Error, match="pickled"):
        pickle.dumps(model)
    script = """
import kbit, os, sys
model = kbit.load(sys.argv[1], threads=2)
if os.fork() == 0:
    try:
        model.generate("a", max_tokens=1)
    except kbit.Error as failure:
        print(failure)
    print(len(kbit.load(sys.argv[1]).generate("a", max_tokens=3).ids))
else:
    assert os.wait()[1] == 0
    unread = model.generate("a", max_tokens=100_000, stream=True)
"""
    said = python("-c", script, tiny).stdout
    assert "forked" in said
    assert said.endswith("3\n")


@pytest.mark.parametrize("order", ["kbit, torch, transformers", "torch, transformers, kbit"])
def test_it_lives_beside_torch(python, tiny, order):
    script = f"""
import sys, {order}
theirs = transformers.LlamaForCausalLM.from_pretrained(sys.argv[1])(torch.tensor([[1, 2]])).logits
ours = kbit.load(sys.argv[1], quant="none", compute_dtype="float32").logits([1, 2])
print(float((theirs[0] - torch.from_numpy(ours)).abs().max()))
"""
    assert float(python("-c", script, tiny).stdout) < 1e-4


def test_importing_brings_nothing_heavy(python):
    modules = python("-c", "import kbit, sys; print(*sys.modules)").stdout.split()
    assert not {"numpy", "torch", "datasets"} & set(modules)


def test_progress_in_a_notebook_redraws_one_line_without_escapes(python, smollm2):
    script = """
import io, sys
sys.modules["ipykernel"] = sys
import kbit
sys.stderr = io.StringIO(newline="")
kbit.load(sys.argv[1]).perplexity("Some words. " * 400, context=64)
print(repr(sys.stderr.getvalue()))
kbit.set_log_level("warning")
sys.stderr = sys.stdout
kbit.load(sys.argv[1])
"""
    result = python("-c", script, smollm2)
    (shown,) = result.stdout.splitlines()
    assert "\\r" in shown
    assert "\\x1b" not in shown
    assert result.stderr == ""
