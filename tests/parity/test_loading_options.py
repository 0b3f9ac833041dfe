"""No loading option crashes kbit or is ignored in silence."""

import itertools
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from support import oracle, tensors
from support.checkpoints import edit_json, read_json
from support.oracle import EXACT, FORMATS, TOLERANCE

ANSWER = ["Hi", "--max-tokens", 4, "--ignore-eos"]
ABSENT = object()
LIST_FORMS = [ABSENT, None, [], "lm_head", ["lm_head"]]


def with_lists(config):
    """`config` with every form of both lists."""
    for skip, keep in itertools.product(LIST_FORMS, repeat=2):
        both = config | {"llm_int8_skip_modules": skip, "keep_in_fp32_modules": keep}
        yield {key: value for key, value in both.items() if value is not ABSENT}


def bnb_config(**settings):
    return ["--quantization-config", json.dumps(settings)]


def unquantized_layers(stored):
    return {name for name in stored if name.endswith("_proj") and "float" in stored[name]}


@pytest.mark.parametrize(("switch", "quant"), [("load_in_4bit", "fp4"), ("load_in_8bit", "int8")])
def test_every_form_of_the_lists(kbit, llama, storages, switch, quant):
    for config in with_lists({switch: True}):
        options = bnb_config(**config)
        assert kbit("run", llama, *ANSWER, *options, "--quiet").stderr == "", config
        stored = storages(llama, *options)
        kept = config.get("keep_in_fp32_modules")
        assert stored["lm_head"] == ("float32" if kept else "bfloat16"), config
        assert {stored[name] for name in stored if name.endswith("_proj")} == {quant}, config


@pytest.mark.parametrize("storage", ["nested", "int8"])
def test_every_form_of_the_lists_in_a_checkpoint(kbit, llama, quantize, storage):
    folder = quantize(llama, *FORMATS[storage])
    expected = kbit("run", folder, *ANSWER, *EXACT).stdout
    for config in with_lists(read_json(folder / "config.json")["quantization_config"]):
        edit_json(folder / "config.json", quantization_config=config)
        result = kbit("run", folder, *ANSWER, *EXACT, "--quiet")
        assert (result.stdout, result.stderr) == (expected, ""), config


def test_a_skip_list_without_the_head_gets_a_note(kbit, llama):
    for skipped, noted in [(["mlp"], True), ([], True), (["lm_head"], False), (None, False)]:
        options = bnb_config(load_in_4bit=True, llm_int8_skip_modules=skipped)
        assert ("--quantize-head" in kbit("inspect", llama, *options).stderr) == noted, skipped


@pytest.mark.parametrize("option", ["--skip-modules", "--keep-in-fp32"])
def test_whole_parts_of_a_path_match(kbit, save, storages, option):
    folder = save(num_hidden_layers=12, hidden_size=64, intermediate_size=64)
    assert unquantized_layers(storages(folder, option, "model.layers.1.mlp")) == {
        f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")
    }
    assert len(unquantized_layers(storages(folder, option, "layers.1"))) == 7
    assert len(unquantized_layers(storages(folder, option, "mlp"))) == 36
    # Each is a piece of a real name, as kv_proj is of qkv_proj.
    for piece in ("p_proj", "proj", "gate", "model.layers.1.ml"):
        assert unquantized_layers(storages(folder, option, piece)) == set()
        log = kbit("run", folder, *ANSWER, option, piece, "mlp", "--quiet").stderr
        assert log.count("warning: ") == 1
        assert piece in log


def test_skipping_in_a_tied_model(kbit, save, storages, error_against):
    folder = save(tie_word_embeddings=True)
    options = ["--skip-modules", "down_proj"]
    assert storages(folder, *options)["lm_head"] == "bfloat16"
    original = oracle.load(folder, "nested", llm_int8_skip_modules=["down_proj", "lm_head"])
    assert error_against(original, folder, *options, *EXACT) <= TOLERANCE
    ours = kbit.json("run", folder, "Hi", "--max-tokens", 8, *options, *EXACT)
    assert ours["ids"] == oracle.greedy(original, ours["prompt_ids"], 8)


def test_a_tied_float16_head_in_float32(save, storages, quantize, error_against):
    folder = save(torch.float16, tie_word_embeddings=True)
    options = ["--keep-in-fp32", "lm_head", *FORMATS["nf4"]]
    assert storages(folder, *options)["lm_head"] == "float32"
    assert storages(quantize(folder, *options))["lm_head"] == "float32"
    assert error_against(oracle.load(folder, "nf4"), folder, *options, *EXACT) <= TOLERANCE


def test_transformers_runs_float32_modules_under_autocast(kbit, llama, tmp_path):
    log = kbit("quantize", llama, "-o", tmp_path, "--keep-in-fp32", "layers.0.mlp").stderr
    assert "torch.autocast" in log
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()


def test_what_is_kept_in_float32_is_not_cast(save, quantize):
    folder = save(torch.float32)
    written = tensors.read(quantize(folder, "--dtype", "bfloat16", "--keep-in-fp32", "lm_head"))
    assert written["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert torch.equal(written["lm_head.weight"], tensors.read(folder)["lm_head.weight"])


@pytest.mark.parametrize("key", ["torch_dtype", "dtype"])
def test_a_norm_beyond_float16(kbit, llama, evaluate, tmp_path, key):
    weights = tensors.read(llama)
    weights["model.norm.weight"][0] = 1e5
    folder = tensors.write(llama, tmp_path / "model", weights)
    edit_json(folder / "config.json", **{"dtype": None, key: "bfloat16"})
    for compute in ("auto", "float32", "bfloat16"):
        result = evaluate(folder, "--compute-dtype", compute, context=40)
        assert result["model"]["dtype"] == "bfloat16"
        assert np.isfinite(result["logits"]).all(), compute
    assert "bfloat16 (the checkpoint's" in kbit("run", folder, *ANSWER).stderr


@pytest.mark.parametrize("quantized", [False, True], ids=["plain", "quantized"])
@pytest.mark.parametrize("damage", ["missing", "short"])
def test_a_damaged_shard_is_named(kbit, save, quantize, tmp_path, quantized, damage):
    folder = save(max_shard_size="100KB")
    if quantized:
        folder = quantize(folder, "--max-shard-size", "50KB")
    shard = sorted(folder.glob("*.safetensors"))[2]
    if damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-100])
    assert shard.name in kbit.error("run", folder, *ANSWER)
    assert shard.name in kbit.error("quantize", folder, "-o", tmp_path / "output")
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(
    "options",
    [
        "--quant fp4",
        "--quant int8",
        "--no-double-quant",
        "--quant-block-size 128",
        "--skip-modules mlp",
        "--keep-in-fp32 mlp",
        "--quantize-head",
        '--quantization-config {"load_in_8bit":true}',
    ],
)
def test_a_quantized_checkpoint_wins_with_a_warning(kbit, llama, quantize, logits_of, options):
    folder = quantize(llama)
    assert "warning: " in kbit("run", folder, *ANSWER, *options.split()).stderr
    same = logits_of(folder, *options.split()) == logits_of(folder)
    assert same


@pytest.mark.parametrize(
    ("storage", "options"),
    [("nested", "--quant nf4 --double-quant"), ("int8", "--quantization bitsandbytes")],
)
def test_options_that_agree_with_a_checkpoint_pass_quietly(kbit, llama, quantize, storage, options):
    folder = quantize(llama, *FORMATS[storage])
    assert kbit("run", folder, *ANSWER, *options.split(), "--quiet").stderr == ""


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--quant int8 --quant-block-size 128", "--quant-block-size"),
        ("--quant nf4 --int8-threshold 3", "--int8-threshold"),
        ("--quant none --quantize-head", "--quantize-head"),
        ("--quantize-head --skip-modules lm_head", "--quantize-head"),
        ("--quantize-head --keep-in-fp32 lm_head", "--quantize-head"),
        ('--quant nf4 --quantization-config {"load_in_8bit":true}', "--quant"),
        ('--quantization-config {"load_in_4bit":true,"load_in_8bit":true}', "load_in_8bit"),
        ('--quantization-config {"load_in_4bit":true,"bnb_4bit_quant_type":"q4"}', "q4"),
        ('--quantization-config {"load_in_4bit":true,"bnb_4bit_quant_typ":"nf4"}', "quant_typ"),
        ('--quantization-config {"load_in_4bit":true,"llm_int8_skip_modules":[1]}', "skip_modules"),
        ('--quantization-config {"load_in_8bit":true,"llm_int8_has_fp16_weight":true}', "fp16"),
        ('--quantization-config {"quant_method":"gptq"}', "gptq"),
        ('--quantization-config {"load_in_4bit":', "--quantization-config"),
        ("--quantization-config absent.json", "absent.json"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(kbit, llama, options, named):
    assert named in kbit.error("run", llama, *ANSWER, *options.split())


@pytest.mark.parametrize("storage", FORMATS)
def test_a_config_as_transformers_writes_it(llama, logits_of, storage):
    config = oracle.quantization_config(storage).to_dict()
    # Its compute type is float32, and applies to 4 bits.
    exact = EXACT if storage == "int8" else []
    ours = logits_of(llama, *bnb_config(**config), *exact)
    same = ours == logits_of(llama, *FORMATS[storage], *EXACT)
    assert same
