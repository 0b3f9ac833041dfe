"""Runs the built program."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("KBIT_PROGRAM", ROOT / "build/bin/kbit")).resolve()
PACKAGE_FOLDER = PROGRAM.parents[1] / "python"
# Real texts, tokenizers and templates by other authors. Tests that need them skip without them.
SHARED_DATA = ROOT.parent / "shared/data"
# Only a hang takes this long.
PATIENCE_SECONDS = 600
# A child starts with the peak of the process that made it, so a small one makes it.
MEASURE = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


class Kbit:
    def __init__(self, environment):
        self.environment = environment

    @staticmethod
    def isolated(hf_home):
        foreign = ("HF_", "HUGGING", "TRANSFORMERS_")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        return Kbit(kept).with_variables(
            HF_HOME=hf_home, HF_HUB_OFFLINE=1, no_proxy="127.0.0.1", CUDA_VISIBLE_DEVICES=""
        )

    def with_variables(self, **variables):
        return Kbit(self.environment | {name: str(value) for name, value in variables.items()})

    @contextmanager
    def start(self, *arguments, **streams):
        """The running process, which is killed on leaving if it has not ended."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        words = [word if isinstance(word, bytes) else str(word) for word in (PROGRAM, *arguments)]
        with subprocess.Popen(words, env=self.environment, **pipes | streams) as process:
            try:
                yield process
            finally:
                process.kill()

    def __call__(self, *arguments, piped=None, status=0):
        """Runs to the end, checks the exit status, and checks that the output is valid UTF-8."""
        streams = {} if piped is None else {"stdin": subprocess.PIPE}
        with self.start(*arguments, **streams) as process:
            out, log = process.communicate(piped and piped.encode(), PATIENCE_SECONDS)
        log = log.decode(errors="replace")
        assert process.returncode == status, f"status {process.returncode}, not {status}:\n{log}"
        return subprocess.CompletedProcess(process.args, status, out.decode(), log)

    def peak_memory(self, *arguments):
        """The most resident bytes of a run that must succeed."""
        command = [sys.executable, "-c", MEASURE, PROGRAM, *map(str, arguments)]
        return int(subprocess.check_output(command, env=self.environment, stdin=subprocess.DEVNULL))

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def error(self, *arguments, status=1, **options):
        """The message of a run that must fail, and print no result."""
        result = self(*arguments, status=status, **options)
        assert result.stdout == ""
        assert "error: " in result.stderr
        assert "bug" not in result.stderr
        return result.stderr.partition("error: ")[2]

    def usage_error(self, *arguments, **options):
        return self.error(*arguments, status=2, **options)


def interrupt(process, number=signal.SIGINT):
    """Does what Ctrl-C does, or sends another signal, and gives the exit status."""
    process.send_signal(number)
    process.communicate(timeout=PATIENCE_SECONDS)
    return process.returncode
