"""A GPU's logits and gradients, against transformers and PEFT on the CPU."""

import os

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from support.checkpoints import END, START, VOCABULARY, write_byte_tokenizer, write_rows
from support.packers import CompressedTensors, scheme
from support.program import ROOT
from support.quantized_models import save_packed

PROSE = ROOT / "tests/parity/prose.txt"
#: A real device gets enough work to fill it, and to let its blocks race.
HIDDEN, TOKENS = (1024, 1500) if "KBIT_MODULES" in os.environ else (256, 110)


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=2 * HIDDEN,
        num_hidden_layers=2,
        num_attention_heads=HIDDEN // 128,
        num_key_value_heads=max(1, HIDDEN // 512),
        initializer_range=1.5 * HIDDEN**-0.5,
        bos_token_id=START,
        eos_token_id=END,
    )
    original = LlamaForCausalLM(config).to(torch.bfloat16)
    original.save_pretrained(tmp_path / "model")
    write_byte_tokenizer(tmp_path / "model")
    return LlamaForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)


def test_logits_are_exact_in_float32_and_else_no_worse_than_in_bfloat16(gpu, model, tmp_path):
    def evaluate(compute):
        saved = tmp_path / compute
        options = ["--text", PROSE, "--context", TOKENS, "--max-windows", 1, "--save-logits", saved]
        gpu("eval", tmp_path / "model", *options, "--quant", "none", "--compute-dtype", compute)
        return load_file(saved)

    exact, fast = evaluate("float32"), evaluate("auto")
    ids = exact["input_ids"].long()
    with torch.no_grad():
        expected = model(ids).logits
        rounded = LlamaForCausalLM.from_pretrained(tmp_path / "model")(ids).logits
    assert rounded.dtype == torch.bfloat16
    assert (exact["logits"] - expected).abs().max() <= 1e-4 * (expected.max() - expected.min())
    assert (fast["logits"] - expected).norm() <= (rounded - expected).norm()


def mixed_schemes():
    return CompressedTensors(
        scheme("W4A16_ASYM", ["re:.*[qk]_proj"], group_size=32),
        scheme("FP8_DYNAMIC", ["re:.*[vo]_proj"]),
        scheme("W6A16", ["re:.*gate_proj"], group_size=64),
        scheme("NVFP4A16", ["re:.*up_proj"]),
        scheme("MXFP4A16", ["re:.*down_proj"]),
    )


def permuted_columns():
    return CompressedTensors(scheme("W4A16", group_size=32), g_idx=True)


@pytest.mark.parametrize(
    "packer", [mixed_schemes, pytest.param(permuted_columns, marks=pytest.mark.slow)]
)
def test_a_compressed_tensors_checkpoint_gives_its_packages_logits(gpu, model, tmp_path, packer):
    packed = save_packed(tmp_path / "model", tmp_path, packer())
    twin, rounded = (
        LlamaForCausalLM.from_pretrained(packed.twin, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    # Eight tokens take the GEMV under `auto`, and the other cases take the GEMM.
    for compute, tokens in [("float32", 8), ("auto", 8), ("auto", TOKENS)]:
        saved = tmp_path / f"{compute}-{tokens}"
        options = ["--text", PROSE, "--context", tokens, "--max-windows", 1, "--save-logits", saved]
        gpu("eval", packed.folder, *options, "--device", "cuda", "--compute-dtype", compute)
        ours = load_file(saved)
        ids = ours["input_ids"].long()
        with torch.no_grad():
            expected = twin(ids).logits
            in_bfloat16 = (rounded(ids).logits - expected).norm()
        limit = 1e-4 * expected.norm() if compute == "float32" else in_bfloat16
        assert (ours["logits"] - expected).norm() <= limit, (compute, tokens)


@pytest.mark.parametrize(("compute", "limit"), [("float32", 1e-4), ("auto", 0.03)])
def test_gradients(gpu, model, tmp_path, compute, limit):
    folder, start, after = (tmp_path / name for name in ("model", "start", "after"))
    adapted = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.02)
    adapted.save_pretrained(start)
    data = write_rows(tmp_path / "rows.jsonl", [{"text": PROSE.read_text()[:TOKENS]}])
    command = ["train", folder, "--data", data, "--quant", "none", "--max-length", 2048]
    (example,) = gpu.json(*command, "--dry-run")["examples"]
    adapted(
        torch.tensor([example["ids"]]), labels=torch.tensor([example["labels"]])
    ).loss.backward()
    gradients = {name: weight.grad for name, weight in adapted.named_parameters()}
    expected = get_peft_model_state_dict(adapted, gradients, "default", False, False)

    one_step = "--optim sgd --learning-rate 1 --lr-scheduler-type constant --max-grad-norm 0"
    options = [*one_step.split(), "--max-steps", 1, "--compute-dtype", compute]
    gpu(*command, *options, "--adapter", start, "-o", after)
    first, second = (load_file(each / "adapter_model.safetensors") for each in (start, after))
    for name, gradient in expected.items():
        assert (first[name] - second[name] - gradient).norm() <= limit * gradient.norm(), name
