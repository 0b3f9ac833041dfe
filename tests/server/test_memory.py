"""`--max-memory` bounds the whole server, whatever the requests."""

import contextlib
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import edit_json
from support.serving import (
    CHAT,
    COMPLETIONS,
    HI,
    RESPONSES,
    message_of,
    read_to_end,
    serving,
    wait_until,
    write_adapter,
    write_reciter,
)

BUDGET = 80_000_000
LIMITS = ["--max-memory", BUDGET, "--threads", 1]
LISTED = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}


def assert_within_budget(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    # A sanitizer's own memory is in no plan.
    if not re.search("lib[at]san", maps):
        assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 <= BUDGET
    assert server.chat(max_tokens=3, **LISTED)["finish_reason"] == "length"


def status_of(server, path, body):
    """None if the server had refused and closed before the whole request was sent."""
    with contextlib.suppress(ConnectionError):
        return server.request("POST", path, body).status


@pytest.fixture(scope="module")
def tight(kbit, tiny):
    with serving(kbit, tiny, *LIMITS) as server:
        yield server


def chat_of(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


def schema_of(size):
    schema = {"type": "string", "pattern": f"^.{{0,{size}}}$"}
    shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return chat_of("Hi") | {"response_format": shape}


def call_of(size):
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * (size // 4)})}}
    return {"messages": [*HI, {"role": "assistant", "tool_calls": [call]}], "max_tokens": 1}


def stops_of(size):
    stops = [f"{i}".ljust(min(1024, size // 64), "x") for i in range(64)]
    return {"prompt": "Hi", "stop": stops, "n": 128, "max_tokens": 1}


#: Requests that grow with a size, and the largest size that is worth sending.
GROWING = {
    "a word": (CHAT, lambda size: chat_of("a" * size), 15_000_000),
    "white space": ("/tokenize", lambda size: {"prompt": " " * size + "a"}, 4_000_000),
    "spellings": (
        "/tokenize",
        lambda size: {"prompt": "a b" * (size // 3), "return_token_strs": True},
        2_000_000,
    ),
    "ids": ("/detokenize", lambda size: {"tokens": [1] * (size // 3)}, 8_000_000),
    "values": (
        RESPONSES,
        lambda size: {"input": "Hi", "max_output_tokens": 1, "metadata": {"a": [{}] * (size // 4)}},
        4_000_000,
    ),
    "blocks": (
        "/v1/messages/count_tokens",
        lambda size: {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "a" * size}]}],
            "output_config": {"effort": "high"},
        },
        8_000_000,
    ),
    "arguments": (CHAT, call_of, 2_000_000),
    "a schema": (CHAT, schema_of, 300_000),
    "stop strings": (COMPLETIONS, stops_of, 70_000),
}


@pytest.mark.parametrize("name", GROWING)
def test_requests_of_any_size_fit_or_are_refused(tight, name):
    path, make, size = GROWING[name]
    statuses = []
    with ThreadPoolExecutor(4) as pool:
        while 200 not in statuses:
            assert size > 500
            body = json.dumps(make(size))
            statuses += pool.map(status_of, [tight] * 4, [path] * 4, [body] * 4)
            size //= 2
    assert set(statuses) <= {200, 400, 413, 429, None}
    assert_within_budget(tight)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HI, "n": 128, "max_tokens": 1000} | LISTED),
        (COMPLETIONS, {"prompt": "Hi", "n": 128, "max_tokens": 1000, "logprobs": 20}),
        (COMPLETIONS, {"prompt": "a" * 999, "n": 64, "echo": True, "logprobs": 20, "stream": True}),
        (RESPONSES, {"input": "Hi", "max_output_tokens": 5000, "top_logprobs": 20}),
    ],
)
def test_answers_that_could_not_fit_are_refused_before_any_work(tight, path, body):
    before = tight.metric("prompt_tokens_total")
    error = tight.refusal(path, **body)
    assert error["code"] == "insufficient_memory"
    assert "--max-memory" in error["message"]
    assert tight.metric("prompt_tokens_total") == before


def test_the_largest_answers_that_are_accepted_fit(tight):
    for path, body in [
        (CHAT, {"messages": HI, "max_tokens": 40} | LISTED),
        (COMPLETIONS, {"prompt": "Hi", "max_tokens": 40, "logprobs": 20, "ignore_eos": True}),
    ]:
        n = next(n for n in range(128, 0, -8) if status_of(tight, path, body | {"n": n}) == 200)
        assert n >= 48
    assert_within_budget(tight)


def test_memory_that_others_hold_means_try_again(kbit, tiny):
    large = {"messages": HI, "max_tokens": 3000} | LISTED
    endless = {"prompt": "Hi", "max_tokens": 9000, "ignore_eos": True, "n": 100, "stream": True}
    with serving(kbit, tiny, *LIMITS, "--max-num-seqs", 1) as server:
        with (
            server.connect(message_of(COMPLETIONS, endless)) as first,
            server.connect(first.recv(1) and message_of(CHAT, large)),
        ):
            wait_until(lambda: server.metric("num_requests_waiting") == 100)
            assert server.refusal(CHAT, 429, **large)["code"] == "rate_limit_exceeded"
            assert server.request("GET", "/v1/models").status == 200
        wait_until(lambda: status_of(server, CHAT, large | {"stop": "a"}) == 200)


def test_an_answer_of_unusually_long_tokens_ends_at_the_budget(kbit, tmp_path):
    write_reciter(tmp_path, ["x" * 50_000])
    with serving(kbit, tmp_path, *LIMITS) as server:
        error = server.refusal(CHAT, messages=HI, max_tokens=2000, ignore_eos=True)
        assert error["code"] == "insufficient_memory"
        wait_until(server.is_idle)
        assert_within_budget(server)


def test_clients_that_do_not_read_are_dropped_at_the_budget(kbit, tmp_path):
    write_reciter(tmp_path, ["x" * 50_000])
    body = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with serving(kbit, tmp_path, *LIMITS) as server, contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(server.connect(message_of(COMPLETIONS, body), 2048))
        wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 4)
        assert_within_budget(server)


def test_headers_count_too(tight):
    start = b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n" + b"a:\r\n" * 7500 + b"\r\n"
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(tight.connect(start)) for _ in range(100)]
        assert read_to_end(connections[-1]).startswith(b"HTTP/1.1 429")
    wait_until(lambda: status_of(tight, "/v1/completions", {"prompt": "a" * 500}) == 200)
    assert_within_budget(tight)


@pytest.mark.parametrize(("count", "status"), [(2_000_000, 200), (40_000_000, 400)])
def test_a_template_gets_the_memory_that_there_is(kbit, tiny, tmp_path, count, status):
    template = tmp_path / "template.jinja"
    template.write_text("{{ ('x' * (count or 1)) | length }}")
    with serving(kbit, tiny, *LIMITS, "--chat-template", template) as server:
        body = chat_of("Hi") | {"chat_template_kwargs": {"count": count}}
        assert status_of(server, CHAT, body) == status
        assert_within_budget(server)


def test_ordinary_requests_have_room_when_the_context_takes_the_rest(tight):
    context = tight.ready["model"]["context"]
    assert 8000 < context < 131072
    text = "A word or two. " * context
    assert tight.refusal(CHAT, **chat_of(text[: 2 * context]))["code"] == "context_length_exceeded"
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    body = {"messages": HI, "tools": [tool], "max_tokens": 20, "stream": True}
    with ThreadPoolExecutor(48) as pool:
        assert set(pool.map(lambda _: status_of(tight, CHAT, body), range(48))) == {200}
    assert_within_budget(tight)


def test_the_embedding_table_never_becomes_resident(kbit, tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = weights[name].repeat(400, axis=0)
    save_file(weights, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", vocab_size=len(weights[name]))

    def mapped_bytes():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return 1024 * int(re.search(r"RssFile:\s+(\d+)", status)[1])

    with serving(kbit, tmp_path, "--max-model-len", 2048) as server:
        server.complete([1], max_tokens=1)
        before = mapped_bytes()
        server.complete(list(range(0, len(weights[name]), 100)), max_tokens=1)
        assert mapped_bytes() - before < weights[name].nbytes / 10


def test_an_adapter_takes_its_memory_from_the_requests_and_gives_it_back(kbit, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    edit_json(base / "config.json", max_position_embeddings=2048)
    write_adapter(tmp_path / "a", base, 256, 0)

    def room():
        error = server.refusal(CHAT, messages=HI, n=128, max_tokens=1000, **LISTED)
        return float(re.search(r"has ([\d.]+) MB", error["message"])[1])

    with serving(kbit, base, *LIMITS, "--runtime-lora-dir", tmp_path) as server:
        before = room()
        load = {"lora_name": "a", "lora_path": "a"}
        assert server.request("POST", "/v1/load_lora_adapter", load).status == 200
        assert room() < before - 3
        assert server.request("POST", "/v1/unload_lora_adapter", {"lora_name": "a"}).status == 200
        wait_until(lambda: room() == before)
