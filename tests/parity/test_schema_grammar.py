"""A schema's grammar writes only what `jsonschema` accepts, and writes the ordinary answers."""

import datetime
import enum
import ipaddress
import itertools
import json
import os
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import Field

from support.schema_walks import validator_of, walk

NAMES = ["a", "b", "ab", "x1"]
SCALARS = [None, True, 0, 1, 2, 6, -3, 2.5, "", "a", "b", "ab", "x1", "é"]
VALUES = [*SCALARS, [], [1], [1, 1], [1, 2], ["a", "a"], ["a", 1], [[1], [1]], {}]
VALUES += [{"a": 1}, {"a": "a"}, {"b": None}, {"a": 1, "b": 2}, {"x1": "a"}, {"a": {"a": 1}}]
PATTERNS = ["^a", "b$", r"^[a-z]\d$", r"^\w{1,2}$", r"\D", "^(?!a).", r"^(a|b$)+", r"^(?=.*1)\S+$"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    def counts(*keywords):
        return {keyword: lambda: rng.randrange(4) for keyword in keywords}

    groups = {
        "number": counts("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        | {"multipleOf": lambda: rng.choice([2, 3, 0.5, 0.01])},
        "string": counts("minLength", "maxLength") | {"pattern": lambda: rng.choice(PATTERNS)},
        "array": counts("minItems", "maxItems") | {"uniqueItems": lambda: True},
        "object": counts("minProperties", "maxProperties")
        | {"required": names, "dependentRequired": lambda: {rng.choice(NAMES): names()}},
    }
    general = {
        "enum": lambda: rng.sample(SCALARS, 4),
        "const": lambda: rng.choice(SCALARS),
        "type": lambda: rng.sample(TYPES, 3),
    }
    if depth > 0:
        groups["array"] |= {"items": inner, "prefixItems": several, "contains": inner}
        groups["array"] |= counts("minContains", "maxContains")
        groups["object"] |= {
            "properties": lambda: {name: inner() for name in names()},
            "patternProperties": lambda: {rng.choice(PATTERNS): inner()},
            "additionalProperties": inner,
            "propertyNames": inner,
            "dependentSchemas": lambda: {rng.choice(NAMES): inner()},
        }
        general |= dict.fromkeys(["allOf", "anyOf", "oneOf"], several)
        general |= dict.fromkeys(["not", "if"], inner)
    if rng.random() < 0.08:
        return rng.random() < 0.6
    kind = rng.choice([*groups, "object"])
    schema = {"type": kind} if rng.random() < 0.7 else {}
    for makers, count in [(groups[kind], rng.randrange(4)), (general, int(rng.random() < 0.55))]:
        schema |= {keyword: makers[keyword]() for keyword in rng.sample(list(makers), count)}
    return schema | ({"then": inner(), "else": inner()} if "if" in schema else {})


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 6000), marks=pytest.mark.slow)], ids=len
)
def test_random_schemas_give_only_valid_answers(seeds):
    schemas = [random_schema(random.Random(seed), 3) for seed in seeds]
    texts = [json.dumps(value, ensure_ascii=False) for value in VALUES]
    replies = walk(schemas, 4, texts)
    for schema, reply in zip(schemas, replies, strict=True):
        validator = validator_of(schema)
        matched = itertools.compress(texts, reply.get("matches", []))
        for text in [*reply.get("answers", []), *matched]:
            assert validator.is_valid(json.loads(text)), (json.dumps(schema), text)
    # A third of these schemas contradict themselves. Of the others, few may be refused.
    refused = [
        validator_of(s) for s, reply in zip(schemas, replies, strict=True) if "error" in reply
    ]
    assert sum(any(map(one.is_valid, VALUES)) for one in refused) < 0.02 * len(schemas)


def typed(kind, **keywords):
    return {"type": kind} | keywords


def fields(*required, **properties):
    return typed("object", properties=properties, required=list(required))


TEXT, INTEGER, NUMBER = typed("string"), typed("integer"), typed("number")
DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}

#: Schemas, and values on which the grammar and `jsonschema` agree, whether valid or not.
EXACT = [
    (typed("integer", multipleOf=7, minimum=-20, maximum=700), range(-30, 730)),
    (typed("number", multipleOf=0.05, maximum=20), [n / 100 for n in range(-20, 2100, 3)]),
    (typed("integer", multipleOf=3600), [0, 3599, 3600, 86400, 86401, -7200]),
    ({"oneOf": [typed("integer", multipleOf=3), typed("integer", multipleOf=5)]}, range(50)),
    ({"oneOf": [INTEGER, NUMBER]}, [1, 1.0, 1.5, -0.001]),
    (DRAFT4 | typed("integer", minimum=1, exclusiveMinimum=True), [0, 1, 2]),
    ({"not": {"enum": [2, "ab", None]}}, SCALARS),
    (typed("string", nullable=True), [None, "a", 1]),
    (
        typed("string", pattern="^[a-c]+$", minLength=2, maxLength=3),
        ["a", "ab", "abc", "abca", "ad"],
    ),
    (typed("string", pattern=r"^(?=.*\d)(?!.*x)\w+$"), ["a1", "1", "a", "1x"]),
    (
        typed(
            "string", pattern=r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,5}0*$)\d*\.\d{0,2}0*$)$"
        ),
        ["12", "123", "-12.50", "123.45", "1.234", "-", "."],
    ),
    (typed("string", pattern="(^a$)|(^b)|c{$"), ["a", "aa", "bx", "xb", "xc{"]),
    (typed("string", pattern=r"^\D[\w\W]$"), ["éé", "1a", "٣a", "a\n"]),
    (typed("string", minLength=130, maxLength=900), ["a" * n for n in (129, 130, 256, 900, 901)]),
    (typed("string", minLength=2, maxLength=10**9), ["a" * n for n in (1, 2, 127, 128, 3000)]),
    (typed("array", maxItems=640), [[0] * n for n in (0, 128, 639, 640, 641)]),
    (typed("array", items=TEXT, uniqueItems=True), [["ab", "a", "abc"], ["a", "b", "a"], ["", ""]]),
    (typed("array", items=NUMBER, uniqueItems=True), [[12, 1, 1.5], [1, 1.0], [0, -0.0]]),
    (
        typed("array", items={"enum": ["r", "g", "b"]}, uniqueItems=True, minItems=2),
        [list(items) for n in range(5) for items in itertools.product("rgb", repeat=n)],
    ),
    (
        typed("array", items=fields(a=INTEGER, b=typed("array")), uniqueItems=True),
        [[{"a": 1}, {"a": 1, "b": []}], [{"b": [1, 1]}, {"b": [1]}], [{"b": [1]}, {"b": [1]}]],
    ),
    (
        typed("array", items=typed("array", items=INTEGER, uniqueItems=True), uniqueItems=True),
        [[[1, 2], [2, 1], [1], []], [[1], [2, 2]], [[1, 2], [1], [1, 2]]],
    ),
    (
        typed("array", contains={"const": 1}, minContains=2, maxContains=3),
        [list(items) for items in itertools.product([0, 1], repeat=4)],
    ),
    (DRAFT4 | typed("array", items=[INTEGER], additionalItems=TEXT), [[1, "a"], [1, 1], ["a"]]),
    (
        fields(id=TEXT) | {"patternProperties": {"^x-": INTEGER, "d$": {"maxLength": 1}}},
        [{"id": "a", "x-a": 1, "x-d": 2}, {"id": "ab"}, {"x-a": "a"}, {"x-d": "a"}],
    ),
    (
        typed("object", propertyNames={"pattern": "^[a-z]+$", "maxLength": 2}),
        [{"a": 1, "bc": 2}, {"abc": 1}, {"A": 1}],
    ),
    (
        typed("object", additionalProperties=INTEGER, minProperties=2, maxProperties=3),
        [dict.fromkeys("abcd"[:n], 1) for n in range(5)],
    ),
    (
        fields(a=INTEGER, b=INTEGER, c=INTEGER)
        | {
            "oneOf": [{"required": ["a", "b"]}, {"required": ["c"]}],
            "dependentRequired": {"c": ["a"]},
        },
        [dict.fromkeys(keys, 1) for n in range(4) for keys in itertools.combinations("abc", n)],
    ),
    (
        fields("kind", kind=TEXT, size=INTEGER)
        | {"if": fields(kind={"const": "box"}), "then": {"required": ["size"]}},
        [{"kind": "box"}, {"kind": "box", "size": 1}, {"kind": "bo"}, {"kind": "boxes"}],
    ),
    (
        {"oneOf": [fields("a", a=typed("integer", maximum=5)), fields("a", a={"minimum": 3})]},
        [{"a": n} for n in range(9)],
    ),
    (
        {"$id": "https://example.org/s/root.json", "prefixItems": [{"$ref": "n.json#/$defs/a%20b"}]}
        | {"items": {"$ref": "#word"}, "$defs": {"w": TEXT | {"$anchor": "word"}}}
        | {"definitions": {"n": {"$id": "/s/n.json", "$defs": {"a b": INTEGER}}}},
        [[1, "a"], ["a"], [1, 1]],
    ),
]


@pytest.mark.parametrize(("schema", "values"), EXACT, ids=range(len(EXACT)))
def test_ordinary_answers_match_and_invalid_ones_do_not(schema, values):
    validator = validator_of(schema)
    expected = [validator.is_valid(value) for value in values]
    assert set(expected) == {True, False}
    for indent in (None, 2):
        texts = [json.dumps(value, ensure_ascii=False, indent=indent) for value in values]
        (reply,) = walk([schema], 4, texts)
        assert reply.get("matches") == expected, reply.get("error")
        assert all(validator.is_valid(json.loads(text)) for text in reply["answers"])


def test_a_repeated_key_does_not_count_twice():
    (reply,) = walk([typed("object", minProperties=2)], 0, ['{"a":1,"a":2}', '{"a":1,"ab":1}'])
    assert reply["matches"] == [False, True]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Point(pydantic.BaseModel, frozen=True):
    x: int
    y: int


#: Pydantic's field types, each with an ordinary value.
FIELD_TYPES = {
    "set": (set[str], ["pear", "apple", "peach"]),
    "set of enums": (Annotated[set[Colour], Field(min_length=2)], ["blue", "red"]),
    "set of models": (frozenset[Point], [{"x": 1, "y": 2}, {"x": 2, "y": 1}]),
    "tuple": (tuple[int, str], [1, "a"]),
    "enum keys": (dict[Colour, int], {"blue": 1, "red": 2}),
    "pattern keys": (dict[Annotated[str, Field(pattern="^k")], int], {"k1": 1, "k2": 2}),
    "sized dict": (Annotated[dict[str, int], Field(min_length=2)], {"a": 1, "b": 2}),
    "multiple_of": (Annotated[int, Field(multiple_of=5, gt=0)], 125),
    "price": (Annotated[float, Field(multiple_of=0.01, ge=0, le=1000)], 19.99),
    "pattern and length": (Annotated[str, Field(pattern="^[A-Z]+$", max_length=5)], "KBIT"),
    "optional": (Literal["a", 1] | None, None),
    "bytes": (bytes, "abc"),
    "Path": (Path, "/etc/hosts"),
    "SecretStr": (pydantic.SecretStr, "secret"),
    "UUID4": (pydantic.UUID4, str(uuid.UUID(int=7, version=4))),
    "HttpUrl": (pydantic.HttpUrl, "http://localhost:8000/a%20b?c=d#e"),
    "timedelta": (datetime.timedelta, "P1DT2H30M15S"),
    "datetime": (pydantic.AwareDatetime, "2024-02-29T12:00:00+01:00"),
    "IPvAnyAddress": (pydantic.IPvAnyAddress, "2001:db8::1"),
    "IPv4Network": (ipaddress.IPv4Network, "10.0.0.0/8"),
    "IPvAnyNetwork": (pydantic.IPvAnyNetwork, "2001:db8::/32"),
    "IPvAnyInterface": (pydantic.IPvAnyInterface, "10.1.2.3/8"),
    "Base64Bytes": (pydantic.Base64Bytes, "a2JpdA=="),
    "Pattern": (re.Pattern, r"^(ab|[a-z0-9_]+)\d{2}$"),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", FIELD_TYPES)
def test_pydantics_field_types(name):
    kind, ordinary = FIELD_TYPES[name]
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    (reply,) = walk([schema], 16, [json.dumps(ordinary)])
    assert reply.get("matches") == [True], reply.get("error")
    assert reply["answers"]
    for text in reply["answers"]:
        validator_of(schema).validate(json.loads(text))
        adapter.validate_json(text)


BENCHMARK_SETS = ["Glaiveai2K", "JsonSchemaStore", "Kubernetes", "Snowplow", "WashingtonPost"]
BENCHMARK_SETS += [f"Github_{level}" for level in ("trivial", "easy", "medium", "hard", "ultra")]


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARK_SETS)
def test_jsonschemabench(name):
    """KBIT_JSONSCHEMABENCH names the folder `data` of guidance-ai/jsonschemabench."""
    if "KBIT_JSONSCHEMABENCH" not in os.environ:
        pytest.skip("KBIT_JSONSCHEMABENCH is not set")
    files = sorted((Path(os.environ["KBIT_JSONSCHEMABENCH"]) / name).glob("*.json"))
    files = random.Random(0).sample(files, 100)
    schemas = [json.loads(file.read_text()) for file in files]
    replies = walk(schemas, 3)
    for file, schema, reply in zip(files, schemas, replies, strict=True):
        validator = validator_of(schema)
        for text in reply.get("answers", []):
            assert validator.is_valid(json.loads(text)), (file.name, text)
    assert sum("answers" in reply for reply in replies) >= 85
    assert sum(len(reply.get("answers", [])) for reply in replies) >= 200
