"""llama.cpp's converters, from the checkout that the variable LLAMA_CPP names.

They run in a process of their own, since they need the checkout's version of the gguf package.
"""

import json
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path


def convert(*commands):
    """Runs each command, a script's name and its arguments. Gives the errors, or None for each."""
    import pytest

    checkout = Path(os.environ.get("LLAMA_CPP", "/"))
    if not (checkout / "convert_hf_to_gguf.py").exists():
        pytest.skip("LLAMA_CPP does not name a checkout of llama.cpp")
    jobs = json.dumps([[str(word) for word in command] for command in commands])
    run = subprocess.run([sys.executable, "-P", __file__, checkout, jobs], capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    return json.loads(run.stdout.splitlines()[-1])


def accept_the_byte_tokenizer():
    """The converter knows tokenizers by their hashes, and expects each family's own."""
    from conversion.base import TextModel
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    from support.gguf_file import add_no_merges

    AutoTokenizer.from_pretrained = PreTrainedTokenizerFast.from_pretrained
    prepare = TextModel.prepare_metadata

    def prepare_with_bytes(self, *arguments, **options):
        self.get_vocab_base_pre = lambda tokenizer: "gpt-2"
        self.set_vocab = self._set_vocab_gpt2
        prepare(self, *arguments, **options)
        add_no_merges(self.gguf_writer)

    TextModel.prepare_metadata = prepare_with_bytes


def main(checkout, jobs):
    sys.path[:0] = [checkout, f"{checkout}/gguf-py", str(Path(__file__).parents[1])]
    accept_the_byte_tokenizer()
    errors = []
    for sys.argv in json.loads(jobs):
        try:
            runpy.run_path(f"{checkout}/{sys.argv[0]}", run_name="__main__")
            errors.append(None)
        except (Exception, SystemExit):
            errors.append(traceback.format_exc(-1))
    print(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
