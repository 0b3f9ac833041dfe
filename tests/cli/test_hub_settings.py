"""The hub's variables, logins and proxies, compared with huggingface_hub."""

import configparser
import contextlib
import getpass
import importlib.util
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
import time
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _auth

from support.mock_hub import MODEL
from support.program import PATIENCE_SECONDS, Kbit

INSPECT = ["inspect", MODEL]


@pytest.fixture
def online(kbit, hub, tmp_path):
    return kbit.with_variables(HF_HOME=tmp_path, HF_HUB_OFFLINE=0, HF_ENDPOINT=hub.url)


def constants_for(program):
    """huggingface_hub's settings in the program's environment."""
    spec = importlib.util.find_spec("huggingface_hub.constants")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, program.environment, clear=True):
        spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", ["HF_HOME", "HF_HUB_CACHE"])
@pytest.mark.parametrize(
    "value", ["$DISK/a", "${DISK}b/$UNSET/${UNSET}$", "~/$EMPTY-${DISK", f"~{getpass.getuser()}/a"]
)
def test_paths_are_expanded(kbit, name, value):
    program = kbit.with_variables(DISK="/disk$EMPTY", EMPTY="", **{name: value})
    if name == "HF_HOME":
        # huggingface_hub expands this variable twice.
        program = program.with_variables(DISK="/disk")
    assert f"cached in {constants_for(program).HF_HUB_CACHE}," in program.error("inspect", "a/b")


@pytest.mark.parametrize(("own", "older"), [("0", "1"), ("", "1"), ("1", "0"), ("", "0")])
def test_the_first_offline_variable_that_is_set_decides(online, hub, own, older):
    program = online.with_variables(HF_HUB_OFFLINE=own, TRANSFORMERS_OFFLINE=older)
    is_offline = constants_for(program).HF_HUB_OFFLINE
    program(*INSPECT, status=int(is_offline))
    assert bool(hub.authorizations) != is_offline


@pytest.fixture
def log_in(hub, tmp_path, monkeypatch):
    """Has huggingface_hub save a browser login that expires in so many seconds."""
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(tmp_path / "stored_tokens"))

    def save(seconds):
        monkeypatch.setattr(_auth, "_OAUTH_REFRESH_CACHE", None)
        _auth._save_token("hf_other", "zoë's")
        expiry = int(time.time() + seconds)
        _auth._save_token("hf_old", "me", refresh_token="r+/=&%1", expires_at=expiry)
        (tmp_path / "token").write_text("hf_old")

    return save


def saved_login(home):
    stored = configparser.ConfigParser(interpolation=None)
    stored.read(home / "stored_tokens", encoding="utf-8")
    expiry = stored["me"].pop("expires_at", None)
    hours = expiry and round((int(expiry) - time.time()) / 3600)
    return (home / "token").read_text(), hours, {name: dict(stored[name]) for name in stored}


@pytest.mark.parametrize(
    ("seconds", "reply"),
    [(-3600, {"refresh_token": "r2", "expires_in": 360_000}), (3600, {}), (100_000, {})],
)
def test_a_login_is_refreshed_and_saved(online, hub, log_in, tmp_path, seconds, reply):
    hub.token_reply = (200, {"access_token": "hf_new"} | reply)
    log_in(seconds)
    token = huggingface_hub.get_token()
    expected = saved_login(tmp_path), hub.token_requests
    assert (token == "hf_new") == (seconds < 86_400)

    hub.token_requests = []
    log_in(seconds)
    assert "warning" not in online(*INSPECT).stderr
    assert (saved_login(tmp_path), hub.token_requests) == expected
    assert hub.authorizations == {f"Bearer {token}"}
    assert (tmp_path / "stored_tokens").stat().st_mode & 0o777 == 0o600


def test_processes_share_one_refresh(online, hub, log_in, tmp_path):
    hub.token_reply = (200, {"access_token": "hf_new", "expires_in": 360_000})
    log_in(-3600)
    with contextlib.ExitStack() as stack:
        with huggingface_hub.utils.WeakFileLock(tmp_path / "stored_tokens.lock"):
            processes = [stack.enter_context(online.start(*INSPECT)) for _ in range(2)]
            for process in processes:
                assert b"refreshing the hub login" in process.stderr.readline()
        assert [process.wait(PATIENCE_SECONDS) for process in processes] == [0, 0]
    assert len(hub.token_requests) == 1
    assert hub.authorizations == {"Bearer hf_new"}


@pytest.mark.parametrize(
    ("seconds", "reply", "sent"),
    [
        (-3600, (400, {"error": "invalid_grant", "error_description": "r+/=&%1"}), None),
        (3600, (503, {}), "Bearer hf_old"),
        (3600, (200, {"access_token": "hf_new\n[x]"}), "Bearer hf_old"),
    ],
)
def test_a_failed_refresh_loses_nothing(online, hub, log_in, tmp_path, seconds, reply, sent):
    hub.token_reply = reply
    log_in(seconds)
    before = saved_login(tmp_path)
    log = online(*INSPECT).stderr
    assert log.count("cannot refresh the hub login") == 1
    assert ("hf auth login" in log) == (sent is None)
    assert not any(secret in log for secret in ("hf_old", "hf_new", "r+/"))
    assert hub.authorizations == {sent}
    assert saved_login(tmp_path) == before


def test_a_token_from_a_variable_is_not_refreshed(online, hub, log_in):
    log_in(-3600)
    online.with_variables(HF_TOKEN="hf_old")(*INSPECT)
    assert (hub.token_requests, hub.authorizations) == ([], {"Bearer hf_old"})


@contextlib.contextmanager
def tls_relay(certificate, port, is_proxy=False):
    """A TLS server that passes bytes on to one local port. A proxy first answers CONNECT."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))

    def relay(connection, *_):
        with (
            contextlib.suppress(OSError),
            context.wrap_socket(connection, server_side=True) as near,
            socket.create_connection(("127.0.0.1", port)) as far,
        ):
            if is_proxy and near.recv(1 << 16).startswith(b"CONNECT "):
                server.tunnels += 1
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                (far if source is near else near).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        server.tunnels, server.port = 0, server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_an_https_proxy_may_have_a_private_authority(online, hub, tmp_path):
    certificate = tmp_path / "authority" / "own.pem"
    certificate.parent.mkdir()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own"
    command += " -addext subjectAltName=IP:127.0.0.1 -out own.pem -keyout own.key"
    for words in (command, "openssl rehash ."):
        subprocess.run(words.split(), cwd=certificate.parent, check=True, capture_output=True)
    foreign = ("_PROXY", "_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
    direct = Kbit({k: v for k, v in online.environment.items() if not k.upper().endswith(foreign)})
    with (
        tls_relay(certificate, hub.server_port) as secure,
        tls_relay(certificate, secure.port, is_proxy=True) as proxy,
    ):
        program = direct.with_variables(
            HF_ENDPOINT=f"https://127.0.0.1:{secure.port}",
            HTTPS_PROXY=f"https://127.0.0.1:{proxy.port}",
        )
        assert "SSL_CERT_FILE" in program.error(*INSPECT)
        for name, path in {
            "SSL_CERT_FILE": certificate,
            "SSL_CERT_DIR": certificate.parent,
        }.items():
            proxy.tunnels = 0
            program.with_variables(HF_HOME=tmp_path / name, **{name: path})(*INSPECT)
            assert proxy.tunnels > 0
