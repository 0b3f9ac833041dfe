"""A minimal Debian 12 root, which has none of the build's packages."""

import os
import subprocess

import pytest

from support.program import ROOT


class Debian:
    def __init__(self, root, *packages):
        if os.geteuid() != 0:
            pytest.skip("only root can make and enter another root")
        self.root = root
        subprocess.check_output([ROOT / "scripts/install-packages", "debootstrap"])
        include = [f"--include={','.join(packages)}"] if packages else []
        subprocess.check_output(["debootstrap", "--variant=minbase", *include, "bookworm", root])

    def __call__(self, script, network=True):
        """The output of a shell command that must succeed."""
        mounted = f'mount --rbind /proc {self.root}/proc && exec chroot {self.root} sh -ec "$0"'
        words = ["unshare", "--mount", *([] if network else ["--net"]), "sh", "-c", mounted, script]
        return subprocess.check_output(words, text=True, stdin=subprocess.DEVNULL)
