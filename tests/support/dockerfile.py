"""Runs the Dockerfile's steps without Docker, each stage in a copy of a minimal Debian root. It
knows only the instructions that the file uses."""

import copy
import json
import re
import shlex
import subprocess
from pathlib import Path
from string import Template

from support.program import ROOT

BASE_IMAGE = "debian:12-slim"
#: What apt and pip need in order to reach this machine's mirrors.
HOST_SETTINGS = ["etc/apt/apt.conf.d", "etc/pip.conf", "usr/local/share/ca-certificates"]


def copy_into(sources, target):
    subprocess.check_call(["cp", "--archive", *sources, target])


def read_stages():
    """Each stage's name, with its parent and its instructions."""
    text = re.sub(r"^#.*", "", (ROOT / "Dockerfile").read_text(), flags=re.M).replace("\\\n", "")
    stages = {}
    for instruction, rest in (line.split(maxsplit=1) for line in text.splitlines() if line):
        if instruction == "FROM":
            parent, _, name = rest.split()
            stages[name] = (parent, [])
        else:
            stages[name][1].append((instruction, rest))
    return stages


def write_context(folder):
    """Copies what .dockerignore lets through. That file excludes all, and then lists exceptions."""
    everything, *kept = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.M)
    assert everything == "*"
    folder.mkdir()
    copy_into([ROOT / name.removeprefix("!") for name in kept], folder)
    return folder


class Image:
    def __init__(self, debian):
        self.debian = debian
        self.variables = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        self.folder, self.user, self.entry_point = "/", "0:0", []

    def path(self, name):
        return self.debian.root / Path(self.folder, name).relative_to("/")

    def execute(self, *words):
        user, group = self.user.split(":")
        become = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        clean = ["env", "--ignore-environment", f"--chdir={self.folder}", *variables]
        home = 'export HOME="$(getent passwd "$(id -u)" | cut -d: -f6)"; exec "$@"'
        return self.debian(shlex.join([*become, *clean, "sh", "-c", home, "sh", *map(str, words)]))

    def run(self, *arguments):
        """The output of `docker run IMAGE ARGUMENTS`."""
        return self.execute(*self.entry_point, *arguments)


class Builder:
    def __init__(self, debian, folder):
        for name in HOST_SETTINGS:
            if (source := Path("/", name)).exists():
                (debian.root / name).parent.mkdir(parents=True, exist_ok=True)
                copy_into([source], (debian.root / name).parent)
        debian.root.chmod(0o755)
        (debian.root / "dev/shm").chmod(0o1777)
        self.folder, self.stages = folder, read_stages()
        self.context = write_context(folder / "context")
        self.images = {BASE_IMAGE: Image(debian)}

    def build(self, name, prebuilt=None):
        """`prebuilt` maps the names of stages that are not to run to their root folders."""
        if name not in self.images:
            parent, steps = self.stages[name]
            base = self.build(parent, prebuilt)
            image = copy.deepcopy(base)
            image.debian.root = self.folder / name
            copy_into([base.debian.root], image.debian.root)
            for instruction, rest in steps:
                self.apply(image, instruction, rest, prebuilt or {})
            self.images[name] = image
        return self.images[name]

    def apply(self, image, instruction, rest, prebuilt):
        match instruction:
            case "RUN":
                image.execute("sh", "-c", rest)
            case "ARG" | "ENV":
                for name, value in (word.split("=", 1) for word in shlex.split(rest)):
                    image.variables[name] = Template(value).substitute(image.variables)
            case "WORKDIR":
                image.folder = rest
                image.path(".").mkdir(exist_ok=True)
            case "COPY":
                *sources, target = rest.split()
                root = self.context
                if sources[0].startswith("--from="):
                    stage = sources.pop(0).removeprefix("--from=")
                    root = prebuilt.get(stage) or self.build(stage).debian.root
                paths = [root / source.lstrip("/") for source in sources]
                # Of a folder, COPY takes the contents.
                contents = [f"{path}/." if path.is_dir() else path for path in paths]
                copy_into(contents, image.path(target))
            case "USER":
                image.user = rest
            case "ENTRYPOINT":
                image.entry_point = json.loads(rest)
            case _:
                assert instruction == "EXPOSE"
