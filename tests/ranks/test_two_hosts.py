"""Two network namespaces, joined by a veth pair, stand in for two hosts. It needs root."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager

import numpy as np
import pytest

from support.checkpoints import read_json
from support.program import PATIENCE_SECONDS
from support.ranks import MARK, launched, process_of_rank, processes_of
from support.serving import serving, wait_until

pytestmark = pytest.mark.slow

EXACT = ["--compute-dtype", "float32"]
TIMEOUT = 3
FIRST, SECOND, SUBNET = "10.213.0.1", "10.213.0.2", "10.213.0.0/24"
# Prints the status and the body of a completion.
CLIENT = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", 8000, timeout=120)
connection.request("POST", "/v1/completions", sys.argv[1])
response = connection.getresponse()
print(response.status, flush=True)
print(response.read().decode())
"""


def ip(*words):
    return subprocess.check_output(["ip", *words], text=True)


class Hosts:
    def __init__(self, kbit, names, agent):
        self.kbit, self.names, self.agent = kbit, names, agent
        self.inside = ["ip", "netns", "exec", names[0]]

    @contextmanager
    def start(self, *arguments):
        """The command with a rank on each host, and a function that gives its log."""
        network = ["--mca", "plm_rsh_agent", self.agent, "--mca", "btl", "self,tcp"]
        for part in ("btl", "oob"):
            network += ["--mca", f"{part}_tcp_if_include", SUBNET]
        if b" 5." in subprocess.check_output(["mpirun", "--version"], env=self.kbit.environment):
            network += ["--with-ft", "ulfm", "-x", "LD_LIBRARY_PATH"]
        words = [*network, "--host", f"{FIRST},{SECOND}", "-n", 2, "-x", MARK, "kbit", *arguments]
        words += ["--distributed-timeout-seconds", TIMEOUT]
        with (
            tempfile.TemporaryFile("a+") as log,
            launched(self.kbit, words, prefix=self.inside, stderr=log) as process,
        ):
            yield process, lambda: os.pread(log.fileno(), 1 << 24, 0).decode()

    def ask(self, **body):
        command = [*self.inside, sys.executable, "-c", CLIENT, json.dumps({"prompt": "Hi"} | body)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def bytes_carried(self):
        (link,) = json.loads(ip("-n", self.names[0], "-json", "-stats", "link", "show", "wire"))
        return link["stats64"]["rx"]["bytes"]

    def strike(self, blow):
        if blow == "kill":
            os.kill(process_of_rank(self.kbit, 1), signal.SIGKILL)
        else:
            ip("-n", self.names[1], "link", "set", "wire", "down")

    def repair(self):
        ip("-n", self.names[1], "link", "set", "wire", "up")

    def have_no_rank(self):
        variables = processes_of(self.kbit).values()
        return not any("OMPI_COMM_WORLD_SIZE=2" in entries for entries in variables)


@pytest.fixture
def hosts(kbit, tmp_path):
    names = [f"kbit-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode != 0:
        pytest.skip("network namespaces cannot be made")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], *"link add wire type veth peer name wire netns".split(), names[1])
        for name, address in zip(names, (FIRST, SECOND), strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        # In the place of ssh.
        agent = tmp_path / "agent"
        second = f"ip netns exec {names[1]} unshare --uts"
        agent.write_text(f'#!/bin/sh\nshift\nexec {second} sh -c "hostname second; $*"\n')
        agent.chmod(0o755)
        yield Hosts(kbit, names, agent)
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.parametrize("blow", ["kill", "cut"])
def test_clients_get_errors(kbit, hosts, tiny, figure, blow):
    with serving(kbit, tiny, *EXACT) as alone:
        expected = alone.complete(max_tokens=200)["text"]
    with hosts.start("serve", tiny, "-tp", 2, "--json", *EXACT) as (process, log):
        assert process.stdout.readline(), log()
        before = hosts.bytes_carried()
        status, body = hosts.ask(max_tokens=200, temperature=0).communicate()[0].split("\n", 1)
        assert (status, json.loads(body)["choices"][0]["text"]) == ("200", expected)
        # Two layers make four sums of 128 floats for each token.
        assert hosts.bytes_carried() - before > 200 * 4 * 128 * 4

        stream = hosts.ask(max_tokens=100_000, temperature=0, stream=True)
        assert stream.stdout.readline() == "200\n"
        whole = hosts.ask(max_tokens=100_000, temperature=0)
        time.sleep(1)
        hosts.strike(blow)
        start = time.monotonic()
        assert 'data: {"error"' in stream.communicate()[0], log()
        assert whole.communicate()[0].startswith("503\n")
        told = time.monotonic() - start
        wait_until(hosts.have_no_rank)
        figure(
            f"{blow}: clients told in {told:.1f} s, ranks gone in {time.monotonic() - start:.1f} s"
        )
        assert "rank 1 on second" in log()
        hosts.repair()
        assert process.wait(PATIENCE_SECONDS) != 0


@pytest.mark.parametrize("blow", ["kill", "cut"])
def test_training_resumes(kbit, hosts, tiny, rows, tmp_path, blow):
    def words(name, steps):
        settings = ["--lr-scheduler-type", "constant", "--save-steps", 10, "--logging-steps", 1]
        return [
            "train",
            tiny,
            "--data",
            rows,
            "-o",
            tmp_path / name,
            "--max-steps",
            steps,
            *settings,
            *EXACT,
        ]

    with hosts.start(*words("broken", 100_000), "-tp", 2) as (process, log):
        wait_until(lambda: "step 12/" in log())
        hosts.strike(blow)
        wait_until(hosts.have_no_rank)
        hosts.repair()
        assert process.wait(PATIENCE_SECONDS) != 0
        assert "rank 1 on second" in log()
    step = read_json(tmp_path / "broken/trainer_state.json")["global_step"]
    assert step >= 10

    resume = ["--resume-from-checkpoint", "--data-parallel-size", 2]
    with hosts.start(*words("broken", step + 5), *resume) as (process, log):
        assert process.wait(PATIENCE_SECONDS) == 0, log()
        assert f"checkpoint-{step}" in log()
    kbit(*words("unbroken", step + 5))
    broken, unbroken = (
        [
            entry["loss"]
            for entry in read_json(tmp_path / name / "trainer_state.json")["log_history"]
        ]
        for name in ("broken", "unbroken")
    )
    np.testing.assert_allclose(broken, unbroken, atol=1e-4)
