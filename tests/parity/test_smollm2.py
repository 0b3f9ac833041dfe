"""A real model against transformers with bitsandbytes."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from support import oracle
from support.oracle import EXACT, STORAGE


@pytest.fixture(scope="module", params=STORAGE)
def storage(request):
    return request.param


@pytest.fixture(scope="module")
def original(smollm2, storage):
    return oracle.load(smollm2, storage)


def test_logits_and_loss(evaluate, smollm2, storage, original, figure):
    ours = evaluate(smollm2, *STORAGE[storage], *EXACT, context=300)
    expected = oracle.logits(original, ours["input_ids"])
    difference = np.abs(ours["logits"] - expected).max()
    figure(f"SmolLM2-135M, {storage}: logits within {difference:.1e} of transformers' (limit 2e-3)")
    assert difference <= 2e-3

    targets = torch.tensor(ours["input_ids"][0, 1:])
    loss = torch.nn.functional.cross_entropy(torch.tensor(expected[0, :-1]), targets)
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_greedy_answer(kbit, smollm2, storage, original):
    prompt = "Explain how a canal lock works."
    ours = kbit.json("run", smollm2, prompt, "--max-tokens", 32, *STORAGE[storage], *EXACT)
    # One pass shows what the original would choose at every step, far sooner than its decoding.
    logits = oracle.logits(original, [ours["prompt_ids"] + ours["ids"][:-1]])[0]
    expected = logits[len(ours["prompt_ids"]) - 1 :].argmax(-1).tolist()
    assert ours["ids"] == expected
    assert ours["text"] == Tokenizer.from_file(str(smollm2 / "tokenizer.json")).decode(expected)
