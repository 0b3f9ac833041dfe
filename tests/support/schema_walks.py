"""Random answers of a schema's grammar, without a model, and `jsonschema`'s verdict on them."""

import json
import subprocess
from fractions import Fraction

import jsonschema

from support.program import PROGRAM

DRIVER = PROGRAM.parents[1] / "tests/schema_driver"


def walk(schemas, walks, texts=()):
    """For each schema, an `error`, or its `answers` and which of the `texts` it `matches`."""
    requests = ({"schema": schema, "walks": walks, "texts": list(texts)} for schema in schemas)
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.check_output([DRIVER], input=lines.encode())
    return [json.loads(line) for line in output.splitlines()]


def validator_of(schema):
    """The package's validator for the schema's draft, with two changes.

    `multipleOf` is decimal, as in the standard: the package divides floats, and so finds that 19.99
    is no multiple of 0.01. And OpenAPI's `nullable` allows null.
    """
    base = jsonschema.validators.validator_for(schema)

    def multiple_of(validator, factor, value, _):
        if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(factor)):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {factor}")

    def unless_nullable(check):
        def changed(validator, argument, value, own):
            if value is not None or own.get("nullable") is not True:
                yield from check(validator, argument, value, own)

        return changed

    changes = {name: unless_nullable(base.VALIDATORS[name]) for name in ("type", "enum")}
    # A reference to a root with `$schema` would bring back the unchanged class.
    if isinstance(schema, dict):
        schema = {key: value for key, value in schema.items() if key != "$schema"}
    return jsonschema.validators.extend(base, changes | {"multipleOf": multiple_of})(schema)
