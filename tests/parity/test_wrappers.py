"""The text models of multimodal checkpoints, against transformers and PEFT."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support import checkpoints, oracle
from support.adapters import ALL_LINEAR, WEIGHTS, load_in_peft, make_adapter
from support.checkpoints import edit_json, read_json, write_rows
from support.families import copy_with
from support.oracle import EXACT, STORAGE, TOLERANCE
from support.serving import CHAT, serving
from support.tiny_configs import WRAPPERS, each

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

UNQUANTIZED = ["--quant", "none", *EXACT]
QUESTION = "What is the capital of France?"


def rename_tensors(file, old, new):
    tensors = load_file(file)
    assert any(old in name for name in tensors)
    save_file({name.replace(old, new): t for name, t in tensors.items()}, file, {"format": "pt"})


def module_paths(adapter):
    names = load_file(adapter / WEIGHTS)
    return {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in names}


@pytest.mark.parametrize("name", each(WRAPPERS))
def test_quantizing_and_merging_keep_the_towers(kbit, family, quantize, train, tmp_path, name):
    source = family(name).folder
    text = {module["name"] for module in kbit.json("inspect", source)["modules"]}
    towers = {
        key: tensor
        for key, tensor in load_file(source / "model.safetensors").items()
        if key not in text and key.rpartition(".")[0] not in text and ".experts." not in key
    }
    assert towers
    kbit("merge", train(source), "-o", tmp_path / "merged")
    for folder in (quantize(source), tmp_path / "merged"):
        saved = load_file(folder / "model.safetensors")
        assert all(torch.equal(saved[key], tensor) for key, tensor in towers.items())


@pytest.mark.parametrize("name", each(WRAPPERS))
def test_an_adapter_is_read_under_either_prefix(family, error_against, tmp_path, name):
    """all-linear gives the towers tensors too. A causal LM's adapter has neither those nor the
    wrapper's prefix."""
    folder = family(name).folder
    model = make_adapter(oracle.load(folder), tmp_path, **ALL_LINEAR)
    assert error_against(model, folder, "--adapter", tmp_path, *UNQUANTIZED) <= TOLERANCE
    body = "model.text_model." if name == "idefics3" else "model.language_model."
    own = {key: t for key, t in load_file(tmp_path / WEIGHTS).items() if body in key}
    save_file(own, tmp_path / WEIGHTS)
    rename_tensors(tmp_path / WEIGHTS, body, "model.")
    edit_json(tmp_path / "adapter_config.json", target_modules=sorted(module_paths(tmp_path)))
    assert error_against(model, folder, "--adapter", tmp_path, *UNQUANTIZED) <= TOLERANCE


def test_a_text_model_alone_may_have_its_wrappers_names(family, logits_of, train, tmp_path):
    source = family("gemma3").folder
    adapter = train(source)
    expected = logits_of(adapter)
    folder = shutil.copytree(source, tmp_path / "renamed")
    rename_tensors(folder / "model.safetensors", "model.", "model.language_model.")
    rename_tensors(adapter / WEIGHTS, "model.layers", "model.language_model.layers")
    assert logits_of(folder, "--adapter", adapter) == expected


@pytest.mark.parametrize("name", ["mistral3", "qwen3-vl"])
def test_peft_finds_no_target_or_saved_module_in_a_tower(family, train, error_against, name):
    source = family(name).folder
    options = ["--lora-target-modules", "q_proj", "down_proj", "--lora-modules-to-save", "norm"]
    adapter = train(source, "--quant", "none", *options)
    assert error_against(load_in_peft(oracle.load(source), adapter), adapter, *EXACT) <= TOLERANCE
    assert "AutoModelForImageTextToText" in (adapter / "README.md").read_text()


def test_either_level_may_tie_the_head(family, logits_of, tmp_path):
    source = family("qwen3-vl").folder
    assert "lm_head.weight" not in load_file(source / "model.safetensors")
    text = read_json(source / "config.json")["text_config"] | {"tie_word_embeddings": True}
    folder = copy_with(source, tmp_path / "inner", text_config=text, tie_word_embeddings=False)
    assert logits_of(folder) == logits_of(source)


def test_the_flat_config_of_qwen2_5_vl_as_published(family, logits_of, tmp_path):
    source = family("qwen2.5-vl").folder
    folder = shutil.copytree(source, tmp_path / "flat")
    config = read_json(source / "config.json")
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    flat = text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(flat))
    assert logits_of(folder) == logits_of(source)


def test_an_unknown_text_model_is_refused_by_name(kbit, family, tmp_path):
    source = family("idefics3").folder
    text = read_json(source / "config.json")["text_config"] | {"model_type": "falcon"}
    message = kbit.error("inspect", copy_with(source, tmp_path / "other", text_config=text))
    assert all(word in message for word in ("text_config", "falcon", "llama"))


IMAGE_MESSAGES = [
    {"role": "user", "content": [{"type": "image", "url": "cat.png"}]},
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]},
    {"role": "user", "content": "What is this?", "images": ["cat.png"]},
]
REFUSAL = "is image input, which is not supported"


def test_image_input_is_refused_by_name(kbit, tiny, tmp_path):
    file = tmp_path / "chat.json"
    with serving(kbit, tiny) as server:
        for message in IMAGE_MESSAGES:
            assert REFUSAL in server.refusal(CHAT, messages=[message])["message"]
            file.write_text(json.dumps([message]))
            assert REFUSAL in kbit.error("tokenize", tiny, "--messages", file)

    question, answer = {"role": "user", "content": "<image>"}, {"role": "assistant", "content": "A"}
    rows = [{"messages": [message, answer]} for message in IMAGE_MESSAGES]
    for row in [*rows, {"messages": [question, answer], "images": ["cat.png"]}]:
        data = write_rows(tmp_path / "rows.jsonl", [row])
        assert REFUSAL in kbit.error("train", tiny, "--data", data, "--dry-run")


def test_a_template_that_prints_only_parts_gets_parts(kbit, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    template = (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        "{% if part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %};{% endfor %}"
    )
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    file = tmp_path / "chat.json"
    file.write_text(json.dumps([{"role": "user", "content": QUESTION}]))
    assert kbit.json("tokenize", folder, "--messages", file)["text"] == f"user:{QUESTION};"


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["unquantized", "nested"])
def test_smolvlm(kbit, evaluate, figure, storage):
    folder = checkpoints.download("HuggingFaceTB/SmolVLM-256M-Instruct")
    original = oracle.load(folder, storage)
    options = [*STORAGE[storage], *EXACT]
    ours = evaluate(folder, *options, context=200)
    expected = oracle.logits(original, ours["input_ids"])
    error = np.abs(ours["logits"] - expected).max() / np.ptp(expected)
    figure(f"SmolVLM-256M, {storage}: logits within {error:.1e} of their range")
    assert error <= TOLERANCE

    answer = kbit.json("run", folder, QUESTION, "--max-tokens", 8, *options)
    chat = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert answer["prompt_ids"] == prompt
    logits = oracle.logits(original, [prompt + answer["ids"][:-1]])[0]
    assert answer["ids"] == logits[len(prompt) - 1 :].argmax(-1).tolist()
    assert "Paris" in answer["text"]
