"""Greedy decode of chat answers with a draft model, in kbit and in llama.cpp."""

import json
import shutil
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.common import (
    LARGE_MODEL,
    SMALL_MODEL,
    Command,
    Machine,
    checkpoint_folder,
    figure,
    json_of,
    make_parser,
    note,
    positive,
    ratios,
)
from bench.llama_cpp import TYPES, LlamaCpp, Setting
from bench.serving import running
from bench.tables import Row
from bench.throughput import Contest as PlainContest
from bench.throughput import Phase

PROMPTS = (
    "How does a rainbow form?",
    "Write a Python function that checks whether a string is a palindrome, and explain it.",
    "Write a short email that asks a colleague to review a report.",
    "Five pens cost 8 dollars. What do 35 pens cost? Think step by step.",
    "Compare processes and threads.",
    "Tell a story about a baker in a mountain village.",
)
#: llama.cpp's longest drafts and least draft probabilities, of which a trial picks the fastest.
PEER_DRAFTS = ((2, 0.0), (3, 0.0), (7, 0.6))
CONTEXT = 1024


@dataclass(frozen=True)
class Answer:
    #: The tokens after the first, and the time that they took.
    tokens: int
    seconds: float
    draft_tokens: int
    accepted_tokens: int


@dataclass
class Side:
    name: str
    answer: Callable[[str], Answer]
    #: The answers of each round.
    rounds: list[list[Answer]] = field(default_factory=list)

    def rates(self) -> list[float]:
        return [rate_of(answers) for answers in self.rounds]

    def acceptance(self) -> str:
        answers = [answer for each in self.rounds for answer in each]
        drafted = sum(answer.draft_tokens for answer in answers)
        return f"{sum(a.accepted_tokens for a in answers) / drafted:.0%}" if drafted else "none"


def rate_of(answers: Sequence[Answer]) -> float:
    return sum(answer.tokens for answer in answers) / sum(answer.seconds for answer in answers)


def write_wrong_drafter(draft: Path, folder: Path) -> None:
    """The draft model with its head's rows shifted by one: as confident, and always wrong."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(draft, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    tensors: dict[str, Any] = {}
    for file in draft.glob("model*.safetensors"):
        tensors |= load_file(file)
    head = tensors["lm_head.weight" if "lm_head.weight" in tensors else "model.embed_tokens.weight"]
    tensors["lm_head.weight"] = head.roll(1, 0)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))


@dataclass(frozen=True)
class Contest:
    kbit: Path
    peer: LlamaCpp
    model: str
    threads: int
    max_tokens: int
    #: The ids of kbit's answer to each prompt, which no draft model may change.
    ids: dict[str, list[int]] = field(default_factory=dict)

    def ours(self, options: Command, prompt: str) -> Answer:
        """A new process answers, so the time includes all that it must learn about the drafter."""
        result = json_of(
            [
                *(self.kbit, "run", checkpoint_folder(self.model), prompt, "--json", *options),
                *("--max-tokens", self.max_tokens, "--temperature", 0),
                *("--threads", self.threads, "--device", "cpu"),
            ]
        )
        if self.ids.setdefault(prompt, result["ids"]) != result["ids"]:
            sys.exit(f"speculative decoding changed the answer to {prompt!r}")
        counts = result["draft_tokens"], result["accepted_tokens"]
        return Answer(len(result["ids"]) - 1, result["seconds"]["decode"], *counts)

    def theirs(self, port: int, prompt: str) -> Answer:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "cache_prompt": False,
        }
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        timings = json.load(connection.getresponse())["timings"]
        counts = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
        return Answer(timings["predicted_n"] - 1, timings["predicted_ms"] / 1000, *counts)

    def server(self, setting: Setting) -> Command:
        return self.peer.server_command(setting, self.threads, 1, CONTEXT)

    def drafting_server(self, setting: Setting, draft: Path, limits: tuple[int, float]) -> Command:
        return [
            *(*self.server(setting), "--spec-type", "draft-simple", "--spec-draft-model", draft),
            *("--spec-draft-n-max", limits[0], "--spec-draft-p-min", str(limits[1])),
        ]

    def fastest_limits(
        self, setting: Setting, draft: Path, prompts: Sequence[str]
    ) -> tuple[int, float]:
        def trial(limits: tuple[int, float]) -> float:
            with running(self.drafting_server(setting, draft, limits)) as port:
                rate = rate_of([self.theirs(port, prompt) for prompt in prompts])
            note(f"  llama.cpp, drafts of up to {limits[0]}: {rate:.1f} tokens/s")
            return rate

        return max(PEER_DRAFTS, key=trial)

    def wrong_beside_plain(
        self, draft: Path, prompts: Sequence[str], rounds: int
    ) -> tuple[Side, Side]:
        """Both answer at once on half of the threads, since drift would hide a cost of 3%."""
        half = replace(self, threads=max(1, self.threads // 2))
        with TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
            folder = Path(scratch, "wrong")
            write_wrong_drafter(draft, folder)
            wrong = Side(
                "kbit with a draft model that is always wrong",
                partial(half.ours, ["--draft-model", folder, "--no-speculative"]),
            )
            plain = Side("kbit, at the same time", partial(half.ours, ["--no-speculative"]))
            for _ in range(rounds):
                wrong.rounds.append([])
                plain.rounds.append([])
                for prompt in prompts:
                    answers = [pool.submit(side.answer, prompt) for side in (wrong, plain)]
                    wrong.rounds[-1].append(answers[0].result())
                    plain.rounds[-1].append(answers[1].result())
        return wrong, plain

    def rows(self, setting: Setting, draft: str, prompts: Sequence[str], rounds: int) -> list[Row]:
        file = self.peer.settings(draft, [setting.type])[0].file
        limits = self.fastest_limits(setting, file, prompts[:2])
        with (
            running(self.server(setting)) as plain_port,
            running(self.drafting_server(setting, file, limits)) as drafting_port,
        ):
            right = checkpoint_folder(draft)
            sides = [
                Side("kbit", partial(self.ours, ["--no-speculative"])),
                Side("kbit with the draft model", partial(self.ours, ["--draft-model", right])),
                Side(f"llama.cpp, {setting}", partial(self.theirs, plain_port)),
                Side(
                    f"llama.cpp with the draft model, up to {limits[0]} tokens",
                    partial(self.theirs, drafting_port),
                ),
            ]
            answer_in_turns(sides, prompts, rounds)
        plain, drafting, *peers = sides
        pairs = [(drafting, other) for other in (plain, *peers)]
        pairs.append(self.wrong_beside_plain(right, prompts, rounds))
        return [
            {
                "Model": Path(self.model).name,
                "Decoder": side.name,
                "Tokens/s": figure(*side.rates()),
                "Draft tokens accepted": side.acceptance(),
                "Against": other.name,
                "Its tokens/s": figure(*other.rates()),
                **ratios(side.rates(), other.rates()),
            }
            for side, other in pairs
        ]


def answer_in_turns(sides: Sequence[Side], prompts: Sequence[str], rounds: int) -> None:
    """All sides answer each prompt in turn, in alternating order, so that drift favours none."""
    order = list(sides)
    for _ in range(rounds):
        for side in sides:
            side.rounds.append([])
        for prompt in prompts:
            for side in order:
                side.rounds[-1].append(side.answer(prompt))
            order.reverse()
        note("  " + ", ".join(f"{side.rates()[-1]:.1f}" for side in sides) + " tokens/s")


def main() -> None:
    parser = make_parser(__doc__, [LARGE_MODEL])
    add = parser.add_argument
    add("--draft-model", default=SMALL_MODEL, help="a hub id or folder (default: %(default)s)")
    add("--max-tokens", type=positive, default=128, help="in an answer (default: %(default)s)")
    add("--prompts", type=positive, default=len(PROMPTS), help="how many (default: %(default)s)")
    add("--peer-types", nargs="+", default=TYPES, help="to try in llama.cpp (default: %(default)s)")
    options = parser.parse_args()

    peer = LlamaCpp(options.kbit)
    machine = Machine.probe(options)
    for model in options.models:
        note(model)
        setting = PlainContest(options.kbit, peer, machine.threads, 1, 1).fastest(
            peer.settings(model, options.peer_types),
            Phase("decode", new_tokens=min(32, options.max_tokens)),
        )
        contest = Contest(options.kbit, peer, model, machine.threads, options.max_tokens)
        prompts = PROMPTS[: options.prompts]
        rows = contest.rows(setting, options.draft_model, prompts, options.rounds)
        machine.report("speculation", rows, peer.version)


if __name__ == "__main__":
    main()
