"""GGUF files that llama.cpp's converters and its quantizer wrote."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from support import families, oracle, tiny_configs
from support import llama_cpp_peer as llama_cpp
from support.adapters import ALL_LINEAR, load_in_peft, make_adapter
from support.checkpoints import VOCABULARY, edit_json
from support.gguf_file import rewrite
from support.llama_cpp_converter import convert
from support.oracle import EXACT, TOLERANCE
from support.program import SHARED_DATA

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

AS_STORED = ["--quant", "none"]
#: The models that the converter cannot convert, or not without changing what they compute.
UNCONVERTED = [
    *("gemma4-unified", "idefics3", "gemma2-uncapped", "nemotron-h"),
    # It drops these two models' `layer_types` and `rope_interleave`.
    *("gemma3-own-pattern", "deepseek-v3-lite"),
]
#: Settings that the converter drops, with the values that llama.cpp assumes.
ASSUMED = {
    "gemma2": {"query_pre_attn_scalar": 48},
    "gemma3": {"query_pre_attn_scalar": 48},
    "gemma4": {"vocab_size_per_layer_input": VOCABULARY},
    "gemma4-moe": {"final_logit_softcapping": 30.0},
    "glm": {"rms_norm_eps": 1e-5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "granite-hybrid-dense": {"intermediate_size": 96, "position_embedding_type": "nope"},
    "granite-without-mamba": {"intermediate_size": 96, "position_embedding_type": "rope"},
}
CONVERTED = [name for name in tiny_configs.RUNNABLE if name not in UNCONVERTED]
WITH_LORA = ["llama", "qwen3", "phi3"]


def save_as_published(folder, kind, settings):
    """The converter expects the keys of published configs, which transformers has since changed."""
    config = families.save_native(folder, kind, **settings) / "config.json"
    if kind == "gpt2":
        edit_json(config, n_ctx=512)
    if kind == "granitemoehybrid":
        edit_json(config, layer_types=settings["layer_types"])
        if not settings["num_local_experts"]:
            edit_json(config, num_experts_per_tok=0)
    return folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with each model, its file NAME.gguf, and for some an adapter and its GGUF LoRA."""
    root, commands = tmp_path_factory.mktemp("converted"), {}
    for name in CONVERTED:
        kind, settings = tiny_configs.RUNNABLE[name]
        folder = save_as_published(root / name, kind, settings | ASSUMED.get(name, {}))
        output = ["--outtype", "f32", "--outfile"]
        commands[name] = ["convert_hf_to_gguf.py", folder, *output, root / f"{name}.gguf"]
        if kind.startswith(("qwen3_5", "qwen3_next")):
            commands[name].append("--no-mtp")
        if name in WITH_LORA:
            peft = root / f"{name}-lora"
            make_adapter(oracle.load(folder), peft, **ALL_LINEAR)
            script = "convert_lora_to_gguf.py"
            commands[peft.name] = [script, peft, "--base", folder, *output, f"{peft}.gguf"]
    errors = dict(zip(commands, convert(*commands.values()), strict=True))

    def find(name):
        assert errors[name] is None, errors[name]
        return root / name, root / f"{name}.gguf"

    return find


@pytest.fixture
def logits(evaluate):
    return lambda *model: evaluate(*model, *EXACT, context=100)["logits"]


def assert_close(ours, expected):
    assert np.abs(ours - expected).max() < TOLERANCE * np.ptp(expected)


@pytest.mark.parametrize("name", CONVERTED)
def test_the_converters_files(converted, evaluate, name):
    folder, path = converted(name)
    ours = evaluate(path, *AS_STORED, *EXACT, context=100)
    assert_close(ours["logits"], oracle.logits(oracle.load(folder), ours["input_ids"]))


@pytest.mark.parametrize("name", CONVERTED)
def test_the_quantizers_files(converted, logits, tmp_path, name):
    path = llama_cpp.quantize(converted(name)[1], tmp_path / "q.gguf", "q4_k_m")
    assert_close(logits(path), logits(rewrite(path, tmp_path / "f.gguf"), *AS_STORED))


@pytest.mark.parametrize("name", WITH_LORA)
def test_the_converters_loras(converted, logits, name):
    (folder, path), (peft, lora) = converted(name), converted(f"{name}-lora")
    expected = logits(folder, "--adapter", peft, *AS_STORED)
    for model in (
        [folder, "--adapter", lora],
        [path, "--adapter", lora],
        [path, "--adapter", peft],
    ):
        assert_close(logits(*model, *AS_STORED), expected)


@pytest.mark.parametrize("kind", ["q2_k", "q3_k_m", "iq4_xs", "q4_k_m", "q5_k_m"])
def test_super_blocks_are_rearranged_and_merged_into(kbit, export, logits, tmp_path, kind):
    model_type, settings = tiny_configs.RUNNABLE["qwen3-next"]
    sizes = {"hidden_size": 256, "linear_num_value_heads": 8}
    for name, model in (("next", model_type), ("dense", "qwen3_5_text")):
        folder = families.save_native(tmp_path / name, model, **settings | sizes)
        path = llama_cpp.quantize(export(folder, "--type", "f16"), tmp_path / f"{name}.gguf", kind)
        assert_close(logits(path), logits(rewrite(path, tmp_path / "f.gguf"), *AS_STORED))
    make_adapter(oracle.load(folder), tmp_path / "peft", **ALL_LINEAR, lora_alpha=1)
    model, tuned = [path, "--adapter", tmp_path / "peft"], tmp_path / "tuned.gguf"
    report = kbit.json("export", *model, "-o", tuned)
    assert report["kept"] == pytest.approx(1, abs=0.15)
    # Exporting the result in float32 reads back the codes that were written.
    assert_close(logits(tuned), logits(rewrite(tuned, tmp_path / "f.gguf"), *AS_STORED))
    ids = np.arange(50)
    theirs = llama_cpp.logits(llama_cpp.load(tuned), ids)
    assert np.isfinite(theirs).all()


def test_an_update_that_the_types_cannot_hold_is_written_in_q8_0(kbit, export, tmp_path):
    model_type, settings = tiny_configs.RUNNABLE["llama"]
    folder = families.save_native(tmp_path / "base", model_type, **settings | {"hidden_size": 256})
    path = llama_cpp.quantize(export(folder, "--type", "f16"), tmp_path / "base.gguf", "q2_k")
    make_adapter(oracle.load(folder), tmp_path / "peft", **ALL_LINEAR, lora_alpha=256)
    report = kbit.json("export", path, "--adapter", tmp_path / "peft", "-o", tmp_path / "t.gguf")
    assert (report["type"], report["kept"]) == ("q8_0", pytest.approx(1, abs=0.02))


@pytest.fixture(scope="module")
def smollm2_file(kbit, smollm2, tmp_path_factory):
    """SmolLM2-135M-Instruct in llama.cpp's own Q4_K_M."""
    folder = tmp_path_factory.mktemp("smollm2")
    kbit("export", smollm2, "--type", "bf16", "-o", folder / "bf16.gguf")
    return llama_cpp.quantize(folder / "bf16.gguf", folder / "model-Q4_K_M.gguf", "q4_k_m")


def in_transformers(path):
    return AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )


def test_smollm2_has_the_logits_of_transformers(smollm2_file, error_against, figure):
    error = error_against(in_transformers(smollm2_file), smollm2_file, *EXACT)
    figure(f"Q4_K_M: the logits are within {error:.1e} of the range of transformers'")
    assert error < TOLERANCE


def test_llama_cpp_gets_the_held_out_loss_of_an_adapter(
    kbit, smollm2_file, export, error_against, figure, tmp_path
):
    def rows(split, count):
        source = SHARED_DATA / f"sft/gsm8k-{split}.jsonl"
        if not source.exists():
            pytest.skip("GSM8K is not present")
        path = tmp_path / f"{split}.jsonl"
        path.write_text("\n".join(source.read_text().splitlines()[:count]))
        return path

    adapter, held_out = tmp_path / "adapter", rows("test", 24)
    kbit("train", smollm2_file, "--data", rows("train", 160), "-o", adapter, "--max-steps", 20)
    ours = kbit.json("eval", adapter, "--data", held_out)["loss"]
    plan = kbit.json("train", smollm2_file, "--data", held_out, "--dry-run", "--preview", 100)

    def loss_in_llama_cpp(path, **options):
        model, losses = llama_cpp.load(path, 1024, **options), []
        for example in plan["examples"]:
            scores = torch.tensor(llama_cpp.logits(model, example["ids"])[:-1])
            labels = torch.tensor(example["labels"][1:])
            each = torch.nn.functional.cross_entropy(scores, labels, reduction="none")
            losses += each[labels != -100].tolist()
        return np.mean(losses)

    base = loss_in_llama_cpp(smollm2_file)
    theirs = loss_in_llama_cpp(smollm2_file, lora_path=str(export(adapter, "--adapter-only")))
    merged = loss_in_llama_cpp(export(adapter))
    figure(
        f"GSM8K: held-out loss {ours:.4f} in kbit; in llama.cpp {theirs:.4f} with the LoRA, "
        f"{merged:.4f} merged and {base:.4f} without it"
    )
    assert theirs == pytest.approx(ours, rel=0.01)
    assert base - merged > 0.8 * (base - theirs) > 0
    model = load_in_peft(in_transformers(smollm2_file), adapter)
    assert error_against(model, adapter, *EXACT) < TOLERANCE
