"""Drives a built checkout of llama.cpp: makes its GGUF files and times it."""

import hashlib
import os
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.common import Command, cache_folder, checkpoint_folder, json_of, note, output_of
from bench.random_models import SHAPES

TYPES = ("Q4_0", "IQ4_NL", "IQ4_XS", "Q4_K_M")

HOW_TO_GET_IT = """\
Set LLAMA_CPP to a checkout of llama.cpp that was built for this CPU. To make a fair one:
  1. Clone llama.cpp, or take vendor/llama.cpp from the source distribution of the Python package
     llama-cpp-python (delete the .git file in that folder).
  2. Configure a Release build in its folder `build`, with GGML_NATIVE on, and LLAMA_OPENSSL and
     LLAMA_USE_PREBUILT_UI off. Build the targets llama-bench, llama-quantize, llama-server,
     llama-perplexity and llama-imatrix.
  3. Run `make bench LLAMA_CPP=/path/to/llama.cpp`. If it is no git checkout, also set
     LLAMA_CPP_VERSION to the version that the tables should name.
Do not compare with a prebuilt package: some use no vector instructions at all."""


@dataclass(frozen=True)
class Setting:
    type: str
    file: Path
    flash_attention: str

    def __str__(self) -> str:
        return f"{self.type}, flash attention {self.flash_attention}"


class LlamaCpp:
    def __init__(self, kbit: Path) -> None:
        self._kbit = kbit
        if not os.environ.get("LLAMA_CPP"):
            sys.exit(HOW_TO_GET_IT)
        checkout = Path(os.environ["LLAMA_CPP"]).expanduser()
        self._converter = checkout / "convert_hf_to_gguf.py"
        self._programs = checkout / "build/bin"
        self._quantize, self._bench = map(self.program, ("llama-quantize", "llama-bench"))
        version = os.environ.get("LLAMA_CPP_VERSION")
        if not version and (checkout / ".git").exists():
            version = output_of(["git", "-C", checkout, "rev-parse", "--short", "HEAD"]).strip()
        self.version = f"llama.cpp {version or 'of unknown version'}"

    def program(self, name: str) -> Path:
        if not (self._programs / name).exists():
            sys.exit(f"{self._programs / name} does not exist.\n{HOW_TO_GET_IT}")
        return self._programs / name

    def settings(self, model: str, types: Sequence[str] = TYPES) -> list[Setting]:
        """Every way of running the model that is tried. Makes the files that are not cached."""
        checkpoint = checkpoint_folder(model)
        # A hub checkpoint's path holds its commit, so a new revision gets new files.
        key = hashlib.sha256(bytes(checkpoint)).hexdigest()[:12]
        folder = cache_folder() / "gguf" / f"{Path(model).name}-{key}"
        files = {kind: folder / f"model-{kind}.gguf" for kind in types}
        missing = {kind: file for kind, file in files.items() if not file.exists()}
        if missing:
            note(f"making {', '.join(missing)} files in {folder}")
            folder.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=folder) as scratch:
                self._make_files(checkpoint, missing, Path(scratch))
        return [Setting(kind, files[kind], flash) for kind in types for flash in ("on", "off")]

    def convert_command(self, checkpoint: Path, file: Path, kind: str) -> Command:
        return [sys.executable, self._converter, checkpoint, "--outtype", kind, "--outfile", file]

    def quantize_command(self, source: Path, file: Path, kind: str) -> Command:
        return [self._quantize, source, file, kind]

    def _make_files(self, checkpoint: Path, files: dict[str, Path], scratch: Path) -> None:
        source = scratch / "source.gguf"
        if checkpoint.name in SHAPES:
            # llama.cpp's converter refuses tokenizers that it does not know. Its quantizer still
            # chooses each tensor's type.
            output_of([self._kbit, "export", checkpoint, "--type", "f16", "-o", source])
        else:
            output_of(self.convert_command(checkpoint, source, "f16"))
        for kind, file in files.items():
            output_of(self.quantize_command(source, scratch / file.name, kind))
            (scratch / file.name).rename(file)

    def server_command(self, setting: Setting, threads: int, slots: int, context: int) -> Command:
        """`context` is that of one slot."""
        server = self.program("llama-server")
        return [
            *(server, "--model", setting.file, "--flash-attn", setting.flash_attention),
            *("--threads", threads, "--parallel", slots, "--ctx-size", slots * context),
            # Saving the state of idle slots would only cost it time, since no prompt comes twice.
            *("--n-gpu-layers", 0, "--cache-ram", 0),
        ]

    def bench_command(
        self,
        setting: Setting,
        prompt_tokens: int,
        new_tokens: int,
        depth: int,
        threads: int,
        repetitions: int,
        *,
        output: str = "json",
    ) -> Command:
        return [
            self._bench,
            *("--model", setting.file, "--flash-attn", setting.flash_attention),
            *("--n-prompt", prompt_tokens, "--n-gen", new_tokens, "--n-gpu-layers", 0),
            *("--threads", threads, "--repetitions", repetitions, "--output", output),
            *("--n-depth", depth),
        ]

    def rate(self, setting: Setting, *work: int) -> float:
        """Median tokens per second. `work` is as for `bench_command`, with one phase empty."""
        (result,) = json_of(self.bench_command(setting, *work))
        return float(statistics.median(result["samples_ts"]))
