"""Data in any form, as the files that the native module reads."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kbit._convert import write_rows
from kbit._keywords import path_of
from kbit.errors import Error, KeywordError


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


@contextmanager
def files_of(what: str, data: Any) -> Iterator[list[str]]:
    """Rows that are in memory get a file that lasts as long as the context."""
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


@contextmanager
def with_files(keywords: Mapping[str, Any], name: str) -> Iterator[dict[str, Any]]:
    """The keywords, where the one that holds data names files."""
    if keywords.get(name) is None:
        yield dict(keywords)
        return
    with files_of(name, keywords[name]) as files:
        yield {**keywords, name: files}
