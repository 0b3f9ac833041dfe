"""Anthropic's Messages API, through its official client."""

import json

import anthropic
import jsonschema
import pytest
from safetensors.numpy import load_file, save_file

from support.serving import COUNT_TOKENS, HI, MESSAGES, events_in, serving, write_reciter

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"name": n, "description": f"The {n}", "input_schema": CITY} for n in ("weather", "clock")]
PIECES = [
    *("<think>", "\nHm, ", "café.", "\n</think>\n\n", "Let me ", "look.", "\n<tool_call>\n"),
    *('{"name": "weather", "arguments": {"ci', 'ty": "Oslo"}}\n</tool_call>\n'),
    '<tool_call>\n{"name": "clock", "arguments": {"city": "Rome"}}\n</tool_call>',
]
BLOCKS = [
    ("thinking", "Hm, café."),
    ("text", "Let me look."),
    ("weather", {"city": "Oslo"}),
    ("clock", {"city": "Rome"}),
]
TEMPLATE = """
{%- if reasoning_effort == 'high' %}{{ raise_exception('no such effort') }}{% endif %}
{{- 'effort=' ~ reasoning_effort ~ ' thinking=' ~ enable_thinking }}
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}[{{ m.role }}]
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}[end]
{%- endfor %}{{ '[assistant]' if add_generation_prompt }}"""
KV_BLOCK_TOKENS = 32
ASK = {"model": "m", "max_tokens": 50, "messages": HI}
GREEDY = {"extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def reciter(kbit, tmp_path_factory):
    folder = write_reciter(tmp_path_factory.mktemp("reciter"), PIECES, TEMPLATE)
    with serving(kbit, folder, "--override-generation-config", '{"temperature": 0}') as running:
        yield running


def summary(message):
    return [
        (b.name, b.input) if b.type == "tool_use" else (b.type, getattr(b, b.type))
        for b in message.content
    ]


def whole_and_streamed(server, **request):
    whole = server.anthropic.messages.create(**ASK | request)
    with server.anthropic.messages.stream(**ASK | request) as stream:
        streamed = stream.get_final_message()
    for key in ("stop_reason", "stop_sequence"):
        assert getattr(streamed, key) == getattr(whole, key)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    assert summary(streamed) == summary(whole)
    return whole


def assert_same_prompt(server, request, chat):
    """`chat` is in OpenAI's form. Only the same prompt finds all of its blocks in the cache."""
    salt = {"cache_salt": json.dumps(request)}
    count = server.post(COUNT_TOKENS, **request)["input_tokens"]
    assert count == server.post("/tokenize", **chat)["count"]
    server.chat(**chat, **salt, max_tokens=1)
    usage = server.post(MESSAGES, **request, **salt, max_tokens=1)["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == count
    assert usage["input_tokens"] <= KV_BLOCK_TOKENS


def as_function(tool):
    function = {"name": tool["name"], "description": tool["description"], "parameters": CITY}
    return {"type": "function", "function": function}


def test_text_is_that_of_chat_completions(server):
    expected = server.chat([{"role": "system", "content": "Be brief"}, *HI], max_tokens=50)
    message = whole_and_streamed(server, system="Be brief", **GREEDY)
    assert summary(message) == [("text", expected["message"]["content"])]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 50)


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
def test_thinking_ends_at_its_budget(kbit, tmp_path, special):
    pieces = ["<think>", "One", " two", " three", "</think>", "Done"]
    write_reciter(tmp_path, pieces, TEMPLATE, special)
    with serving(kbit, tmp_path) as server:
        for budget, tools in [(0, []), (1, []), (2, TOOLS), (3, []), (9, TOOLS)]:
            thinking = {"type": "enabled", "budget_tokens": budget}
            message = whole_and_streamed(server, thinking=thinking, tools=tools, **GREEDY)
            thought = "".join(pieces[1:4][:budget])
            assert summary(message)[:-1] == ([("thinking", thought)] if thought else [])
            assert summary(message)[-1][0] == "text"
            assert message.stop_reason == "end_turn"
            assert message.content[-1].text.endswith("Done")


def test_draft_tokens_do_not_outrun_the_thinking_budget(kbit, tiny, tmp_path):
    template = tmp_path / "thinks.jinja"
    template.write_text("{{ messages[0].content }}<think>")
    with serving(kbit, tiny, "--chat-template", template) as server:
        (token,) = server.post("/tokenize", prompt="a", add_special_tokens=False)["tokens"]
        # The answer repeats itself, so prompt lookup drafts across the budget.
        body = {"messages": HI, "max_tokens": 60, "temperature": 0, "logit_bias": {token: 100}}
        for budget in range(30, 36):
            thinking = {"type": "enabled", "budget_tokens": budget}
            thought, text = server.post(MESSAGES, **body, thinking=thinking)["content"]
            assert thought["thinking"] == "a" * budget
            assert set(text["text"]) == {"a"}
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_and_calls_can_be_sent_back(reciter, display):
    thinking = {"type": "enabled", "budget_tokens": 1024, "display": display}
    message = whole_and_streamed(reciter, tools=TOOLS, thinking=thinking)
    assert summary(message) == [
        ("thinking", "") if display == "omitted" else BLOCKS[0],
        *BLOCKS[1:],
    ]
    assert message.stop_reason == "tool_use"
    assert message.usage.output_tokens_details.thinking_tokens == 4

    first, second = (block.id for block in message.content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": second, "content": "broken", "is_error": True},
        {"type": "tool_result", "tool_use_id": first, "content": [{"type": "text", "text": "sun"}]},
        {"type": "text", "text": "And?"},
    ]
    answer = {"role": "assistant", "content": [block.model_dump() for block in message.content]}
    calls = [
        {"id": id, "function": {"name": name, "arguments": arguments}}
        for id, (name, arguments) in zip((first, second), BLOCKS[2:], strict=True)
    ]
    chat = [
        *HI,
        {"role": "assistant", "content": "Let me look.", "reasoning_content": "Hm, café."}
        | {"tool_calls": calls},
        {"role": "tool", "tool_call_id": first, "content": "sun"},
        {"role": "tool", "tool_call_id": second, "content": "Error: broken"},
        {"role": "user", "content": "And?"},
    ]
    assert_same_prompt(
        reciter,
        {"messages": [*HI, answer, {"role": "user", "content": results}], "tools": TOOLS},
        {"messages": chat, "tools": [as_function(tool) for tool in TOOLS]},
    )


def test_the_order_of_events(reciter):
    text = reciter.request("POST", MESSAGES, ASK | {"tools": TOOLS, "stream": True}).text
    events = events_in(text)
    names = [line.removeprefix("event: ") for line in text.split("\n") if line.startswith("event")]
    assert names == [event["type"] for event in events]
    steps = [(e.get("index"), e.get("delta", {}).get("type", e["type"])) for e in events]
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], *[["input_json_delta"]] * 2]
    assert [step for i, step in enumerate(steps) if step != steps[i - 1]] == [
        (None, "message_start"),
        *(
            (index, step)
            for index, own in enumerate(deltas)
            for step in ("content_block_start", *own, "content_block_stop")
        ),
        (None, "message_delta"),
        (None, "message_stop"),
    ]


@pytest.mark.parametrize(
    ("request_", "blocks", "reason", "sequence"),
    [
        ({"stop_sequences": ["never", "me lo"]}, [("text", "Let ")], "stop_sequence", "me lo"),
        ({"max_tokens": 8}, [BLOCKS[1], ("weather", {})], "max_tokens", None),
    ],
)
def test_answers_that_are_cut_short(reciter, request_, blocks, reason, sequence):
    message = whole_and_streamed(reciter, tools=TOOLS, **request_)
    assert summary(message)[1:] == blocks
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_tool_choice(reciter, server):
    message = whole_and_streamed(reciter, tools=TOOLS, tool_choice={"type": "none"})
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert message.stop_reason == "end_turn"
    single = {"type": "auto", "disable_parallel_tool_use": True}
    message = reciter.anthropic.messages.create(**ASK, tools=TOOLS, tool_choice=single)
    assert [block.type for block in message.content].count("tool_use") == 1
    for choice in ({"type": "tool", "name": "clock"}, single | {"type": "any"}):
        request = ASK | {"max_tokens": 300, "tools": TOOLS, "tool_choice": choice}
        message = server.anthropic.messages.create(**request, **GREEDY)
        ((name, arguments),) = summary(message)
        assert (message.stop_reason, name) == ("tool_use", choice.get("name", name))
        jsonschema.validate(arguments, CITY)


def test_an_output_format_is_enforced(server):
    config = {"format": {"type": "json_schema", "schema": CITY}}
    message = whole_and_streamed(server, output_config=config, max_tokens=200, **GREEDY)
    jsonschema.validate(json.loads(message.content[0].text), CITY)


def test_a_final_assistant_message_is_continued(server):
    messages = [*HI, {"role": "assistant", "content": "Well,"}]
    expected = server.chat(messages, continue_final_message=True, max_tokens=50)["message"]
    message = whole_and_streamed(server, messages=messages, **GREEDY)
    assert summary(message) == [("text", expected["content"])]
    empty = [*HI, {"role": "assistant", "content": []}]
    assert_same_prompt(server, {"messages": empty}, {"messages": HI})


def test_a_request_as_claude_code_sends_it(reciter):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    request = {
        "system": [text("x-anthropic-billing-header: cc_version=2;"), text("One"), text("Two")],
        "messages": [
            {"role": "user", "content": [text("A"), text("B")]},
            {"role": "user", "content": "C"},
            {"role": "system", "content": [text("Here")]},
        ],
        "tools": [TOOLS[0], TOOLS[1] | {"defer_loading": True}],
        "metadata": {"user_id": "{}"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    messages = [("system", "One\nTwo"), ("user", "A\nB\nC"), ("system", "Here")]
    chat = {"messages": [{"role": role, "content": content} for role, content in messages]}
    chat |= {"tools": [as_function(TOOLS[0])], "reasoning_effort": "xhigh"}
    assert_same_prompt(reciter, request, chat)
    message = reciter.anthropic.beta.messages.create(**ASK | request, betas=["effort-2025-11-24"])
    assert summary(message)[1:3] == BLOCKS[1:3]


def test_messages_add_and_remove_tools(reciter):
    def change(kind, name):
        return {"type": kind, "tool": {"type": "tool_reference", "name": name}}

    changes = [change("tool_addition", "clock"), change("tool_removal", "weather")]
    request = {"tools": [TOOLS[0], TOOLS[1] | {"defer_loading": True}]}
    past = {"role": "system", "content": "Gone", "clear_at": "next_user_message"}
    messages = [past, *HI, {"role": "system", "content": changes}]
    chat = {"messages": HI, "tools": [as_function(TOOLS[1])]}
    assert_same_prompt(reciter, request | {"messages": messages}, chat)

    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "clock"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    messages = [
        *HI,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    assert summary(whole_and_streamed(reciter, messages=messages, **request)) == BLOCKS


def test_disabled_thinking_reaches_the_template(reciter):
    request = {"messages": HI, "thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}
    variables = {"enable_thinking": False, "reasoning_effort": "low"}
    assert_same_prompt(reciter, request, {"messages": HI, "chat_template_kwargs": variables})


def test_models_and_token_counts(server):
    assert [model.id for model in server.anthropic.models.list()] == ["m", "a", "b", "c"]
    assert server.anthropic.models.retrieve("a").max_input_tokens > 0
    count = server.anthropic.messages.count_tokens(model="a", messages=HI).input_tokens
    warmed = server.anthropic.messages.create(**ASK | {"model": "a", "max_tokens": 0})
    assert (warmed.content, warmed.stop_reason) == ([], "max_tokens")
    assert warmed.usage.input_tokens + warmed.usage.cache_read_input_tokens == count


def said(role, *blocks):
    return {"messages": [*HI, {"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": HI * 16385}, "16384"),
        (said("user", {"type": "image"}), "messages[1].content[0].type"),
        (said("user", {"type": "tool_result", "content": [{"type": "image"}]}), "content[0].type"),
        (
            said("assistant", {"type": "tool_use", "id": "a", "name": "f", "input": {}}),
            "tool calls",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, "tool_choice.name"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0].type"),
        ({"output_config": {"effort": "utmost"}}, "output_config.effort"),
        ({"sytem": "Hi"}, "did you mean system"),
    ],
)
@pytest.mark.parametrize("path", [MESSAGES, COUNT_TOKENS])
def test_a_bad_field_is_named(server, path, body, words):
    response = server.request("POST", path, {"messages": HI} | body)
    error = anthropic.types.ErrorResponse.model_validate_json(response.text).error
    assert (response.status, error.type) == (400, "invalid_request_error")
    assert words in error.message


def test_a_failure_ends_a_stream_with_an_error_event(kbit, tmp_path):
    weights = write_reciter(tmp_path, ["So far"]) / "model.safetensors"
    tensors = load_file(weights)
    tensors["model.embed_tokens.weight"][-1] = float("nan")
    save_file(tensors, weights, {"format": "pt"})
    with serving(kbit, tmp_path) as server:
        *_, delta, failure = server.post(MESSAGES, **ASK, temperature=0, stream=True)
        assert (delta["delta"]["text"], failure["error"]["type"]) == ("So far", "api_error")
        with pytest.raises(anthropic.APIStatusError, match="not finite"):
            list(server.anthropic.messages.create(**ASK, **GREEDY, stream=True))
        with pytest.raises(anthropic.InternalServerError) as whole:
            server.anthropic.messages.create(**ASK, **GREEDY)
        assert whole.value.body == failure


def test_keys_and_limits(kbit, tiny):
    options = ["--api-key", "alice", "bob", "--max-body-size", 4000, "--max-model-len", 256]
    with serving(kbit, tiny, *options, "--allowed-origins", "http://app.test") as server:

        def failure(path, body, **headers):
            response = server.request("POST", path, body, **headers)
            assert json.loads(response.text)["type"] == "error"
            return response.status, json.loads(response.text)["error"]["type"]

        for path in (MESSAGES, COUNT_TOKENS):
            assert failure(path, ASK) == (401, "authentication_error")
            assert failure(path, ASK, x_api_key="eve") == (401, "authentication_error")
            assert failure(path, "x" * 5000, x_api_key="bob") == (413, "request_too_large")
            assert failure(path, "[" * 3000, x_api_key="bob") == (400, "invalid_request_error")
            assert failure(path, {"model": "x"}, x_api_key="bob") == (404, "not_found_error")
            assert failure(path, ASK, Origin="http://other.test") == (403, "permission_error")
        wanted = {"Origin": "http://app.test", "Access_Control_Request_Headers": "x-api-key"}
        preflight = server.request("OPTIONS", MESSAGES, **wanted)
        assert preflight.getheader("Access-Control-Allow-Headers") == "x-api-key"

        def cached(**headers):
            reply = server.request("POST", MESSAGES, ASK | {"system": "a" * 64}, **headers)
            return json.loads(reply.text)["usage"]["cache_read_input_tokens"]

        # The key that is valid selects the prefix cache, whichever header has it.
        assert cached(x_api_key="alice", Authorization="Bearer unused") == 0
        assert cached(x_api_key="bob", Authorization="Bearer unused") == 0
        assert cached(x_api_key="unused", Authorization="Bearer alice") >= 64

        client = server.anthropic.with_options(api_key="bob")
        with pytest.raises(anthropic.BadRequestError, match=r"too long: \d+ tokens > 255 maximum"):
            client.messages.create(**ASK, system="a" * 300)
        full = client.messages.create(**ASK, system="a" * 200, extra_body={"ignore_eos": True})
        assert full.stop_reason == "model_context_window_exceeded"
