"""The `kbit` command. It lies outside the package, so that starting it imports next to nothing."""

import os
import sys


def main() -> None:
    """Replaces this process by the native program, which calls back for Parquet files."""
    program = os.path.join(os.path.dirname(__file__), "kbit", "bin", "kbit")  # noqa: PTH118, PTH120
    os.execve(program, ["kbit", *sys.argv[1:]], {**os.environ, "KBIT_PYTHON": sys.executable})
