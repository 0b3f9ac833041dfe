import pytest

from support.checkpoints import write_rows
from support.ranks import marked, processes_of, with_open_mpi_5
from support.serving import wait_until


@pytest.fixture(params=["system-mpi", pytest.param("open-mpi-5", marks=pytest.mark.slow)])
def kbit(kbit, request):
    """The program, of which no process may outlast the test."""
    own = marked(with_open_mpi_5(kbit) if request.param == "open-mpi-5" else kbit)
    yield own
    wait_until(lambda: not processes_of(own))


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    """Rows of very different lengths."""
    texts = [{"prompt": f"{i}:", "completion": "so it goes " * (1 + i % 7)} for i in range(30)]
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", texts)
