"""A request's answer is its own, whatever else the server is doing."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import write_rows
from support.serving import CHAT, COMPLETIONS, HI, message_of, serving, wait_until, write_adapter

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ENDLESS = {"prompt": "Hi", "max_tokens": 130000, "ignore_eos": True}
LONG = "".join(random.Random(0).choices("abcdef ", k=300))


def mixed_request(seed):
    rng = random.Random(seed)
    text = LONG[: rng.randrange(1, 150)] + str(seed % 5)
    body = {"model": rng.choice("mabc"), "seed": seed, "max_tokens": rng.randrange(60, 200)}
    body |= rng.choice(
        [
            {"temperature": 0},
            {"top_p": 0.8, "n": 2},
            {"top_k": 9, "repetition_penalty": 1.3, "stop": "zz"},
            {"presence_penalty": 1, "logit_bias": {"5": 3}},
            {"response_format": {"type": "json_object"}},
        ]
    )
    if seed % 2:
        return CHAT, body | {"messages": [{"role": "user", "content": text}], "logprobs": True}
    return COMPLETIONS, body | {"prompt": text, "logprobs": 1, "echo": seed % 4 == 0}


@pytest.mark.parametrize(
    ("arithmetic", "limits"),
    [([], []), (["--quant", "int8", "--kv-cache-dtype", "int8"], ["--max-loras", 2])],
)
def test_64_mixed_requests_in_a_small_cache(kbit, tiny, adapters, arithmetic, limits):
    requests = [mixed_request(seed) for seed in range(64)]
    with serving(kbit, tiny, *adapters, *arithmetic, "--no-enable-prefix-caching") as alone:
        expected = [alone.post(path, **body)["choices"] for path, body in requests]
        assert alone.metric("prefix_cache_hits_total") == alone.metric("num_preemptions_total") == 0
    small = ["--kv-cache-memory-bytes", "500kB", "--max-num-batched-tokens", 48, *limits]
    with (
        serving(kbit, tiny, *adapters, *arithmetic, *small) as busy,
        ThreadPoolExecutor(64) as pool,
    ):
        answers = list(pool.map(lambda r: busy.post(r[0], **r[1])["choices"], requests))
        assert busy.metric("num_preemptions_total") > 0
        assert busy.metric("prefix_cache_hits_total") > 0
        assert busy.is_idle()
    assert answers == expected


def test_adapters_are_those_of_kbit_run(kbit, tiny, adapters, server):
    answers = {server.complete(model="m")["text"]}
    for name, _, folder in (module.partition("=") for module in adapters[2:]):
        expected = kbit.json("run", folder, "Hi", "--raw", "--max-tokens", 16)["text"]
        assert server.complete(model=name)["text"] == expected
        answers.add(expected)
    assert len(answers) == 4


def test_the_prefix_cache_goes_by_an_adapters_content(kbit, tiny, tmp_path):
    def ask(server, model):
        reply = server.post(COMPLETIONS, model=model, prompt=LONG, temperature=0, logprobs=2)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    folders = [write_adapter(tmp_path / name, tiny, 4, ord(name)) for name in "ABN"]
    modules = ["--lora-modules", *(f"{folder.name}={folder}" for folder in folders)]
    with serving(kbit, tiny, *modules, "--no-enable-prefix-caching") as server:
        cold = {model: ask(server, model)[0] for model in "mABN"}
    assert len(set(map(repr, cold.values()))) == 4

    with serving(kbit, tiny, *modules[:3], "--runtime-lora-dir", tmp_path) as server:
        for cached in (0, 288):
            assert [ask(server, model) for model in "mAB"] == [
                (cold[model], cached) for model in "mAB"
            ]
        shutil.copytree(tmp_path / "N", tmp_path / "A", dirs_exist_ok=True)
        assert "loaded already" in server.refusal(LOAD, lora_name="A", lora_path="A")["message"]
        for name, path in [("A", "A"), ("twin", str(tmp_path / "B"))]:
            body = {"lora_name": name, "lora_path": path, "load_inplace": True}
            assert server.request("POST", LOAD, body).status == 200
        assert ask(server, "A") == (cold["N"], 0)
        assert ask(server, "twin") == (cold["B"], 288)


def test_an_unloaded_adapter_finishes_its_requests(kbit, tiny, tmp_path):
    adapter = write_adapter(tmp_path / "a", tiny, 4, 0)
    with serving(
        kbit,
        tiny,
        "--lora-modules",
        f"a={adapter}",
        "--runtime-lora-dir",
        tmp_path,
        "--max-num-seqs",
        1,
    ) as server:
        expected = server.complete(model="a")
        with ThreadPoolExecutor() as pool, server.connect(message_of(COMPLETIONS, ENDLESS)):
            wait_until(lambda: server.metric("num_requests_running") == 1)
            queued = pool.submit(server.complete, model="a")
            wait_until(lambda: server.metric("num_requests_waiting") == 1)
            assert server.request("POST", UNLOAD, {"lora_name": "a"}).status == 200
            assert server.refusal(COMPLETIONS, 404, model="a", prompt="Hi")
        assert queued.result() == expected
        assert server.refusal(UNLOAD, 404, lora_name="m")


def test_loading_is_off_or_confined(kbit, tiny, server, tmp_path):
    assert (
        "--runtime-lora-dir" in server.refusal(LOAD, 404, lora_name="x", lora_path="x")["message"]
    )
    assert server.refusal(UNLOAD, 404, lora_name="a")
    root = tmp_path / "root"
    outside = write_adapter(tmp_path / "root-2", tiny, 4, 0)
    (root / "files").mkdir(parents=True)
    (root / "folder").symlink_to(outside)
    for file in outside.iterdir():
        (root / "files" / file.name).symlink_to(file)
    with serving(kbit, tiny, "--runtime-lora-dir", root) as confined:
        for path in ("../root-2", str(outside), "folder", "missing", "someone/model"):
            assert (
                confined.refusal(LOAD, 404, lora_name="x", lora_path=path)["param"] == "lora_path"
            )
        assert "link" in confined.refusal(LOAD, lora_name="x", lora_path="files")["message"]
        assert (
            "base model"
            in confined.refusal(
                LOAD, lora_name="m", lora_path=str(shutil.copytree(outside, root / "copy"))
            )["message"]
        )
        assert [model.id for model in confined.client.models.list()] == ["m"]


def test_an_adapter_that_does_not_match_is_refused(kbit, tiny, tmp_path):
    weights = write_adapter(tmp_path / "a", tiny, 4, 0) / "adapter_model.safetensors"
    save_file(
        {key.replace("layers.1", "layers.7"): v for key, v in load_file(weights).items()}, weights
    )
    assert "layers.7" in kbit.error(
        "serve", tiny, "--port", 0, "--lora-modules", f"a={weights.parent}"
    )
    with serving(kbit, tiny, "--runtime-lora-dir", tmp_path) as server:
        assert "layers.7" in server.refusal(LOAD, lora_name="a", lora_path="a")["message"]


def test_an_adapter_of_other_weights_is_not_served_silently(kbit, tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    save_file({key: 2 * value for key, value in weights.items()}, other / "model.safetensors")
    write_rows(tmp_path / "rows.jsonl", [{"text": "Hello"}])
    kbit("train", other, "--data", tmp_path / "rows.jsonl", "-o", tmp_path / "a", "--max-steps", 1)
    options = ["--lora-modules", f"early={tmp_path / 'a'}", "--runtime-lora-dir", tmp_path]
    with serving(kbit, tiny, *options) as server:
        assert server.request("POST", LOAD, {"lora_name": "late", "lora_path": "a"}).status == 200
        assert "warning: early: " in server.log()
        assert "warning: late: " in server.log()


def test_a_client_that_leaves_frees_its_blocks(kbit, tiny):
    with serving(kbit, tiny, "--max-num-seqs", 2, "--max-queued-seqs", 1) as server:
        streamed = server.connect(message_of(COMPLETIONS, ENDLESS | {"stream": True}))
        assert streamed.recv(12) == b"HTTP/1.1 200"
        whole = server.connect(message_of(COMPLETIONS, ENDLESS))
        wait_until(lambda: server.metric("num_requests_running") == 2)
        queued = server.connect(message_of(COMPLETIONS, ENDLESS))
        wait_until(lambda: server.metric("num_requests_waiting") == 1)
        assert server.metric("kv_cache_usage_perc") > 0

        full = server.request("POST", CHAT, {"messages": HI})
        assert (full.status, full.getheader("Retry-After")) == (429, "1")
        assert json.loads(full.text)["error"]["type"] == "rate_limit_error"
        assert "asks for 4" in server.refusal(CHAT, messages=HI, n=4)["message"]

        for count, connection in enumerate((queued, whole, streamed), 1):
            connection.close()
            wait_until(
                lambda n=count: server.metric("request_success_total", finished_reason="abort") == n
            )
        assert server.is_idle()
        assert server.metric("prompt_tokens_total") == 6
        assert server.complete()["finish_reason"] == "length"


def test_a_long_prompt_lets_a_stream_go_on(kbit, tiny):
    """The order of one stream's chunks shows which steps the two prompts shared."""
    with serving(kbit, tiny, "--max-num-batched-tokens", 33) as server:
        chunks = server.post(
            COMPLETIONS, prompt=[[1], [2] * 320], max_tokens=20, temperature=0, stream=True
        )
    assert [chunk["choices"][0]["index"] for chunk in chunks[:-1]].index(1) == 10


def test_the_cache_size_is_checked(kbit, tiny):
    small = ["--port", 0, "--kv-cache-memory-bytes", "64KiB"]
    assert "holds 64 tokens" in kbit.error("serve", tiny, *small, "--max-model-len", 65)
    assert "leaves" in kbit.error("serve", tiny, "--port", 0, "--kv-cache-memory-bytes", "900TB")
    for dtype, tokens in [("auto", 1024), ("int8", 1920)]:
        with serving(
            kbit, tiny, "--kv-cache-memory-bytes", "1MiB", "--kv-cache-dtype", dtype
        ) as server:
            assert server.ready["cache_tokens"] == server.ready["model"]["context"] == tokens
