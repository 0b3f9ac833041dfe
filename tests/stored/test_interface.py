"""Programs that were written against a release keep working: nothing public is ever lost."""

import re
import subprocess
import sys
from pathlib import Path

from support.checkpoints import read_json
from support.program import PACKAGE_FOLDER, ROOT
from support.serving import serving

PINNED = Path(__file__).with_name("interface.json")
#: Prints each public name with its parameters, fields or keywords.
PYTHON_NAMES = """
import inspect, kbit
def show(path, thing):
    is_class = inspect.isclass(thing)
    parts = thing.__annotations__ if is_class else inspect.signature(thing).parameters
    print(path, *parts)
    for name, member in vars(thing).items() if is_class else []:
        if name[0] != "_" and isinstance(member, property):
            print(f"{path}.{name}")
        elif name[0] != "_" and inspect.isfunction(member):
            show(f"{path}.{name}", member)
for module in (kbit, kbit.functional, kbit.options):
    for name, thing in vars(module).items():
        origin = getattr(getattr(thing, "func", thing), "__module__", "")
        if name[0] != "_" and origin.startswith(module.__name__):
            show(f"{module.__name__}.{name}", thing)
"""


def current_interface(kbit):
    found = {}
    script = kbit("completion", "bash").stdout
    for command, words in re.findall(r"^ +(\w+)\) words='(.*)'", script, re.M):
        found[f"kbit {command}"] = [word for word in words.split() if not word.startswith("--no-")]
    listing = subprocess.check_output(
        [sys.executable, "-c", PYTHON_NAMES], cwd=PACKAGE_FOLDER, text=True
    )
    for name, *parts in map(str.split, listing.splitlines()):
        found[name] = parts
    return found


def test_options_and_python_names(kbit):
    pinned = {name: words.split() for name, words in read_json(PINNED)["names"].items()}
    current = current_interface(kbit)

    def flat(interface):
        return {(name, part) for name, parts in interface.items() for part in ["", *parts]}

    assert flat(pinned) - flat(current) == set(), "these were public, and must stay"
    assert flat(current) - flat(pinned) == set(), f"add these to {PINNED.relative_to(ROOT)}"


def test_routes(kbit, tiny):
    with serving(kbit, tiny, "--runtime-lora-dir", tiny) as server:
        for route in read_json(PINNED)["routes"]:
            method, path = route.split()
            status = server.request(method, path, {} if method == "POST" else None).status
            assert status == (400 if method == "POST" else 200), route
