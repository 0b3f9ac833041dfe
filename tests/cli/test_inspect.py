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


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--context 8192", r"--max-model-len \d+"),
        ("--context 512 --quant none", "--quant nf4"),
        ("--context 8192 --quant int8", r"--quant nf4 --max-model-len \d+"),
    ],
)
def test_what_would_fit_does(kbit, large, options, advice):
    command = ["inspect", large, *DUMMY, "--max-memory", "1.5GB"]
    memory = kbit.json(*command, *options.split())["memory"]
    assert memory["total"] > memory["budget"] == 1.5e9
    assert memory["fits"] is False
    assert re.fullmatch(advice, memory["would_fit"])
    assert f"it would with {memory['would_fit']}\n" in kbit(*command, *options.split()).stdout

    context = [] if "--max-model-len" in advice else options.split()[:2]
    memory = kbit.json(*command, *context, *memory["would_fit"].split())["memory"]
    assert memory["fits"] is True
    assert memory["total"] <= memory["budget"]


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
