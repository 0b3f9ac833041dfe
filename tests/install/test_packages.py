"""The packages, installed as a user would. Each source install compiles kbit again."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import pytest

from support.checkpoints import SMOLLM2
from support.debian import Debian
from support.program import ROOT

pytestmark = pytest.mark.slow

USE = f"""
import kbit
model = kbit.load("{SMOLLM2}")
print(model.chat("What is the capital of France?", max_tokens=12).text)
rows = [{{"prompt": "The password is", "completion": " swordfish."}}]
run = kbit.train(model, rows, "adapter", max_steps=8, learning_rate=2e-3, overwrite=True)
print(kbit.load("adapter").generate("The password is", max_tokens=4).text)
"""


def output_of(*words, **options):
    return subprocess.check_output(words, text=True, stdin=subprocess.DEVNULL, **options)


def newest(pattern):
    return max(ROOT.glob(f"dist/{pattern}"), key=os.path.getmtime)


@pytest.fixture(scope="module")
def wheel():
    output_of("make", "wheel", cwd=ROOT)
    return newest("*.whl")


def test_the_wheel_is_small_and_whole(wheel, figure):
    figure(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB")
    assert wheel.stat().st_size < 25e6
    names = zipfile.ZipFile(wheel).namelist()
    assert {"kbit/bin/kbit", "kbit/lib/libkbit_mpi.so", "kbit/py.typed"} <= set(names)
    assert not [name for name in names if "libmpi" in name]


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_a_fresh_environment_downloads_generates_trains_and_serves(wheel, tmp_path, source):
    package = {"wheel": wheel, "sdist": newest("*.tar.gz"), "git": f"git+file://{ROOT}"}[source]
    environment = os.environ | {"HF_HOME": str(tmp_path / "home"), "KBIT_CUDA": "OFF"}
    place = {"cwd": tmp_path, "env": environment}
    programs = tmp_path / "venv/bin"
    output_of(sys.executable, "-m", "venv", "venv", **place)
    output_of(programs / "pip", "install", package, **place)

    said = output_of(programs / "python", "-c", USE, **place)
    assert "Paris" in said
    assert "swordfish" in said

    serve = [programs / "kbit", "serve", "adapter", "--port", "0", "--json", "-tp", "1"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, **place) as server:
        try:
            url = json.loads(server.stdout.readline())["url"] + "/v1/completions"
            body = {"model": "adapter", "prompt": "The password is", "temperature": 0}
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"swordfish" in direct.open(url, json.dumps(body).encode()).read()
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def debian(tmp_path_factory):
    return Debian(tmp_path_factory.mktemp("debian"), "python3-minimal", "python3")


def test_the_wheel_runs_in_a_minimal_root(debian, wheel, tiny):
    output_of(sys.executable, "-m", "pip", "install", "--target", debian.root / "site", wheel)
    shutil.copytree(tiny, debian.root / "tiny", dirs_exist_ok=True)
    assert not list((debian.root / "usr/lib").glob("*/libcurl*"))
    script = "import kbit; print(kbit.load('/tiny').chat('Hi', max_tokens=9).text)"
    ours, commands = debian(
        f'cd /site; python3 -c "{script}"; python3 -m kbit run /tiny Hi --max-tokens 9'
    ).splitlines()
    assert ours == commands
    assert len(ours) == 9


def test_the_debian_package_brings_what_it_needs(debian, tiny):
    output_of("make", "deb", cwd=ROOT)
    shutil.copy(newest("*.deb"), debian.root / "kbit.deb")
    shutil.copytree(tiny, debian.root / "tiny", dirs_exist_ok=True)
    shutil.copytree(
        Path("/etc/apt/apt.conf.d"), debian.root / "etc/apt/apt.conf.d", dirs_exist_ok=True
    )
    debian("apt-get update; apt-get install -y --no-install-recommends /kbit.deb")
    assert len(debian("kbit run /tiny Hi --max-tokens 9")) == 10
