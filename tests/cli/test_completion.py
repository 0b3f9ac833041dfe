import os
import shutil
import subprocess

import pytest

from support.program import PROGRAM


def completions(kbit, tmp_path, line):
    """What bash offers at the end of the line."""
    (tmp_path / "completion").write_text(kbit("completion", "bash").stdout)
    script = """
        source completion
        read -r _ rest < <(complete -p kbit | grep -o -- '-F [^ ]*')
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        "$rest" kbit "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    """
    environment = kbit.environment | {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}
    words = ["bash", "-c", script, "bash", *line.split(" ")]
    return subprocess.check_output(words, cwd=tmp_path, env=environment, text=True).split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("kbit e", ["eval", "export"]),
        ("kbit train --lora-d", ["--lora-dropout"]),
        ("kbit run --lora-d", []),
        ("kbit run m --quant n", ["nf4", "none"]),
    ],
)
def test_bash(kbit, tmp_path, line, expected):
    assert sorted(completions(kbit, tmp_path, line)) == expected


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_read_their_scripts(kbit, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    script = tmp_path / "completion"
    script.write_text(kbit("completion", shell).stdout)
    check = {
        "zsh": f"autoload compinit; compinit -uD; source {script}; print $_comps[kbit]",
        "fish": f"source {script}; complete -C 'kbit train --lora-d'",
    }[shell]
    environment = {"HOME": tmp_path, "PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}
    said = subprocess.check_output([shell, "-c", check], env=environment, text=True)
    assert {"zsh": "kbit", "fish": "--lora-dropout"}[shell] in said


def test_an_unknown_shell(kbit):
    assert "bash" in kbit.usage_error("completion", "csh")
