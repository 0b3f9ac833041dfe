"""Converts keyword arguments to the texts that the option table parses."""

import json
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from kbit import _native
from kbit._data import as_json, checked_text, files_of, path_of
from kbit.errors import Error, KeywordError

#: The texts of each keyword. An empty list stands for None.
Keywords = dict[str, list[str]]
_EXPECTED = {
    "flag": "True or False",
    "integer": "a whole number",
    "number": "a number",
    "size": "a size such as 500MB, 4GB or 4GiB",
    "names": "a string or a list of strings",
    "texts": "a string or a list of strings",
}

#: Returns the type of each keyword, for each class in `kbit.options`.
keyword_types = cache(_native.keyword_types)


def _as_text(name: str, kind: str, value: Any) -> str:
    is_bool = isinstance(value, bool)
    if is_bool and kind in ("flag", "path_or_flag", "any", "other"):
        return json.dumps(value)
    if kind == "integer" and not is_bool and hasattr(value, "__index__"):
        return str(operator.index(value))
    if kind == "number" and not is_bool and hasattr(value, "__float__"):
        return repr(float(value))
    if kind == "size" and not is_bool and (isinstance(value, str) or hasattr(value, "__float__")):
        return str(value)
    if kind == "dtype":
        return str(getattr(value, "__name__", value))
    if isinstance(value, str | os.PathLike) and kind not in ("flag", "integer", "number"):
        return path_of(name, value)
    if kind == "json" and hasattr(value, "model_json_schema"):  # A Pydantic model
        return as_json(name, value.model_json_schema())
    if kind in ("json", "any", "other"):
        return as_json(name, value.to_dict() if hasattr(value, "to_dict") else value)
    raise KeywordError(f"{name} takes {_EXPECTED.get(kind, 'a string')}, not {value!r}")


def _as_texts(name: str, kind: str, value: Any) -> list[str]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    if kind == "numbers":
        return [_as_text(name, "number", item) for item in (value if is_list else [value])]
    if kind in ("names", "texts", "rewards") and is_list:
        texts = [checked_text(name, item) for item in value]
        return sorted(texts) if isinstance(value, set | frozenset) else texts
    return [_as_text(name, kind, value)]


def _dataset_entries(name: str, entries: Any, files: ExitStack) -> list[str]:
    """Returns each entry as JSON. Its `path` may be rows in memory, which `files` then keeps."""
    if not isinstance(entries, list | tuple):
        raise KeywordError(f"{name} takes a list of dicts, not {type(entries).__name__}")
    texts = []
    for given in entries:
        entry = dict(given) if isinstance(given, Mapping) else {"path": given}
        if entry.get("path") is not None:
            paths = files.enter_context(files_of(name, entry["path"]))
            if len(paths) > 1:
                raise KeywordError(f"an entry of {name} takes one path, not {len(paths)}")
            entry["path"] = paths[0]
        texts.append(as_json(name, entry))
    return texts


def whole_number(name: str, value: Any, least: int) -> int:
    """Checks a parameter that is not in the option table."""
    number = int(_as_text(name, "integer", value))
    if not least <= number < 2**31:
        raise Error(f"{name} is {number}; set it between {least} and {2**31 - 1}")
    return number


@contextmanager
def native_keywords(options: str, given: Mapping[str, Any]) -> Iterator[Keywords]:
    """Converts the keywords of the class named `options`. The native module refuses unknown ones.

    Rows in memory are written to files, which last as long as the context.
    """
    types = keyword_types()[options]
    with ExitStack() as files:
        keywords: Keywords = {}
        for name, value in given.items():
            if value is None or name not in types:
                keywords[name] = []
            elif types[name] == "data":
                keywords[name] = files.enter_context(files_of(name, value))
            elif types[name] == "datasets":
                keywords[name] = _dataset_entries(name, value, files)
            else:
                keywords[name] = _as_texts(name, types[name], value)
        yield keywords
