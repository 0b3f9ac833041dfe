"""Pooling under tensor parallelism, against one rank."""

from numpy.testing import assert_allclose

from support.embeddings import classify, embed, write_classifier_adapter, write_embedding_model
from support.serving import serving


def test_embeddings_and_classes_are_those_of_one_rank(kbit, tiny, tmp_path):
    folder = write_embedding_model(tmp_path / "model", tiny, "mean_tokens")
    # A head with one output fits the base's placeholder, and the other stays on the host.
    modules = [f"{n}={write_classifier_adapter(tmp_path / str(n), tiny, n)}" for n in (1, 3)]
    options = ["--compute-dtype", "float32", "--threads", 1, "--lora-modules", *modules]
    results = []
    for ranks in (2, 1):
        with serving(kbit, folder, "-tp", ranks, *options) as server:
            results.append([embed(server), *(classify(server, model=name) for name in "13")])
    for ours, expected in zip(*results, strict=True):
        assert_allclose(ours, expected, atol=1e-4)
