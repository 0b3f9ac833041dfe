"""A single-node Slurm of the tests' own, from Debian's packages. It runs in private namespaces, so
it installs nothing, has no network but loopback, and leaves no process behind."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.program import PATIENCE_SECONDS
from support.serving import wait_until

PACKAGES = ["slurm-client", "slurm-wlm-basic-plugins", "slurmctld", "slurmd"]
CONFIG = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
TmpFS={folder}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=node NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm looks for its programs and plug-ins in /usr. It resolves names only for a host that has an
# address other than 127.0.0.1, so loopback gets a second one.
START = """
mkdir spool
echo 127.0.0.1 localhost node > hosts
mount --bind hosts /etc/hosts
for name in slurmctld slurmd slurmstepd; do ln -s $name-wlm root/usr/sbin/$name; done
mount -t overlay overlay -o lowerdir=root/usr:/usr /usr
hostname node
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mknod gpu0 c 1 3
mknod gpu1 c 1 5
slurmctld -D &
slurmd -D
"""
NAMESPACES = ["--mount", "--net", "--pid", "--uts"]


class Slurm:
    def __init__(self, folder, init):
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        self.inside = ["nsenter", *NAMESPACES, "--target", str(init)]

    def __call__(self, environment, *words, typed=""):
        """Runs a command on the node to its end."""
        return subprocess.run(
            [*self.inside, *map(str, words)],
            env=environment | self.variables,
            input=typed,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )


def unpack(folder):
    if subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=folder).returncode != 0:
        pytest.skip("apt cannot download Slurm")
    for package in folder.glob("*.deb"):
        subprocess.check_call(["dpkg", "--extract", package, folder / "root"])


@contextmanager
def running_slurm(folder):
    if os.geteuid() != 0 or not Path("/etc/debian_version").exists():
        pytest.skip("Slurm's tests need root on Debian")
    unpack(folder)
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    command = ["unshare", *NAMESPACES, "--kill-child", "--mount-proc", "sh", "-ec", START]
    variables = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    with subprocess.Popen(command, cwd=folder, env=variables) as parent:
        try:
            children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children")
            wait_until(children.read_text)
            slurm = Slurm(folder, int(children.read_text()))

            def is_idle():
                assert parent.poll() is None
                return slurm(dict(os.environ), "sinfo", "-ho", "%t").stdout == "idle\n"

            wait_until(is_idle)
            yield slurm
        finally:
            parent.kill()
