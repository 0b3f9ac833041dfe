"""The package that was built beside the program."""

import os
import subprocess
import sys

import pytest

from support.checkpoints import write_rows
from support.program import PACKAGE_FOLDER, PATIENCE_SECONDS

sys.path.insert(0, str(PACKAGE_FOLDER))


@pytest.fixture(autouse=True)
def isolated(kbit, monkeypatch):
    """Gives this process the program's environment."""
    for name in os.environ.keys() - kbit.environment.keys():
        monkeypatch.delenv(name)
    for name, value in kbit.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE_FOLDER))


@pytest.fixture
def command(kbit):
    """The program, under a name that does not hide the package's."""
    return kbit


@pytest.fixture
def model(tiny, isolated):
    import kbit

    with kbit.load(tiny) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def rows():
    return [{"prompt": f"{i}:", "completion": "so it goes " * (1 + i % 3)} for i in range(12)]


@pytest.fixture
def rows_file(rows, tmp_path):
    return write_rows(tmp_path / "rows.jsonl", rows)


@pytest.fixture
def python():
    """Runs another interpreter to a good end."""

    def run(*arguments, status=0):
        words = [sys.executable, *map(str, arguments)]
        result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run
