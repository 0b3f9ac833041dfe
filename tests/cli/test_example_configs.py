"""The example configs in Axolotl's and LLaMA-Factory's repositories.

An example counts if it trains LoRA or QLoRA on text, on one GPU. `counts_for_*` state that rule.
It passes if `--dry-run` succeeds with only the model and the data replaced:

- The model becomes a tiny Llama. The example's revision goes with its model, and so do an EOS token
  and LoRA targets that the tiny model turns out to lack.
- Each data set's files become a small file with the columns that the example declares. The rest
  of its description stays.
"""

import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import yaml

from support.checkpoints import edit_json, read_json, write_rows
from support.program import SHARED_DATA

CONFIGS = Path(os.environ.get("KBIT_TRAINER_CONFIGS", SHARED_DATA / "configs-of-trainers"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CONFIGS.exists(), reason="the repositories' examples are not here"),
]
ROWS = 100


def counts_for_axolotl(config, file):
    has_several_gpus = (
        any(config.get(key) for key in ("deepspeed", "fsdp", "fsdp_config", "use_ray"))
        or any(key.endswith("llel_size") and value > 1 for key, value in config.items())
        # vLLM's server needs a GPU of its own.
        or config.get("trl", {}).get("use_vllm")
    )
    is_text = not config.get("processor_type")
    return config.get("adapter") in ("lora", "qlora") and is_text and not has_several_gpus


def counts_for_llama_factory(config, file):
    has_several_gpus = (
        config.get("deepspeed") or config.get("ray_num_workers") or "fsdp" in str(file)
    )
    is_text = "image_max_pixels" not in config
    is_lora = config.get("finetuning_type") == "lora" and config.get("do_train")
    return is_lora and is_text and not has_several_gpus


def axolotl_row(config, entry, question):
    keys = {"role": "role", "content": "content"} | entry.get("message_property_mappings", {})
    keys |= {key: entry[f"message_field_{key}"] for key in keys if f"message_field_{key}" in entry}

    def message(role, text):
        return {keys["role"]: role, keys["content"]: text}

    kind, column = entry["type"], entry.get("field_messages", "messages")
    if config.get("rl") == "kto":
        return {"prompt": question, "completion": "A", "label": True}
    if config.get("rl") == "dpo":
        answers = {"chosen": message("assistant", "A"), "rejected": message("assistant", "B")}
        return {column: [message("user", question)]} | answers
    if kind.startswith("alpaca"):
        return {"instruction": question, "input": "", "output": "A"}
    if kind == "completion":
        return {"text": question}
    return {column: [message("user", question), message("assistant", "A")]}


def replace_axolotls_data(config, folder):
    for number, entry in enumerate(config["datasets"]):
        rows = [axolotl_row(config, entry, f"Q{i}") for i in range(ROWS)]
        entry["path"] = str(write_rows(folder / f"{number}.jsonl", rows))
        entry.pop("data_files", None)
    config.pop("revision_of_model", None)


def llama_factory_row(entry):
    columns = entry.get("columns", {})
    tags = {"role_tag": "from", "content_tag": "value", "user_tag": "human", "assistant_tag": "gpt"}
    tags |= entry.get("tags", {})

    def message(role, text):
        return {tags["role_tag"]: tags[f"{role}_tag"], tags["content_tag"]: text}

    if entry.get("formatting") != "sharegpt":
        return {columns.get("prompt", "instruction"): "Q", "input": "", "output": "A"}
    if entry.get("ranking"):
        answers = {"chosen": message("assistant", "A"), "rejected": message("assistant", "B")}
        return {columns["messages"]: [message("user", "Q")]} | answers
    row = {columns["messages"]: [message("user", "Q"), message("assistant", "A")]}
    return row | ({columns["kto_tag"]: True} if "kto_tag" in columns else {})


def replace_llama_factorys_data(config, folder):
    info = shutil.copy(CONFIGS / "llama-factory/data/dataset_info.json", folder)
    for name in config["dataset"].split(","):
        entry = read_json(Path(info))[name.strip()]
        write_rows(folder / entry["file_name"], [llama_factory_row(entry)] * ROWS)
    config["dataset_dir"] = str(folder)


TOOLS = {
    "axolotl": (counts_for_axolotl, replace_axolotls_data),
    "llama-factory": (counts_for_llama_factory, replace_llama_factorys_data),
}
# What an error says if the tiny model lacks something of the example's own model, and the cure.
OF_THE_MODEL = {
    "LoRA's targets can be": ["--lora-target-modules", "all-linear"],
    "--eos-token": ["--eos-token", "</s>"],
}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("long") / "model")
    edit_json(folder / "config.json", max_position_embeddings=32768)
    return folder


def dry_run(kbit, model, config, file):
    """Gives the error, or None, and the options that replaced parts of the example's model."""
    options = []
    for _ in range(len(OF_THE_MODEL) + 1):
        file.write_text(yaml.safe_dump(config))
        words = ["train", model, "--config", file, "--dry-run", "--threads", 1, *options]
        with kbit.start(*words) as process:
            log = process.communicate()[1].decode()
        if process.returncode == 0:
            return None, options
        assert log.count("error: ") == 1, log
        message = log.partition("error: ")[2]
        cure = next((cure for sign, cure in OF_THE_MODEL.items() if sign in message), None)
        if cure is None:
            break
        options += cure
        if "--lora-target-modules" in cure:
            config.pop("lora_target_parameters", None)
    return message.replace(str(file), file.name), options


@pytest.mark.parametrize("tool", TOOLS)
def test_nine_in_ten_pass_and_the_rest_say_why(kbit, model, tmp_path, figure, tool):
    counts, replace_data = TOOLS[tool]
    examples = CONFIGS / tool / "examples"
    errors, replaced = {}, Counter()
    for file in sorted(examples.rglob("*.y*ml")):
        config, name = yaml.safe_load(file.read_text()), file.relative_to(examples)
        if not counts(config, name):
            continue
        replace_data(config, tmp_path)
        errors[name], options = dry_run(kbit, model, config, tmp_path / "run.yaml")
        replaced.update(options[::2])
        if errors[name]:
            figure(f"{tool}/{name}: {errors[name].strip()}")
            assert "bug" not in errors[name]
            assert set(re.findall(r"\w+", errors[name])) & set(config)
    passed = list(errors.values()).count(None)
    figure(f"{tool}: {passed} of {len(errors)} examples pass; replaced: {dict(replaced)}")
    assert passed >= 0.9 * len(errors) > 0
