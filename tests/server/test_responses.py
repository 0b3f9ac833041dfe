"""The Responses API as agents use it: stored responses, and tools that are not plain functions."""

import functools
import json
import re

import openai
import pytest

from support.checkpoints import SMOLLM2, download, edit_json
from support.serving import RESPONSES, serving, write_reciter
from support.templates import template_of

#: It shows every part of a conversation. No model here makes anything of it.
VERBATIM = (
    "{# <think> <tool_call> #}{{ tools | tojson if tools }}{{ verbosity }}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if preserve_thinking is not false %}{{ m.reasoning_content }}{% endif %}{{ m.content }}"
    '{% for c in m.tool_calls or [] %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}{% endfor %}"
)
ALTERNATING = (
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}"
    "{% if turns | length < messages | length %}{{ messages[0].content }}{% endif %}"
    "{% for m in turns %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}"
    "{% endfor %}"
)
PATCH = 'a "b"\n\\\x1f😀'
CALLS = [
    *("<think>", "Hm.", "</think>", "Look.", '<tool_call>\n{"name": "edit", "arguments": {"in'),
    *('put": "a \\', '"b\\"\\n\\\\\\u0', "01f😀", '"}}\n</tool_call>\n'),
    '<tool_call>\n{"name": "crew__hire", "arguments": {"n": 2}}\n</tool_call>\n',
    '<tool_call>\n{"name": "tool_search", "arguments": {"query": "mail"}}\n</tool_call>',
]
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}}
HIRE = {"type": "function", "name": "hire", "description": "Hires.", "parameters": COUNT}
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN" /.+/'}
TOOLS = [
    {"type": "custom", "name": "edit", "description": "Edits.", "format": LARK},
    {"type": "namespace", "name": "crew", "description": "People.", "tools": [HIRE]},
    {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": {}},
    {"type": "web_search", "external_web_access": False},
]
#: What Codex CLI sends beside its input and tools.
CODEX = {
    "stream": True,
    "store": False,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto", "context": "all_turns"},
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread-1",
    "text": {"verbosity": "low"},
    "stream_options": {"reasoning_summary_delivery": "sequential_cutoff"},
    "client_metadata": {"thread_id": "thread-1"},
}


def said(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": "msg_0", "role": role, "content": parts}


def reciter(folder, pieces, template):
    write_reciter(folder, pieces, template)
    edit_json(folder / "config.json", max_position_embeddings=4096)
    return folder


@pytest.fixture(scope="module")
def agent(kbit, tmp_path_factory):
    with serving(kbit, reciter(tmp_path_factory.mktemp("agent"), CALLS, VERBATIM)) as server:
        yield server


@pytest.fixture(scope="module")
def mirror(kbit, tmp_path_factory):
    """Gives the prompt of a request, which a template quotes in an error."""
    quoting = "{% set prompt %}" + VERBATIM + "{% endset %}"
    quoting += "{{ raise_exception(prompt ~ '$') if quote else prompt }}"
    with serving(kbit, reciter(tmp_path_factory.mktemp("mirror"), CALLS, quoting)) as server:

        def prompt(variables=None, **body):
            kwargs = {"quote": True} | (variables or {})
            message = server.refusal(RESPONSES, chat_template_kwargs=kwargs, **body)["message"]
            return re.search(r"\[[{a-z].*(?=\$)", message, re.S)[0]

        prompt.server = server
        yield prompt


def results_of(output):
    _, _, edit, hire, search = output
    found = {"type": "function", "name": "send_mail", "defer_loading": True}
    return [
        {"type": "custom_tool_call_output", "call_id": edit["call_id"], "output": "Done."},
        {"type": "function_call_output", "call_id": hire["call_id"], "output": "Hired."},
        {"type": "tool_search_output", "call_id": search["call_id"], "tools": [found, TOOLS[1]]},
    ]


def test_each_kind_of_tool_is_called_in_its_own_form(agent):
    request = {"model": "m", "input": "Hi", "tools": TOOLS, "temperature": 0}
    whole = agent.client.responses.create(**request)
    with agent.client.responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, _, edit, hire, search = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "Look.")
        assert (edit.type, edit.name, edit.input) == ("custom_tool_call", "edit", PATCH)
        assert (hire.namespace, hire.name, hire.arguments) == ("crew", "hire", '{"n": 2}')
        assert (search.type, search.arguments) == ("tool_search_call", {"query": "mail"})
        # The response lists only what was in force.
        assert [tool.type for tool in response.tools] == ["custom", "namespace", "tool_search"]
        assert response.tools[0].format.type == "text"
    *deltas, done = [e for e in events if e.type.startswith("response.custom_tool_call_input.")]
    assert [event.delta for event in deltas] == ["a ", '"b"\n\\', "\x1f😀"]
    assert (done.input, done.item_id) == (PATCH, edit.id)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for warning in ("Lark grammar", "hosted tool"):
        assert agent.log().count(warning) == 1

    cut = agent.post(RESPONSES, **request, max_output_tokens=7)["output"][-1]
    assert (cut["status"], cut["input"]) == ("incomplete", 'a "b"\n\\')


def test_a_regex_grammar_is_enforced_or_refused(server):
    def request(definition):
        grammar = {"type": "grammar", "syntax": "regex", "definition": definition}
        tools = [{"type": "namespace", "name": "n", "tools": [custom | {"format": grammar}]}]
        return {"input": "Hi", "tools": tools, "tool_choice": custom, "max_output_tokens": 150}

    custom = {"type": "custom", "name": "c"}
    for seed, pattern in enumerate([r"[a-c]{3}\n\d|x", r'^"\d{2}"$', r"a\$"]):
        (call,) = server.post(RESPONSES, **request(pattern), seed=seed)["output"]
        assert (call["namespace"], call["name"]) == ("n", "c")
        assert re.fullmatch(pattern, call["input"])
    assert server.refusal(RESPONSES, **request(r"(a)\1"))["param"] == "tools"


def test_a_round_trip_in_the_shape_of_codex(mirror):
    items = [said("developer", "Be brief."), said("developer", "a", "b")]
    items += [said("user", "<cwd>/</cwd>"), said("user", "Hi")]
    in_input = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    prompts = []
    for tools, start in [(TOOLS, items), (None, [in_input, *items])]:
        events = mirror.server.post(RESPONSES, input=start, tools=tools, **CODEX)
        output = [e["item"] for e in events if e["type"] == "response.output_item.done"]
        assert events[-1]["type"] == "response.completed"
        output[0]["encrypted_content"] = None
        again = [*start, {"type": "web_search_call", "id": "ws_1"}, *output, *results_of(output)]
        assert mirror.server.post(RESPONSES, input=again, tools=tools, **CODEX)[-1]["response"]
        prompts.append(mirror(input=again, tools=tools, **CODEX))
    assert prompts[0] == prompts[1]
    listed, end = json.JSONDecoder().raw_decode(prompts[0])
    edit, hire, search, mail = (tool["function"] for tool in listed)
    assert LARK["definition"] in edit["parameters"]["properties"]["input"]["description"]
    assert (hire["name"], search["name"], mail["name"]) == (
        "crew__hire",
        "tool_search",
        "send_mail",
    )
    assert re.fullmatch("(?s).*People.*Hires.", hire["description"])
    calls = "".join(CALLS[4:]).replace("</tool_call>\n", "</tool_call>")
    assert prompts[0][end:] == (
        "low[system]Be brief.[system]a\nb[user]<cwd>/</cwd>[user]Hi[assistant]Hm.Look."
        + calls
        + '[tool]Done.[tool]Hired.[tool]{"available_tools":["send_mail","crew__hire"]}'
    )


def test_instructions_and_a_developer_message_where_roles_must_alternate(kbit, tmp_path):
    with serving(kbit, reciter(tmp_path, ["Yes"], ALTERNATING)) as server:
        items = [said("developer", "B"), said("user", "C"), said("user", "D")]
        usage = server.post(RESPONSES, instructions="A", input=items, **CODEX)[-1]["response"][
            "usage"
        ]
        assert usage["input_tokens"] == len("A\n\nB[user]C\n\nD")


@pytest.mark.parametrize("name", ["Gemma-2", "Gemma-3", "Mistral-Nemo-2407"])
def test_the_turns_of_codex_under_a_strict_template(kbit, tmp_path, name):
    call = {"type": "custom_tool_call", "call_id": "call_1", "name": "edit", "input": "x"}
    items = [said("developer", "A"), said("user", "B"), said("user", "C"), call]
    items += [{"type": "custom_tool_call_output", "call_id": "call_1", "output": "D"}]
    items += [said("assistant", "E"), said("developer", "F"), said("user", "G")]
    with serving(kbit, reciter(tmp_path, ["Yes"], template_of(name))) as server:
        events = server.post(RESPONSES, instructions="I", input=items, tools=TOOLS, **CODEX)
        assert events[-1]["response"]["output"][0]["content"][0]["text"] == "Yes"


def test_reasoning_context(mirror):
    def thought(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    items = [
        said("user", "A"),
        thought("1"),
        said("assistant", "B"),
        said("user", "C"),
        thought("2"),
    ]
    items += [{"type": "reasoning", "summary": [], "encrypted_content": "xyz"}]
    for context, earlier in {"auto": "1", "all_turns": "1", "current_turn": ""}.items():
        expected = f"[user]A[assistant]{earlier}B[user]C[assistant]2"
        assert mirror(input=items, reasoning={"context": context}) == expected
    own = {"preserve_thinking": False}
    assert "1" not in mirror(own, input=items, reasoning={"context": "all_turns"})


def test_text_between_calls_stays_in_their_turn(mirror):
    call = {"type": "function_call", "name": "f", "arguments": "{}"}
    items = [said("user", "A"), said("assistant", "B"), call | {"call_id": "1"}]
    items += [said("assistant", "C"), call | {"call_id": "2"}]
    items += [{"type": "function_call_output", "call_id": i, "output": i} for i in "21"]
    assert re.fullmatch(
        r"(?s)\[user\]A\[assistant\]B\n\nC<[^[]*\[tool\]1\[tool\]2", mirror(input=items)
    )


def test_a_stored_response_continues_as_its_whole_conversation(mirror):
    responses = mirror.server.client.responses
    first = responses.create(model="m", instructions="Old", input="Hi", tools=TOOLS)
    assert responses.retrieve(first.id) == first
    output = [item.to_dict() for item in first.output]
    results = results_of(output)
    history = [said("user", "Hi"), *output, *results]
    expected = mirror(input=history, instructions="New")
    assert mirror(previous_response_id=first.id, input=results, instructions="New") == expected
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    references[0] = {"id": first.output[0].id}
    assert mirror(input=[history[0], *references, *results], instructions="New") == expected

    request = {"model": "m", "previous_response_id": first.id, "input": results, "tools": TOOLS}
    second = list(responses.create(**request, stream=True))[-1].response
    assert (second.previous_response_id, second.store) == (first.id, True)
    responses.delete(first.id)
    more = results_of([item.to_dict() for item in second.output])
    history += [*(item.to_dict() for item in second.output), *more]
    assert mirror(previous_response_id=second.id, input=more) == mirror(input=history)

    unstored = responses.create(model="m", input="Hi", store=False)
    for gone in (first, unstored):
        for action in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                action(gone.id)
        error = mirror.server.refusal(RESPONSES, input="Hi", previous_response_id=gone.id)
        assert error["code"] == "previous_response_not_found"
        error = mirror.server.refusal(RESPONSES, 404, input=[{"id": gone.output[0].id}])
        assert error["param"] == "input[0].id"
    assert mirror.server.request("GET", f"{RESPONSES}/{second.output[0].id}").status == 404
    wrong = mirror.server.request("POST", f"{RESPONSES}/{second.id}", {})
    assert (wrong.status, wrong.getheader("Allow")) == (405, "GET, DELETE")


@pytest.fixture(scope="module")
def keyed(kbit, tiny):
    """Sends a request with a key, to a server that has little memory."""
    with serving(
        kbit, tiny, "--api-key", *"abyz", "--max-memory", "80MB", "--threads", 1
    ) as server:

        def send(key, method="POST", path="", **body):
            content = {"max_output_tokens": 1} | body if method == "POST" else None
            response = server.request(
                method, RESPONSES + path, content, Authorization=f"Bearer {key}"
            )
            return json.loads(response.text) | {"http": response.status}

        yield send


def ballast(size, letter="x"):
    """An item that takes memory, and no tokens."""
    return {"type": "reasoning", "summary": [], "encrypted_content": letter * size}


def test_no_key_reads_deletes_or_evicts_what_another_stored(keyed):
    own = keyed("a", input="Hi")
    path = "/" + own["id"]
    for method in ("GET", "DELETE"):
        assert [keyed(key, method, path)["http"] for key in ("b", "c")] == [404, 401]
    assert keyed("b", input="Hi", previous_response_id=own["id"])["http"] == 400
    assert keyed("b", input=[{"id": own["output"][0]["id"]}])["http"] == 404

    ids = []
    for letter in "abcdefghijklmnop":
        ids.append("/" + keyed("b", input=[said("user", "Hi"), ballast(100_000, letter)])["id"])
        assert keyed("b", "GET", ids[0])["http"] == 200
    too_large = keyed("b", input=[said("user", "Hi"), ballast(700_000)])
    assert too_large.get("store") is False, too_large
    assert [keyed("b", "GET", ids[i])["http"] for i in (0, 1, -1)] == [200, 404, 200]
    assert keyed("a", "GET", path) == own


def test_a_long_conversation_is_stored_once(keyed):
    first = last = keyed("a", input=[said("user", "Hi"), ballast(100_000)])
    for _ in range(16):
        last = keyed("a", input="Hi", previous_response_id=last["id"])
    assert keyed("a", "GET", "/" + first["id"])["http"] == 200


@pytest.mark.slow
def test_the_limits_of_the_store(server, keyed):
    def create(**body):
        return server.post(RESPONSES, **{"input": "Hi", "max_output_tokens": 1} | body)["id"]

    ids = [create() for _ in range(1025)]
    assert [server.request("GET", f"{RESPONSES}/{i}").status for i in ids[:2]] == [404, 200]
    long = create(input=[said("user", "Hi"), *[ballast(0)] * 16_382])
    assert "16384" in server.refusal(RESPONSES, input="Hi", previous_response_id=long)["message"]

    item = keyed("a", input="Hi", max_output_tokens=900, ignore_eos=True)["output"][0]
    refused = keyed("a", input=[{"id": item["id"]}] * 5000)
    assert refused["error"]["code"] == "insufficient_memory"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"conversation": "conv_1"}, "conversation"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"reasoning": {"context": "some"}}, "reasoning.context"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": TOOLS[3:], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [HIRE | {"name": "crew__hire"}, TOOLS[1]]}, "tools[1].tools[0].name"),
        ({"tools": [TOOLS[1] | {"tools": [TOOLS[1]]}]}, "tools[0].tools[0].type"),
        ({"tools": [TOOLS[0] | {"format": LARK | {"syntax": "abnf"}}]}, "tools[0].format.syntax"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type"),
        ({"input": [ballast(1)]}, "input"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(server, body, param):
    assert server.refusal(RESPONSES, **{"input": "Hi"} | body)["param"] == param


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM2, "HuggingFaceTB/SmolLM3-3B"])
def test_round_trips_with_a_real_model(kbit, name):
    shards = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    files += [*shards, "model.safetensors.index.json", "chat_template.jinja"]
    folder = download(name) if name == SMOLLM2 else download(name, files)
    with serving(kbit, folder, "--max-model-len", 2048) as server:
        settings = {"model": "m", "temperature": 0, "max_output_tokens": 40}
        settings["reasoning"] = {"effort": "none"}
        create = functools.partial(server.client.responses.create, **settings)
        first = create(input="What is the capital of France?")
        assert "Paris" in first.output_text
        events = list(
            create(
                input="What is the capital of Italy?", previous_response_id=first.id, stream=True
            )
        )
        text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
        assert "Rome" in text
        assert events[-1].response.output_text == text
        assert events[-1].response.usage.input_tokens_details.cached_tokens > 0

        digit = {"type": "grammar", "syntax": "regex", "definition": r"\d"}
        tools = [
            TOOLS[0] | {"name": "room", "description": "Tells who is in a room.", "format": digit}
        ]
        choice = {"type": "custom", "name": "room"}
        asked = create(input="Who is in room 7?", tools=tools, tool_choice=choice)
        (call,) = asked.output
        assert call.input.isdigit()
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Ada"}
        answer = create(input=[result], previous_response_id=asked.id, tools=tools)
        assert answer.output
        if name == SMOLLM2:
            return
        assert "Ada" in answer.output_text

        thinking = {"reasoning": {"effort": "low"}, "max_output_tokens": 900}
        thought = create(input="What is 2 + 3?", **thinking)
        assert [item.type for item in thought.output] == ["reasoning", "message"]
        assert (
            "10"
            in create(input="Double it.", previous_response_id=thought.id, **thinking).output_text
        )
