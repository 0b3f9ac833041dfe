"""Classifiers on the GPU, against the CPU."""

import pytest

from support.checkpoints import write_rows

EXACT = ["--compute-dtype", "float32"]


@pytest.mark.parametrize("method", ["classify", "reward"])
def test_a_score_head_trains_and_runs_as_on_the_cpu(gpu, kbit, tiny, tmp_path, method):
    rows = [
        {"text": f"row {i}", "label": i % 3}
        if method == "classify"
        else {"prompt": f"row {i}:", "chosen": " yes", "rejected": " never"}
        for i in range(6)
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = ["--data", data, "--max-steps", 2, "--optim", "sgd", "--learning-rate", 0.1, *EXACT]
    logits = []
    for name, program in (("gpu", gpu), ("cpu", kbit)):
        program("train", tiny, "--method", method, "-o", tmp_path / name, *options)
        logits.append(program.json("run", tmp_path / name, "row 7", *EXACT)["logits"])
    assert logits[0] == pytest.approx(logits[1], abs=1e-3)
