"""Converts paths, texts and data in any form to what the native module reads."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from kbit._convert import as_plain, write_rows
from kbit.errors import Error, KeywordError


def path_of(what: str, path: object) -> str:
    """Returns the text of a path or a hub id."""
    if isinstance(path, str | os.PathLike) and isinstance(text := os.fspath(path), str):
        return checked_text(what, text)
    raise KeywordError(f"{what} takes a path or a name, not {type(path).__name__}")


def checked_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise KeywordError(f"{what} takes a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as failure:
        raise Error(f"{what} is not valid Unicode: {failure}") from None
    return text


def as_json(what: str, value: object) -> str:
    try:
        return json.dumps(value, default=as_plain)
    except (TypeError, ValueError) as failure:
        raise KeywordError(f"{what} cannot be written as JSON: {failure}") from None


def _rows_of(what: str, data: Any) -> Iterable[Any]:
    if hasattr(data, "iter_rows"):  # Polars
        return data.iter_rows(named=True)  # type: ignore[no-any-return]
    if hasattr(data, "itertuples"):  # pandas
        rows = data.itertuples(index=False, name=None)
        return (dict(zip(data.columns, row, strict=True)) for row in rows)
    if hasattr(data, "to_batches"):  # Arrow
        return (row for batch in data.to_batches() for row in batch.to_pylist())
    if isinstance(data, Mapping):
        raise Error(
            f"{what} is a mapping, with the keys {', '.join(map(str, data))}; give a list of rows, "
            "or one split of a data set, such as data['train']"
        )
    if isinstance(data, bytes) or not isinstance(data, Iterable):
        raise KeywordError(
            f"{what} takes a path, a list of dicts, a Dataset or a data frame, "
            f"not {type(data).__name__}"
        )
    return data


def _is_table(data: object) -> bool:
    return any(hasattr(data, name) for name in ("iter_rows", "itertuples", "column_names"))


def with_splits(data: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the training rows of a DatasetDict, and `options` with its held-out split."""
    rest = dict(options)
    if not isinstance(data, Mapping):
        return data, rest
    train = rest.pop("dataset_train_split", None) or "train"
    test = rest.pop("dataset_test_split", None)
    holds_out = rest.get("eval_data") is not None or bool(rest.get("eval_fraction"))
    if test is not None and holds_out:
        raise Error("dataset_test_split contradicts eval_data and eval_fraction; give only one")
    if test is None and not holds_out:
        test = next(
            (name for name in ("validation", "test") if name in data and name != train), None
        )
    for name in (train, test):
        if name is not None and name not in data:
            raise Error(
                f"data is a mapping with the keys {', '.join(map(str, data))}, and has no split "
                f"{name!r}; give a list of rows or one split, or name the splits with "
                "dataset_train_split and dataset_test_split"
            )
    return data[train], rest if test is None else rest | {"eval_data": data[test]}


@contextmanager
def files_of(what: str, data: Any) -> Iterator[list[str]]:
    """Yields the paths of `data`. Rows in memory get a file that lasts as long as the context."""
    if data is None:
        yield []
        return
    paths = data if isinstance(data, list | tuple) and data else [data]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        names = [path_of(what, path) for path in paths]
        for name in names:
            if len(name.split()) > 1 and not os.path.exists(name):  # noqa: PTH110
                raise Error(
                    f"{what} has {name[:60]!r}, which is no file; give texts as rows, such as "
                    "[{'text': text} for text in texts]"
                )
        yield names
        return
    if paths is data and any(map(_is_table, paths)):
        with ExitStack() as files:
            parts = (files_of(f"{what}[{i}]", part) for i, part in enumerate(paths))
            yield [name for part in parts for name in files.enter_context(part)]
        return
    if isinstance(data, list | tuple) and not data:
        raise Error(f"{what} has no rows")
    rows = _rows_of(what, data)
    import tempfile

    with tempfile.TemporaryDirectory(prefix="kbit-") as folder:
        file = Path(folder) / f"{what}.jsonl"
        try:
            with file.open("w") as out:
                write_rows(rows, out)
        except (OSError, ValueError) as failure:
            raise Error(f"cannot read {what}: {failure}") from failure
        yield [str(file)]
