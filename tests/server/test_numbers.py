"""Numbers reach the model, and come from it, as they are spelled."""

import json

import pytest

from support.serving import CHAT, HI, serving

LONG_ID = "123456789012345678901234"


def reply_to(server, body, **spellings):
    text = json.dumps({"model": "m"} | body)
    for name, spelling in spellings.items():
        text = text.replace(f'"{name}"', spelling)
    response = server.request("POST", CHAT, text)
    assert response.status == 200, response.text
    return json.loads(response.text)


def test_a_replayed_call_keeps_its_numbers(kbit, tiny, tmp_path):
    arguments = f'{{"price": 1.10, "id": {LONG_ID}, "rate": 1e-7}}'
    (tmp_path / "template.jinja").write_text(
        "{% for m in messages if m.tool_calls %}{% set a = m.tool_calls[0].function.arguments %}"
        "{% if a.price %}"
        "{{ raise_exception(a | tojson ~ ' ' ~ a.price ~ ' ' ~ (a.id + 1, a.price * 2)) }}"
        "{% endif %}{% endfor %}{{ tools | tojson }}{{ messages | tojson }}"
    )
    expected = f"{arguments} 1.10 ({int(LONG_ID) + 1}, 2.2)"
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "GIVEN"}}
    body = json.dumps(
        {"model": "m", "messages": [*HI, {"role": "assistant", "tool_calls": [call]}]}
    )
    with serving(kbit, tiny, "--chat-template", tmp_path / "template.jinja") as server:
        for given in (arguments, json.dumps(arguments)):
            response = server.request("POST", CHAT, body.replace('"GIVEN"', given))
            assert expected in json.loads(response.text)["error"]["message"]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ('{"enum": [1.10]}', "1.10"),
        (f'{{"type": "integer", "enum": [{LONG_ID}, 1.50]}}', LONG_ID),
        ('{"type": "number", "minimum": 1.050, "enum": [1.00, 1.10]}', "1.10"),
        (f'{{"items": {{"type": "integer"}}, "const": [{LONG_ID}]}}', f"[{LONG_ID}]"),
        (f'{{"const": {LONG_ID}, "enum": [{LONG_ID}, 1]}}', LONG_ID),
        ('{"const": 1.10, "enum": [1.1]}', "1.10"),
    ],
)
def test_a_schema_lists_numbers_as_spelled(server, schema, expected):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": "SCHEMA"}}
    body = {"messages": HI, "response_format": form, "max_tokens": 40}
    (choice,) = reply_to(server, body, SCHEMA=schema)["choices"]
    assert choice["message"]["content"].strip() == expected


def test_settings_may_be_spelled_in_any_way(server):
    body = {"messages": HI, "seed": 1, "temperature": "A", "max_tokens": "B"}
    body["logit_bias"] = {"33": "C"}
    plain = reply_to(server, body, A="0.7", B="10", C="2.5")["choices"]
    assert reply_to(server, body, A="0.70", B="1e1", C="25E-1")["choices"] == plain
