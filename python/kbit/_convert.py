"""Writes rows as JSON Lines.

The native program runs this file for what it cannot read: `_convert.py SOURCE CONFIG [SPLIT...]`.
The rows go to standard output. The last line of standard error is the split that was found, or
after a failure its cause.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any


def as_plain(value: Any) -> Any:
    """Converts a NumPy, PyTorch, pandas or standard library value to a JSON value."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__name__ in ("Decimal", "UUID", "dtype"):
        return str(value).removeprefix("torch.")
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


def write_rows(rows: Iterable[Any], out: IO[str]) -> None:
    for number, row in enumerate(rows, 1):
        try:
            out.write(json.dumps({"text": row} if isinstance(row, str) else row, default=as_plain))
        except (TypeError, ValueError) as failure:
            raise ValueError(
                f"row {number} cannot be written as JSON, since {failure}; drop that column"
            ) from None
        out.write("\n")


def rows_of_file(path: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    with open(path, "rb") as file:  # noqa: PTH123
        signature = file.read(4)
        file.seek(0)
        if signature == b"PAR1":
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
        elif signature == b"ARRO":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif signature == b"\xff\xff\xff\xff":
            batches = pyarrow.ipc.open_stream(file)
        else:
            raise ValueError("it is neither Parquet nor Arrow; download or save it again")
        for batch in batches:
            yield from batch.to_pylist()


def convert(source: str, config: str, *splits: str) -> str:
    if not splits:
        write_rows(rows_of_file(source), sys.stdout)
        return ""
    import datasets

    datasets.disable_progress_bars()
    parts = datasets.load_dataset(source, config or None)
    split = next((name for name in splits if name in parts), "")
    if split:
        write_rows(parts[split], sys.stdout)
    return split


def main() -> int:
    try:
        outcome, status = convert(*sys.argv[1:]), 0
        sys.stdout.flush()
    except ImportError as failure:
        outcome, status = f"{failure}; install it with: pip install 'kbit[data]'", 1
    except Exception as failure:
        outcome, status = " ".join(str(failure).split()) or type(failure).__name__, 1
    print(f"\n{outcome}", file=sys.stderr, flush=True)
    # The last line must be ours, so libraries may print nothing more at exit.
    sys.stderr.close()
    return status


if __name__ == "__main__":
    sys.exit(main())
