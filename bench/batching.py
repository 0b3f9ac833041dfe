"""The time of a decode step with 1 to 16 sequences."""

from pathlib import Path

from bench.common import (
    LARGE_MODEL,
    Machine,
    checkpoint_folder,
    figure,
    json_of,
    make_parser,
    note,
    positive,
    ratios,
)

BATCHES = (1, 2, 3, 4, 5, 6, 8, 12, 16)


def step_milliseconds(kbit: Path, model: str, batch: int, steps: int, threads: int) -> float:
    result = json_of(
        [
            *(kbit, "bench", checkpoint_folder(model), "--json", "--batch", batch),
            *("--prompt-tokens", 0, "--max-tokens", steps, "--repetitions", 1),
            *("--threads", threads, "--device", "cpu"),
        ]
    )
    return 1000 * batch / float(result["decode_tokens_per_second"])


def main() -> None:
    parser = make_parser(__doc__, [LARGE_MODEL])
    add = parser.add_argument
    add("--batches", nargs="+", type=positive, default=BATCHES, help="(default: %(default)s)")
    add("--steps", type=positive, default=32, help="in each run (default: %(default)s)")
    add("--baseline", type=Path, help="another kbit program, to compare with at each batch size")
    options = parser.parse_args()

    machine = Machine.probe(options)
    batches = sorted({1, *options.batches})
    programs = [options.kbit, *([options.baseline] if options.baseline else [])]
    for model in options.models:
        note(model)
        times: dict[tuple[Path, int], list[float]] = {
            (program, batch): [] for batch in batches for program in programs
        }
        # The order alternates, so that drift favours no batch size.
        order = list(times)
        for _ in range(options.rounds):
            for program, batch in order:
                times[program, batch].append(
                    step_milliseconds(program, model, batch, options.steps, machine.threads)
                )
            order.reverse()
        rows = []
        for batch in batches:
            own = times[options.kbit, batch]
            row = {"Model": Path(model).name, "Sequences": str(batch), "Step, ms": figure(*own)}
            row["Against one sequence"] = ratios(own, times[options.kbit, 1])["Ratio"]
            if options.baseline:
                before = times[options.baseline, batch]
                row |= {"Baseline, ms": figure(*before), **ratios(before, own)}
            rows.append(row)
        machine.report("batching", rows)


if __name__ == "__main__":
    main()
