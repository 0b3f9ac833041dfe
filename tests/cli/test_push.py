"""`--push-to-hub`, through huggingface_hub itself, to a mock hub."""

import shlex
import subprocess
import sys

import pytest

from support.program import PACKAGE_FOLDER
from support.upload_hub import Repository, UploadHub


@pytest.fixture
def remote():
    with UploadHub() as server:
        yield server


@pytest.fixture
def user(kbit, remote):
    return kbit.with_variables(KBIT_PYTHON=sys.executable, **remote.variables)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_only_the_finished_adapter_goes_to_a_private_repository(user, remote, command, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    options = ["--overwrite", "--report-to", "tensorboard", "--push-to-hub"]
    assert user.json(*command("out", *options))["hub_url"] == f"{remote.url}/ann/out"
    assert (folder / "checkpoint-1").is_dir()
    (folder / "notes.txt").unlink()
    assert remote.repositories == {"ann/out": Repository(True, files_in(folder), commits=1)}
    assert b"hub" not in (folder / "README.md").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({"HF_TOKEN": ""}, "", "hf auth login"),
        ({"HF_TOKEN": "hf_expired"}, "", "token"),
        ({}, "--hub-model-id bob/out", "only under ann, acme"),
        ({}, "--hub-model-id a/b/c", "--hub-model-id"),
        ({}, "--hub-model-id open --hub-private-repo", "ann/open exists and is public"),
    ],
)
def test_refusals_come_before_training(
    user, remote, command, tmp_path, variables, options, expected
):
    remote.repositories["ann/open"] = Repository(private=False)
    words = command("out", "--push-to-hub", *options.split())
    assert expected in user.with_variables(**variables).error(*words)
    assert not (tmp_path / "out").exists()
    assert remote.repositories == {"ann/open": Repository(private=False)}


@pytest.mark.slow
def test_a_public_push_is_announced_before_training(user, command, tmp_path):
    (tmp_path / "run.yaml").write_text("push_to_hub: true\nhub_private_repo: false\n")
    log = user(*command("out", "--config", tmp_path / "run.yaml")).stderr
    assert log.index("warning: the result will be pushed to ann/out") < log.index("step 1/")


@pytest.mark.slow
def test_a_token_that_only_reads_is_refused(user, remote, command):
    remote.role = "read"
    assert "can only read" in user.error(*command("out", "--push-to-hub"))


@pytest.mark.slow
def test_a_failed_push_keeps_the_adapter_and_gives_a_command(user, remote, command, tmp_path):
    remote.refuses_commits = True
    message = user.error(*command("out", "--push-to-hub"))
    assert "storage limit" in message
    remote.refuses_commits = False
    retry = shlex.split(message.partition("try again with: ")[2])
    subprocess.run(retry, env=user.environment, check=True)
    assert remote.repositories["ann/out"].files == files_in(tmp_path / "out")


@pytest.mark.slow
def test_models_and_gguf_files_are_pushed(user, remote, tiny, adapter, tmp_path):
    target = ["--push-to-hub", "--hub-model-id", "acme/model"]
    user("quantize", tiny, "-o", tmp_path / "q", *target, "--no-hub-private-repo")
    model = remote.repositories["acme/model"]
    assert model == Repository(False, files_in(tmp_path / "q"), commits=1)

    result = user("merge", adapter, "-o", tmp_path / "m", "--max-shard-size", "200kB", *target)
    assert "acme/model exists and is public" in result.stderr
    assert f"pushed it to {remote.url}/acme/model\n" in result.stdout
    assert "model.safetensors.index.json" in model.files
    assert model.files == files_in(tmp_path / "m")

    user("export", tiny, "-o", tmp_path / "tiny.gguf", "--push-to-hub")
    assert remote.repositories["ann/tiny"] == Repository(True, files_in(tmp_path), commits=1)


@pytest.mark.slow
def test_python_pushes_too(kbit, remote, tiny, data, tmp_path):
    script = "import kbit, sys; print(kbit.train(*sys.argv[1:], push_to_hub=True).hub_url)"
    environment = kbit.with_variables(**remote.variables).environment
    words = [sys.executable, "-c", script, tiny, data, tmp_path / "py"]
    output = subprocess.check_output(words, cwd=PACKAGE_FOLDER, env=environment, text=True)
    assert output == f"{remote.url}/ann/py\n"
    assert remote.repositories["ann/py"].files == files_in(tmp_path / "py")
