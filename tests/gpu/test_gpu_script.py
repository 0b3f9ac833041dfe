"""scripts/gpu/run, with mocks for the programs that it starts, and the tools beside it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support.program import PATIENCE_SECONDS, PROGRAM, ROOT

SCRIPTS = ROOT / "scripts/gpu"
MOCKS = {
    "bin/kbit": "echo 'device   cuda:0'; echo 'decode:  5.0 tokens/s'",
    "tests/unit_tests": "echo '[  PASSED  ] 3 tests.'",
    "tools/compute-sanitizer": "true",
    "tools/python3": "echo no torch; exit 77",
}


@pytest.fixture
def run(tmp_path):
    """Gives the exit status, each stage's outcome, and the report."""

    def with_mocks(changes, *options, **variables):
        for name, body in (MOCKS | changes).items():
            path = tmp_path / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"#!/bin/sh\n{body}\n")
            path.chmod(0o755)
        words = [SCRIPTS / "run", "--build", tmp_path, "-o", tmp_path / "out", *options]
        environment = os.environ | {"PATH": f"{tmp_path}/tools:{os.environ['PATH']}"} | variables
        status = subprocess.run(words, env=environment, timeout=PATIENCE_SECONDS).returncode
        report = (tmp_path / "out/report.txt").read_text()
        stages = re.findall(r"^(passed|skipped|FAILED|TIMEOUT) +(.*?)(?: \(|:)", report, re.M)
        return status, {name: outcome for outcome, name in stages}, report

    return with_mocks


def test_the_limits_add_up_to_eight_minutes_at_most(run):
    status, outcomes, report = run({})
    assert status == 0
    assert (outcomes["memcheck"], outcomes["PEFT, NF4"]) == ("passed", "skipped")
    # A stage inherits the time that those before it left.
    assert 0 < max(map(int, re.findall(r"limit (\d+) s", report))) <= 480


@pytest.mark.parametrize("tests", ["kill -SEGV $$", "echo '[  PASSED  ] 0 tests.'"])
def test_it_goes_on_past_failures(run, tests):
    changes = {"tests/unit_tests": tests, "tools/compute-sanitizer": "echo Invalid write; exit 1"}
    status, outcomes, report = run(changes)
    assert status == 1
    assert outcomes["conformance"] == outcomes["memcheck"] == outcomes["racecheck"] == "FAILED"
    assert "Invalid write" in report
    assert "NF4 | decode:  5.0 tokens/s" in report


def test_the_first_use_check_needs_a_gpu(run):
    status, outcomes, _ = run({"bin/kbit": "echo 'device   cpu (the driver is too old)'"})
    assert (status, outcomes["first-use check"]) == (1, "FAILED")


def test_a_stage_that_hangs_is_killed(run):
    hanging = {"tests/unit_tests": "trap '' TERM; sleep 100000"}
    status, outcomes, _ = run(hanging, "--seconds", "8", "--only", "tests,sanitizer")
    assert (status, outcomes["conformance"]) == (1, "TIMEOUT")
    assert "racecheck" in outcomes


@pytest.mark.slow
def test_a_card_that_fails_its_check_is_still_timed(emulated, run, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/emulated").symlink_to(emulated.environment["KBIT_MODULES"])
    options = ["--emulated", "--only", "bench", "--seconds", "4800"]
    status, outcomes, report = run(
        {"bin/kbit": f'exec {PROGRAM} "$@"'},
        *options,
        KBIT_EMULATED_FAULT="stale-graph",
        CUDA_VISIBLE_DEVICES="0",
    )
    assert (status, outcomes["first-use check"], outcomes["QLoRA 1x8"]) == (1, "FAILED", "passed")
    assert "timings of wrong results" in report


def test_the_timeline_looks_for_a_kernel_that_exists():
    (name,) = re.findall(r'name == "(\w+)"', (SCRIPTS / "timeline.awk").read_text())
    assert f"struct {name} " in (ROOT / "src/backend/cuda/kernels/norm_rope.h").read_text()


def test_the_timeline_charges_overlapping_kernels_once():
    def kernel(name):
        return f"_ZN4kbit4cuda5entryINS0_7ProgramIPFvRKNS0_{len(name)}{name}EEXadL_ZNS0_3runE"

    rows = [
        (0, 10, "nvjet"),
        (12, 20, kernel("RopeTable")),
        (15, 60, kernel("TensorCoreGemv")),
        (50, 80, kernel("TensorCoreGemv")),
        (88, 110, "nvjet"),
        (110, 120, kernel("RopeTable")),
    ]
    log = "".join(f"{start}000\t{end}000\t4x1x1\t{name}\n" for start, end, name in rows)
    summary = subprocess.check_output(["awk", "-f", SCRIPTS / "timeline.awk"], input=log, text=True)
    assert [" ".join(line.split()) for line in summary.splitlines()] == [
        "step: 100 us, 4 kernels, 10.0% idle",
        "60.0% 2 x 30.0 us TensorCoreGemv [4x1x1]",
        "22.0% 1 x 22.0 us nvjet [4x1x1]",
        "8.0% 1 x 8.0 us RopeTable [4x1x1]",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["peft-bf16", "peft-nf4"])
def test_the_peers_are_timed(kbit, tmp_path, stack):
    (tmp_path / "model").mkdir()
    shutil.copy(SCRIPTS / "llama-tiny.json", tmp_path / "model/config.json")
    words = [sys.executable, SCRIPTS / "peers.py", "--stack", stack, "--kbit", PROGRAM]
    words += ["--model", tmp_path / "model", "--device", "cpu", "--sizes", "2x8"]
    output = subprocess.check_output(words, env=kbit.environment, text=True)
    assert re.search(r"^decode: .* tokens/s\ntraining: [\d.]+ tokens/s on 2x8$", output, re.M)
