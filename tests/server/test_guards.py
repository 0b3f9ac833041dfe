"""HTTP itself, the limits, who may call, and how the server ends."""

import json
import re
import signal

import pytest

from support.serving import (
    CHAT,
    COMPLETIONS,
    HI,
    conforms,
    message_of,
    read_to_end,
    serving,
    wait_until,
)

ENDLESS = {"prompt": "Hi", "max_tokens": 130000, "ignore_eos": True, "stream": True}
POST = b"POST /v1/completions HTTP/1.1\r\nConnection: close\r\n"


def with_body(body):
    return POST + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 hello\r\n\r\n", 400),
        (POST + b"Content-Length: -1\r\n\r\n", 400),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (POST + b"Content-Length: 99999999\r\n\r\n", 413),
        (POST + b"Transfer-Encoding: chunked\r\n\r\nfffffff\r\n", 413),
        (POST + b"X: y\r\n" * 9000 + b"\r\n", 431),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n1;" + b"x" * 99999, 431),
        (with_body(b""), 400),
        (with_body(b"[]"), 400),
        (with_body(b'{"prompt": "\xff"}'), 400),
        (with_body(b'{"prompt": "\\ud800"}'), 400),
        (with_body(b'{"prompt": "Hi", "temperature": 1e999}'), 400),
        (with_body(b'{"metadata":' + b"[" * 9999), 400),
        (
            with_body(
                json.dumps({"prompt": "Hi", "metadata": dict.fromkeys(range(3000))}).encode()
            ),
            400,
        ),
        (b"GET /\xff/../etc HTTP/1.0\r\n\r\n", 404),
        (b"GET /v1/completions HTTP/1.0\r\n\r\n", 405),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_malformed_request_gets_an_error(server, data, status):
    with server.connect(data) as connection:
        head, _, body = read_to_end(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % status)
    assert conforms(json.loads(body), "ErrorResponse")["error"]["message"]


def test_the_ways_of_sending_a_request(server):
    body = json.dumps({"prompt": "Hi", "temperature": 0}).encode()
    text = json.dumps(server.complete()["text"]).encode()
    ahead = message_of(COMPLETIONS, json.loads(body)) + b"HEAD / HTTP/1.1\r\n\r\n"
    chunked = POST + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    with server.connect(ahead + chunked) as connection:
        answers = read_to_end(connection)
    assert (answers.count(b"HTTP/1.1 200"), answers.count(text), answers.count(b"<html")) == (
        3,
        2,
        0,
    )

    with server.connect(
        POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
    ) as connection:
        assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert text in read_to_end(connection)

    old = message_of(COMPLETIONS, {"prompt": "Hi", "stream": True}).replace(b"1.1", b"1.0", 1)
    with server.connect(old) as connection:
        assert read_to_end(connection).endswith(b"}\n\ndata: [DONE]\n\n")


def test_slow_clients_are_dropped(kbit, tiny):
    with serving(kbit, tiny, "--idle-timeout", 0.3) as server:
        silent, halting = server.connect(), server.connect(POST + b"Content-Length: 9\r\n\r\n{")
        deaf = server.connect(message_of(COMPLETIONS, ENDLESS | {"logprobs": 20, "n": 8}), 2048)
        with silent, halting, deaf:
            assert read_to_end(silent) == b""
            assert read_to_end(halting).startswith(b"HTTP/1.1 408")
            wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 8)
        assert server.is_idle()


def test_bodies_that_wait_are_bounded_together(kbit, tiny):
    def status(server, size=70_000):
        return server.request("POST", COMPLETIONS, {"prompt": "Hi", "user": "x" * size}).status

    with serving(kbit, tiny, "--max-body-size", "300MiB") as server:
        with server.connect(POST + b"Content-Length: %d\r\n\r\n" % (300 << 20)) as large:
            for mebibytes in range(257):
                assert mebibytes != 250 or status(server) == 200
                large.sendall(bytes(1 << 20))
            wait_until(lambda: status(server) == 429)
            assert status(server, 60_000) == 200
        wait_until(lambda: status(server) == 200)


def test_an_api_key_guards_all_that_reaches_the_model(kbit, tiny):
    with serving(kbit.with_variables(VLLM_API_KEY="secret"), tiny) as server:
        for path in (CHAT, "/tokenize", "/detokenize", "/v1/responses", "/v1/load_lora_adapter"):
            assert server.refusal(path, 401, prompt="Hi")["code"] == "invalid_api_key"
        for header, status in [
            ("secret", 401),
            ("Bearer secre", 401),
            ("Bearer ", 401),
            ("bearer secret", 200),
        ]:
            assert server.request("GET", "/v1/models", Authorization=header).status == status
        assert [server.request("GET", path).status for path in ("/", "/health", "/metrics")] == [
            200
        ] * 3
        assert "secret" not in server.log()


@pytest.mark.parametrize("path", ["/", "/page.css", "/page.js", "/marked.js"])
def test_the_page_has_a_content_security_policy(server, path):
    response = server.request("GET", path)
    directives = response.getheader("Content-Security-Policy", "").split("; ")
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(directives)
    assert response.getheader("X-Content-Type-Options") == "nosniff"


def test_the_page_has_its_modules_and_their_licence(server):
    names = {"/"}
    for name in (pending := ["/"]):
        response = server.request("GET", name)
        assert response.status == 200, name
        found = re.findall(r'(?:src="|href="|from "\./)(\w+\.(?:js|css))"', response.text)
        pending += {f"/{file}" for file in found} - names
        names.update(pending)
    assert {"/page.css", "/markdown.js", "/marked.js"} <= names
    assert "Permission is hereby granted" in server.request("GET", "/marked.js").text


def test_other_sites_are_kept_out_unless_allowed(kbit, tiny, server):
    assert server.url.startswith("http://127.0.0.1:")
    site, body = "https://app.test", {"prompt": "Hi"}
    for headers in ({"Origin": site}, {"Origin": "null"}, {"Host": "app.test"}):
        refused = server.request("POST", COMPLETIONS, body, **headers)
        assert (refused.status, refused.getheader("Access-Control-Allow-Origin")) == (403, None)
    assert server.request("POST", COMPLETIONS, body, Origin=server.url).status == 200

    with serving(kbit, tiny, "--allowed-origins", json.dumps([site, "http://b.test"])) as shared:
        asked = shared.request(
            "OPTIONS", CHAT, Origin=site, Access_Control_Request_Headers="authorization"
        )
        assert asked.getheader("Access-Control-Allow-Headers") == "authorization"
        for answer in (
            asked,
            shared.request("POST", COMPLETIONS, body | {"stream": True}, Origin=site),
        ):
            assert (answer.status, answer.getheader("Access-Control-Allow-Origin")) == (200, site)
        assert shared.request("POST", COMPLETIONS, body, Origin=site + ".other.test").status == 403


def test_the_log_holds_no_prompt(server):
    server.chat([{"role": "user", "content": "classified"}], max_tokens=2)
    server.refusal(CHAT, messages="classified")
    assert "serving m, a, b" in server.log()
    assert "classified" not in server.log()


def test_metrics_count_what_was_served(kbit, tiny):
    with serving(kbit, tiny) as server:
        server.post(CHAT, messages=HI, max_tokens=5, n=2, temperature=0)
        assert server.metric("prompt_tokens_total", model_name="m") == 2 * 19
        assert server.metric("generation_tokens_total") == 10
        assert server.metric("request_success_total", finished_reason="length") == 2
        assert server.metric("time_to_first_token_seconds_count") == 2
        assert server.metric("inter_token_latency_seconds_bucket", le="+Inf") == 8
        assert server.metric("request_generation_tokens_bucket", le="1") == 0
        assert server.metric("request_generation_tokens_bucket", le="10") == 2


def test_sigterm_lets_requests_finish(kbit, tiny):
    with serving(kbit, tiny, "--max-num-seqs", 1, "--shutdown-timeout", 600) as server:
        endless, idle = server.connect(message_of(COMPLETIONS, ENDLESS)), server.connect()
        endless.recv(1)
        with (
            idle,
            server.connect(message_of(COMPLETIONS, {"prompt": "Hi", "stream": True})) as queued,
        ):
            wait_until(lambda: server.metric("num_requests_waiting") == 1)
            server.process.send_signal(signal.SIGTERM)
            assert read_to_end(idle) == b""
            with pytest.raises(ConnectionRefusedError):
                server.connect()
            endless.close()
            assert b"[DONE]" in read_to_end(queued)
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_an_endless_request_does_not_keep_the_server(kbit, tiny, number, status):
    with (
        serving(kbit, tiny, "--shutdown-timeout", 0.1) as server,
        server.connect(message_of(COMPLETIONS, ENDLESS)) as connection,
    ):
        connection.recv(1)
        server.process.send_signal(number)
        assert server.process.wait(60) == status


def test_bad_options_are_refused_before_loading(kbit, tiny, server):
    assert "in use" in kbit.error("serve", "missing", "--port", server.port)
    assert "65535" in kbit.error("serve", tiny, "--port", 70000)
    assert "NAME=DIR" in kbit.usage_error("serve", tiny, "--lora-modules", "folder")
    assert "no origin" in kbit.error("serve", tiny, "--port", 0, "--allowed-origins", "app.test")
    assert "two models" in kbit.error("serve", tiny, "--port", 0, "--lora-modules", "a=x", "a=y")
