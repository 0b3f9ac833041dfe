"""Pooling on the GPU, against the CPU."""

import pytest
from numpy.testing import assert_allclose

from support.embeddings import classify, embed, write_classifier_adapter, write_embedding_model
from support.serving import serving

INPUTS = [[5], [1, 2, 3, 4, 5, 6, 7]]


@pytest.mark.parametrize("mode", ["mean_tokens", pytest.param("lasttoken", marks=pytest.mark.slow)])
def test_embeddings_and_classes_are_the_cpus(gpu, tiny, tmp_path, mode):
    folder = write_embedding_model(tmp_path / "model", tiny, mode)
    adapter = write_classifier_adapter(tmp_path / "adapter", tiny, 3)
    options = ["--compute-dtype", "float32", "--max-model-len", 64, "--max-num-batched-tokens", 4]
    results = []
    for device in ("cuda:0", "cpu"):
        with serving(
            gpu, folder, "--device", device, *options, "--lora-modules", f"c={adapter}"
        ) as server:
            results.append([embed(server, INPUTS), classify(server, INPUTS[:1], model="c")])
    for ours, expected in zip(*results, strict=True):
        assert_allclose(ours, expected, atol=1e-3)
