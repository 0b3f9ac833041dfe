"""Two processes with a GPU each, against one on the reference back end."""

import json
import os
import signal

import numpy as np
import pytest

from support.checkpoints import read_json, write_rows
from support.program import PATIENCE_SECONDS
from support.ranks import LOCAL, launched, marked, process_of_rank, processes_of
from support.serving import COMPLETIONS, message_of, read_to_end, serving, wait_until

EXACT = ["--compute-dtype", "float32"]


def test_each_rank_takes_a_gpu(emulated, tiny):
    # The emulated NCCL refuses two ranks on one card, as the real one does.
    run = ["run", tiny, "Hi", "--raw", "--max-tokens", 4, "--temperature", 0.8, "--seed", 1, *EXACT]
    ours = emulated.json(*run, "-tp", 2, "--device", "cuda")
    assert ours["model"]["device"] == "cuda:0"
    assert ours["ids"] == emulated.json(*run, "--device", "reference")["ids"]
    assert "CUDA_VISIBLE_DEVICES" in emulated.error(*run, "-tp", 2, "--device", "cuda:1")


def test_ranks_may_each_see_one_gpu(emulated, tiny):
    kbit = marked(emulated)
    run = ["run", tiny, "Hi", "--raw", "--max-tokens", 2, *EXACT, "--json"]

    def on_cards(*cards):
        first, second = (
            ["-n", 1, "env", f"KBIT_EMULATED_ONLY_CARD={card}", "kbit", *run, "-tp", 2]
            for card in cards
        )
        quickly = ["--mca", "odls_base_sigkill_timeout", 0]
        with launched(kbit, [*LOCAL, *quickly, *first, ":", *second], text=True) as process:
            return process.communicate(timeout=PATIENCE_SECONDS)

    out, log = on_cards(1, 0)
    assert json.loads(out)["model"]["device"] == "cuda:0", log
    assert json.loads(out)["ids"] == json.loads(kbit(*run, "--device", "reference").stdout)["ids"]
    assert "each rank takes a GPU of its own" in on_cards(1, 1)[1]


def test_training_follows_the_reference(emulated, tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "ab" * n} for n in (2, 3, 4)])
    train = ["train", tiny, "--data", data, "--max-steps", 2, "--logging-steps", 1, *EXACT]

    def figures(*options):
        emulated(*train, "--learning-rate", 0.01, "-o", tmp_path / options[0], *options)
        log = read_json(tmp_path / options[0] / "trainer_state.json")["log_history"]
        return [(entry["loss"], entry["grad_norm"]) for entry in log]

    expected = figures("--device", "reference")
    for option in ("-tp", "-dp"):
        np.testing.assert_allclose(figures(option, 2), expected, rtol=1e-4)
    refusal = emulated.error(*train, "-o", tmp_path / "three", "-dp", 3)
    assert "no cuda:2" in refusal
    assert "--device cpu" in refusal


@pytest.mark.slow
def test_a_sum_that_never_ends_keeps_no_client_waiting(emulated, tiny):
    kbit = marked(emulated)
    with serving(kbit, tiny, "-tp", 2, "--max-model-len", 4096) as server:
        request = {"prompt": "Hi", "max_tokens": 4000, "temperature": 0}
        with server.connect(message_of(COMPLETIONS, request)) as client:
            wait_until(lambda: server.metric("num_requests_running") == 1)
            os.kill(process_of_rank(kbit, 1), signal.SIGKILL)
            assert read_to_end(client).startswith(b"HTTP/1.1 503")
            assert server.process.wait(PATIENCE_SECONDS) == 1
        assert "has died" in server.log()
    wait_until(lambda: not processes_of(kbit))
