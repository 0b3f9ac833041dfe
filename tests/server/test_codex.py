"""Codex CLI itself, in a network namespace that holds only it and the server."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.checkpoints import edit_json
from support.program import PATIENCE_SECONDS, PROGRAM, ROOT
from support.serving import write_reciter

pytestmark = pytest.mark.slow

#: It keeps the prompt short. After a result comes the model's last token, which ends the turn.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content[:40] }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}"
    "\n</tool_call>{% endfor %}{% endfor %}{{ '</tool_call>' if messages[-1].role == 'tool' }}"
)
OFFLINE = """check_for_update_on_startup = false
analytics.enabled = false
features = { plugins = false, apps = false }
"""
SESSION = """ip link set lo up
exec 3< <(exec "$1" serve "$2" --json --threads 1 --served-model-name sql "$3")
trap "kill $!" EXIT
read -r -u 3
"$4" exec --json --skip-git-repo-check --sandbox workspace-write --model "$3" Hi
"""
PATCH = "*** Begin Patch\n*** Add File: note\n+Hello\n*** End Patch\n"


# Codex chooses its tools by the model's name.
@pytest.mark.parametrize(
    ("model", "tool", "arguments"),
    [
        ("own", "exec_command", {"cmd": "echo Hello > note"}),
        ("gpt-5.5", "apply_patch", {"input": PATCH}),
        ("gpt-6-sol", "exec", {"input": "await tools.exec_command({cmd: 'echo Hello > note'})"}),
    ],
)
def test_codex_runs_a_tool_and_sends_its_result(kbit, tmp_path, model, tool, arguments):
    codex = Path(pytest.importorskip("codex_cli_bin").__file__).parent / "bin/codex"
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"], check=False).returncode:
        pytest.skip("network namespaces are not available")
    call = f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n"
    folder = write_reciter(tmp_path / "model", [call, "</tool_call>"], TEMPLATE, ["</tool_call>"])
    edit_json(folder / "config.json", max_position_embeddings=2048)
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()
    documented = re.search(r"```toml\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S)[1]
    (home / "config.toml").write_text(OFFLINE + documented)
    result = subprocess.run(
        ["unshare", "-n", "bash", "-ec", SESSION, "-", PROGRAM, folder, model, codex],
        env={"HOME": home, "CODEX_HOME": home, "PATH": kbit.environment["PATH"]},
        cwd=project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout.splitlines()[-1])["type"] == "turn.completed"
    assert (project / "note").read_text() == "Hello\n"
