"""These tests run on the emulated device, or on a real one if KBIT_MODULES names its modules.
They need neither bitsandbytes nor a network."""

import os

import pytest

from support.program import PROGRAM


@pytest.fixture(scope="session")
def gpu(kbit, tmp_path_factory):
    """The program with a GPU, which it has checked."""
    program = kbit.with_variables(
        KBIT_MODULES=os.environ.get("KBIT_MODULES", PROGRAM.parents[1] / "tests/emulated"),
        CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", 0),
        XDG_CACHE_HOME=tmp_path_factory.mktemp("cache"),
    )
    diagnosis = program.json("doctor")
    assert diagnosis["ok"]
    assert "with the kernels for sm_" in diagnosis["reasons"]["device"]
    return program


@pytest.fixture
def emulated(gpu):
    if "KBIT_MODULES" in os.environ:
        pytest.skip("needs the emulated device")
    return gpu
