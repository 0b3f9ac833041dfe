"""Running, merging and quantizing the classifiers that transformers and PEFT save."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import pipeline

from support import oracle
from support.adapters import make_adapter
from support.checkpoints import (
    END,
    VOCABULARY,
    edit_json,
    read_json,
    write_byte_tokenizer,
    write_rows,
)
from support.classifiers import (
    EXACT,
    LABELS,
    REVIEWS,
    assert_close,
    load_classifier,
    logits_of,
    save_classifier,
    save_peft_classifier,
    tokenizer_of,
)

TEXT = "The plot was thin, but the music saved it."
SLOW_FAMILIES = [
    *("qwen2", "qwen3", "qwen3-moe", "qwen3.5", "qwen3-next", "mistral", "ministral3", "mixtral"),
    *("phi3", "glm4", "gemma3", "olmo3", "smollm3", "gpt-oss", "deepseek-v3"),
]


@pytest.fixture(scope="module")
def classifier(llama, tmp_path_factory):
    return save_classifier(
        llama, tmp_path_factory.mktemp("three"), id2label=LABELS, pad_token_id=END
    )


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    """PEFT's adapter on a language model, and its logits for TEXT."""
    folder = tmp_path_factory.mktemp("adapter")
    model = save_peft_classifier(load_classifier(llama, num_labels=3), folder)
    return folder, logits_of(model, tokenizer_of(llama), [TEXT])[0]


@pytest.fixture
def check(kbit):
    """Compares kbit's logits for a checkpoint with those of transformers."""

    def run(folder, *options, text=TEXT):
        result = kbit.json("run", folder, text, *(options or EXACT))
        theirs = logits_of(load_classifier(folder), tokenizer_of(folder), [text])[0]
        assert_close(result["logits"], theirs)
        return result

    return run


@pytest.mark.parametrize(
    "name", ["gpt2", "gemma2", *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW_FAMILIES)]
)
def test_checkpoints_of_each_family(check, family, tmp_path, name):
    check(save_classifier(family(name).folder, tmp_path / "classifier", num_labels=3))


@pytest.mark.slow
def test_a_checkpoint_with_a_vision_tower(check, gemma_with_vision, tmp_path):
    check(save_classifier(gemma_with_vision, tmp_path / "classifier", num_labels=3))


@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification"])
def test_labels_and_probabilities_are_those_of_the_pipeline(kbit, llama, tmp_path, problem):
    folder = save_classifier(llama, tmp_path, id2label=LABELS, problem_type=problem)
    classify = pipeline(
        "text-classification", load_classifier(folder), tokenizer=tokenizer_of(folder), top_k=None
    )
    ranked = classify([TEXT])[0]
    result = kbit.json("run", folder, TEXT, *EXACT)
    assert result["label"] == ranked[0]["label"]
    expected = {entry["label"]: entry["score"] for entry in ranked}
    assert result["probabilities"] == pytest.approx(expected, abs=1e-4)
    printed = kbit("run", folder, TEXT, *EXACT).stdout.splitlines()
    assert [line.split()[1] for line in printed] == [entry["label"] for entry in ranked]


def test_the_last_token_that_is_not_the_pad_token_is_pooled(check, classifier, llama, tmp_path):
    text = f"Good.</s>{TEXT}"
    assert (
        check(classifier, text=f"{text}</s></s>")["logits"]
        == check(classifier, text=text)["logits"]
    )
    unpadded = save_classifier(llama, tmp_path, id2label=LABELS)
    assert check(unpadded, text=f"{text}</s>")["logits"] != check(unpadded, text=text)["logits"]


def test_a_reward_model_scores_a_response(kbit, llama, tmp_path):
    folder = save_classifier(llama, tmp_path, num_labels=1, pad_token_id=END)
    tokenizer = tokenizer_of(folder)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    theirs = logits_of(load_classifier(folder), tokenizer, [text], add_special_tokens=False)
    words = ["run", folder, "Hi", "--response", "Hello", *EXACT]
    result = kbit.json(*words)
    assert_close(result["score"], theirs[0, 0])
    assert "probabilities" not in result
    assert kbit(*words).stdout == f"{result['score']:.4f}\n"
    assert "language model" in kbit.usage_error("run", llama, "Hi", "--response", "Hello")


def test_chunked_prefill_changes_no_bit(kbit, classifier):
    whole = kbit.json("run", classifier, TEXT)["logits"]
    assert kbit.json("run", classifier, TEXT, "--max-num-batched-tokens", 16)["logits"] == whole


@pytest.mark.parametrize("skipped", [None, ["embed_tokens"]], ids=["usual", "quantized-head"])
def test_a_checkpoint_that_bitsandbytes_quantized(check, classifier, tmp_path, skipped):
    config = oracle.quantization_config("nf4", llm_int8_skip_modules=skipped)
    load_classifier(classifier, quantization_config=config).save_pretrained(tmp_path)
    write_byte_tokenizer(tmp_path)
    assert check(tmp_path, *oracle.EXACT)["model"]["quant"] == "nf4"


def test_quantize_writes_a_classifier(check, quantize, storages, classifier):
    folder = quantize(classifier)
    assert storages(folder)["score"] == "bfloat16"
    assert check(folder, *oracle.EXACT)["probabilities"].keys() == set(LABELS.values())


def test_an_adapter_on_a_language_model(kbit, adapter):
    folder, expected = adapter
    result = kbit("run", folder, TEXT, *EXACT)
    assert "warning" not in result.stderr
    assert "LABEL_2" in result.stdout
    assert_close(kbit.json("run", folder, TEXT, *EXACT)["logits"], expected)


def test_an_adapter_on_a_classifier_keeps_its_labels(kbit, classifier, tmp_path):
    model = save_peft_classifier(load_classifier(classifier), tmp_path)
    result = kbit.json("run", tmp_path, TEXT, *EXACT)
    assert_close(result["logits"], logits_of(model, tokenizer_of(classifier), [TEXT])[0])
    assert list(result["probabilities"]) == list(LABELS.values())


def test_an_adapter_that_added_a_pad_token_and_saved_its_config(kbit, llama, tmp_path):
    tokenizer = tokenizer_of(llama)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    model = load_classifier(llama, id2label=LABELS)
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    model.config.pad_token_id = tokenizer.pad_token_id
    model = save_peft_classifier(model, tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    result = kbit.json("run", tmp_path, f"{TEXT}[PAD]", *EXACT)
    assert_close(result["logits"], logits_of(model, tokenizer, [TEXT])[0])
    assert list(result["probabilities"]) == list(LABELS.values())


def test_merge_writes_a_classifier(kbit, check, adapter, tmp_path):
    folder, expected = adapter
    merged = kbit.json("merge", folder, "-o", tmp_path / "merged", "--output-dtype", "float32")
    assert merged["kept"] == pytest.approx(1, abs=1e-3)
    config = read_json(tmp_path / "merged/config.json")
    assert config["architectures"] == ["LlamaForSequenceClassification"]
    assert_close(check(tmp_path / "merged")["logits"], expected)
    kbit("merge", folder, "-o", tmp_path / "small", "--requantize")
    check(tmp_path / "small", *oracle.EXACT)


def test_tensor_parallelism(kbit, adapter):
    folder, expected = adapter
    assert_close(kbit.json("run", folder, TEXT, *EXACT, "-tp", 2)["logits"], expected)


def test_what_needs_an_lm_head_is_refused(kbit, adapter, classifier, llama, prose, tmp_path):
    for words in (
        ["export", adapter[0], "-o", tmp_path / "model.gguf"],
        ["eval", classifier, "--text", prose],
        ["eval", llama, "--text", prose, "--against", classifier],
        ["bench", classifier, "--prompt-tokens", 8, "--max-tokens", 2],
        ["run", llama, "Hi", "--draft-model", classifier],
        ["quantize", classifier, "-o", tmp_path / "small", "--calibration-data", prose],
    ):
        assert "classifier" in kbit.error(*words), words
    make_adapter(oracle.load(llama), tmp_path / "lm", target_modules=["q_proj"])
    assert "another head" in kbit.error(
        "serve", adapter[0], "--lora-modules", f"lm={tmp_path / 'lm'}"
    )


def test_adapters_without_a_sequence_head_are_refused(kbit, llama, tmp_path):
    make_adapter(oracle.load(llama), tmp_path, target_modules=["q_proj"])
    for task, cause in (("SEQ_CLS", "modules_to_save"), ("TOKEN_CLS", "TOKEN_CLS")):
        edit_json(tmp_path / "adapter_config.json", task_type=task)
        assert cause in kbit.error("run", llama, TEXT, "--adapter", tmp_path)


def test_eval_gives_accuracy_f1_and_confusion(kbit, classifier, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", REVIEWS)
    tokenizer = tokenizer_of(classifier)
    tokenizer.pad_token = tokenizer.eos_token
    logits = logits_of(load_classifier(classifier), tokenizer, [row["text"] for row in REVIEWS])
    labels = [list(LABELS.values()).index(row["label"]) for row in REVIEWS]
    confusion = np.zeros((3, 3), int)
    np.add.at(confusion, (labels, logits.argmax(-1)), 1)

    result = kbit.json("eval", classifier, "--data", data, *EXACT)
    assert result["labels"] == list(LABELS.values())
    assert result["confusion"] == confusion.tolist()
    assert result["accuracy"] == pytest.approx(confusion.trace() / len(labels))
    f1 = 2 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1))
    assert result["f1"] == pytest.approx(f1.mean())
    assert_close(result["loss"], cross_entropy(torch.tensor(logits), torch.tensor(labels)).item())
    assert "perplexity" not in result
    assert "fair" in kbit("eval", classifier, "--data", data).stdout
    assert "classifier" in kbit.error("eval", classifier, "--data", data, "--generate")


def test_eval_does_not_depend_on_the_batch(kbit, adapter, tmp_path):
    rows = [row | {"label": i % 3} for i, row in enumerate(REVIEWS)]
    words = ["eval", adapter[0], "--data", write_rows(tmp_path / "rows.jsonl", rows)]
    together, alone = kbit.json(*words), kbit.json(*words, "--max-num-seqs", 1)
    assert together["loss"] == alone["loss"]
    assert "base" not in together
