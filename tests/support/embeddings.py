"""Embedding models in the files of sentence-transformers, made without PyTorch."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from support.checkpoints import END, START, edit_json, read_json
from support.serving import write_adapter

EMBEDDINGS, CLASSIFY = "/v1/embeddings", "/classify"
TEXTS = ["A", "The plot was thin.", "Naïve café ☕ " * 3, "so it goes, " * 6 + "and ends."]
QUERY = "Instruct: find the answer to this question\nQuery: "


def write_pooling_config(folder, mode="lasttoken", modules=("Pooling", "Normalize"), **pooling):
    """The files as releases before the sixth write them."""
    listed = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" if i else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(("Transformer", *modules))
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
    config = {"word_embedding_dimension": 128} | flags | pooling
    (folder / "1_Pooling/config.json").write_text(json.dumps(config))
    prompts = {"prompts": {"query": QUERY, "document": ""}, "default_prompt_name": None}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return folder


def append_eos(folder):
    """Makes the byte tokenizer end each text with </s>."""
    processor = read_json(folder / "tokenizer.json")["post_processor"]
    processor["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
    processor["special_tokens"]["</s>"] = {"id": "</s>", "ids": [END], "tokens": ["</s>"]}
    assert processor["special_tokens"]["<s>"]["ids"] == [START]
    edit_json(folder / "tokenizer.json", post_processor=processor)


def write_embedding_model(folder, llama, mode="lasttoken", **settings):
    """As in Qwen3-Embedding, the config names the causal LM, and the tensors are its base's."""
    shutil.copytree(llama, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(bare, folder / "model.safetensors", {"format": "pt"})
    append_eos(folder)
    return write_pooling_config(folder, mode, **settings)


def write_classifier_adapter(folder, base, labels):
    """A SEQ_CLS adapter with random factors and a random head."""
    write_adapter(folder, base, 4, labels, task_type="SEQ_CLS", modules_to_save=["score"])
    tensors = load_file(folder / "adapter_model.safetensors")
    head = np.random.default_rng(labels).normal(0, 0.1, (labels, 128))
    tensors["base_model.model.score.weight"] = head.astype(np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def embed(server, inputs=TEXTS, **body):
    data = server.post(EMBEDDINGS, input=inputs, **body)["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return np.array([item["embedding"] for item in data], np.float32)


def classify(server, inputs=TEXTS, **body):
    data = server.post(CLASSIFY, input=inputs, **body)["data"]
    return np.array([item["probs"] for item in data], np.float32)


def normalized(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
