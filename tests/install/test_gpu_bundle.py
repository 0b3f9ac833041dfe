"""The archive of `make gpu-bundle`, or the one in KBIT_GPU_BUNDLE, on a bare machine."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.debian import Debian
from support.program import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bundle():
    if "KBIT_GPU_BUNDLE" in os.environ:
        return Path(os.environ["KBIT_GPU_BUNDLE"])
    if not shutil.which("nvcc"):
        pytest.skip("there is no nvcc")
    subprocess.run(["make", "gpu-bundle"], cwd=ROOT, check=True)
    return ROOT / "dist/kbit-gpu.tar.gz"


def test_the_bundle_passes_in_a_minimal_root_without_a_network(bundle, tmp_path, figure):
    figure(f"{bundle.name}: {bundle.stat().st_size / 1e6:.1f} MB")
    assert bundle.stat().st_size < 30e6
    debian = Debian(tmp_path / "root")
    assert not list((debian.root / "usr/lib").glob("*/libcurl*"))
    assert not [name for name in ("python3", "cc") if (debian.root / "usr/bin" / name).exists()]
    shutil.copy(bundle, debian.root / "kbit-gpu.tar.gz")

    # A busy machine must not make the stages time out.
    run = "kbit-gpu/run --emulated --seconds 4800 --output '/the results'"
    debian(f"tar xzf kbit-gpu.tar.gz; env -i PATH=/usr/bin {run}", network=False)
    assert [file.name for file in (debian.root / "the results").iterdir()] == ["report.txt"]
    report = (debian.root / "the results/report.txt").read_text()
    passed = re.findall(r"^passed +(.*) \(", report, re.MULTILINE)
    assert {"first-use check", "conformance", "whole models", "NF4", "QLoRA 1x8"} <= set(passed)
    assert re.search(r"^NF4 \| decode: +[\d.]+ tokens/s", report, re.MULTILINE)
    assert "%  TensorCoreGemv" in report

    # The real module lacks nothing but what NVIDIA's toolkit brings.
    missing = re.findall(r"(\S+)\.so\S* => not found", debian("ldd kbit-gpu/lib/*.so*"))
    assert "libcublasLt" in missing
    assert set(missing) <= {"libcublasLt", "libcupti", "libnccl"}
