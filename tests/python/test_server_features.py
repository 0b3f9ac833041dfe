"""Schemas, tool calls, log-probabilities and `n`, compared with the server's."""

import json

import jsonschema
import pytest
from pydantic import BaseModel

import kbit
from support.serving import CHAT, HI, serving, write_reciter

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": CITY}} for n in ("go", "see")]
HERMES = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}"
    "{{ m.role }}:{{ m.content or '' }}{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SAMPLED = {"temperature": 20, "seed": 5, "max_tokens": 40}


def test_choices_and_their_logprobs_are_the_servers(command, tiny, model):
    options = SAMPLED | {"n": 3, "logprobs": True, "top_logprobs": 2, "response_format": FORMAT}
    with serving(command, tiny) as server:
        choices = server.post(CHAT, model="m", messages=HI, **options)["choices"]
    answers = model.chat(HI, **options)
    assert [answer.text for answer in answers] == [c["message"]["content"] for c in choices]
    for answer, choice in zip(answers, choices, strict=True):
        jsonschema.validate(json.loads(answer.text), CITY)
        assert [entry.id for entry in answer.logprobs] == answer.ids
        for ours, theirs in zip(answer.logprobs, choice["logprobs"]["content"], strict=True):
            pairs = zip([ours, *ours.top_logprobs], [theirs, *theirs["top_logprobs"]], strict=True)
            for a, b in pairs:
                assert (list(a.bytes), a.logprob) == (b["bytes"], pytest.approx(b["logprob"]))


def test_a_prefill_is_continued(model):
    chat = [*HI, {"role": "assistant", "content": "Well"}]
    options = {"max_tokens": 4, "continue_final_message": True}
    assert model.chat(chat, **options).prompt_ids[:-4] == model.chat(HI, max_tokens=1).prompt_ids
    with pytest.raises(kbit.Error, match="cannot be continued"):
        model.chat(chat, **options, response_format=FORMAT)


def test_n_answers_for_each_prompt(model):
    options = SAMPLED | {"max_tokens": 6}
    first, second = model.generate(["a", "b"], n=2, **options)
    assert first[0] == model.generate("a", **options) != first[1]
    assert second == model.generate("b", n=2, **options)
    assert first[0].logprobs == []
    with pytest.raises(kbit.Error, match="n is 0"):
        model.generate("a", n=0)
    with pytest.raises(kbit.Error, match="leave out n"):
        model.generate("a", n=2, stream=True)


def test_forms_of_a_schema(model):
    class Verdict(BaseModel):
        good: bool

    Verdict.model_validate_json(model.generate("a", response_format=Verdict, **SAMPLED).text)
    streamed = "".join(model.chat(HI, response_format=CITY, stream=True, **SAMPLED))
    assert streamed == model.chat(HI, response_format=FORMAT, **SAMPLED).text
    with pytest.raises(kbit.Error, match="no schema"):
        model.chat(HI, response_format={"type": "json_schema"})


def test_structured_outputs(command, tiny, model):
    choice = {"choice": ["yes", "no"]}
    assert model.chat(HI, structured_outputs=choice, **SAMPLED).text in choice["choice"]
    assert model.generate("a", structured_outputs={"regex": "[0-9]{3}"}, **SAMPLED).text.isdigit()
    shaped = model.chat(HI, structured_outputs={"json": CITY}, **SAMPLED)
    assert shaped.text == model.chat(HI, response_format=CITY, **SAMPLED).text
    answer = command("run", tiny, "Hi", "--structured-outputs", json.dumps(choice)).stdout
    assert answer.strip() in choice["choice"]
    with pytest.raises(kbit.Error, match="one of them"):
        model.chat(HI, structured_outputs=choice, response_format=CITY)


def test_tool_calls_are_parsed(tmp_path):
    pieces = ["Well.", "\n<tool_call>\n", '{"name": "see", "arguments": {"city"', ': "Oslo"}}']
    write_reciter(tmp_path, [*pieces, "\n</tool_call>"], HERMES)
    with kbit.load(tmp_path) as model:
        answer = model.chat(HI, tools=TOOLS)
        assert answer.tool_calls == [kbit.ToolCall("see", {"city": "Oslo"})]
        assert answer.content.startswith("Well.\n<tool_call>")
        assert model.chat(HI, tools=TOOLS, max_tokens=3).tool_calls == []
        assert model.chat(HI).tool_calls == []
        (forced,) = model.chat(HI, tools=TOOLS, tool_choice="go", max_tokens=100).tool_calls
        assert forced.name == "go"
        jsonschema.validate(forced.arguments, CITY)
        with pytest.raises(kbit.Error, match="no such tool"):
            model.chat(HI, tools=TOOLS, tool_choice="fly")


def test_a_template_without_tools_gets_the_servers_fallback(command, tmp_path):
    write_reciter(tmp_path, ['<tool_call>\n{"name": "go", "arguments": {"city"', ': "Oslo"}}'])
    calls = [{"function": {"name": "go", "arguments": text}} for text in ('{"city": 1.10}', '{"ci')]
    results = [{"role": "tool", "content": "Lost"}] * 2
    history = [*HI, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    with serving(command, tmp_path) as server:
        expected = server.post("/tokenize", messages=history, tools=TOOLS)["tokens"]
    with kbit.load(tmp_path) as model:
        answer = model.chat(history, tools=TOOLS)
    assert answer.prompt_ids == expected
    assert answer.tool_calls == [kbit.ToolCall("go", {"city": "Oslo"})]
