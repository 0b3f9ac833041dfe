"""Fixtures for the tests that drive the built program."""

import itertools
import os
import signal

import pytest

from support import checkpoints
from support.program import PROGRAM, Kbit

# bitsandbytes would otherwise spend minutes compiling its CPU operations.
os.environ["TORCHDYNAMO_DISABLE"] = "1"
# On a busy machine, PyTorch's spinning threads slow it down many times over.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# A script's background jobs, and nohup, ignore these, and so would each program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session")
def kbit(tmp_path_factory):
    """The program, offline and with an empty cache, so that no test can touch the user's own."""
    if not PROGRAM.exists():
        pytest.exit(f"{PROGRAM} does not exist; run `make build`, or set KBIT_PROGRAM", 1)
    return Kbit.isolated(tmp_path_factory.mktemp("hf-home"))


@pytest.fixture(scope="session")
def smollm2():
    """The folder of SmolLM2-135M-Instruct in huggingface_hub's cache."""
    return checkpoints.download(checkpoints.SMOLLM2)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model with one token for each byte, and a chat template. Do not change it."""
    return checkpoints.write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def deep(tiny, tmp_path_factory):
    """A model with the logits of `tiny`, at 16 times the cost. Do not change it."""
    return checkpoints.write_deep_model(tmp_path_factory.mktemp("deep"), tiny)


@pytest.fixture
def quantize(kbit, tmp_path):
    """Runs `kbit quantize` into a new folder, and gives that."""
    numbers = itertools.count()

    def run(model, *options):
        folder = tmp_path / f"quantized-{next(numbers)}"
        kbit("quantize", model, "-o", folder, *options)
        return folder

    return run


@pytest.fixture
def storages(kbit):
    """How `kbit inspect` says that each module is stored."""

    def run(model, *options):
        modules = kbit.json("inspect", model, *options)["modules"]
        return {module["name"]: module["storage"] for module in modules}

    return run


@pytest.fixture
def figure(record_property):
    """Call it with a measurement that belongs in the summary, whether or not the test passes."""
    return lambda line: record_property("figure", line)


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    lines = [line for report in reports for key, line in report.user_properties if key == "figure"]
    if lines:
        terminalreporter.section("figures")
        terminalreporter.line("\n".join(lines))
