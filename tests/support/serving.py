"""Runs `kbit serve`, and makes models and adapters whose answers are known."""

import functools
import http.client
import json
import signal
import socket
import tempfile
import time
from contextlib import contextmanager

import jsonschema
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save_file

from support.checkpoints import END, VOCABULARY, edit_json, read_json, write_tiny_model
from support.program import PATIENCE_SECONDS, SHARED_DATA

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES, COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"
HI = [{"role": "user", "content": "Hi"}]
OPENAPI = SHARED_DATA / "openai/openapi.json"


def _with_nulls(schema):
    """The document mixes JSON Schema with OpenAPI 3.0's `nullable`."""
    if isinstance(schema, list):
        return [_with_nulls(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: _with_nulls(value) for key, value in schema.items()}
    return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema


@functools.cache
def _validator(name):
    components = _with_nulls(read_json(OPENAPI)["components"])
    return jsonschema.Draft202012Validator(
        {"$ref": f"#/components/schemas/{name}", "components": components}
    )


def conforms(value, name):
    """Checks `value` against OpenAI's schema of that name, if the document is present."""
    if OPENAPI.exists():
        _validator(name).validate(value)
    return value


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def events_in(text):
    """The data of a whole stream."""
    assert text.endswith("\n\n")
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def message_of(path, body):
    """The bytes of a request."""
    content = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


class Server:
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file
        line = process.stdout.readline()
        assert line, self.log()
        self.ready = json.loads(line)
        self.url, self.port = self.ready["url"], self.ready["port"]

    def log(self):
        self._log_file.seek(0)
        return self._log_file.read().decode(errors="replace")

    @functools.cached_property
    def client(self):
        """The official one, made to check each reply against its own types."""
        return openai.OpenAI(
            base_url=self.url + "/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    @functools.cached_property
    def anthropic(self):
        """Anthropic's official client, which checks each reply likewise."""
        import anthropic  # It takes a second to import, and few tests need it.

        return anthropic.Anthropic(
            base_url=self.url,
            api_key="none",
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    def connect(self, data=b"", receive_buffer=None):
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(PATIENCE_SECONDS)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection

    def request(self, method, path, body=None, **headers):
        """The response, with its body as `text`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        try:
            content = json.dumps(body) if isinstance(body, dict) else body
            names = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, path, content, names)
            response = connection.getresponse()
            response.text = response.read().decode()
            return response
        finally:
            connection.close()

    def post(self, path, **body):
        response = self.request("POST", path, body)
        assert response.status == 200, response.text
        return events_in(response.text) if body.get("stream") else json.loads(response.text)

    def refusal(self, path, status=400, **body):
        response = self.request("POST", path, body)
        assert response.status == status, response.text
        return conforms(json.loads(response.text), "ErrorResponse")["error"]

    def complete(self, prompt="Hi", **body):
        """The first choice, by default a greedy one."""
        return self.post(COMPLETIONS, prompt=prompt, **{"temperature": 0} | body)["choices"][0]

    def chat(self, messages=HI, **body):
        reply = self.post(CHAT, messages=messages, **{"temperature": 0} | body)
        return conforms(reply, "CreateChatCompletionResponse")["choices"][0]

    def metric(self, name, **labels):
        (value,) = [
            sample.value
            for family in text_string_to_metric_families(self.request("GET", "/metrics").text)
            for sample in family.samples
            if sample.name.removeprefix("vllm:") == name and labels.items() <= sample.labels.items()
        ]
        return value

    def is_idle(self):
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(map(self.metric, names))


@contextmanager
def serving(kbit, model, *options):
    """The server, with the model named "m". It must end well, unless the test has ended it."""
    arguments = ["serve", model, "--port", 0, "--json", "--served-model-name", "m", *options]
    with tempfile.TemporaryFile("a+b") as log, kbit.start(*arguments, stderr=log) as process:
        server = Server(process, log)
        yield server
        if process.returncode is None:
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE_SECONDS) == 0, server.log()


def write_adapter(folder, base, rank, seed, **settings):
    """Random LoRA on all linear layers of a Llama, without PyTorch."""
    random = np.random.default_rng(seed)
    tensors = {}
    for key, weight in load_file(base / "model.safetensors").items():
        if key.endswith("_proj.weight"):
            path = "base_model.model." + key.removesuffix(".weight")
            for factor, shape in {"A": (rank, weight.shape[1]), "B": (len(weight), rank)}.items():
                values = random.normal(0, 0.05, shape).astype(np.float32)
                tensors[f"{path}.lora_{factor}.weight"] = values
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 8, "base_model_name_or_path": str(base)}
    config["target_modules"] = sorted({key.split(".")[-3] for key in tensors})
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder


def _byte_level_spelling(data):
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    return "".join(chr(byte if byte in shown else 256 + hidden.index(byte)) for byte in data)


def write_reciter(folder, pieces, template=None, special=()):
    """A model that answers anything with `pieces` (texts or bytes, all different), a token each.

    The id of piece i is VOCABULARY + i. Those that are `special` are special tokens.
    """
    folder.mkdir(exist_ok=True)
    write_tiny_model(folder)
    size = VOCABULARY + len(pieces)
    tokenizer = read_json(folder / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    for token, piece in enumerate(pieces, VOCABULARY):
        spelling = _byte_level_spelling(piece if isinstance(piece, bytes) else piece.encode())
        assert spelling not in vocabulary, f"{piece} is a token already"
        vocabulary[spelling] = token
        if piece in special:
            added = tokenizer["added_tokens"]
            added.append(added[0] | {"id": token, "content": piece})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    # The layers add nothing, so each token alone decides the next.
    tensors = {key: 0 * value for key, value in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"] += 1
    table = tensors["model.embed_tokens.weight"] = np.zeros((size, 128), np.float32)
    head = tensors["lm_head.weight"] = np.zeros((size, 128), np.float32)
    table[:VOCABULARY, 0] = 1
    for step, token in enumerate([*range(VOCABULARY, size), END]):
        head[token, step] = 4
        if token != END:
            table[token, step + 1] = 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", vocab_size=size)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder
