"""Training tokens' rows gives PEFT's gradients, on one rank and on two."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from support import oracle
from support.adapters import WEIGHTS, make_adapter
from support.checkpoints import END, write_rows
from support.oracle import EXACT

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.mark.parametrize(
    ("name", "tokens", "ranks"),
    [
        (None, {"embed_tokens": [68, 69], "lm_head": [END, 68, 3]}, 1),
        (None, {"embed_tokens": [68, 69], "lm_head": [END, 68, 3]}, 2),
        ("gemma2", [68, END], 1),
        ("gemma2", [68, END], 2),
    ],
)
def test_one_step_of_sgd(kbit, base, tmp_path, name, tokens, ranks):
    start = tmp_path / "start"
    make_adapter(oracle.load(base(name)), start, trainable_token_indices=tokens)
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "a few eels fed free"}])
    words = ["train", start, "--data", data, "--quant", "none", *EXACT]
    (example,) = kbit.json(*words, "--dry-run")["examples"]
    step = ["--optim", "sgd", "--learning-rate", 0.1, "--max-grad-norm", 0, "-tp", ranks]
    kbit(*words, *step, "-o", tmp_path / "ours")

    model = PeftModel.from_pretrained(oracle.load(base(name)), start, is_trainable=True)
    ids, labels = (torch.tensor([example[key]]) for key in ("ids", "labels"))
    model(ids, labels=labels).loss.backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1).step()
    model.save_pretrained(tmp_path / "theirs")
    before, ours, theirs = (load_file(tmp_path / f / WEIGHTS) for f in ("start", "ours", "theirs"))
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        change = (expected - before[key]).abs().max()
        assert (ours[key] - expected).abs().max() < 1e-3 * change, key

    loaded = PeftModel.from_pretrained(oracle.load(base(name)), tmp_path / "ours")
    assert torch.allclose(loaded(ids).logits, model(ids).logits, atol=1e-3)
