"""The built-in reward functions, against SQuAD's, TRL's, jsonschema's and Python's definitions."""

import itertools
import json
import random
import re
import subprocess

import jsonschema
import pytest

from support.program import PROGRAM

SCHEMAS = [
    {"type": ["integer", "null"], "minimum": 1, "exclusiveMaximum": 3},
    {"multipleOf": 0.5, "maximum": 2.5, "exclusiveMinimum": 0},
    {"type": "string", "minLength": 1, "maxLength": 2, "format": "email"},
    {"pattern": "^a+$"},
    {"enum": [1, "a", [1], {"a": 1}]},
    {"not": {"const": True}},
    {"oneOf": [{"type": "number"}, {"type": "integer"}]},
    {"anyOf": [{"type": "boolean"}, {"allOf": [{"type": "array"}, {"minItems": 2}]}]},
    {"if": {"type": "array"}, "then": {"uniqueItems": True}, "else": {"type": "object"}},
    {"prefixItems": [{"type": "integer"}], "items": {"type": "string"}, "maxItems": 2},
    {"contains": {"const": 1}, "maxContains": 1},
    {"properties": {"a": {"type": "integer"}, "type": False}, "required": ["a"]},
    {"patternProperties": {"^b": {"type": "array"}}, "additionalProperties": False},
    {"propertyNames": {"maxLength": 1}, "minProperties": 1, "maxProperties": 1},
    {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"b": {"minProperties": 2}}},
    {"$defs": {"t": {"type": "array", "items": {"$ref": "#"}}}, "$ref": "#/$defs/t"},
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "items": [{"type": "integer"}],
        "additionalItems": False,
        "dependencies": {"b": ["a"]},
    },
    {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True},
    {"items": {"$ref": "#whole"}, "$defs": {"a": {"$anchor": "whole", "type": "integer"}}},
]
VALUES = [None, True, False, 0, 1, 1.0, 1.25, 2.5, 3, "", "a", "éé", "aaa", "a\nb"]
VALUES += [[], [[]], [1], [1, 1.0], [1, "a"], [1, True], ["a", "b", "c"], {}, {"a": 1}]
VALUES += [{"b": []}, {"b": [], "a": 2}, {"a": "1"}, {"a": 1, "type": 1}, {"bb": 1}]


def rewards(requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    driver = PROGRAM.parents[1] / "tests/reward_driver"
    output = subprocess.check_output([driver], input=lines, text=True)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.slow
def test_f1_and_normalized_match_are_squads():
    from torchmetrics.functional.text import squad

    def theirs(given, right):
        target = {"id": "", "answers": {"text": [right], "answer_start": [0]}}
        return squad({"id": "", "prediction_text": given}, target)

    parts = ["The", "a", "an", "cat", "Cat", "ÉTÉ", "été", "1.5", "'s", "-", "—", "«", "_", "猫"]
    parts += [" "] * 8 + ["\n", "\u00a0"]
    draw = random.Random(0)
    texts = ["".join(draw.choices(parts, k=draw.randrange(9))) for _ in range(600)]
    pairs = [*itertools.pairwise(texts), *((text, text.upper() + "!") for text in texts)]
    scores = [theirs(given, right) for given, right in pairs]
    for name, key in [("f1", "f1"), ("normalized_match", "exact_match")]:
        ours = rewards([name, given, {"answer": right}] for given, right in pairs)
        assert ours == pytest.approx([score[key].item() / 100 for score in scores])


@pytest.mark.slow
def test_think_format_is_trls():
    from trl.rewards import think_format_reward

    parts = ["<think>", "</think>", "a\n", ""]
    texts = ["".join(four) for four in itertools.product(parts, repeat=4)]
    theirs = think_format_reward([[{"content": text}] for text in texts])
    assert rewards(["think_format_reward", text, {}] for text in texts) == theirs


def test_regex_searches_as_python_does():
    patterns = [r"^\d+$", r"(?m)^b$", r"(?s)a.b", r"a.b", r"(?i)É\w{2}", r"(?P<x>a)(?P=x)", r"b\Z"]
    cases = list(itertools.product(patterns, ["12", "12\n", "x\n12", "a\nb", "b\n", "été", "aab"]))
    expected = [bool(re.search(pattern, text)) for pattern, text in cases]
    assert rewards([f"regex:{pattern}", text, {}] for pattern, text in cases) == expected


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: "-".join(schema))
def test_json_schema_agrees_with_jsonschema(schema, tmp_path):
    file = tmp_path / "schema.json"
    file.write_text(json.dumps(schema))
    validator = jsonschema.validators.validator_for(schema)(schema)
    texts = [*map(json.dumps, VALUES), "{"]
    ours = rewards([f"json_schema:{file}", text, {}] for text in texts)
    assert ours == [*map(validator.is_valid, VALUES), 0]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"unevaluatedProperties": False}, "'unevaluatedProperties' is not supported"),
        ({"$ref": "other.json"}, '"other.json", which is not in the schema'),
        ({"$ref": "#/missing"}, '"#/missing", which is not in the schema'),
        ({"$ref": "#"}, "levels deep"),
        ({"type": "float"}, "not a JSON type"),
        ({"required": "a"}, "'required' takes a list of names"),
    ],
)
def test_a_schema_that_cannot_be_checked_is_refused(schema, cause, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    assert cause in rewards([[f"json_schema:{tmp_path}/schema.json", "1", {}]])[0]
