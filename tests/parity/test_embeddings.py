"""The server's embeddings and class probabilities, against transformers and its relatives."""

import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, pipeline

from support import tiny_configs
from support.checkpoints import END, edit_json, write_byte_tokenizer
from support.classifiers import (
    EXACT,
    LABELS,
    assert_close,
    load_classifier,
    logits_of,
    save_classifier,
    save_peft_classifier,
    tokenizer_of,
)
from support.embeddings import (
    CLASSIFY,
    QUERY,
    TEXTS,
    append_eos,
    classify,
    embed,
    normalized,
    write_pooling_config,
)
from support.serving import HI, serving

QUICK = ["qwen3", "lfm2"]
CHUNKED = ["--max-num-batched-tokens", 29]


def load_base(folder):
    return AutoModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def save_base(source, folder):
    model = load_base(source)
    model.save_pretrained(folder)
    write_byte_tokenizer(folder)
    return model


def pooled(model, folder, mode):
    states = []
    for text in TEXTS:
        ids = tokenizer_of(folder)(text, return_tensors="pt").input_ids
        with torch.no_grad():
            states.append(model(input_ids=ids).last_hidden_state[0].numpy())
    return np.stack([rows[-1] if mode == "last" else rows.mean(0) for rows in states])


@pytest.mark.parametrize(
    "name",
    [
        *QUICK,
        *(pytest.param(n, marks=pytest.mark.slow) for n in tiny_configs.NATIVE if n not in QUICK),
    ],
)
def test_the_base_model_of_each_family(kbit, family, tmp_path, name):
    model = save_base(family(name).folder, tmp_path)
    for mode in ("last", "mean"):
        with serving(kbit, tmp_path, "--pooling", mode, *EXACT, *CHUNKED) as server:
            ours = embed(server, normalize=False)
            assert_close(ours, pooled(model, tmp_path, mode), 5e-4)
            assert_array_equal(embed(server, TEXTS[-1], normalize=False)[0], ours[-1])


def test_a_language_model_whose_logits_are_scaled(kbit, family):
    folder = family("granite").folder
    with serving(kbit, folder, "--pooling", "mean", *EXACT) as server:
        assert_close(embed(server, normalize=False), pooled(load_base(folder), folder, "mean"))


def test_an_adapter_for_feature_extraction_and_its_merge(kbit, llama, tmp_path):
    base, adapter, merged = (tmp_path / name for name in ("base", "adapter", "merged"))
    save_base(llama, base)
    write_pooling_config(base)
    config = LoraConfig(
        task_type="FEATURE_EXTRACTION", r=4, target_modules="all-linear", init_lora_weights=False
    )
    model = get_peft_model(load_base(base), config)
    model.save_pretrained(adapter)
    expected = normalized(pooled(model, base, "last"))
    kbit("merge", adapter, "-o", merged, "--quant", "none", "--dtype", "float32")
    assert_close(normalized(pooled(load_base(merged), base, "last")), expected)
    for folder in (adapter, merged):
        with serving(kbit, folder, *EXACT) as server:
            assert_close(embed(server), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"id2label": LABELS},
        {"id2label": LABELS, "problem_type": "multi_label_classification"},
        {"num_labels": 1},
        {"num_labels": 1, "problem_type": "regression"},
    ],
    ids=["softmax", "sigmoids", "score", "regression"],
)
def test_class_probabilities_are_those_of_the_pipeline(kbit, llama, tmp_path, settings):
    folder = save_classifier(llama, tmp_path, pad_token_id=END, **settings)
    model, tokenizer = load_classifier(folder), tokenizer_of(folder)
    ranked = pipeline("text-classification", model=model, tokenizer=tokenizer, top_k=None)(TEXTS)
    with serving(kbit, folder, *EXACT, *CHUNKED) as server:
        for item, entries in zip(server.post(CLASSIFY, input=TEXTS)["data"], ranked, strict=True):
            scores = {entry["label"]: entry["score"] for entry in entries}
            assert_close(item["probs"], [scores[label] for label in model.config.id2label.values()])
            assert item["label"] == entries[0]["label"]
        # The chat ends in the pad token, which is not pooled.
        chat = tokenizer.apply_chat_template(HI, tokenize=False)
        assert_close(
            classify(server, None, messages=HI, use_activation=False),
            logits_of(model, tokenizer, [chat], add_special_tokens=False),
        )


def test_classifier_adapters_with_any_number_of_labels_share_a_base(kbit, llama, tmp_path):
    expected = {}
    for name, labels in {"two": 2, "five": 5}.items():
        model = save_peft_classifier(load_classifier(llama, num_labels=labels), tmp_path / name)
        expected[name] = logits_of(model, tokenizer_of(llama), TEXTS[1:2])
    modules = ["--lora-modules", *(f"{name}={tmp_path / name}" for name in expected)]
    for first in (llama, tmp_path / "two"):
        with serving(kbit, first, *EXACT, *modules) as server:
            assert server.ready["models"] == ["m", "two", "five"]
            for name, logits in expected.items():
                assert_close(classify(server, TEXTS[1], model=name, use_activation=False), logits)


def compare_with_sentence_transformers(kbit, folder, tolerance=2e-4):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    with serving(kbit, folder, *EXACT, *CHUNKED) as server:
        for settings in ({}, {"prompt_name": "query"}, {"prompt": "Say: "}):
            theirs = model.encode(TEXTS, batch_size=1, **settings)
            assert_close(embed(server, truncate_prompt_tokens=-1, **settings), theirs, tolerance)
        theirs = model.encode(TEXTS, batch_size=1, truncate_dim=24, normalize_embeddings=True)
        ours = embed(server, truncate_prompt_tokens=-1, dimensions=24, normalize=True)
        assert_close(ours, theirs, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["lasttoken", "mean_tokens", "weightedmean_tokens"])
def test_the_files_of_older_sentence_transformers(kbit, family, tmp_path, mode):
    shutil.copytree(family("qwen3").folder, tmp_path, dirs_exist_ok=True)
    append_eos(tmp_path)
    edit_json(
        tmp_path / "tokenizer_config.json",
        pad_token="</s>",
        tokenizer_class="PreTrainedTokenizerFast",
    )
    write_pooling_config(tmp_path, mode, include_prompt=False)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 70}')
    compare_with_sentence_transformers(kbit, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["text", "left", "chat", "generation-prompt", "smollm2"])
def test_what_sentence_transformers_saves(kbit, llama, tmp_path, request, case):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    is_real = case == "smollm2"
    source = shutil.copytree(
        request.getfixturevalue("smollm2") if is_real else llama, tmp_path / "in"
    )
    if not is_real:
        append_eos(source)
        edit_json(source / "tokenizer_config.json", pad_token="</s>")
    if case in ("text", "left"):
        side = "left" if case == "left" else "right"
        edit_json(source / "tokenizer_config.json", chat_template=None, truncation_side=side)
    processing = {"chat_template": {"add_generation_prompt": True}}
    transformer = Transformer(
        str(source),
        max_seq_length=90,
        processing_kwargs=processing if case == "generation-prompt" else None,
    )
    pooling = Pooling(
        transformer.get_embedding_dimension(), "mean" if case == "text" else "lasttoken"
    )
    SentenceTransformer(
        modules=[transformer, pooling, *([] if case == "left" else [Normalize()])],
        prompts={"query": QUERY, "document": "Passage: "},
        default_prompt_name="document",
        truncate_dim=64 if case == "text" else None,
        device="cpu",
    ).save(str(tmp_path / "out"), create_model_card=False)
    compare_with_sentence_transformers(kbit, tmp_path / "out")
