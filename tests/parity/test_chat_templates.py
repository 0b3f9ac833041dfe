"""Rendered chats against transformers."""

import json
import re

import pytest
from jinja2 import TemplateError
from transformers import AutoTokenizer

from support.program import SHARED_DATA


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Today's weather in a <city> & its surroundings",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": 'Such as "Zürich"'},
                "days": {"type": "integer", "description": "How far ahead", "default": 1},
                "unit": {"type": "string", "description": "Scale", "enum": ["C", "F"]},
            },
            "required": ["city"],
        },
    },
}
CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "get_weather", "arguments": {"city": "Zürich", "days": 2}},
}
MIXED = {"text": "It's\n\\", "Rate": 0.5, "on": True, "no": None, "list": [1, {"b": "c", "a": []}]}
MIXED_CALL = CALL | {"function": {"name": "get_weather", "arguments": MIXED}}
EXCHANGES = [
    turn("user", "  Two lines,\nand 日本語 😀 "),
    turn("assistant", "<think>\nHm.\n</think>\n\nIt's {{ fine }}."),
    turn("user", "And now?"),
]
CHATS = {
    "one turn": {"messages": [turn("user", "Hello")]},
    "exchanges": {"messages": EXCHANGES},
    "system": {"messages": [turn("system", "Be brief."), *EXCHANGES]},
    "finished": {"messages": EXCHANGES[:2], "add_generation_prompt": False},
    "prefill": {
        "messages": [*EXCHANGES, turn("assistant", "It is ")],
        "add_generation_prompt": False,
        "continue_final_message": True,
    },
    "no thinking": {"messages": EXCHANGES, "chat_template_kwargs": {"enable_thinking": False}},
    "out of turn": {"messages": [turn("user", "One"), turn("user", "Two")]},
    "tools": {
        "messages": [
            turn("user", "Is it raining?"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", '{"rain": true}', tool_call_id=CALL["id"], name="get_weather"),
        ],
        "tools": [WEATHER],
    },
    "system, two calls and an answer": {
        "messages": [
            turn("system", "Be brief."),
            turn("user", "Is it raining?"),
            turn("assistant", "I'll look.", tool_calls=[CALL, CALL], reasoning_content="Hm."),
            turn("tool", "Yes", tool_call_id=CALL["id"], name="get_weather"),
            turn("tool", "No", tool_call_id=CALL["id"], name="get_weather"),
            turn("assistant", "Perhaps."),
            turn("user", "Thanks"),
        ],
        "tools": [WEATHER],
    },
    "thinking, and arguments of every type": {
        "messages": [
            turn("user", "Is it raining?"),
            turn("assistant", "", tool_calls=[MIXED_CALL], reasoning_content="Hm.", thinking="Hm."),
            turn("tool", "Yes", tool_call_id=CALL["id"]),
        ],
        "tools": [WEATHER],
        "chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "low"},
    },
    "tools in a message": {"messages": [turn("system", "", tools=[WEATHER]), *EXCHANGES]},
}
TEMPLATES = sorted(SHARED_DATA.glob("**/chat-templates/*.jinja"))


@pytest.fixture(scope="module")
def original(smollm2):
    return AutoTokenizer.from_pretrained(smollm2)


def render(original, chat, template=None):
    return original.apply_chat_template(
        chat["messages"],
        tools=chat.get("tools"),
        add_generation_prompt=chat.get("add_generation_prompt", True),
        continue_final_message=chat.get("continue_final_message", False),
        chat_template=template,
        tokenize=False,
        **chat.get("chat_template_kwargs", {}),
    )


@pytest.fixture
def tokenize(smollm2, tmp_path):
    """The arguments that tokenize a chat."""

    def arguments(chat):
        (tmp_path / "chat.json").write_text(json.dumps(chat))
        return ["tokenize", smollm2, "--messages", tmp_path / "chat.json"]

    return arguments


@pytest.mark.parametrize("name", CHATS)
def test_the_models_own_template(kbit, original, tokenize, name):
    text = render(original, CHATS[name])
    ids = original.encode(text, add_special_tokens=False)
    assert kbit.json(*tokenize(CHATS[name])) == {"text": text, "ids": ids}


@pytest.mark.parametrize("template", TEMPLATES, ids=[path.stem for path in TEMPLATES])
def test_templates_of_other_models(kbit, original, tokenize, template):
    source = template.read_text("utf-8")
    rendered = 0
    for name, chat in CHATS.items():
        arguments = [*tokenize(chat), "--chat-template", template]
        try:
            before = render(original, chat, source)
        except (TemplateError, TypeError) as refusal:
            message = kbit.error(*arguments)
            assert re.search(r"line \d+", message), name
            # `raise_exception` raises this very class, with the template's own words.
            words = str(refusal) if type(refusal) is TemplateError else ""
            assert words in message, name
            continue
        ours = kbit.json(*arguments)
        # Some templates print the date, which may change in between.
        expected = before if ours["text"] == before else render(original, chat, source)
        assert ours["text"] == expected, name
        assert ours["ids"] == original.encode(expected, add_special_tokens=False), name
        rendered += 1
    assert rendered >= 4
