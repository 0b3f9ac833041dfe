"""Runs every static check, the quick ones first, or with --fix formats the sources."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts import layering

ROOT = Path(__file__).resolve().parent.parent
CPP_SUFFIXES = {".h", ".cpp", ".inl", ".cu", ".cuh"}
# Other versions format and warn differently.
CLANG_VERSIONS = {"clang-format": 19, "clang-tidy": 22}


def cpp_files() -> list[Path]:
    found = (
        file for top in ("examples", "include", "src", "tests") for file in (ROOT / top).rglob("*")
    )
    return sorted(file.relative_to(ROOT) for file in found if file.suffix in CPP_SUFFIXES)


def clang_tool(name: str) -> str:
    in_environment = shutil.which(name, path=Path(sys.executable).parent)
    versioned = f"{name}-{CLANG_VERSIONS[name]}"
    tool = in_environment or shutil.which(versioned)
    return tool or sys.exit(f"{versioned} is missing; `make lint` installs it")


def passes(*command: str | Path) -> bool:
    """Runs a tool, and shows what it said if it fails."""
    result = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode != 0:
        print(result.stdout, end="", flush=True)
    return result.returncode == 0


def python_tool_passes(*arguments: str) -> bool:
    return passes(sys.executable, "-m", *arguments)


def includes_pass() -> bool:
    messages = list(layering.violations(ROOT, cpp_files()))
    for message in messages:
        print(message)
    return not messages


def count_includes(file: str) -> int:
    return Path(file).read_text().count("#include")


def clang_tidy_passes(build: Path, jobs: int) -> bool:
    """Checks what the compiler is given: mostly unity files, which parse each header once."""
    entries = json.loads((build / "compile_commands.json").read_text())
    # The compiler's own warnings are the build's business.
    tidy = [clang_tool("clang-tidy"), "--quiet", "--config-file=.clang-tidy", "--extra-arg=-w"]
    # The CUDA modules are checked as the emulated device compiles them.
    foreign = ("/src/backend/cuda/", "nanobind")
    sources = {e["file"] for e in entries if not any(part in e["file"] for part in foreign)}
    # The longest go first, so that no core is left waiting at the end.
    files = sorted(sources, key=lambda file: -count_includes(file))
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(lambda file: passes(*tidy, "-p", build, file), files))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a configured folder")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--fix", action="store_true", help="format, and check nothing else")
    options = parser.parse_args()

    clang_format = clang_tool("clang-format")
    fixes: dict[str, Callable[[], bool]] = {
        "clang-format": lambda: passes(clang_format, "-i", *cpp_files()),
        "ruff imports": lambda: python_tool_passes("ruff", "check", "--select", "I", "--fix"),
        "ruff format": lambda: python_tool_passes("ruff", "format"),
    }
    checks: dict[str, Callable[[], bool]] = {
        "clang-format": lambda: passes(clang_format, "--dry-run", "--Werror", *cpp_files()),
        "includes": includes_pass,
        "ruff format": lambda: python_tool_passes("ruff", "format", "--check"),
        "ruff": lambda: python_tool_passes("ruff", "check"),
        "mypy": lambda: python_tool_passes("mypy"),
        "clang-tidy": lambda: clang_tidy_passes(options.build.resolve(), options.jobs),
    }
    status = 0
    for name, step in (fixes if options.fix else checks).items():
        ok = step()
        print(f"{name}: {'ok' if ok else 'FAILED'}", flush=True)
        status |= not ok
    return status


if __name__ == "__main__":
    sys.exit(main())
