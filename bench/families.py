"""Whether every family stays on the tuned kernels.

Real shapes, cut to a few layers and given random weights, take turns with Llama's. Prefill is
compared in operations a second, and decode in bytes a second.
"""

import json
import statistics
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.common import Machine, json_of, make_parser, note, print_table, ratio_with_spread

COMMON = {"num_hidden_layers": 8, "vocab_size": 8192, "max_position_embeddings": 4096}


def shape(
    kind: str, hidden: int, width: int, heads: int, keys: int, **rest: int
) -> dict[str, object]:
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_attention_heads": heads}
    return {"model_type": kind, "num_key_value_heads": keys, **sizes, **COMMON, **rest}


BASELINE = "Llama-3.2-1B, heads of 64"
SHAPES = {
    BASELINE: shape("llama", 2048, 8192, 32, 8),
    "Phi-3-mini, heads of 96": shape("phi3", 3072, 8192, 32, 32),
    "Qwen3-1.7B, heads of 128": shape("qwen3", 2048, 6144, 16, 8),
    "Gemma-2-2B, heads of 256": shape("gemma2", 2304, 9216, 8, 4),
    "GPT-2 XL, heads of 64": {
        **COMMON,
        "model_type": "gpt2",
        "n_embd": 1600,
        "n_head": 25,
        "n_layer": 8,
    },
    "Mixtral at half width, 2 of 8 experts": shape("mixtral", 2048, 7168, 16, 4),
    "Qwen3-30B-A3B, 8 of 128 experts": shape("qwen3_moe", 2048, 6144, 32, 4, head_dim=128),
}


def rates(kbit: Path, threads: int, folder: Path) -> tuple[float, float]:
    work = ["--max-tokens", "32", "--repetitions", "3", "--threads", str(threads)]
    result = json_of([kbit, "bench", folder, "--load-format", "dummy", "--json", *work])
    return result["prefill_operations_per_second"], result["decode_bytes_per_second"]


def main() -> None:
    parser = make_parser(__doc__, [])
    options = parser.parse_args()
    machine = Machine.probe(options.kbit, options.threads)
    # Models that are named pick out the shapes that their names start.
    names = [n for n in SHAPES if n == BASELINE or n.startswith(tuple(options.models) or "")]
    measure = partial(rates, options.kbit, machine.threads)

    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    with TemporaryDirectory() as folder:
        for _ in range(options.rounds):
            for name in names:
                note(name)
                Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
                samples[name].append(measure(Path(folder)))

    rows = [["Shape", "Prefill, GOP/s", "Against Llama", "Decode, GB/s", "Against Llama"]]
    for name in names:
        rows.append([name])
        for phase in (0, 1):
            own, llama = ([sample[phase] for sample in samples[key]] for key in (name, BASELINE))
            rows[-1] += [f"{statistics.median(own) / 1e9:.1f}", ratio_with_spread(own, llama)]
    print(f"\n{machine.description}\nMedian of {options.rounds} rounds\n")
    print_table(rows)


if __name__ == "__main__":
    main()
