"""Megabytes tokenized per second: kbit against each file's own library, all on one thread.

kbit is timed from outside, less a run on no text, so reading the text and printing the ids count
against it. The library gets the faster of two ways: the whole text at once, or a batch of its
lines, which lets it cache. The second table shows how kbit's time grows with a text that has no
spaces: a growth of 4.0 is linear.
"""

import os
import random
import resource
import statistics
import string
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

from bench.common import (
    ROOT,
    SMALL_MODEL,
    Machine,
    figure,
    make_parser,
    note,
    ratios,
    take_turns,
)
from bench.tables import Row

SHARED_DATA = ROOT.parent / "shared/data"
MEGABYTE = 1_000_000
ALPHABETS = {
    "One letter": "a",
    "Letters": string.ascii_lowercase,
    "Digits": string.digits,
    "Chinese": "的一是不了人我在有他这中大来上国个到说们",
}


def seconds_of(action: Callable[[], object]) -> float:
    """Processor time, of this process and its children."""

    def spent() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    start = spent()
    action()
    return spent() - start


def tokenizer_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["config.json", "tokenizer*"]))


def library_for(folder: Path) -> tuple[str, Callable[[], Callable[[list[str]], object]]]:
    """Its name, and a way to get an encoder whose cache is cold."""
    from sentencepiece import SentencePieceProcessor
    from tokenizers import Tokenizer

    if (file := folder / "tokenizer.json").exists():
        return "tokenizers", lambda: Tokenizer.from_file(str(file)).encode_batch_fast
    processor = SentencePieceProcessor(str(folder / "tokenizer.model"), num_threads=1)
    return "sentencepiece", lambda: processor.encode


def our_seconds(kbit: Path, folder: Path, text: str) -> float:
    with tempfile.NamedTemporaryFile() as file:
        command = [str(kbit), "tokenize", str(folder), "--text", file.name]
        run = partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True)
        loading = min(seconds_of(run) for _ in range(2))
        Path(file.name).write_bytes(text.encode())
        return seconds_of(run) - loading


def race(kbit: Path, folder: Path, text: str, rounds: int) -> Row:
    library, encoder = library_for(folder)

    def their_seconds(batch: list[str]) -> float:
        return seconds_of(partial(encoder(), batch))

    batch = min([text], text.splitlines(keepends=True), key=their_seconds)
    ours, theirs = take_turns(
        lambda: our_seconds(kbit, folder, text), lambda: their_seconds(batch), rounds
    )
    rates = (len(text.encode()) / MEGABYTE / statistics.median(side) for side in (ours, theirs))
    return {
        "Library": f"{library} {version(library)}",
        **dict(zip(["kbit, MB/s", "Library, MB/s"], map(figure, rates), strict=True)),
        **ratios(theirs, ours),
    }


def growth(kbit: Path, folder: Path, alphabet: str, rounds: int) -> Row:
    count = 4 * MEGABYTE // len(alphabet[0].encode())
    text = "".join(random.Random(0).choices(alphabet, k=count))
    short, long = take_turns(
        lambda: our_seconds(kbit, folder, text[: count // 4]),
        lambda: our_seconds(kbit, folder, text),
        rounds,
    )
    seconds = statistics.median(short)
    return {
        "1 MB, s": figure(seconds),
        "Growth to 4 MB": f"{statistics.median(long) / seconds:.1f}",
    }


def default_text() -> str:
    wikitext = SHARED_DATA / "text/wikitext-2-test.txt"
    files = [wikitext] if wikitext.exists() else sorted(ROOT.glob("src/**/*.cpp"))
    return "".join(file.read_text("utf-8") for file in files)


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    outside = [SHARED_DATA / "tokenizers" / name for name in ("llama-2", "baichuan2", "chatglm3")]
    present = [str(folder) for folder in outside if folder.exists()]
    parser = make_parser(__doc__, [SMALL_MODEL, "openai-community/gpt2", *present])
    parser.add_argument("--text", type=Path, help="default: WikiText-2, or else kbit's sources")
    options = parser.parse_args()
    options.threads = 1
    machine = Machine.probe(options)
    text = options.text.read_text("utf-8") if options.text else default_text()

    for model in options.models:
        note(f"{model}: tokenizing")
        folder, name = tokenizer_folder(model), {"Tokenizer": Path(model).name}
        machine.report("tokenizing", [name | race(options.kbit, folder, text, options.rounds)])
        rows = [
            {**name, "Text": title, **growth(options.kbit, folder, alphabet, options.rounds)}
            for title, alphabet in ALPHABETS.items()
        ]
        machine.report("tokenizing_growth", rows)


if __name__ == "__main__":
    main()
