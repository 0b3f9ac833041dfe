"""Prefill and decode rates of kbit, against llama.cpp at its fastest 4-bit setting."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench.common import (
    LARGE_MODEL,
    SMALL_MODEL,
    Machine,
    checkpoint_folder,
    compare_rates,
    json_of,
    make_parser,
    note,
    positive,
    table_for,
    take_turns,
)
from bench.llama_cpp import TYPES, LlamaCpp, Setting
from bench.random_models import MOE
from bench.tables import Row

# One trial of each setting is noisy, so this many of the best are tried again.
FINALISTS = 3


@dataclass(frozen=True)
class Phase:
    name: str
    prompt_tokens: int = 0
    new_tokens: int = 0
    #: Tokens in the KV cache before the phase starts.
    depth: int = 0

    def __str__(self) -> str:
        if self.depth:
            return f"Decode after {self.depth:,} tokens"
        return f"{self.name.capitalize()}, {self.prompt_tokens or self.new_tokens:,} tokens"

    def shortened(self) -> "Phase":
        return replace(self, prompt_tokens=self.prompt_tokens // 4, new_tokens=self.new_tokens // 4)


@dataclass(frozen=True)
class Contest:
    kbit: Path
    peer: LlamaCpp
    threads: int
    rounds: int
    repetitions: int

    def kbit_rate(self, model: Path, phase: Phase) -> float:
        result = json_of(
            [
                *(self.kbit, "bench", model, "--json", "--threads", self.threads),
                *("--prompt-tokens", phase.prompt_tokens, "--max-tokens", phase.new_tokens),
                *("--repetitions", self.repetitions, "--depth", phase.depth, "--device", "cpu"),
            ]
        )
        return float(result[f"{phase.name}_tokens_per_second"])

    def peer_rate(self, setting: Setting, phase: Phase) -> float:
        work = (phase.prompt_tokens, phase.new_tokens, phase.depth)
        return self.peer.rate(setting, *work, self.threads, self.repetitions)

    def fastest(self, settings: list[Setting], phase: Phase) -> Setting:
        best_rates = dict.fromkeys(settings, 0.0)
        for survivors in (FINALISTS, 1) if len(settings) > FINALISTS else (1,):
            for setting in settings:
                rate = self.peer_rate(setting, phase)
                note(f"  llama.cpp, {setting}: {rate:.1f} tokens/s")
                best_rates[setting] = max(best_rates[setting], rate)
            settings = sorted(settings, key=lambda setting: -best_rates[setting])[:survivors]
        return settings[0]

    def rows(
        self, model: str, phase: Phase, long: Phase | None, settings: list[Setting]
    ) -> list[Row]:
        note(f"{model}, {phase}")
        best = self.fastest(settings, phase.shortened())
        rows = [self.row(model, phase, best)]
        if long:
            # A long context changes which attention is faster, but not which type is.
            note(f"{model}, {long}")
            of_type = [setting for setting in settings if setting.type == best.type]
            rows.append(self.row(model, long, self.fastest(of_type, long)))
        return rows

    def row(self, model: str, phase: Phase, setting: Setting) -> Row:
        ours, theirs = take_turns(
            partial(self.kbit_rate, checkpoint_folder(model), phase),
            partial(self.peer_rate, setting, phase),
            self.rounds,
        )
        return {
            "Model": Path(model).name,
            "Task": str(phase),
            **compare_rates("llama.cpp", ours, theirs),
            "llama.cpp's fastest setting": str(setting),
        }


def main() -> None:
    parser = make_parser(__doc__, [SMALL_MODEL, LARGE_MODEL])
    add = parser.add_argument
    add("--prompt-tokens", type=positive, default=512, help="for prefill (default: %(default)s)")
    add("--max-tokens", type=positive, default=128, help="for decode (default: %(default)s)")
    add("--repetitions", type=positive, default=1, help="in each run (default: %(default)s)")
    add("--long", type=int, default=4096, help="a long context for the first model; 0 skips it")
    add("--peer-types", nargs="+", default=TYPES, help="to try in llama.cpp (default: %(default)s)")
    add("--prepare-only", action="store_true", help="make the GGUF files, and time nothing")
    options = parser.parse_args()

    peer = LlamaCpp(options.kbit)
    settings = {model: peer.settings(model, options.peer_types) for model in options.models}
    if options.prepare_only:
        return
    machine = Machine.probe(options)
    contest = Contest(options.kbit, peer, machine.threads, options.rounds, options.repetitions)
    prefill = Phase("prefill", prompt_tokens=options.prompt_tokens)
    decode = Phase("decode", new_tokens=options.max_tokens)
    long = {
        prefill: replace(prefill, prompt_tokens=options.long),
        decode: replace(decode, depth=options.long),
    }
    for model in settings:
        rows = []
        is_long = options.long > 0 and model == options.models[0]
        for phase in (prefill, decode):
            rows += contest.rows(model, phase, long[phase] if is_long else None, settings[model])
        if model == MOE:
            machine.report("throughput_moe", rows, peer.version)
        else:
            machine.report(table_for("throughput", model), rows, peer.version)


if __name__ == "__main__":
    main()
