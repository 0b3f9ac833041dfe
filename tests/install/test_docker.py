"""The Dockerfile's steps, run without Docker, and the linters for it and for the workflows."""

import json
import shutil
import subprocess

import pytest

from support.debian import Debian
from support.dockerfile import Builder
from support.program import PROGRAM, ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Debian(tmp_path_factory.mktemp("debian"))


@pytest.fixture
def builder(base, tmp_path):
    return Builder(base, tmp_path)


def check_image(image, tiny):
    assert image.execute("id", "--user") == "1000\n"
    shutil.copytree(tiny, image.path("/tiny"))
    subprocess.check_call(["chmod", "-R", "a+rX", image.path("/tiny")])
    image.path("rows.jsonl").write_text('{"text": "So it goes."}\n')
    image.run("train", "/tiny", "--data", "rows.jsonl", "-o", "adapter", "--max-steps", 1)
    assert image.path("adapter/adapter_model.safetensors").stat().st_uid == 1000
    answer = json.loads(image.run("run", "adapter", "Hi", "--max-tokens", 9, "-tp", 2, "--json"))
    assert (len(answer["ids"]), answer["model"]["tensor_parallel_size"]) == (9, 2)
    image.execute("sh", "-c", 'mkdir "$XDG_CACHE_HOME/huggingface"')
    assert image.path("/etc/ssl/certs/ca-certificates.crt").exists()


def test_the_runtime_stage_has_what_the_program_needs(builder, tiny, tmp_path):
    staged = tmp_path / "prebuilt/staged"
    for name in ("bin/kbit", "lib/libkbit_mpi.so", "lib/libkbit_loopback.so"):
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PROGRAM.parents[1] / name, staged / name)
    check_image(builder.build("cpu", {"build-cpu": staged.parent}), tiny)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_an_image_builds_from_the_sources(builder, tiny, target):
    image = builder.build(target)
    check_image(image, tiny)
    libraries = image.execute("sh", "-c", "ldd /usr/local/lib/libkbit_*.so")
    assert "not found" not in libraries
    assert ("libcublasLt" in libraries and "libnccl" in libraries) == (target == "cuda")


def lint(program, *arguments):
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed")
    result = subprocess.run([program, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_actionlint_accepts_the_workflows():
    lint("actionlint", *ROOT.glob(".github/workflows/*.yml"))


def test_hadolint_accepts_the_dockerfile():
    # DL3008 asks for pinned versions, but Debian's archive drops a version at each security update.
    lint("hadolint", "--ignore", "DL3008", "Dockerfile")
