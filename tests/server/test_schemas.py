"""Whatever a model says under a schema is valid, as the `jsonschema` library judges it."""

import datetime
import enum
import ipaddress
import json
import random
import re
import uuid
from typing import Literal

import jsonschema
import pydantic
import pytest

from support.serving import CHAT, COMPLETIONS, HI, serving, write_reciter

# Pieces that cross from one part of a value to the next, or end inside a character.
PIECES = ['",', '":', '"}', '"]', '{"', '": "', "],", "},", "12", "0.", "e+", '\\"', "\\u00"]
PIECES += ["true", "null", "\n  ", "汉".encode()[:2], "🙂".encode()[1:], "<|x|>"]


@pytest.fixture(scope="module")
def babbler(kbit, tmp_path_factory):
    folder = write_reciter(tmp_path_factory.mktemp("babbler"), PIECES, special={"<|x|>"})
    with serving(kbit, folder) as running:
        yield running


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def samples(server, schema, count=24, seed=0):
    """The values of the answers that ended by themselves, at so much heat that all is as likely."""
    closers = server.post("/tokenize", prompt='"]}', add_special_tokens=False)["tokens"]
    settings = {"temperature": 50, "n": count, "seed": seed, "max_tokens": 400}
    settings["logit_bias"] = dict(zip(closers, (100, 50, 50), strict=True))
    reply = server.post(CHAT, messages=HI, response_format=shaped(schema), **settings)
    texts = [c["message"]["content"] for c in reply["choices"] if c["finish_reason"] == "stop"]
    values = [json.loads(text) for text in texts]
    validator = jsonschema.Draft202012Validator(schema)
    for value in values:
        validator.validate(value)
    return values


def random_schema(rng, depth):
    def limits(least, most, top):
        pair = dict(zip((least, most), sorted(rng.choices(range(top), k=2)), strict=True))
        return {key: value for key, value in pair.items() if rng.random() < 0.7}

    def inner():
        return random_schema(rng, depth - 1)

    kind = rng.choice("nsleeip" + "aaooor|&" * (depth > 0))
    if kind in "ni":
        low = rng.choice([0, -1, 0.1, -0.35, 99, 1e-4, -1e12, rng.uniform(-500, 500)])
        high = low + rng.choice([2, 9.5, 1001] + [0.01] * (kind == "n"))
        bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low}
        bounds |= {rng.choice(["maximum", "exclusiveMaximum"]): high}
        kept = {key: value for key, value in bounds.items() if rng.random() < 0.8}
        return {"type": "number" if kind == "n" else "integer"} | kept
    if kind == "s":
        return {"type": ["string", "null"]} | limits("minLength", "maxLength", 6)
    if kind == "p":
        patterns = [r"^[a-c]{2,3}\d?$", r"^(é|\n|\")+$", r"x\.y", r"^[^a-z\s]$|^-$", r"^\\[\]-]$"]
        return {"type": "string", "pattern": rng.choice(patterns)}
    if kind == "l":
        return rng.choice([{}, True, {"type": "boolean"}, {"const": {"k": [1, '"']}}])
    if kind == "e":
        values = [1, 12, 2.5, "a", "ab", "é\n", None, [], {"a": 1}]
        return {"enum": values} | rng.choice(
            [{}, {"type": "integer"}, {"maxLength": 1}, {"minimum": 2}]
        )
    if kind == "a":
        first = {"prefixItems": [inner(), inner()]} if rng.random() < 0.3 else {}
        return {"type": "array", "items": inner()} | first | limits("minItems", "maxItems", 4)
    if kind == "o":
        names = rng.sample(["a", "ab", 'q"', "é", ""], rng.randrange(5))
        required = [name for name in names if rng.random() < 0.5]
        schema = {"type": "object", "properties": {n: inner() for n in names}, "required": required}
        return schema | {"additionalProperties": rng.choice([False, inner()])}
    if kind == "r":
        return {"$ref": "#/$defs/tree"}
    if kind == "|":
        return {"anyOf": [inner(), inner(), False]}
    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    return {"type": "object", "allOf": [{"properties": {"a": inner()}}, either]}


def test_random_schemas(babbler):
    tree = {
        "type": "object",
        "properties": {"next": {"$ref": "#/$defs/tree"}, "leaf": {"const": 0}},
    }
    values = []
    for seed in range(150):
        schema = {"allOf": [random_schema(random.Random(seed), 3)], "$defs": {"tree": tree}}
        values += samples(babbler, schema, 8, seed)
    assert len(values) > 1000
    assert len(set(map(repr, values))) > 500


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "integer", "minimum": -2, "exclusiveMaximum": 3}, [-2, -1, 0, 1, 2]),
        ({"type": "integer", "exclusiveMinimum": 97.5, "maximum": 101}, [98, 99, 100, 101]),
        ({"type": "number", "minimum": 0.3, "maximum": 0.3}, [0.3]),
        ({"enum": [1, 12, "1", [1]]}, [1, 12, "1", [1]]),
        ({"type": "string", "pattern": "^(a|b)c?$"}, ["a", "b", "ac", "bc"]),
        ({"type": "string", "pattern": "^(a?){2}$"}, ["", "a", "aa"]),
        ({"$id": "urn:x", "$defs": {"a": {"$id": "urn:a", "const": 1}}, "$ref": "#/$defs/a"}, [1]),
        ({"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 2}, [[1], [1, 1]]),
        (
            {
                "properties": {"a": {"const": 1}, "b": {"const": 2}, "c": {"const": 3}},
                "required": ["b"],
            },
            [{"b": 2}, {"a": 1, "b": 2}, {"b": 2, "c": 3}, {"a": 1, "b": 2, "c": 3}],
        ),
    ],
)
def test_every_valid_value_can_be_reached(babbler, schema, expected):
    assert set(map(repr, samples(babbler, schema, 128))) == set(map(repr, expected))


@pytest.mark.parametrize(
    ("name", "parse"),
    [
        ("date", datetime.date.fromisoformat),
        ("time", datetime.time.fromisoformat),
        ("date-time", datetime.datetime.fromisoformat),
        ("duration", pydantic.TypeAdapter(datetime.timedelta).validate_python),
        ("uri", pydantic.TypeAdapter(pydantic.HttpUrl).validate_python),
        ("uuid", uuid.UUID),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
    ],
)
def test_formats(babbler, name, parse):
    assert len(set(map(parse, samples(babbler, {"type": "string", "format": name})))) > 15


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    collar: Colour | None


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    since: datetime.date


def test_keywords_of_no_draft_are_annotations(babbler):
    foreign = {"example": 4, "x-order": 1, "id": "berth", "self": {"vendor": "org.example"}}
    schema = {"type": "integer", "minimum": 1, "maximum": 3, "format": "colour"} | foreign
    assert set(samples(babbler, schema)) == {1, 2, 3}


def test_unique_items_stay_distinct_across_tokens(babbler):
    # Pieces such as `",` and `"]` end one item, and `],` ends a whole array.
    words = {"type": "array", "items": {"enum": ["", "a", "ab"]}, "uniqueItems": True}
    schema = {"type": "array", "items": words, "uniqueItems": True, "minItems": 6, "maxItems": 8}
    assert len(samples(babbler, schema, 32)) > 16


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ({"choice": ["yes", "yes.", 'a "é" (|)']}, r'yes\.?|a "é" \(\|\)'),
        ({"regex": r"\d{2}-[a-c]+|\n"}, r"\d{2}-[a-c]+|\n"),
        ({"json": {"enum": [1, 2, "a"]}, "regex": None}, r' ?(1|2|"a")'),
        ({"json": '{"enum": [1, 2, "a"]}'}, r' ?(1|2|"a")'),
    ],
)
def test_structured_outputs(babbler, constraint, expected):
    settings = {"structured_outputs": constraint, "temperature": 50, "n": 32, "seed": 0}
    chats = babbler.post(CHAT, messages=HI, max_tokens=100, **settings)["choices"]
    texts = babbler.post(COMPLETIONS, prompt="Hi", max_tokens=100, **settings)["choices"]
    for answers in ([c["message"]["content"] for c in chats], [c["text"] for c in texts]):
        assert all(re.fullmatch(expected, answer) for answer in answers), answers
        assert len(set(answers)) >= 3


@pytest.mark.parametrize(
    ("constraint", "others", "named"),
    [
        ({"choice": []}, {}, "choice"),
        ({"choice": ["a", 1]}, {}, "choice"),
        ({"regex": r"(a)\1"}, {}, r"\1"),
        ({"regex": "^$"}, {}, "matches no text"),
        ({"json": "{"}, {}, "json"),
        ({"grammar": 'root ::= "a"'}, {}, "grammar"),
        ({"regex": "a", "choice": ["a"]}, {}, "exactly one"),
        ({"regex": "a"}, {"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_wrong_structured_outputs_are_refused(babbler, constraint, others, named):
    refusal = babbler.refusal(CHAT, messages=HI, structured_outputs=constraint, **others)
    assert named in refusal["message"]
    assert refusal["param"] == "structured_outputs"


def test_the_clients_parse_helpers(babbler):
    settings = {"model": "m", "temperature": 2}
    reply = babbler.client.chat.completions.parse(
        messages=HI, response_format=Home, n=12, seed=0, **settings
    )
    assert {type(choice.message.parsed.pet) for choice in reply.choices} == {Cat, Dog}
    assert isinstance(
        babbler.client.responses.parse(input="Hi", text_format=Home, **settings).output_parsed, Home
    )


def test_a_stop_token_is_text_where_the_schema_cannot_end(babbler):
    ids = babbler.post("/tokenize", prompt="1", add_special_tokens=False)["tokens"]
    settings = {"stop_token_ids": ids, "logit_bias": {ids[0]: 100}}
    for schema, value in [({"const": "11"}, "11"), ({"type": "integer"}, 1)]:
        choice = babbler.chat(response_format=shaped(schema), **settings)
        assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == (
            value,
            "stop",
        )


def test_json_mode_gives_an_object(babbler):
    closer = babbler.post("/tokenize", prompt='"')["tokens"][-1]
    settings = {
        "temperature": 50,
        "n": 24,
        "seed": 0,
        "max_tokens": 400,
        "logit_bias": {closer: 100},
    }
    reply = babbler.post(CHAT, messages=HI, response_format={"type": "json_object"}, **settings)
    ended = [c["message"]["content"] for c in reply["choices"] if c["finish_reason"] == "stop"]
    assert len(ended) > 12
    assert {type(json.loads(text)) for text in ended} == {dict}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        *[
            ({"properties": {"a": {keyword: value}}}, f"'{keyword}'")
            for keyword, value in {
                "multipleOf": 0,
                "unevaluatedProperties": False,
                "$dynamicRef": "#a",
                "minLength": -1,
                "required": "a",
                "type": "text",
                "$ref": "#/$defs/missing",
                "not": {"const": [1]},
            }.items()
        ],
        ({"$ref": "#"}, "'$ref'"),
        ({"anyOf": [{"$ref": "#"}]}, "'$ref'"),
        ({"type": "string", "pattern": "(?<=a)b"}, "lookbehind"),
        ({"type": "string", "pattern": r"(a)\1"}, r"\1"),
        ({"type": "string", "pattern": "^((){40}){40}$"}, "may be empty"),
        ({"type": "string", "pattern": "^(([]?|a){40,}b*){40}$"}, "may be empty"),
        ({"$defs": {"a": {}}, "items": {"$id": "urn:x", "items": {"$ref": "#/$defs/a"}}}, "'$id'"),
        ({"type": "string", "pattern": "^a{999999999}$"}, "too many"),
        ({"type": "integer", "multipleOf": 1000003}, "'multipleOf'"),
        ({"items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}, "'uniqueItems'"),
        ({"contains": {}, "maxContains": 2, "uniqueItems": True}, "'uniqueItems'"),
        ({"propertyNames": {"const": "a"}, "minProperties": 2}, "'minProperties'"),
        ({"enum": ["é"], "pattern": r"\w"}, "may disagree"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no value"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value"),
        ({"allOf": [{"anyOf": [{"type": "null"}] * 10}] * 10}, "too many"),
    ],
)
def test_what_is_not_enforced_is_refused_by_name(babbler, schema, named):
    refusal = babbler.refusal(CHAT, messages=HI, response_format=shaped(schema))
    assert named in refusal["message"]
    assert refusal["param"] == "response_format"
