"""`min_tokens`, `continue_final_message` and the sampling defaults."""

import json
import shutil

import pytest

from support.checkpoints import END
from support.serving import CHAT, COMPLETIONS, HI, serving, write_reciter


def generated(server, **body):
    reply = server.post(COMPLETIONS, prompt="Hi", temperature=0, max_tokens=20, **body)
    return reply["usage"]["completion_tokens"]


def test_min_tokens_delays_end_tokens(server):
    assert generated(server, logit_bias={END: 100}) == 1
    assert generated(server, logit_bias={END: 100}, min_tokens=7) == 8
    assert generated(server, logit_bias={5: 100}, stop_token_ids=[5], min_tokens=3) == 4
    # The answer repeats itself, so prompt lookup drafts across the boundary.
    assert generated(server, logit_bias={END: 100, 5: 50}, min_tokens=15) == 16


def test_min_tokens_delays_stop_strings(server):
    (token,) = server.post("/tokenize", prompt="a", add_special_tokens=False)["tokens"]
    choice = server.complete(logit_bias={token: 100}, stop="aa", min_tokens=5)
    assert (choice["text"], choice["finish_reason"]) == ("aaaa", "stop")


def test_min_tokens_does_not_outlast_a_schema(server):
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
    (one,) = server.post("/tokenize", prompt="1", add_special_tokens=False)["tokens"]
    body = {"response_format": schema, "logit_bias": {END: 100, one: 50}}
    assert server.complete(**body, min_tokens=4)["text"] == "1111"
    assert int(server.complete(**body, min_tokens=90, max_tokens=90)["text"]) > 1111


def test_settings_that_are_switched_off_are_accepted(server):
    neutral = {"length_penalty": 1.0, "typical_p": 1, "early_stopping": False, "vllm_xargs": {}}
    assert server.chat(max_tokens=4, **neutral) == server.chat(max_tokens=4)
    assert server.refusal(CHAT, messages=HI, length_penalty=2)["param"] == "length_penalty"


def test_a_prefill_decides_what_is_reasoning(kbit, tmp_path):
    template = "{% for m in messages %}{{ m.content }}[end]{% endfor %}{# <think> #}"
    with serving(kbit, write_reciter(tmp_path, ["Hm", "</think>", "Yes"], template)) as server:

        def answer(prefill):
            messages = [*HI, {"role": "assistant", "content": prefill}]
            message = server.chat(messages, continue_final_message=True)["message"]
            return message.get("reasoning"), message["content"]

        assert answer("<think>\n") == ("Hm", "Yes")
        assert answer("<think>A.") == ("Hm", "Yes")
        assert answer("<think>A</think>B") == (None, "Hm</think>Yes")


def test_a_prefill_stays_text_and_excludes_constraints(server):
    spelling = server.post("/detokenize", tokens=[END])["prompt"]
    body = {"messages": [*HI, {"role": "assistant", "content": spelling}]}
    body["continue_final_message"] = True
    assert END not in server.post("/tokenize", **body)["tokens"][-len(spelling) :]
    assert "both" in server.refusal(CHAT, **body, add_generation_prompt=True)["message"]
    refusal = server.refusal(CHAT, **body, response_format={"type": "json_object"})
    assert "cannot be continued" in refusal["message"]


def test_the_generation_config_is_overridden(kbit, tiny, tmp_path, server):
    model = shutil.copytree(tiny, tmp_path / "model")
    own = {"temperature": 5, "top_p": 0.9, "repetition_penalty": 3, "typical_p": 0.5}
    (model / "generation_config.json").write_text(json.dumps(own))
    overrides = json.dumps({"temperature": 0, "repetition_penalty": 1, "max_new_tokens": 9})
    with serving(kbit, model, "--override-generation-config", overrides) as overridden:
        reply = overridden.post(COMPLETIONS, prompt="Hi", max_tokens=30)
        assert reply["choices"][0] == server.complete(max_tokens=9)
        sampled = {"temperature": 2, "top_p": 1, "seed": 1, "max_tokens": 5}
        assert overridden.complete(**sampled) == server.complete(**sampled)
        assert (
            "sampling defaults of m: temperature 0, repetition_penalty 1, max_new_tokens 9 (from "
            "--override-generation-config); top_p 0.9 (from generation_config.json); top_k 0, "
            "min_p 0; not applied: typical_p\n"
        ) in overridden.log()
    assert "sampling defaults of m, a, b, c: temperature 1, top_p 1" in server.log()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ('{"top_p": 2}', "top_p is 2"),
        ('{"topk": 2}', "did you mean top_k"),
        ('{"max_tokens": 2}', "write max_new_tokens"),
    ],
)
def test_bad_overrides_are_refused_before_loading(kbit, overrides, words):
    assert words in kbit.error("serve", "missing", "--override-generation-config", overrides)
