"""Model.embed, against the server."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kbit
from support.embeddings import TEXTS, embed, write_classifier_adapter, write_embedding_model
from support.serving import serving, write_adapter


def test_embeddings_are_the_servers(command, tiny, tmp_path):
    folder = write_embedding_model(tmp_path / "model", tiny)
    adapter = write_adapter(tmp_path / "lora", tiny, 4, 1)
    with (
        kbit.load(folder) as model,
        serving(command, folder, "--lora-modules", f"lora={adapter}") as server,
    ):
        for options in (
            {},
            {"prompt_name": "query", "dimensions": 8},
            {"truncate_prompt_tokens": 9},
        ):
            assert_array_equal(model.embed(iter(TEXTS), **options), embed(server, **options))
        one = model.embed(TEXTS[2], adapter=model.load_adapter(adapter))
        assert (one.shape, one.dtype) == ((128,), np.float32)
        assert_array_equal(one, embed(server, model="lora")[2])
        assert len(model.embed([])) == 0
        with pytest.raises(kbit.Error, match="cannot generate"):
            model.generate("Hi")


def test_what_cannot_be_embedded(model, tiny, tmp_path):
    with pytest.raises(kbit.Error, match="set pooling"):
        model.embed("Hi")
    with pytest.raises(kbit.Error, match="between 1 and 128"):
        model.embed("Hi", pooling="mean", dimensions=129)
    with pytest.raises(kbit.KeywordError, match="texts"):
        model.embed([1], pooling="mean")
    with (
        kbit.load(write_classifier_adapter(tmp_path, tiny, 2)) as classifier,
        pytest.raises(kbit.Error, match="use classify"),
    ):
        classifier.embed("Hi", pooling="last")


def test_a_classifier_trains_on_an_embedding_model(tiny, tmp_path):
    folder = write_embedding_model(tmp_path / "model", tiny)
    rows = [{"text": f"row {i}", "label": i % 2} for i in range(4)]
    kbit.train(folder, rows, tmp_path / "adapter", method="classify", max_steps=1)
    kbit.merge(tmp_path / "adapter", tmp_path / "merged")
    for name in ("adapter", "merged"):
        with kbit.load(tmp_path / name) as classifier:
            assert len(classifier.classify("row 5").probabilities) == 2
    with pytest.raises(kbit.Error, match="embedding model"):
        kbit.train(folder, iter(["some text"] * 4), tmp_path / "sft", max_steps=1)
