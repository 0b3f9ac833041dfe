"""/v1/embeddings and /classify. tests/parity/test_embeddings.py checks their values."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from openai.types import CreateEmbeddingResponse
from safetensors.numpy import load_file, save_file

from support.checkpoints import END, START, edit_json
from support.embeddings import (
    CLASSIFY,
    EMBEDDINGS,
    QUERY,
    TEXTS,
    classify,
    embed,
    normalized,
    write_classifier_adapter,
    write_embedding_model,
    write_pooling_config,
)
from support.mock_hub import MODEL, MockHub
from support.serving import (
    CHAT,
    COMPLETIONS,
    HI,
    RESPONSES,
    message_of,
    serving,
    wait_until,
    write_adapter,
)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = write_embedding_model(tmp_path_factory.mktemp("embedder"), tiny)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 160}')
    return folder


@pytest.fixture(scope="module")
def embedder(kbit, model):
    with serving(kbit, model, "--max-num-seqs", 4, "--max-queued-seqs", 2) as running:
        yield running


@pytest.fixture(scope="module")
def mixed_options(tiny, tmp_path_factory):
    """A language model's server that also embeds, with an adapter and two classifiers."""
    root = tmp_path_factory.mktemp("mixed")
    modules = {
        "lora": write_adapter(root / "lora", tiny, 4, 1),
        "three": write_classifier_adapter(root / "three", tiny, 3),
        "one": write_classifier_adapter(root / "one", tiny, 1),
    }
    return ["--pooling", "mean", "--lora-modules", *(f"{k}={v}" for k, v in modules.items())]


@pytest.fixture(scope="module")
def mixed(kbit, tiny, mixed_options):
    with serving(kbit, tiny, *mixed_options) as running:
        yield running


def ids_of(server, text):
    return server.post("/tokenize", prompt=text)["tokens"]


def test_the_openai_client_gets_the_same_floats_in_either_encoding(embedder):
    reply = embedder.post(EMBEDDINGS, input=TEXTS, user="u")
    CreateEmbeddingResponse.model_validate(reply, strict=True)
    tokens = sum(len(text.encode()) + 2 for text in TEXTS)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (tokens, tokens)
    expected = embed(embedder)
    assert_allclose(np.linalg.norm(expected, axis=1), 1, rtol=1e-6)
    # The client asks for base64 by default, which the strict `embedder.client` would refuse.
    client = openai.OpenAI(
        base_url=embedder.url + "/v1",
        api_key="none",
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    for settings in ({}, {"encoding_format": "float"}):
        data = client.embeddings.create(model="m", input=TEXTS, **settings).data
        assert_array_equal(np.float32([item.embedding for item in data]), expected)
    for dimensions in (1, 2, 3):
        (item,) = client.embeddings.create(model="m", input=TEXTS[1], dimensions=dimensions).data
        assert_allclose(item.embedding, normalized(expected[1, :dimensions]), rtol=1e-5)


def test_each_form_of_input(embedder):
    expected = embed(embedder)
    ids = [ids_of(embedder, text) for text in TEXTS]
    assert_array_equal(embed(embedder, ids), expected)
    assert_array_equal(embed(embedder, ids[1]), expected[1:2])
    assert_array_equal(embed(embedder, "Hi", prompt_name="query"), embed(embedder, QUERY + "Hi"))
    assert_array_equal(embed(embedder, "i", prompt="H"), embed(embedder, "Hi"))
    assert_array_equal(embed(embedder, "A", add_special_tokens=False), embed(embedder, ids[0][1:2]))
    assert_array_equal(embed(embedder, None, messages=HI), embed(embedder, "user:Hi"))
    raw = embed(embedder, normalize=False)
    assert np.linalg.norm(raw[0]) > 2
    assert_allclose(normalized(raw), expected, atol=1e-6)


def test_truncation_keeps_the_special_tokens(embedder):
    error = embedder.refusal(EMBEDDINGS, input=["A", "x" * 159])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert "161 tokens" in error["message"]
    for cut, kept in (
        ({"inputs": "x" * 159, "truncate_prompt_tokens": -1}, "x" * 158),
        ({"inputs": "abcdef", "truncate_prompt_tokens": 5}, "abc"),
        ({"inputs": "abcdef", "truncate_prompt_tokens": 5, "truncation_side": "left"}, "def"),
        ({"inputs": [START, 5, 6, END], "truncate_prompt_tokens": 2}, [START, 5]),
    ):
        assert_array_equal(embed(embedder, **cut), embed(embedder, kept))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"input": None}, "input is null"),
        ({"input": []}, "input is []"),
        ({"input": [[]]}, "empty"),
        ({"input": ["a", [1]]}, "either kind"),
        ({"input": [[1], "a"]}, "either kind"),
        ({"input": [258]}, "258"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": [1], "prompt_name": "query"}, "before texts"),
        ({"messages": HI}, "both input and messages"),
        ({"dimensions": 129}, "from 1 to 128"),
        ({"encoding_format": "bytes"}, "float or base64"),
        ({"embed_dtype": "float16"}, "embed_dtype is not supported"),
        ({"endianness": "big"}, "endianness is not supported"),
        ({"prompt_name": "passage"}, "document, query"),
        ({"prompt_name": "query", "prompt": "x"}, "drop one"),
        ({"prompt": "x" * 8193}, "8192"),
        ({"truncate_prompt_tokens": 0}, "is 0"),
        ({"truncate_prompt_tokens": 2}, "leaves no token"),
        ({"truncation_side": "both"}, "right or left"),
        ({"dimension": 3}, "did you mean dimensions"),
    ],
)
def test_bad_requests(embedder, body, expected):
    assert expected in embedder.refusal(EMBEDDINGS, **{"input": "a"} | body)["message"]


def test_a_route_that_does_not_suit_the_model_names_one_that_does(embedder, mixed, server):
    for asked, path, body, expected in (
        (embedder, CHAT, {"messages": HI}, EMBEDDINGS),
        (embedder, COMPLETIONS, {"prompt": "a"}, EMBEDDINGS),
        (embedder, RESPONSES, {"input": "a"}, EMBEDDINGS),
        (embedder, CLASSIFY, {"input": "a"}, EMBEDDINGS),
        (mixed, CHAT, {"model": "three", "messages": HI}, CLASSIFY),
        (mixed, EMBEDDINGS, {"model": "one", "input": "a"}, CLASSIFY),
        (server, CLASSIFY, {"input": "a"}, CHAT),
        (server, EMBEDDINGS, {"input": "a"}, "--pooling last"),
    ):
        error = asked.refusal(path, **body)
        assert (expected in error["message"], error["param"]) == (True, "model")


def test_only_models_that_generate_log_sampling_defaults(embedder, mixed):
    assert "sampling defaults" not in embedder.log()
    assert "sampling defaults of m, lora:" in mixed.log()


def test_classify_has_the_shape_of_vllms_response(mixed):
    reply = mixed.post(CLASSIFY, model="three", input=TEXTS[:2])
    assert (reply["object"], reply["model"], reply["id"][:9]) == ("list", "three", "classify-")
    assert reply["usage"]["prompt_tokens"] == 2 + len(TEXTS[0] + TEXTS[1])
    probs = reply["data"][1].pop("probs")
    assert reply["data"][1] == {"index": 1, "label": f"LABEL_{np.argmax(probs)}", "num_classes": 3}
    assert sum(probs) == pytest.approx(1)


def test_results_do_not_depend_on_the_batch(kbit, tiny, mixed, mixed_options):
    calls = [(embed, "m"), (embed, "lora"), (classify, "three"), (classify, "one")]
    alone = [np.concatenate([call(mixed, t, model=name) for t in TEXTS]) for call, name in calls]
    assert not np.allclose(alone[0], alone[1], atol=1e-3)
    text = mixed.complete(max_tokens=20)["text"]
    # The small cache and the odd chunks preempt and split the sequences.
    limits = ["--max-num-batched-tokens", 37, "--kv-cache-memory-bytes", "200kB"]
    with serving(kbit, tiny, *mixed_options, *limits) as tight, ThreadPoolExecutor(8) as pool:
        for server in (mixed, tight):
            answer = pool.submit(server.complete, max_tokens=20)
            results = [pool.submit(call, server, TEXTS * 2, model=name) for call, name in calls]
            for result, expected in zip(results, alone, strict=True):
                assert_array_equal(result.result(), np.tile(expected, (2, 1)))
            assert answer.result()["text"] == text


def test_a_shared_prompt_comes_from_the_prefix_cache(embedder):
    first, second = (
        embedder.post(EMBEDDINGS, input="Why?", prompt_name="query", cache_salt="s") for _ in "ab"
    )
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, second)]
    assert (cached, first["data"]) == ([0, 32], second["data"])


def test_a_request_may_have_more_inputs_than_the_queue_has_places(embedder):
    before = embedder.metric("prompt_tokens_total")
    assert_array_equal(
        embed(embedder, ["A", "B"] * 20), np.tile(embed(embedder, ["A", "B"]), (20, 1))
    )
    assert embedder.metric("prompt_tokens_total") == before + 42 * 3
    assert embedder.is_idle()


def test_others_overtake_a_large_request_which_ends_with_its_connection(kbit, deep):
    with serving(kbit, deep, "--pooling", "mean", "--max-num-batched-tokens", 32) as server:
        with server.connect(message_of(EMBEDDINGS, {"input": ["x" * 30] * 2048})):
            wait_until(lambda: server.metric("prompt_tokens_total") > 0)
            assert server.complete(max_tokens=2)["text"]
            assert len(embed(server, "A")) == 1
        wait_until(server.is_idle)
        ended = [
            server.metric("request_success_total", finished_reason=r) for r in ("abort", "stop")
        ]
        assert sum(ended) == 2049
        assert ended[0] > 0


def test_the_key_and_the_memory_limit_apply(kbit, tiny, tmp_path):
    wide = write_classifier_adapter(tmp_path, tiny, 2048)
    options = ["--pooling", "last", "--api-key", "k", "--max-memory", "200MB"]
    with serving(kbit, tiny, *options, "--lora-modules", f"wide={wide}") as server:
        for path, name in ((EMBEDDINGS, "m"), (CLASSIFY, "wide")):
            body = {"model": name, "input": "a"}
            assert server.request("POST", path, body).status == 401
            assert server.request("POST", path, body, Authorization="Bearer k").status == 200
        body["input"] = ["a"] * 2048
        refusal = server.request("POST", CLASSIFY, body, Authorization="Bearer k")
        assert json.loads(refusal.text)["error"]["code"] == "insufficient_memory"


def test_values_that_are_not_finite_fail_only_their_request(kbit, tiny, tmp_path):
    tensors = load_file(write_embedding_model(tmp_path, tiny) / "model.safetensors")
    tensors["embed_tokens.weight"][7] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with serving(kbit, tmp_path) as server:
        assert "not finite" in server.refusal(EMBEDDINGS, 500, input=[[1], [7]])["message"]
        assert np.isfinite(embed(server, [1])).all()


def test_a_model_from_the_hub_and_its_quantized_copy(kbit, model, embedder, tiny, tmp_path):
    with MockHub(model) as hub:
        online = kbit.with_variables(HF_HOME=tmp_path, HF_HUB_OFFLINE=0, HF_ENDPOINT=hub.url)
        for _ in range(2):
            online("quantize", MODEL, "-o", tmp_path / "nf4", "--overwrite")
    assert not list(tmp_path.glob("nf4/*.old"))
    expected = embed(embedder, "Hi", prompt_name="query")
    for name in (MODEL, tmp_path / "nf4"):
        with serving(kbit.with_variables(HF_HOME=tmp_path), name) as server:
            assert_array_equal(embed(server, "Hi", prompt_name="query"), expected)
    # A language model that replaces it must not inherit its pooling.
    kbit("quantize", tiny, "-o", tmp_path / "nf4", "--overwrite")
    kbit("run", tmp_path / "nf4", "Hi", "--max-tokens", 1)


def test_what_would_give_other_embeddings_is_refused(kbit, tiny, tmp_path):
    def refusal(name, file="config.json", config=None, **settings):
        folder = write_embedding_model(tmp_path / name, tiny, **settings)
        (folder / "sentence_bert_config.json").write_text("{}")
        edit_json(folder / file, **config or {})
        return kbit.error("serve", folder, "--port", 0)

    assert "models.Dense" in refusal("dense", modules=("Pooling", "Dense", "Normalize"))
    assert "is cls" in refusal("cls", mode="cls_token")
    assert "mean and lasttoken" in refusal("two", pooling_mode_mean_tokens=True)
    for key, value in {
        "is_causal": False,
        "use_bidirectional_attention": True,
        "auto_map": {"AutoModel": "modeling.Bidirectional"},
    }.items():
        assert key in refusal(key, config={key: value})
    for key, value in {"do_lower_case": True, "config_args": {"is_causal": False}}.items():
        assert key in refusal(key, "sentence_bert_config.json", {key: value})


def test_a_base_model_needs_a_pooling_and_generates_nothing(kbit, tiny, tmp_path):
    folder = write_embedding_model(tmp_path / "base", tiny)
    (folder / "modules.json").unlink()
    edit_json(folder / "config.json", architectures=["LlamaModel"])
    assert "--pooling last" in kbit.error("serve", folder, "--port", 0)
    assert "cannot generate" in kbit.error("run", folder, "Hi")
    assert "embedding model" in kbit.error("export", folder, "-o", tmp_path / "model.gguf")
    assert kbit.json("inspect", folder)["modules"][-1]["name"] == "norm"
    adapter = write_classifier_adapter(tmp_path / "adapter", tiny, 2)
    assert "does not apply" in kbit.error("serve", adapter, "--pooling", "last", "--port", 0)


def test_an_adapter_brings_its_own_pooling(kbit, tiny, mixed, tmp_path):
    write_pooling_config(write_adapter(tmp_path, tiny, 4, 1), "mean_tokens")
    with serving(kbit, tiny, "--lora-modules", f"own={tmp_path}") as server:
        assert_array_equal(embed(server, model="own"), embed(mixed, model="lora"))
        assert "--pooling" in server.refusal(EMBEDDINGS, input="a")["message"]


def test_the_only_model_cannot_be_unloaded(kbit, tiny, tmp_path):
    adapter = write_classifier_adapter(tmp_path / "three", tiny, 3)
    with serving(kbit, adapter, "--runtime-lora-dir", tmp_path) as server:
        unloading = server.request("POST", "/v1/unload_lora_adapter", {"lora_name": "m"})
        assert len(server.post(CLASSIFY, input="a")["data"]) == 1
        assert unloading.status == 400
        assert "only model" in unloading.text
