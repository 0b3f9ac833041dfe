"""Calls in unusual places, and the histories that this and other servers write."""

import json

import pytest

from support.checkpoints import edit_json
from support.serving import CHAT, HI, serving, write_reciter
from support.templates import template_of

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "High water", "parameters": PORT}
TOOLS = [{"type": "function", "function": TIDE}]
OBAN = '{"port": "Oban"}'
SYSTEM = {"role": "system", "content": "MarkS"}
HERMES_3 = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
SMALL_32, DEVSTRAL = "Mistral-Small-3.2-24B-Instruct-2506", "unsloth-mistral-Devstral-Small-2507"
#: A template that writes calls as Llama 3 does, inside any markers.
CALLS_AS_JSON = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}OPEN{{ {'name': c.function.name, "
    "'parameters': c.function.arguments} | tojson }}{% endfor %}{% endfor %}"
)


def user(text):
    return {"role": "user", "content": text}


def answer(text, *calls):
    return {"role": "assistant", "content": text, "tool_calls": list(calls)}


def call(call_id, arguments=OBAN):
    return {"id": call_id, "type": "function", "function": {"name": "tide", "arguments": arguments}}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


#: Each word that starts with "Mark" must reach the prompt.
HISTORIES = {
    "cut call": [answer(None, call("call_1", '{"port": "MarkA')), result("call_1", "MarkB")],
    "other JSON": [answer(None, call("a", '["MarkA"]')), result("a", "MarkB")],
    "no arguments": [answer(None, call("a", "")), result("a", None)],
    "foreign ids": [answer(None, call("toolu_01:é")), result("toolu_01:é", "MarkA")],
    "no ids": [answer(None, call(None)), result(None, "MarkA")],
    "empty id": [answer(None, call("")), result("a", "MarkA")],
    "parallel": [
        answer(None, call("a", '{"port": "MarkA"}'), call("b", '{"port": "MarkB"}')),
        *(result("b", "MarkC"), result("a", "MarkD")),
    ],
    "interrupted": [answer(None, call("a")), result("a", "MarkA"), user("MarkB")],
    "no result": [answer(None, call("a", '{"port": "MarkA"}')), user("MarkB")],
    "empty answer": [answer(""), user("MarkA")],
    "two questions": [user("MarkA"), answer("MarkB"), answer("MarkC"), user("MarkD")],
    "remark": [answer("So"), answer("", call("a")), result("a", "MarkA"), answer("So"), user("So")],
    "function_call": [
        {"role": "assistant", "function_call": {"name": "tide", "arguments": '{"port": "MarkA"}'}},
        {"role": "function", "name": "tide", "content": "MarkB"},
    ],
    "custom tool": [
        answer(None, {"id": "a", "type": "custom", "custom": {"name": "sh", "input": "MarkA"}}),
        result("a", "MarkB"),
    ],
}
OTHER_TEMPLATES = [
    *("Qwen2.5", "Qwen3", "Qwen3.8", "Qwen3-Coder", "qwen3_coder", "Nemotron-3-Nano", "SmolLM3"),
    *("Llama-3.2", "Gemma-2", "Gemma-4-E2B", "gpt-oss", "Muse-Glimmer", "Phi-4-mini", "LFM2.5"),
    *("GLM-4-9B", "GLM-4.5", "GLM-4.7", "Granite-3.3", "Granite-4.0", "Olmo-3-Instruct"),
    *("DeepSeek-R1", "deepseekv3_v4", "deepseekv3_v5", "Mistral-7B-v0.2", "mistral_medium_3_5"),
    *(HERMES_3, SMALL_32, DEVSTRAL),
]


def prompt_of(server, **request):
    ids = server.post("/tokenize", **request)["tokens"]
    return server.post("/detokenize", tokens=ids)["prompt"]


@pytest.mark.parametrize(
    "name",
    [
        *(None, "Llama-3.1", "Gemma-3", "Mistral-Nemo-2407", "Ministral-3-Reasoning"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_TEMPLATES),
    ],
)
def test_any_history_is_accepted_and_reaches_the_prompt(kbit, tmp_path, name):
    write_reciter(tmp_path, ["Yes"], template_of(name))
    nested = {"a": {"type": "array", "items": PORT}, "b": {"type": ["string", "null"]}}
    tools = [
        *TOOLS,
        {"type": "function", "function": {"name": "bare"}},
        {"type": "function", "function": {"name": "more", "parameters": {"properties": nested}}},
    ]
    with serving(kbit, tmp_path) as server:
        for kind, history in HISTORIES.items():
            for start in (HI, [SYSTEM, *HI]):
                prompt = prompt_of(server, messages=start + history, tools=tools)
                marks = [f"Mark{x}" for x in "ABCDS" if f"Mark{x}" in json.dumps(start + history)]
                assert [mark for mark in marks if mark not in prompt] == [], kind


def test_a_template_that_only_lists_tools_keeps_its_own_words(kbit, tmp_path):
    template = (
        "{% if tools %}Use <tool_call> for {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    )
    write_reciter(tmp_path, ["Yes"], template)
    with serving(kbit, tmp_path) as server:
        prompt = prompt_of(server, messages=HI + HISTORIES["custom tool"], tools=TOOLS)
    assert prompt.startswith("Use <tool_call> for [")
    assert prompt.count(TOOLS[0]["function"]["name"]) == 1
    assert "MarkA" in prompt
    assert "MarkB" in prompt


def test_a_system_message_keeps_its_place_during_a_turn(kbit, tmp_path):
    template = CALLS_AS_JSON.replace("OPEN", "").replace(
        "{{ m.role }}:{{ m.content }}",
        "{% if m.role != 'system' %}{{ m.role }}:"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}{% endif %}",
    )
    write_reciter(tmp_path, ["Yes"], template)
    asked = [SYSTEM, *HI, answer("So"), user("When?")]
    with serving(kbit, tmp_path) as server:
        start = prompt_of(server, messages=asked, tools=TOOLS)
        assert start.endswith("user:MarkS\n\nWhen?")
        history = [*asked, answer(None, call("a")), result("a", "noon")]
        prefill = {"messages": [*asked, answer("At")], "continue_final_message": True}
        for request in ({"messages": history}, prefill):
            prompt = prompt_of(server, **request, tools=TOOLS)
            assert prompt.startswith(start)
            assert prompt.count("MarkS") == 1


def test_system_text_joins_the_first_message_where_the_template_refuses_it(kbit, tmp_path):
    template = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    write_reciter(tmp_path, ["Yes"], template)
    developer = {"role": "developer", "content": "D"}
    cases = {
        "[MarkS\n\nD\n\nA][B][C]": [SYSTEM, developer, user("A"), answer("B"), user("C")],
        "[MarkS][B][C]": [SYSTEM, answer("B"), user("C")],
        "[MarkS]": [SYSTEM],
    }
    with serving(kbit, tmp_path) as server:
        for prompt, messages in cases.items():
            assert prompt_of(server, messages=messages) == prompt
        assert server.post("/v1/messages", model="m", system="S", messages=HI, max_tokens=2)


def test_a_call_may_have_its_name_last_unless_the_tool_is_strict(kbit, tmp_path):
    pieces = [f'{{"parameters": {OBAN}', ', "name": "tide"}']
    write_reciter(tmp_path, pieces, CALLS_AS_JSON.replace("OPEN", ""))
    with serving(kbit, tmp_path) as server:
        (made,) = server.chat(tools=TOOLS)["message"]["tool_calls"]
        assert made["function"] == {"name": "tide", "arguments": OBAN}
        strict = [{"type": "function", "function": TIDE | {"strict": True}}]
        assert server.chat(tools=strict)["message"]["content"] == "".join(pieces)


def test_a_call_that_the_token_limit_cut_can_be_sent_back(kbit, tmp_path):
    start = '<tool_call>\n{"name": "tide", "arguments": {"port": "Port'
    write_reciter(tmp_path, [start, " Ellen", '"}}\n</tool_call>'])
    with serving(kbit, tmp_path) as server:
        said = server.chat(tools=TOOLS, max_tokens=2)["message"]
        history = [*HI, said, result(said["tool_calls"][0]["id"], "Cut off"), user("Again")]
        assert server.chat(history, tools=TOOLS)["finish_reason"] == "tool_calls"
        shown = json.dumps({"INVALID_JSON": '{"port": "Port Ellen'})
        assert shown in prompt_of(server, messages=history, tools=TOOLS)


def test_calls_between_texts_are_the_same_streamed_and_whole(kbit, tmp_path):
    pieces = [
        *(
            'First {"na',
            f'me":"tide","parameters":{OBAN}}};',
            ' {"type": "function", "name": "tide',
        ),
        *(f'", "arguments": {OBAN}}} and th', 'en {\n    "name": "tide",\n    "parameters":'),
        f" {OBAN}\n}} Done",
    ]
    write_reciter(tmp_path, pieces, CALLS_AS_JSON.replace("OPEN", ""))
    request = {"model": "m", "tools": [{"type": "function", "function": TIDE | {"strict": True}}]}
    request |= {"messages": HI, "temperature": 0}
    with serving(kbit, tmp_path) as server:
        with server.client.chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion()
        for reply in (streamed, server.client.chat.completions.create(**request)):
            (choice,) = reply.choices
            assert choice.finish_reason == "tool_calls"
            assert choice.message.content == "First\nand then\nDone"
            assert [c.function.arguments for c in choice.message.tool_calls] == [OBAN] * 3
        flat = [{"type": "function", "strict": False, **TIDE}]
        response = server.client.responses.create(model="m", input="Hi", tools=flat, temperature=0)
        assert [item.type[0] for item in response.output] == list("mffmfm")


@pytest.mark.parametrize(
    ("name", "parser", "pieces"),
    [
        (HERMES_3, "hermes", ["<tool_call>", f'\n{{"name": "tide", "arguments": {OBAN}}}']),
        (
            "qwen3_coder",
            "qwen3_coder",
            ["<function=tide>\n<parameter=port>\nOban\n</parameter>\n</function>"],
        ),
        (DEVSTRAL, "mistral", ["[TOOL_CALLS]", "tide", "[ARGS]", OBAN]),
        (SMALL_32, "mistral", ["[TOOL_CALLS]", "tide", "[CALL_ID]", "a0b0c0d0E", "[ARGS]", OBAN]),
    ],
)
def test_templates_are_recognized_and_no_other_parser_is_allowed(
    kbit, tmp_path, name, parser, pieces
):
    write_reciter(tmp_path, pieces, special={"[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"})
    templates = {"default": template_of(name)}
    if name == HERMES_3:
        chat_ml = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"
        templates = {"default": chat_ml, "tool_use": template_of(name)}
    named = [{"name": key, "template": source} for key, source in templates.items()]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    with serving(kbit, tmp_path) as server:
        said = server.chat(tools=TOOLS)["message"]
        (made,) = said["tool_calls"]
        assert made["function"] == {"name": "tide", "arguments": OBAN}
        history = [*HI, said, result(made["id"], "noon")]
        for request in ({"tools": TOOLS}, {}):
            prompt = prompt_of(server, messages=history, **request)
            assert prompt.index("Oban") < prompt.rindex("noon")
            assert "You may call these tools" not in prompt
    message = kbit.error("serve", tmp_path, "--port", 0, "--tool-call-parser", "llama3_json")
    assert f"writes tool calls in the {parser} format" in message


def test_a_parser_for_an_unknown_template_needs_its_marker_there(kbit, tmp_path):
    template = CALLS_AS_JSON.replace("OPEN", "<tool_call>").replace("'parameters'", "'input'")
    write_reciter(tmp_path, ["Yes"], template)
    with serving(kbit, tmp_path, "--tool-call-parser", "hermes") as server:
        assert server.chat(tools=TOOLS)["message"]["content"] == "Yes"
    message = kbit.error("serve", tmp_path, "--port", 0, "--tool-call-parser", "mistral")
    assert "does not write tool calls in the mistral format" in message


def test_gpt_oss_takes_only_the_efforts_that_it_was_trained_on(kbit, tmp_path):
    write_reciter(tmp_path, ["Yes"], template_of("gpt-oss"))
    with serving(kbit, tmp_path) as server:
        for request in (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"reasoning_effort": 1}},
        ):
            refusal = server.refusal(CHAT, messages=HI, **request)
            assert refusal["param"] == "reasoning_effort"
            assert "low, medium, high" in refusal["message"]
    unknown = ("--chat-template-kwargs", '{"reasoning_effort": "max"}')
    for command in (("serve", tmp_path, "--port", 0), ("run", tmp_path, "Hi")):
        assert "high, or leave it out of --chat-template-kwargs" in kbit.error(*command, *unknown)
