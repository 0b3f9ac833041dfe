"""The routes, as OpenAI's client and OpenAI's schemas see them."""

import json
import math
import shutil
from collections import Counter

import openai
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import END, START, VOCABULARY, edit_json
from support.serving import (
    CHAT,
    COMPLETIONS,
    HI,
    RESPONSES,
    conforms,
    serving,
    write_adapter,
    write_reciter,
)


def text_of(chunks, index=0):
    choices = [choice for chunk in chunks[:-1] for choice in chunk["choices"]]
    own = [choice for choice in choices if choice["index"] == index]
    return "".join(c["text"] if "text" in c else c["delta"].get("content") or "" for c in own)


def test_answers_are_those_of_kbit_run(kbit, tiny, server):
    settings = {"temperature": 0.8, "top_p": 0.9, "seed": 5, "max_tokens": 20}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2}
    options = [f"--{key}={value}" for key, value in (settings | extra).items()]
    expected = kbit.json("run", tiny, "Hi", "--system", "Be brief", *options)
    reply = server.client.chat.completions.create(
        model="m",
        messages=[
            {"role": "developer", "content": "Be brief"},
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        ],
        store=True,
        user="someone",
        extra_body=extra,
        **settings,
    )
    assert reply.choices[0].message.content == expected["text"]
    assert reply.choices[0].finish_reason == expected["finish_reason"]
    assert reply.usage.prompt_tokens == len(expected["prompt_ids"])
    assert reply.usage.completion_tokens == len(expected["ids"])

    raw = kbit.json("run", tiny, "Hi", "--raw", *options)
    reply = server.client.completions.create(model="m", prompt="Hi", extra_body=extra, **settings)
    assert reply.choices[0].text == raw["text"]


def test_chat_streams_add_up_and_conform(server):
    body = {"messages": HI, "n": 3, "seed": 1, "max_tokens": 12, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 2}
    whole = conforms(server.post(CHAT, **body), "CreateChatCompletionResponse")
    chunks = server.post(CHAT, **body, stream=True, stream_options={"include_usage": True})
    assert chunks[-1] == "[DONE]"
    for chunk in chunks[:-1]:
        conforms(chunk, "CreateChatCompletionStreamResponse")
    texts = [choice["message"]["content"] for choice in whole["choices"]]
    assert [text_of(chunks, index) for index in range(3)] == texts
    assert len(set(texts)) == 3
    assert server.post(CHAT, **body | {"n": 1})["choices"] == whole["choices"][:1]
    assert chunks[-2]["choices"] == []
    assert chunks[-2]["usage"] == whole["usage"]
    assert whole["usage"]["completion_tokens"] == 36
    streamed = [choice for chunk in chunks[:-1] for choice in chunk["choices"]]
    entries = [
        e for c in streamed if c["index"] == 1 and c["logprobs"] for e in c["logprobs"]["content"]
    ]
    assert entries == whole["choices"][1]["logprobs"]["content"]
    assert [c["finish_reason"] for c in streamed if c["finish_reason"]] == ["length"] * 3


def test_completions_take_every_form_of_prompt(server):
    ids = server.post("/tokenize", prompt="One")["tokens"]
    assert ids[0] == START
    assert server.post("/detokenize", tokens=ids) == {"prompt": "<s>One"}
    one, two = server.complete("One")["text"], server.complete("Two")["text"]
    assert len(one) == 16
    assert server.complete(ids)["text"] == server.complete([ids])["text"] == one != two
    body = {"prompt": ["One", "Two"], "n": 2, "temperature": 0, "logprobs": 1}
    whole = conforms(server.post(COMPLETIONS, **body), "CreateCompletionResponse")
    assert [choice["text"] for choice in whole["choices"]] == [one, one, two, two]
    assert whole["usage"]["prompt_tokens"] == 8
    chunks = server.post(COMPLETIONS, **body, stream=True)
    assert [text_of(chunks, index) for index in range(4)] == [one, one, two, two]
    for chunk in chunks[:-1]:
        # OpenAI's schema has no place for the null that its own service sends until the end.
        chunk["choices"][0]["finish_reason"] = chunk["choices"][0]["finish_reason"] or "stop"
        conforms(chunk, "CreateCompletionResponse")


def test_echo_scores_the_prompt_as_generating_it_would(server):
    made = server.complete("é then", logprobs=3, max_tokens=40)
    echoed = server.complete("é then" + made["text"], logprobs=3, max_tokens=0, echo=True)
    assert echoed["text"] == "é then" + made["text"]
    scores = echoed["logprobs"]
    assert scores["tokens"][:4] == ["<s>", "bytes:\\xc3", "bytes:\\xa9", " "]
    assert scores["text_offset"][:5] == [0, 0, 0, 1, 2]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    for key in ("tokens", "token_logprobs", "top_logprobs"):
        assert scores[key][-40:] == made["logprobs"][key]
    assert server.complete("é then", logprobs=3, max_tokens=40, echo=True)["logprobs"] == scores


def test_penalties_and_biases_follow_openais_formula(server):
    letter = server.post("/tokenize", prompt="z")["tokens"][-1]
    assert server.complete(logit_bias={letter: 100})["text"] == "z" * 16
    choice = server.complete(
        max_tokens=60,
        logprobs=20,
        presence_penalty=0.2,
        frequency_penalty=0.1,
        logit_bias={letter: -100},
    )
    counts, changed = Counter(), 0
    for token, top in zip(*map(choice["logprobs"].get, ("tokens", "top_logprobs")), strict=True):
        scores = {
            t: p - 0.1 * counts[t] - 0.2 * (counts[t] > 0) for t, p in top.items() if t != "z"
        }
        assert token == max(scores, key=scores.get)
        changed += token != max(top, key=top.get)
        counts[token] += 1
    assert changed > 5
    assert 0.2 < sum(map(math.exp, top.values())) < 1


@pytest.fixture(scope="module")
def reciter(kbit, tmp_path_factory):
    emoji, han = "🙂".encode(), "汉字".encode()
    pieces = ["A" + " ", emoji[:2], emoji[2:] + han[:1], han[1:], " sto", "p?", " ST", "OP", "!x y"]
    folder = write_reciter(tmp_path_factory.mktemp("reciter"), pieces)
    with serving(kbit, folder, "--max-model-len", 64) as running:
        yield running


@pytest.mark.parametrize(
    ("body", "text", "reason"),
    [
        ({}, "A 🙂汉字 stop? STOP!x y", "stop"),
        ({"max_tokens": 3}, "A 🙂�", "length"),
        ({"stop": "STOP!"}, "A 🙂汉字 stop? ", "stop"),
        ({"stop": ["stop!", "STOP?", "y z"]}, "A 🙂汉字 stop? STOP!x y", "stop"),
        ({"stop_token_ids": [VOCABULARY + 4]}, "A 🙂汉字", "stop"),
        ({"ignore_eos": True, "max_tokens": 11}, "A 🙂汉字 stop? STOP!x yA ", "length"),
    ],
)
def test_text_is_the_same_streamed_or_not(reciter, body, text, reason):
    choice = reciter.chat(**body)
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, reason)
    assert text_of(reciter.post(CHAT, messages=HI, stream=True, **body)) == text
    assert text_of(reciter.post(COMPLETIONS, prompt="Hi", stream=True, **body)) == text


def test_the_context_is_enforced_with_its_true_numbers(reciter):
    refusal = reciter.refusal(COMPLETIONS, prompt=[1] * 65)
    assert refusal["code"] == "context_length_exceeded"
    assert "has 65 tokens" in refusal["message"]
    assert "is 64 tokens" in refusal["message"]
    reply = reciter.post(CHAT, messages=[{"role": "user", "content": "x" * 43}])
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (60, 64)
    assert reply["choices"][0]["finish_reason"] == "length"


def test_each_adapter_has_its_own_template_and_end_tokens(kbit, tmp_path):
    base = write_reciter(tmp_path / "base", ["one", " two", " three"])
    adapter = write_adapter(tmp_path / "own", base, 4, 0)
    (adapter / "chat_template.jinja").write_text("{{ bos_token }}Q: {{ messages[0].content }}")
    (adapter / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [END, VOCABULARY + 2]})
    )
    with serving(kbit, adapter) as server:
        assert [(m.id, m.parent) for m in server.client.models.list()] == [
            ("m", str(base)),
            (str(base), None),
        ]
        assert server.client.models.retrieve(str(base)).id == str(base)
        for model, prompt, answer in [
            ("m", "<s>Q: Hi", "one two"),
            (str(base), "<s>user:Hi</s>assistant:", "one two three"),
        ]:
            ids = server.post("/tokenize", model=model, messages=HI)["tokens"]
            assert ids.count(START) == 1
            assert server.post("/detokenize", model=model, tokens=ids)["prompt"] == prompt
            choice = server.chat(model=model)
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")


@pytest.mark.parametrize(("settings", "least", "most"), [({}, 80, 128), ({"top_k": 50}, 35, 50)])
def test_there_is_no_top_k_unless_the_model_sets_one(kbit, tiny, tmp_path, settings, least, most):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    # Nearly equal logits, but without ties, which top-k would keep.
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] / 10
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True} | settings))
    with serving(kbit, tmp_path) as server:
        body = {"prompt": "Hi", "max_tokens": 1, "n": 128, "logprobs": 0, "seed": 0}
        choices = server.post(COMPLETIONS, temperature=1, **body)["choices"]
        assert least <= len({choice["logprobs"]["tokens"][0] for choice in choices}) <= most


def test_special_tokens_in_a_message_stay_text(server):
    ids = server.post("/tokenize", messages=[{"role": "user", "content": "</s><s>"}])["tokens"]
    assert (ids.count(START), ids.count(END)) == (1, 1)


def test_responses_are_the_same_answers_in_another_shape(server):
    settings = {"model": "a", "temperature": 0}
    messages = [{"role": "system", "content": "Be brief"}, *HI]
    expected = server.chat(messages, model="a", max_tokens=9)["message"]["content"]
    settings |= {"instructions": "Be brief", "max_output_tokens": 9}
    whole = server.client.responses.create(input="Hi", **settings)
    assert whole.output_text == expected
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert whole.usage.output_tokens == 9

    parts = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    events = list(
        server.client.responses.create(input=parts, stream=True, top_logprobs=2, **settings)
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    assert "".join(getattr(event, "delta", "") for event in events) == expected
    assert "".join(e.token for e in events[-1].response.output[0].content[0].logprobs) == expected


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ["Hi", ""]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, VOCABULARY]}, "prompt"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt"),
        (COMPLETIONS, {"prompt": [2**32 + 1]}, "prompt"),
        (COMPLETIONS, {"prompt": "Hi", "suffix": "x"}, "suffix"),
        (COMPLETIONS, {"prompt": "Hi", "best_of": 2}, "best_of"),
        (CHAT, {"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"1": 101}}, "logit_bias"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"n": 1.5}, "n"),
        (CHAT, {"stop": [""]}, "stop"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        (CHAT, {"guided_json": {"type": "object"}}, "guided_json"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": HI * 16385}, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "computer"}]}, "tools[0].type"),
        ("/detokenize", {"tokens": [VOCABULARY]}, "tokens"),
    ],
)
def test_a_bad_field_is_named(server, path, body, param):
    refusal = server.refusal(path, **({"messages": HI} if path == CHAT else {}) | body)
    assert (refusal["param"], refusal["type"]) == (param, "invalid_request_error")


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.NotFoundError, match="choose among m, a, b") as failure:
        server.client.chat.completions.create(model="gpt", messages=HI)
    assert failure.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="did you mean top_k"):
        server.client.chat.completions.create(model="m", messages=HI, extra_body={"topk": 1})
    conforms(json.loads(server.request("GET", "/v1/models").text), "ListModelsResponse")


def test_a_broken_adapter_fails_only_its_own_requests(kbit, tiny, tmp_path):
    huge = write_adapter(tmp_path / "huge", tiny, 4, 0, lora_alpha=1e38)
    with serving(
        kbit, tiny, "--lora-modules", f"huge={huge}", "--compute-dtype", "float32"
    ) as server:
        before = server.complete()
        for stream in (False, True):
            refusal = server.refusal(CHAT, 500, model="huge", messages=HI, n=2, stream=stream)
            assert "not finite" in refusal["message"]
        assert server.complete() == before


def test_a_model_without_a_template_still_completes(kbit, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "base")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    with serving(kbit, folder) as server:
        assert "no chat template" in server.refusal(CHAT, messages=HI)["message"]
        assert len(server.complete()["text"]) == 16
