"""Finds the processes of a run, and starts them under mpirun."""

import os
import signal
import subprocess
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support.program import PROGRAM

MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1".split()
#: Keeps all traffic on this machine.
LOCAL = "--mca btl self,vader".split()
MARK = "KBIT_TEST_RUN"


def marked(kbit):
    """The program, with a variable that all the processes it starts inherit."""
    return kbit.with_variables(**{MARK: uuid.uuid4()})


def with_open_mpi_5(kbit):
    """The program, with the Open MPI under $KBIT_OPEN_MPI_5 first in its search paths."""
    prefix = Path(os.environ.get("KBIT_OPEN_MPI_5", "/nowhere"))
    if not (prefix / "bin/mpirun").exists():
        pytest.skip("KBIT_OPEN_MPI_5 does not name an installation of Open MPI 5")
    path = f"{prefix}/bin:{kbit.environment['PATH']}"
    return kbit.with_variables(PATH=path, LD_LIBRARY_PATH=prefix / "lib")


def processes_of(kbit):
    """Those of a marked program that are alive, each with its variables."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            entries = path.read_bytes().decode(errors="replace").split("\0")
            if f"{MARK}={kbit.environment[MARK]}" in entries:
                found[int(path.parent.name)] = entries
    return found


def process_of_rank(kbit, rank):
    entry = f"OMPI_COMM_WORLD_RANK={rank}"
    (process,) = [pid for pid, entries in processes_of(kbit).items() if entry in entries]
    return process


@contextmanager
def launched(kbit, words, **options):
    """mpirun with these words, in which "kbit" is the program. Nothing of it outlasts the block."""
    command = [*MPIRUN, *(str(PROGRAM if word == "kbit" else word) for word in words)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    prefix = options.pop("prefix", [])
    with subprocess.Popen([*prefix, *command], env=kbit.environment, **pipes | options) as process:
        try:
            yield process
        finally:
            for pid in processes_of(kbit):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
