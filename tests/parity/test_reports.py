"""What `inspect` and `eval --against` report, against the files that they describe."""

import math

import pytest
import torch

from support import oracle, tensors
from support.checkpoints import edit_json, read_json
from support.oracle import EXACT, FORMATS, STORAGE

OPTIONS = {
    **FORMATS,
    "large blocks": ["--quant-block-size", 1024],
    "mixed": ["--skip-modules", "k_proj", "--keep-in-fp32", "layers.1.mlp", "--quantize-head"],
}
# These say how a matrix was encoded, and do not grow with it.
DESCRIPTIONS = ("quant_map", "bitsandbytes__nf4", "bitsandbytes__fp4", "weight_format")


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_inspect_predicts_the_files(kbit, save, tmp_path, options, tied):
    source, folder = save(attention_bias=True, tie_word_embeddings=tied), tmp_path / "quantized"
    report = kbit.json("inspect", source, *options)
    result = kbit.json("quantize", source, "-o", folder, *options)
    original, written = tensors.read(source), tensors.read(folder)
    assert result["bytes"] == sum(tensor.nbytes for tensor in written.values())

    quantized_bytes = quantized_weights = 0
    for module in report["modules"]:
        name, storage = module["name"], module["storage"]
        parts = tensors.under(written, f"{name}.")
        if not parts:
            assert (name, tied, module["bytes"]) == ("lm_head", True, 0)
            continue
        weight = original.get(f"{name}.weight", original["model.embed_tokens.weight"])
        assert module["shape"] == list(weight.shape)
        assert module["reason"]
        needed = sum(part.nbytes for key, part in parts.items() if not key.endswith(DESCRIPTIONS))
        assert module["bytes"] == needed, name
        if "float" in storage:
            assert written[f"{name}.weight"].dtype == getattr(torch, storage), name
        else:
            mark = "SCB" if storage == "int8" else f"weight.quant_state.bitsandbytes__{storage}"
            assert f"{name}.{mark}" in written
            quantized_bytes += needed
            quantized_weights += weight.numel()

    assert report["parameters"] == oracle.load(source).num_parameters()
    assert report["bytes"] == sum(module["bytes"] for module in report["modules"])
    assert report["unquantized_bytes"] == report["bytes"] - quantized_bytes
    assert report["bits_per_weight"] == pytest.approx(8 * report["bytes"] / report["parameters"])
    # Biases may count as weights or not.
    expected_bits = pytest.approx(8 * quantized_bytes / quantized_weights, rel=0.01)
    assert report["bits_per_quantized_weight"] == expected_bits

    def layout(inspection):
        return [(m["name"], m["shape"], m["storage"], m["bytes"]) for m in inspection["modules"]]

    assert layout(kbit.json("inspect", folder)) == layout(report)


@pytest.mark.parametrize("storage", FORMATS)
def test_against_gives_the_divergence_of_the_saved_logits(evaluate, llama, storage):
    size = {"context": 100, "windows": 3}
    ours = evaluate(llama, *FORMATS[storage], "--against", llama, **size)
    log_q = torch.tensor(ours["logits"][:, :-1]).double().log_softmax(-1)
    other = evaluate(llama, *STORAGE["unquantized"], *EXACT, **size)
    log_p = torch.tensor(other["logits"][:, :-1]).double().log_softmax(-1)

    kl = (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()
    agreement = (log_p.argmax(-1) == log_q.argmax(-1)).double().mean().item()
    assert ours["kl"] == pytest.approx(kl, rel=1e-3)
    assert ours["top1_agreement"] == pytest.approx(agreement)
    assert ours["against"]["perplexity"] == pytest.approx(math.exp(other["loss"]))


def test_against_takes_a_quantized_model_as_it_is_stored(kbit, llama, quantize, prose):
    scoring = ["--text", prose, "--context", 64, "--max-windows", 2]
    arguments = ["eval", llama, *scoring, *FORMATS["fp4"], *EXACT]
    arguments += ["--against", quantize(llama, *FORMATS["fp4"])]
    result = kbit.json(*arguments)
    assert (result["kl"], result["top1_agreement"]) == (0, 1)
    assert "KL 0.00000, top-1 agreement 100.0%" in kbit(*arguments).stdout


def test_against_needs_the_same_vocabulary(kbit, llama, save, prose):
    arguments = ["eval", llama, "--text", prose, "--max-windows", 1, "--against"]
    assert "vocabular" in kbit.error(*arguments, save(vocab_size=300))

    # The same number of tokens, with other meanings.
    other = save()
    model = read_json(other / "tokenizer.json")["model"]
    model["vocab"] |= {"e": model["vocab"]["t"], "t": model["vocab"]["e"]}
    edit_json(other / "tokenizer.json", model=model)
    assert "token" in kbit.error(*arguments, other)
