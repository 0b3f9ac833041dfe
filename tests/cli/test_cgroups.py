"""The memory budget in a cgroup, whose files are made up in a mount namespace of the test's own."""

import json
import subprocess
from pathlib import Path

import pytest

from support.program import PROGRAM

MB = 1_000_000
UNSHARE = ["unshare", "--map-root-user", "--mount"]
CACHE = {"active_file": 200 * MB, "inactive_file": 100 * MB}
CASES = [
    ({"max": 2000 * MB, "current": 1990 * MB}, {"anon": 1990 * MB}, 10 * MB),
    ({"max": 2000 * MB, "current": 1990 * MB}, CACHE | {"file": 900 * MB}, 310 * MB),
    ({"max": "max", "high": 500 * MB, "current": 100 * MB}, {}, 400 * MB),
    ({"max": 2000 * MB, "high": 500 * MB, "current": 600 * MB}, {}, 0),
    (
        {"limit_in_bytes": 2000 * MB, "usage_in_bytes": 1990 * MB},
        {f"total_{key}": value for key, value in CACHE.items()},
        310 * MB,
    ),
]


@pytest.mark.parametrize(("files", "stats", "left"), CASES)
def test_the_budget_is_what_the_cgroup_has_left(kbit, tmp_path, files, stats, left):
    if subprocess.run([*UNSHARE, "mount", "--bind", tmp_path, "/sys/fs/cgroup"]).returncode != 0:
        pytest.skip("there are no mount namespaces")
    is_unified = "0::" in Path("/proc/self/cgroup").read_text()
    folder = tmp_path if is_unified else tmp_path / "memory"
    folder.mkdir(exist_ok=True)
    for name, value in files.items():
        (folder / f"memory.{name}").write_text(f"{value}\n")
    (folder / "memory.stat").write_text("".join(f"{key} {stats[key]}\n" for key in stats))
    script = 'mount --bind "$1" /sys/fs/cgroup && exec "$0" doctor --json'
    command = [*UNSHARE, "sh", "-c", script, PROGRAM, tmp_path]
    report = json.loads(subprocess.check_output(command, env=kbit.environment))
    assert report["memory_bytes"] == left
    assert "cgroup" in report["reasons"]["memory_bytes"]
