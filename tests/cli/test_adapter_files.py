"""What an adapter brings with it, and how a wrong one is refused."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import QUERY, edit_json, write_adapter_tensors, write_rows
from support.mock_hub import COMMIT, MODEL, MockHub

A, B = QUERY.format(1, "A"), QUERY.format(1, "B")
ANSWER = ["Hi", "--max-tokens", 8]


def answer(kbit, *model):
    return kbit.json("run", model[0], *ANSWER, *model[1:])["ids"]


def test_as_model_as_option_and_beside_its_base(kbit, tiny, adapter):
    adapted = answer(kbit, adapter)
    assert adapted == answer(kbit, tiny, "--adapter", adapter) != answer(kbit, tiny)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/moved/away")
    assert f"BASE --adapter {adapter}" in kbit.error("run", adapter, *ANSWER)
    assert answer(kbit, tiny, "--adapter", adapter) == adapted
    shutil.copytree(tiny, adapter, dirs_exist_ok=True)
    assert answer(kbit, adapter) == adapted


def test_an_adapter_or_its_base_on_the_hub(kbit, tiny, adapter, tmp_path):
    adapted = answer(kbit, adapter)

    def online(hub):
        home = tmp_path / f"home-{hub.server_port}"
        return kbit.with_variables(HF_HOME=home, HF_HUB_OFFLINE=0, HF_ENDPOINT=hub.url)

    with MockHub(adapter) as hub:
        assert (
            answer(online(hub), MODEL) == answer(online(hub), tiny, "--adapter", MODEL) == adapted
        )
    with MockHub(tiny) as hub:
        hub.revisions = {COMMIT}
        config = adapter / "adapter_config.json"
        edit_json(config, base_model_name_or_path=MODEL, revision=COMMIT, r=3)
        assert "lora_A" in online(hub).error("run", adapter, *ANSWER)
        assert hub.weight_offsets == []
        edit_json(config, r=2)
        assert answer(online(hub), adapter) == adapted


def test_its_quantization_is_the_default(kbit, tiny, adapter, storages):
    def kinds(*arguments):
        found = storages(*arguments)
        return [found[f"model.layers.0.mlp.{name}_proj"] for name in ("up", "down")]

    assert kinds(adapter) == ["nf4", "nf4"]
    record = adapter / "kbit_adapter.json"
    record.write_text('{"version": 1, "quant": "int8", "skip_modules": ["down_proj"]}')
    assert kinds(adapter) == kinds(tiny, "--adapter", adapter) == ["int8", "float32"]
    assert kinds(adapter, "--skip-modules", "up_proj") == ["float32", "int8"]
    assert kinds(adapter, "--quant", "fp4") == ["fp4", "fp4"]
    assert "trained with --quant int8" in kbit("inspect", adapter, "--load-in-4bit").stderr
    edit_json(record, quant="nf5")
    assert "kbit_adapter.json" in kbit.error("inspect", adapter)
    edit_json(record, version=2)
    assert "version 2" in kbit.error("inspect", adapter)


def test_its_text_files_win(kbit, tiny, adapter, tmp_path):
    messages = tmp_path / "messages.json"
    messages.write_text('{"messages": [{"role": "user", "content": "Hi"}]}')

    def rendered(*model):
        return kbit.json("tokenize", *model, "--messages", messages)["text"]

    assert rendered(adapter) == "<s>user:Hi</s>assistant:"
    (adapter / "tokenizer_config.json").write_text('{"bos_token": "</s>", "eos_token": "<s>"}')
    assert rendered(adapter) == "</s>user:Hi<s>assistant:"
    (adapter / "chat_template.jinja").write_text("{{ bos_token }}own")
    assert rendered(adapter) == rendered(tiny, "--adapter", adapter) == "</s>own"

    shutil.copy(tiny / "tokenizer.json", adapter)
    edit_json(adapter / "tokenizer.json", post_processor=None)
    (adapter / "generation_config.json").write_text('{"max_new_tokens": 3}')
    result = kbit.json("run", adapter, "Hi", "--raw")
    assert (len(result["prompt_ids"]), len(result["ids"])) == (2, 3)


def test_the_other_commands(kbit, tiny, adapter, tmp_path):
    with_adapter, without = kbit.json("inspect", adapter), kbit.json("inspect", tiny)
    assert with_adapter["model"]["adapter_parameters"] == 4 * 256
    assert with_adapter["memory"]["weights"] >= without["memory"]["weights"] + 4 * 256 * 4
    bench = kbit.json("bench", adapter, "--prompt-tokens", 4, "--max-tokens", 2)
    assert bench["model"]["adapter"] == str(adapter)
    for model in ([adapter], [tiny, "--adapter", adapter]):
        assert "is an adapter" in kbit.error("quantize", *model, "-o", tmp_path / "output")
    assert "is an adapter itself" in kbit.error("inspect", adapter, "--adapter", adapter)
    assert "is no adapter" in kbit.error("inspect", tiny, "--adapter", tiny)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"new_switch": True}, "sets new_switch to true"),
        ({"alora_invocation_tokens": [3]}, "sets alora_invocation_tokens"),
        ({"future_config": {"size": 3}}, "sets future_config"),
        ({"trainable_token_indices": [3]}, "lacks the tensors"),
        ({"trainable_token_indices": [258]}, "has the id 258"),
        ({"trainable_token_indices": {"q_proj": [1]}}, "no embedding or head"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"bias": "some"}, "'bias'"),
        ({"r": 0}, "'r'"),
        ({"use_dora": True, "lora_bias": True}, "'lora_bias'"),
        ({"target_modules": ".*q_proj", "layers_to_transform": 0}, "'layers_to_transform'"),
        ({"target_modules": ["c_attn"]}, "'c_attn' in target_modules"),
        ({"layers_to_transform": 0}, f"match nothing: {A}, {B}"),
        ({"use_dora": True}, "q_proj.lora_magnitude_vector"),
        ({"r": 3}, "is [2, 128], where the model and the adapter's config need [3, 128]"),
        ({"base_model_name_or_path": None}, "does not name its base"),
    ],
)
def test_a_wrong_config(kbit, adapter, changes, expected):
    edit_json(adapter / "adapter_config.json", **changes)
    assert expected in kbit.error("run", adapter, *ANSWER)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"changes": {B: None}}, f"lacks the tensors {B}"),
        ({"changes": {QUERY.format(2, "A"): np.zeros(1)}}, QUERY.format(2, "A")),
        ({"changes": {B: np.zeros((64, 2))}}, "made for this model"),
        ({"changes": {B: np.zeros((128, 2), np.int8)}}, "is int8"),
        ({"changes": {B: np.full((128, 2), np.nan)}}, "infinite or NaN"),
        ({"prefix": "base_model.model."}, "match nothing: model.layers.0.self_attn.q_proj.lora_A"),
    ],
)
def test_wrong_tensors(kbit, adapter, arguments, expected):
    write_adapter_tensors(adapter, **arguments)
    assert expected in kbit.error("run", adapter, *ANSWER)


def test_it_warns_of_another_base_than_it_was_trained_on(kbit, tiny, quantize, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "Some words"}])
    trained = tmp_path / "trained"
    kbit("train", tiny, "--data", rows, "-o", trained, "--max-steps", 1)

    def warnings(base, *options):
        return kbit("inspect", base, "--adapter", trained, "--quiet", *options).stderr

    moved = shutil.copytree(tiny, tmp_path / "moved")
    assert warnings(moved) == warnings(quantize(tiny)) == ""
    assert "with --quant nf4, but is applied to a base with --quant fp4" in warnings(
        quantize(tiny, "--quant", "fp4")
    )
    assert "--quant nf4 --no-double-quant" in warnings(tiny, "--no-double-quant")

    kbit("merge", trained, "-o", tmp_path / "requantized", "--requantize")
    assert "applied twice" in kbit.error("inspect", tmp_path / "requantized", "--adapter", trained)
    tensors = load_file(tiny / "model.safetensors")
    tensors["model.norm.weight"][5] = 1.25
    save_file(tensors, moved / "model.safetensors")
    assert "other weights" in warnings(moved)


def test_it_warns_of_another_revision(kbit, tiny, adapter, tmp_path):
    with MockHub(tiny) as hub:
        online = kbit.with_variables(HF_HOME=tmp_path, HF_HUB_OFFLINE=0, HF_ENDPOINT=hub.url)

        def warnings(**recorded):
            edit_json(adapter / "adapter_config.json", **recorded)
            return online("run", MODEL, *ANSWER, "--adapter", adapter, "--quiet").stderr

        assert warnings(base_model_name_or_path=MODEL, revision=COMMIT) == ""
        assert f"revision {'f' * 40} of {MODEL}" in warnings(revision="f" * 40)
        assert "trained on acme/other" in warnings(base_model_name_or_path="acme/other")
