"""Runs the examples of the README and the docs, with a tiny model under each model's name."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess

import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import edit_json, write_rows, write_tiny_model
from support.mock_hub import put_in_cache
from support.program import PATIENCE_SECONDS, PROGRAM, ROOT
from support.serving import serving, write_adapter

BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.M | re.S)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]
#: Programs that these tests lack, and the test that runs such a command.
RUN_ELSEWHERE = {
    "cmake": "tests/install/test_cpp_library.py",
    "docker": "tests/install/test_docker.py",
    "llama-server": "tests/parity/test_llama_cpp.py",
    "lm_eval": "tests/server/test_real_model.py",
    "make": "tests/install/test_packages.py",
    "mpirun": "tests/ranks/test_two_hosts.py",
    "ollama": "tests/parity/test_ollama.py",
    "pip": "tests/install/test_packages.py",
    "sudo": "tests/install/test_packages.py",
    "tar": "tests/install/test_gpu_bundle.py",
}


def furnish(folder, text):
    """Makes what the examples take for granted."""
    model = folder / "MODEL"
    model.mkdir()
    write_tiny_model(model)
    edit_json(model / "config.json", num_attention_heads=8, max_position_embeddings=1024)
    (model / "generation_config.json").write_text('{"max_new_tokens": 8}')
    for name in ("my-model", "my-base", "BASE"):
        shutil.copytree(model, folder / name)
    for name in ("adapter", "my-adapter", "sql", "sql-v2", "support"):
        if not re.search(rf"train.*(?<!examples/){name}", text):
            write_adapter(folder / name, model, 2, 0)
    for name in set(re.findall(r"HuggingFaceTB/[\w.-]*\w", text)):
        put_in_cache(folder / "home", name, model)
    put_in_cache(folder / "home", "acme/my-adapter", folder / "sql")

    chats = [
        {
            "messages": [
                {"role": "user", "content": f"{i}?"},
                {"role": "assistant", "content": "Yes"},
            ]
        }
        for i in range(40)
    ]
    write_rows(folder / "chats.jsonl", chats)
    pairs = [{"prompt": f"{i}?", "chosen": " Yes", "rejected": " No"} for i in range(24)]
    write_rows(folder / "pairs.jsonl", pairs)
    (folder / "chat.json").write_text(json.dumps(chats[0]))
    (folder / "rows.csv").write_text("question,answer\nWhy?,Because\n")
    (folder / "notes.txt").write_text("Some notes.")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "tests/parity/prose.txt", folder / "book.txt")


def export_trained_model(command, folder):
    """Without rows of zeros, which training would take for untrained tokens."""
    source = shutil.copytree(folder / "MODEL", folder / "source")
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    command("export", source, "--type", "q4_k_m", "-o", "model-Q4_K_M.gguf")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(command, tmp_path, monkeypatch, page):
    blocks = BLOCK.findall(page.read_text())
    furnish(tmp_path, "".join(code for _, code in blocks))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    path = f"{PROGRAM.parent}:{command.environment['PATH']}"
    command = command.with_variables(HF_HOME=tmp_path / "home", HOME=tmp_path, PATH=path)
    if any("model-Q4_K_M.gguf" in code for _, code in blocks):
        export_trained_model(command, tmp_path)
    names, port = {}, None

    def run(line):
        shell = ["bash", "-euo", "pipefail", "-c", line.replace(":8000", f":{port}")]
        result = subprocess.run(
            shell,
            env=command.environment,
            input="Hi",
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert result.returncode == 0, f"{line}\n{result.stderr}"
        assert '"error"' not in result.stdout, line

    with contextlib.ExitStack() as servers:
        for language, code in blocks:
            if language == "python":
                exec(code.replace(":8000", f":{port}"), names)
            elif language == "yaml":
                (tmp_path / "options.yaml").write_text(code)
                run("kbit run MODEL --config options.yaml")
            for line in code.replace("\\\n", "").splitlines() if language == "sh" else []:
                words = shlex.split(line, comments=True)
                if words[:1] == ["srun"]:
                    # Without Slurm, the program starts its own ranks.
                    words = words[words.index("kbit") :]
                    line = shlex.join(words)
                if words[:2] == ["kbit", "serve"]:
                    server = servers.enter_context(serving(command, *words[2:]))
                    assert server.chat(model="m", max_tokens=1)
                    port = server.port
                elif words and words[0] in RUN_ELSEWHERE:
                    assert (ROOT / RUN_ELSEWHERE[words[0]]).exists()
                else:
                    run(line)
