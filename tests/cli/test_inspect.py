"""What `inspect` shows. tests/parity checks its numbers against the files."""

import re
import shutil

import pytest

from support.checkpoints import edit_json
from support.mock_hub import MODEL, MockHub

DUMMY = ["--load-format", "dummy"]


@pytest.fixture
def large(tiny, tmp_path):
    """The config of a model with 30 layers and 1.6 billion weights."""
    shutil.copy(tiny / "config.json", tmp_path)
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32}
    edit_json(tmp_path / "config.json", num_hidden_layers=30, dtype="bfloat16", **sizes)
    return tmp_path


def rows_of(page):
    """The table's cells, by module."""
    rows = [re.split(r" {2,}", line) for line in page.partition("\n\n")[0].splitlines()[1:]]
    return {name: cells for name, *cells in rows}


def test_equal_layers_share_a_row(kbit, large):
    rows = rows_of(kbit("inspect", large, *DUMMY, "--skip-modules", "layers.1.mlp").stdout)
    assert rows["model.layers.{0-29}.self_attn.q_proj"][:3] == ["2048 x 2048", "nf4", "64.9 MB"]
    assert rows["model.layers.{0,2-29}.mlp.up_proj"][:2] == ["6144 x 2048", "nf4"]
    assert rows["model.layers.1.mlp.up_proj"][:3] == ["6144 x 2048", "bfloat16", "25.2 MB"]
    assert "layers.1.mlp" in rows["model.layers.1.mlp.up_proj"][3]
    assert len(rows) == 3 + 9 + 3


def test_a_long_list_of_layers_is_cut_short(kbit, large):
    skipped = ",".join(f"layers.{layer}.mlp" for layer in range(3, 30, 4))
    rows = rows_of(kbit("inspect", large, *DUMMY, "--skip-modules", skipped).stdout)
    assert rows["model.layers.{0-2,4-6,...,28-29}.mlp.up_proj"][1] == "nf4"


def test_all_gives_every_module(kbit, large):
    rows = rows_of(kbit("inspect", large, *DUMMY, "--all").stdout)
    modules = kbit.json("inspect", large, *DUMMY)["modules"]
    assert list(rows) == [module["name"] for module in modules]
    assert len(rows) == 3 + 9 * 30


def test_bits_per_weight(kbit, large):
    for options, bits in [
        ("--quant nf4", 4.13),
        ("--no-double-quant", 4.5),
        ("--quant int8", 8.01),
    ]:
        page = kbit("inspect", large, *DUMMY, *options.split()).stdout
        assert re.search(rf"^quantized .*, {bits:.2f} bits per weight", page, re.MULTILINE)


def test_the_cache_grows_with_the_context(kbit, large):
    short, long = (
        kbit.json("inspect", large, *DUMMY, "--compute-dtype", "float32", *context)["memory"]
        for context in (["--context", 1024], ["--max-model-len", 4096])
    )
    assert (short["context"], long["context"]) == (1024, 4096)
    # Keys and values, in float32.
    assert long["cache"] - short["cache"] == (4096 - 1024) * 30 * 2 * 2048 * 4
    assert long["total"] >= long["weights"] + long["cache"]


def pairs(options):
    words = options.split()
    return dict(zip(words[::2], words[1::2], strict=True))


@pytest.mark.parametrize(
    ("context", "options", "advice"),
    [
        (8192, "", r"with --max-model-len \d+"),
        (512, "--quant none", "with --quant nf4"),
        (8192, "--quant int8", r"with --quant nf4 --max-model-len \d+"),
        (512, "--quant int8 --int8-threshold 3", "with --quant nf4 and without --int8-threshold"),
        (512, "--skip-modules mlp", "without --skip-modules"),
        (512, "--skip-modules layers.0 --keep-in-fp32 mlp", "without --keep-in-fp32"),
        (2048, "--compute-dtype float32 --max-memory 1.1GB", r"with --compute-dtype auto .*"),
        (512, '--quantization-config {"load_in_8bit":true}', "without --quantization-config"),
        (512, "--max-num-seqs 1000000", "with --max-num-seqs 1"),
        (512, "--max-num-batched-tokens 100000", "with --max-num-batched-tokens 512"),
        (8192, "--max-num-batched-tokens 7000", r"with --max-num-batched-tokens 512 --max-m.*"),
    ],
)
def test_what_would_fit_does(kbit, large, context, options, advice):
    def arguments(settings):
        return [large, *DUMMY, *(f"{name}={value}" for name, value in settings.items())]

    asked = {"--max-memory": "1.5GB", "--max-model-len": context} | pairs(options)
    memory = kbit.json("inspect", *arguments(asked))["memory"]
    assert memory["total"] > memory["budget"]
    assert memory["fits"] is False
    shown = kbit("inspect", *arguments(asked)).stdout.partition("; it would ")[2]
    assert re.fullmatch(advice + "\n", shown)
    assert kbit.error("bench", *arguments(asked)).endswith(f"; it would fit {shown}")

    kept = {name: asked[name] for name in asked if name not in memory["would_fit_without"]}
    memory = kbit.json("inspect", *arguments(kept | pairs(memory["would_fit"])))["memory"]
    assert memory["fits"] is True
    assert memory["total"] <= memory["budget"]


def test_looking_for_what_would_fit_repeats_no_note(kbit, large):
    options = ["--quantization-config", '{"load_in_4bit":true}', "--skip-modules", "mlp", "typo"]
    log = kbit("inspect", large, *DUMMY, "--max-memory", "1.5GB", *options).stderr
    assert (log.count("note: "), log.count("warning: ")) == (1, 1)


def test_a_quantized_checkpoint_is_not_told_to_quantize(kbit, large):
    edit_json(large / "config.json", quantization_config={"load_in_8bit": True})
    options = [large, *DUMMY, "--max-memory", "1.5GB"]
    assert kbit.json("inspect", *options)["memory"]["would_fit"] is None
    assert "nf4" not in kbit.error("bench", *options).lower()


@pytest.mark.parametrize(
    ("options", "rounded"),
    [
        ("", True),
        ("--quant int8", True),
        ("--quant none", False),
        ("--compute-dtype bfloat16", False),
        ("--keep-in-fp32 lm_head", False),
        ("--quantize-head", False),
        ("--device reference", False),
    ],
)
def test_a_head_that_is_held_in_8_bits_says_so(kbit, tiny, options, rounded):
    rows = rows_of(kbit("inspect", tiny, *options.split()).stdout)
    assert [name for name in rows if "8 bits" in rows[name][3]] == ["lm_head"] * rounded


def test_a_config_alone_gets_a_hint(kbit, large):
    message = kbit.error("inspect", large)
    assert "model.safetensors" in message
    assert "--load-format dummy" in message


def test_a_model_that_cannot_fit_is_described_but_not_loaded(kbit, large):
    options = [large, *DUMMY, "--max-memory", "500MB"]
    assert "no, not in 500 MB" in kbit("inspect", *options).stdout
    assert kbit.json("inspect", *options)["memory"]["would_fit"] is None
    assert "500 MB" in kbit.error("bench", *options)


def test_a_hub_model_is_not_downloaded(kbit, tiny, tmp_path):
    with MockHub(tiny) as hub:
        online = kbit.with_variables(HF_HOME=tmp_path, HF_HUB_OFFLINE=0, HF_ENDPOINT=hub.url)
        assert online.json("inspect", MODEL)["modules"] == kbit.json("inspect", tiny)["modules"]
    assert list(tmp_path.rglob("*.safetensors")) == []


def test_names_cannot_steer_the_terminal(kbit, tiny, tmp_path):
    settings = tmp_path / "bnb.json"
    settings.write_text('{"load_in_4bit": true, "llm_int8_skip_modules": ["\\u001b[2J", "mlp"]}')
    result = kbit("inspect", tiny, "--quantization-config", settings)
    assert "[2J" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr
