"""An answer does not depend on how the work was divided."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.oracle import EXACT, STORAGE

MODES = {"auto": [], "exact": EXACT, "unquantized": STORAGE["unquantized"]}


@pytest.mark.parametrize("mode", MODES)
def test_logits_are_bit_identical(evaluate, smollm2, mode):
    def bits(threads, chunk):
        options = ["--threads", threads, "--max-num-batched-tokens", chunk, *MODES[mode]]
        return evaluate(smollm2, *options, context=70)["logits"].view(np.uint32)

    whole = bits(threads=1, chunk=512)
    for threads, chunk in [(2, 512), (3, 512), (2, 1), (3, 7), (1, 33)]:
        assert np.array_equal(bits(threads, chunk), whole), f"{threads=}, {chunk=}"


@pytest.mark.parametrize("mode", MODES)
def test_long_windows_are_bit_identical(evaluate, tiny, mode):
    def bits(threads, chunk, windows):
        options = ["--threads", threads, "--max-num-batched-tokens", chunk, *MODES[mode]]
        return evaluate(tiny, *options, context=1100, windows=windows)["logits"][0].view(np.uint32)

    alone = bits(threads=1, chunk=4096, windows=1)
    for division in [(2, 4096, 3), (3, 129, 2), (2, 1, 1)]:
        assert np.array_equal(bits(*division), alone), f"threads, chunk, windows = {division}"


def test_sampled_text_is_the_same(kbit, smollm2):
    def ids(*options):
        sampling = ["--temperature", 0.9, "--seed", 3, "--max-tokens", 24, "--ignore-eos"]
        return kbit.json("run", smollm2, "Tell me a story.", *sampling, *options)["ids"]

    assert ids("--threads", 1) == ids("--threads", 3, "--max-num-batched-tokens", 5)


def test_greedy_decoding_picks_what_the_whole_head_would(kbit, smollm2, tmp_path):
    prompt = "The history of the bicycle begins"
    answer = kbit.json("run", smollm2, prompt, "--raw", "--max-tokens", 48)
    (tmp_path / "text").write_text(prompt + answer["text"], "utf-8")
    kbit("eval", smollm2, "--text", tmp_path / "text", "--save-logits", tmp_path / "logits")
    saved = load_file(tmp_path / "logits")

    # Encoding the text again may split it differently from some point on.
    generated = answer["prompt_ids"] + answer["ids"]
    same = [a == b for a, b in zip(generated, saved["input_ids"][0], strict=False)]
    start, end = len(answer["prompt_ids"]), [*same, False].index(False)
    assert end - start >= 16
    assert saved["logits"][0, start - 1 : end - 1].argmax(-1).tolist() == generated[start:end]
