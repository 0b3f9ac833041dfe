"""What commonly goes wrong gets a message with its cause and its cure, and breaks nothing."""

import os
import shutil
import socket
import subprocess

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache

from support.checkpoints import edit_json
from support.mock_hub import MODEL, WEIGHTS
from support.program import PATIENCE_SECONDS, interrupt
from support.terminal import wait_until

ANSWER = ["Hi", "--max-tokens", 8]


@pytest.fixture
def online(kbit, hub, tmp_path):
    return kbit.with_variables(HF_HOME=tmp_path, HF_HUB_OFFLINE=0, HF_ENDPOINT=hub.url)


@pytest.fixture
def disconnected(online):
    """Shares the cache of `online`. Its hub is a port of ours that takes no connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield online.with_variables(HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}")


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def assert_explains(message, cause, cure):
    assert cause in message
    assert cure in message.partition("; ")[2]


def test_an_unknown_model(online):
    assert_explains(online.error("run", "acme/absent", "Hi"), "acme/absent", "check the name")


def test_an_unknown_revision(online):
    assert_explains(online.error("run", MODEL, "Hi", "--revision", "v9"), "v9", "--revision")


def test_a_folder_that_does_not_exist(kbit, tmp_path):
    assert_explains(kbit.error("run", tmp_path / "absent", "Hi"), "absent", "check the path")


def test_no_network(disconnected):
    assert_explains(disconnected.error("run", MODEL, "Hi"), "127.0.0.1", "check the network")


def test_offline_and_not_cached(kbit):
    message = kbit.error("run", MODEL, "Hi")
    assert MODEL in message
    assert "HF_HUB_OFFLINE" in message


def test_a_downloaded_model_needs_no_network(online, disconnected, hub, tiny):
    expected = online("run", tiny, *ANSWER).stdout
    for program in (online, online, disconnected, online.with_variables(HF_HUB_OFFLINE=1)):
        assert program("run", MODEL, *ANSWER).stdout == expected
    assert hub.weight_offsets == [0]


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json"])
@pytest.mark.parametrize("fraction", [0, 0.001, 0.5])
def test_a_cut_file(kbit, copy, name, fraction):
    content = (copy / name).read_bytes()
    (copy / name).write_bytes(content[: int(fraction * len(content))])
    assert_explains(kbit.error("run", copy, *ANSWER), name, "again")


def test_weights_cut_short_while_in_use(kbit, copy):
    with kbit.start("run", copy, "--max-tokens", 8, stdin=subprocess.PIPE) as process:
        # The prompt is read after loading, and only then are rows of the embedding table.
        assert b"loaded in" in process.stderr.readline()
        os.truncate(copy / WEIGHTS, 0)
        out, log = process.communicate(b"Hi", PATIENCE_SECONDS)
    assert (process.returncode, out) == (1, b"")
    assert log.count(b"error: a weight file was cut short") == 1


def test_an_unsupported_architecture(kbit, copy):
    edit_json(copy / "config.json", model_type="t5", architectures=["T5ForConditionalGeneration"])
    assert_explains(kbit.error("run", copy, *ANSWER), "t5", "llama")


def test_an_unsupported_architecture_is_refused_before_its_weights_are_fetched(online, hub):
    hub.files["config.json"] = b'{"model_type": "t5"}'
    assert "t5" in online.error("run", MODEL, "Hi")
    assert hub.weight_offsets == []


def test_a_prompt_past_the_context(kbit, tiny):
    message = kbit.error("run", tiny, "x" * 64, "--raw", "--max-model-len", 64)
    assert_explains(message, "65", "shorten")
    assert "64" in message


def test_ctrl_c_during_a_download(online, hub, tiny, tmp_path):
    cache = tmp_path / "hub"
    half = hub.stall_after = len(hub.files[WEIGHTS]) // 2
    with online.start("run", MODEL, *ANSWER) as process:
        wait_until(lambda: hub.weight_offsets)
        wait_until(lambda: any(f.stat().st_size > half // 2 for f in cache.rglob("*.incomplete")))
        assert interrupt(process) == 130

    assert try_to_load_from_cache(MODEL, WEIGHTS, cache) is None
    assert scan_cache_dir(cache).warnings == []

    hub.stall_after = None
    assert online("run", MODEL, *ANSWER).stdout == online("run", tiny, *ANSWER).stdout
    assert hub.weight_offsets[1] > half // 2
    assert try_to_load_from_cache(MODEL, WEIGHTS, cache) is not None
    assert list(cache.rglob("*.incomplete")) == []


def test_a_file_cannot_steer_the_terminal(kbit, copy):
    edit_json(copy / "config.json", model_type="é\x1b[2J\x9b2J\x7f", architectures=None)
    message = kbit.error("run", copy, *ANSWER)
    assert "é" in message
    assert not {"\x1b", "\x9b", "\x7f"} & set(message)
