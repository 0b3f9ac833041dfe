"""Tool calls and reasoning, in the words of each family."""

import json

import jsonschema
import pytest

from support.checkpoints import edit_json
from support.serving import CHAT, HI, conforms, serving, write_reciter
from support.templates import template_of

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": CITY}}
    for name in ("weather", "clock")
]
OSLO, ROME = ("weather", {"city": 'Os"}lo'}), ("clock", {"city": "Rome"})
ARGUMENTS = ['{"city', '": "Os\\', '"}lo"']
HERMES = [
    *("Let me look.", "\n<tool", '_call>\n{"na', 'me": "wea', 'ther", "arguments": ', *ARGUMENTS),
    '}}\n</tool_call>\n<tool_call>\n{"name": "clock", "arguments": {"city": "Rome"}}\n</tool_call>',
]
THOUGHT = ["<think>", "\nHm, <tool_call>", ".\n</th", "ink>\n\n"]
LLAMA = ['{"name": "weat', 'her", "parameters": ', *ARGUMENTS, "}}"]
MISTRAL = [
    *("[TOOL_CALLS]", '[{"name": "weather", "arguments": ', *ARGUMENTS),
    '}}, {"name": "clock", "arguments": {"city": "Rome"}}]',
]
DEEPSEEK_V3 = [
    *("Let me look.", "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>wea"),
    *("ther\n```json\n", *ARGUMENTS, "}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function"),
    '<｜tool▁sep｜>clock\n```json\n{"city": "Rome"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
]
DEEPSEEK_V31 = [
    *("Let me look.", "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>wea", "ther<｜tool▁sep｜>"),
    *(*ARGUMENTS, "}<｜tool▁call▁end｜><｜tool▁call▁begin｜>clock<｜tool▁sep｜>"),
    '{"city": "Rome"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
]
#: A template, what the model says, and the reasoning, content and calls that this is.
FAMILIES = [
    (None, HERMES, None, "Let me look.", [OSLO, ROME]),
    ("Qwen2.5", HERMES, None, "Let me look.", [OSLO, ROME]),
    ("Gemma-3", HERMES, None, "Let me look.", [OSLO, ROME]),
    ("Phi-4-mini", HERMES, None, "Let me look.", [OSLO, ROME]),
    ("Qwen3", THOUGHT + HERMES, "Hm, <tool_call>.", "Let me look.", [OSLO, ROME]),
    ("QwQ-32B", THOUGHT[1:] + HERMES, "Hm, <tool_call>.", "Let me look.", [OSLO, ROME]),
    ("Llama-3.1", ["<|python_tag|>", *LLAMA], None, None, [OSLO]),
    ("Llama-3.2", LLAMA, None, None, [OSLO]),
    ("Llama-3.2", ['{"name": "wea', 'sel"}'], None, '{"name": "weasel"}', []),
    ("Mistral-Nemo-2407", MISTRAL, None, None, [OSLO, ROME]),
    ("GLM-4-9B", ["weather", '\n{"city', *ARGUMENTS[1:3], " }"], None, None, [OSLO]),
    ("DeepSeek-R1", THOUGHT[1:] + HERMES, "Hm, <tool_call>.", "Let me look.", [OSLO, ROME]),
    ("DeepSeek-R1-Distill", THOUGHT[1:] + HERMES, "Hm, <tool_call>.", "Let me look.", [OSLO, ROME]),
    # These are TRL's names for the templates of R1-0528, V3-0324 and V3.1.
    ("deepseekv3_v2", THOUGHT + DEEPSEEK_V3, "Hm, <tool_call>.", "Let me look.", [OSLO, ROME]),
    ("deepseekv3_v4", DEEPSEEK_V3, None, "Let me look.", [OSLO, ROME]),
    ("deepseekv3_v5", DEEPSEEK_V31, None, "Let me look.", [OSLO, ROME]),
]


def summary(message):
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    return getattr(message, "reasoning_content", None), message.content, calls


@pytest.mark.parametrize(("name", "pieces", "reasoning", "content", "calls"), FAMILIES)
def test_calls_are_parsed_and_can_be_sent_back(
    kbit, tmp_path, name, pieces, reasoning, content, calls
):
    write_reciter(tmp_path, pieces, template_of(name), {"[TOOL_CALLS]", "<|python_tag|>"})
    with serving(kbit, tmp_path) as server:
        request = {"model": "m", "messages": HI, "tools": TOOLS, "temperature": 0, "max_tokens": 50}
        whole = server.client.chat.completions.create(**request).choices[0]
        assert summary(whole.message) == (reasoning, content, calls)
        assert whole.finish_reason == ("tool_calls" if calls else "stop")
        server.chat(**request)
        for chunk in server.post(CHAT, **request, stream=True)[:-1]:
            conforms(chunk, "CreateChatCompletionStreamResponse")
        strict = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
        with server.client.chat.completions.stream(**request | {"tools": strict}) as stream:
            assert summary(stream.get_final_completion().choices[0].message) == summary(
                whole.message
            )

        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
            for call in whole.message.tool_calls or []
        ]
        history = [*HI, whole.message.model_dump(), *results]
        ids = server.post("/tokenize", messages=history, tools=TOOLS)["tokens"]
        prompt = server.post("/detokenize", tokens=ids)["prompt"]
        assert "A tool" in prompt
        assert prompt.count("sunny") == len(calls)
        assert prompt.count('"Os\\"}lo"') == (OSLO in calls)


@pytest.mark.parametrize(
    "name", [None, "Llama-3.2", "Mistral-Nemo-2407", "GLM-4-9B", "Qwen3.5-0.8B", "Olmo-3-Instruct"]
)
def test_tool_choice_is_enforced_on_a_model_that_wants_to_chat(kbit, tmp_path, name):
    write_reciter(tmp_path, ["No", " thanks", "[TOOL_CALLS]"], template_of(name), {"[TOOL_CALLS]"})
    clock = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    with serving(kbit, tmp_path) as server:
        for choice, names in [
            ("required", {"weather", "clock"}),
            (clock, {"clock"}),
            (allowed, {"clock"}),
        ]:
            request = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
            reply = server.post(CHAT, messages=HI, n=16, seed=0, **request)
            assert {answer["finish_reason"] for answer in reply["choices"]} == {"tool_calls"}
            calls = [
                call["function"] for c in reply["choices"] for call in c["message"]["tool_calls"]
            ]
            assert len(calls) == 16
            assert {call["name"] for call in calls} == names
            for call in calls:
                jsonschema.validate(json.loads(call["arguments"]), CITY)
        message = server.chat(tools=TOOLS, tool_choice="none")["message"]
        marker = "[TOOL_CALLS]" if name == "Mistral-Nemo-2407" else ""
        assert (message["content"], message.get("tool_calls")) == ("No thanks" + marker, None)


#: The shape of GLM-4-0414's template: tools are a variable, and a call is a turn's metadata.
LATER_GLM = (
    "{% for tool in tools or [] %}## {{ tool.function.name }};{% endfor %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'observation'] %}"
    "<|{{ m.role }}|>{{ m.metadata }}|{{ m.content }}{% endfor %}<|assistant|>"
)


@pytest.mark.parametrize("options", [[], ["--tool-call-parser", "glm4"]])
def test_the_later_glm4_keeps_its_own_format(kbit, tmp_path, options):
    write_reciter(tmp_path, ["clock", '\n{"city":"Rome"}'], LATER_GLM)
    with serving(kbit, tmp_path, *options) as server:
        reply = server.client.chat.completions.create(
            model="m", messages=HI, tools=TOOLS, temperature=0
        )
        message = reply.choices[0].message
        assert summary(message) == (None, None, [ROME])
        history = [*HI, message.model_dump(), {"role": "tool", "content": "noon"}]
        ids = server.post("/tokenize", messages=history, tools=TOOLS)["tokens"]
        assert server.post("/detokenize", tokens=ids)["prompt"] == (
            '## weather;## clock;<|user|>|Hi<|assistant|>clock|{"city":"Rome"}'
            "<|observation|>|noon<|assistant|>"
        )


def test_a_call_that_a_stop_string_cuts_short_is_not_passed_off_as_whole(kbit, tmp_path):
    write_reciter(tmp_path, HERMES)
    flat = [{"type": "function", **tool["function"]} for tool in TOOLS]
    with serving(kbit, tmp_path) as server:
        for stop, is_whole in (("Os", False), ("Rome", False), ("</tool_call>", True)):
            reason = server.chat(tools=TOOLS, stop=stop)["finish_reason"]
            assert reason == ("tool_calls" if is_whole else "stop")
            response = server.post(
                "/v1/responses", input="Hi", tools=flat, stop=stop, temperature=0
            )
            assert response["output"][-1]["status"] == ("completed" if is_whole else "incomplete")


THINKING = (
    "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


def test_a_schema_starts_after_the_reasoning(kbit, tmp_path):
    write_reciter(tmp_path, [*THOUGHT, '{"city": "Oslo"}'], THINKING)
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    with serving(kbit, tmp_path) as server:
        reply = server.post(CHAT, messages=HI, response_format=shape)
        message = reply["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == (
            "Hm, <tool_call>.",
            '{"city": "Oslo"}',
        )
        assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 4
        for off in (
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"reasoning_effort": "none"},
        ):
            message = server.chat(response_format=shape, **off)["message"]
            assert "reasoning" not in message
            jsonschema.validate(json.loads(message["content"]), CITY)
    with serving(kbit, tmp_path, "--reasoning-parser", "none") as server:
        assert server.chat()["message"]["content"].startswith("<think>\nHm")


def test_responses_have_items_that_can_be_sent_back(kbit, tmp_path):
    write_reciter(tmp_path, THOUGHT + HERMES, THINKING)
    tools = [{"type": "function", "strict": None, **tool["function"]} for tool in TOOLS]
    with serving(kbit, tmp_path) as server:
        first = server.client.responses.create(model="m", input="Hi", tools=tools)
        with server.client.responses.stream(model="m", input="Hi", tools=tools) as stream:
            pieces = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
            streamed = stream.get_final_response()
        for response in (first, streamed):
            thought, _, *calls = response.output
            assert thought.content[0].text == "Hm, <tool_call>."
            assert response.output_text == "Let me look."
            assert [(call.name, json.loads(call.arguments)) for call in calls] == [OSLO, ROME]
        assert "".join(pieces) == "".join(call.arguments for call in calls)

        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": "sunny"} for c in calls
        ]
        second = server.client.responses.create(
            model="m", input=[*HI, *first.output, *results], tools=tools
        )
        said = server.chat(tools=TOOLS)["message"]
        history = [*HI, said, *[{"role": "tool", "content": "sunny"}] * 2]
        assert (
            second.usage.input_tokens
            == server.post("/tokenize", messages=history, tools=TOOLS)["count"]
        )


GEMMA = ["<|channel>", "thought\nHm.", "<channel|>"]
ANSWER = '{"city": "Rome"}'
#: A template, and a model that thinks, answers, stops at a token that no config lists, and goes on.
THINKERS = [
    ("Qwen3.8", ["Hm.\n", "</think>", "\n\n", ANSWER]),
    ("GLM-4.7", ["Hm.", "</think>", ANSWER]),
    ("Ministral-3-Reasoning", ["[THINK]", "Hm.", "[/THINK]", ANSWER]),
    ("Gemma-4-E2B", [*GEMMA, ANSWER, "<turn|>", "More"]),
]


def special_among(pieces):
    return {piece for piece in pieces if piece[0] in "<[" and piece[-1] in ">]"}


@pytest.mark.parametrize(("name", "pieces"), THINKERS, ids=[name for name, _ in THINKERS])
def test_reasoning_is_split_off_in_run_and_in_the_server(kbit, tmp_path, name, pieces):
    write_reciter(tmp_path, pieces, template_of(name), special_among(pieces))
    run = kbit.json("run", tmp_path, "Hi", "--temperature", 0)
    assert (run["reasoning"], run["content"]) == ("Hm.", ANSWER)
    assert run["text"] == f"<think>\nHm.\n</think>\n\n{ANSWER}"
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    with serving(kbit, tmp_path) as server:
        for request in ({}, {"response_format": shape}, {"tools": TOOLS}):
            message = server.chat(**request)["message"]
            assert (message["reasoning"], message["content"]) == ("Hm.", ANSWER)


#: A token can recur only if the same one follows it, so the models with channels spell their
#: repeated markers in ordinary tokens.
CHANNELS = {
    "gpt-oss": (
        ["<|channel|>analysis<|message|>Hm.", "<|end|>", "<|start|>"],
        ["assistant<|channel|>final<|message|>", ANSWER, "<|return|>"],
        [
            "assistant<|channel|>commentary to=functions.clock ",
            "<|constrain|>",
            "json<|message|>",
            ANSWER,
            "<|call|>",
        ],
    ),
    "Muse-Glimmer": (
        [" to=self<|message|>Hm.", "<|eom|>", "<|start|>"],
        ["assistant to=user<|message|>", ANSWER, "<|eot|>"],
        [
            'assistant to=clock<|message|><atem:function_calls>\n<atem:invoke name="clock">\n',
            '<atem:parameter name="city">Ro',
            "me</atem:",
            "parameter>\n",
            "</atem:invoke>\n</atem:function_calls>",
            "<|eot|>",
        ],
    ),
}


@pytest.mark.parametrize("name", CHANNELS)
def test_channels_hold_reasoning_answers_and_calls(kbit, tmp_path, name):
    thought, answer, call = CHANNELS[name]

    def model(folder, pieces):
        special = {piece for piece in special_among(pieces) if piece.count("|") == 2}
        return write_reciter(tmp_path / folder, [*pieces, "More"], template_of(name), special)

    run = kbit.json("run", model("answers", thought + answer), "Hi", "--temperature", 0)
    assert (run["reasoning"], run["content"]) == ("Hm.", ANSWER)
    with serving(kbit, model("calls", thought + call)) as server:
        reply = server.client.chat.completions.create(
            model="m", messages=HI, tools=TOOLS, temperature=0
        ).choices[0]
        assert summary(reply.message) == ("Hm.", None, [ROME])
        assert reply.finish_reason == "tool_calls"
        said = reply.message.model_dump() | {"content": "Wait."}
        result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "noon"}
        request = {"messages": [*HI, said, result], "tools": TOOLS}
        ids = server.post("/tokenize", **request)["tokens"]
        prompt = server.post("/detokenize", tokens=ids)["prompt"]
        assert all(text in prompt for text in ("Hm.", "Wait.", "Rome", "noon"))
        sizes = [
            server.post(CHAT, messages=HI, reasoning_effort=effort)["usage"]["prompt_tokens"]
            for effort in ("low", "high")
        ]
        assert sizes[1] - sizes[0] == len("high") - len("low")
    message = kbit.error("serve", tmp_path / "calls", "--port", 0, "--reasoning-parser", "none")
    assert "writes reasoning in the" in message


def prompt_for(server, messages):
    ids = server.post("/tokenize", messages=messages)["tokens"]
    return server.post("/detokenize", tokens=ids)["prompt"]


def test_system_messages_and_results_are_placed_for_the_template(kbit, tmp_path):
    write_reciter(tmp_path, ["Yes"], template_of("Qwen3.8"))
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    messages = [
        {"role": "system", "content": "One"},
        {"role": "developer", "content": "Two"},
        *HI,
        {"role": "assistant", "tool_calls": calls},
        *[{"role": "tool", "tool_call_id": name, "content": f"From {name}"} for name in "gf"],
        {"role": "system", "content": "Three"},
    ]
    with serving(kbit, tmp_path, "--tool-call-parser", "qwen3_xml") as server:
        prompt = prompt_for(server, messages)
    assert "One\n\nTwo" in prompt
    assert prompt.index("From f") < prompt.index("From g") < prompt.index("user\nThree")


def test_neither_a_stray_result_nor_the_markers_of_a_forbidden_call_vanish(kbit, tmp_path):
    call = ["<|tool_call>", "call:clock{}", "<tool_call|>"]
    write_reciter(tmp_path, call, template_of("Gemma-4-E2B"), special_among(call))
    with serving(kbit, tmp_path) as server:
        message = server.chat(tools=TOOLS, tool_choice="none")["message"]
        assert (message["content"], message.get("tool_calls")) == ("".join(call), None)
        refusal = server.refusal(CHAT, messages=[*HI, {"role": "tool", "content": "noon"}])
        assert "messages[1] is a tool result that follows no tool_calls" in refusal["message"]


def test_an_effort_that_the_template_refuses_is_named(kbit, tmp_path):
    write_reciter(tmp_path, ["Yes"], template_of("Qwen3.8"))
    with serving(kbit, tmp_path, "--tool-call-parser", "qwen3_coder") as server:
        refusal = server.refusal(CHAT, messages=HI, reasoning_effort="high")
        assert refusal["param"] == "reasoning_effort"
        assert "xhigh (default), medium, and low" in refusal["message"]
        assert server.chat(reasoning_effort="none")["message"]["content"] == "Yes"


#: The shape of Mistral Small 3.2's template.
CALLS_WITH_IDS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.tool_call_id }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ raise_exception('bad id') if c.id | length != 9 }}"
    "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}"
)


def test_the_template_for_tools_decides_the_syntax(kbit, tmp_path):
    pieces = ["[TOOL_CALLS]", "clock", "[CALL_ID]", "abcdefghi", "[ARGS]", ANSWER]
    write_reciter(tmp_path, pieces, special=special_among(pieces))
    templates = {"default": THINKING, "tool_use": CALLS_WITH_IDS}
    named = [{"name": name, "template": source} for name, source in templates.items()]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    with serving(kbit, tmp_path, "--tool-call-parser", "mistral") as server:
        said = server.chat(tools=TOOLS)["message"]
        (call,) = said["tool_calls"]
        assert (call["function"], len(call["id"])) == ({"name": "clock", "arguments": ANSWER}, 9)
        call["id"] = "call_of_another_server"
        history = [*HI, said, {"role": "tool", "tool_call_id": call["id"], "content": "noon"}]
        ids = server.post("/tokenize", messages=history, tools=TOOLS)["tokens"]
        prompt = server.post("/detokenize", tokens=ids)["prompt"]
        short = prompt.partition("[CALL_ID]")[2][:9]
        assert prompt.endswith(f"{short}:noon")
    message = kbit.error("serve", tmp_path, "--port", 0, "--tool-call-parser", "hermes")
    assert "writes tool calls in the mistral format" in message


def test_parsers_can_be_refused(kbit, tiny):
    assert "does not support tools" in kbit.error(
        "serve", tiny, "--port", 0, "--tool-call-parser", "mistral"
    )
    with serving(kbit, tiny, "--no-enable-auto-tool-choice") as server:
        assert server.refusal(CHAT, messages=HI, tools=TOOLS)["param"] == "tool_choice"
