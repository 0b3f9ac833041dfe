"""Whether every family stays on the tuned kernels.

Real shapes, cut to a few layers and given random weights, alternate with Llama's. Prefill is
compared in operations per second, and decode in bytes per second.
"""

import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.common import Machine, figure, json_of, make_parser, note, ratios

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
    machine = Machine.probe(options)
    # --models selects shapes by the start of their names.
    names = [n for n in SHAPES if n == BASELINE or n.startswith(tuple(options.models) or "")]
    measure = partial(rates, options.kbit, machine.threads)

    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    with TemporaryDirectory() as folder:
        for _ in range(options.rounds):
            for name in names:
                note(name)
                Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
                samples[name].append(measure(Path(folder)))

    rows = []
    for name in names:
        row = {"Shape": name}
        for i, (phase, unit) in enumerate([("Prefill", "GOP/s"), ("Decode", "GB/s")]):
            own, llama = ([sample[i] / 1e9 for sample in samples[key]] for key in (name, BASELINE))
            row[f"{phase}, {unit}"] = figure(*own)
            row[f"{phase}, against Llama"] = ratios(own, llama)["Ratio"]
        rows.append(row | {"Rounds": str(options.rounds)})
    machine.report("families", rows)


if __name__ == "__main__":
    main()
