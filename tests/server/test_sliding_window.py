"""With a 64-token window, KV memory does not grow with the context, and prefixes still hit."""

import random
import re
import shutil
from pathlib import Path

import pytest

from support.checkpoints import edit_json
from support.serving import COMPLETIONS, serving

#: A token's key and value, in float16, for two heads of 256 in two layers.
TOKEN_BYTES = 4096
#: The window's two blocks, the 1,024 tokens of a prompt's tail, and the block being filled.
WINDOW_BYTES = 35 * 32 * TOKEN_BYTES
#: Reading a longer prompt takes a little memory: under 5% of what its keys and values would.
SLACK_BYTES = 0.05 * 18000 * TOKEN_BYTES


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """The tiny model with the window in both of its layers, in one, and in none."""

    def make(*kinds):
        folder = shutil.copytree(tiny, tmp_path_factory.mktemp("window") / "model")
        edit_json(
            folder / "config.json",
            model_type="qwen2",
            architectures=["Qwen2ForCausalLM"],
            num_key_value_heads=2,
            head_dim=256,
            use_sliding_window=True,
            sliding_window=64,
            layer_types=[f"{kind}_attention" for kind in kinds],
            max_position_embeddings=20480,
        )
        # The tiny model's file has other shapes.
        return [folder, "--load-format", "dummy"]

    return {
        "windowed": make("sliding", "sliding"),
        "mixed": make("sliding", "full"),
        "full": make("full", "full"),
    }


def ids(count, seed):
    return random.Random(seed).choices(range(32, 127), k=count)


def test_the_plan_counts_only_the_window(kbit, models):
    def memory(name, context, *options):
        return kbit.json("inspect", *models[name], "--max-model-len", context, *options)["memory"]

    for context in (2016, 20000):
        assert memory("windowed", context)["cache"] == WINDOW_BYTES
        assert memory("mixed", context)["cache"] == (WINDOW_BYTES + context * TOKEN_BYTES) / 2
        assert memory("full", context)["cache"] == context * TOKEN_BYTES
    budget = ["--max-memory", memory("full", 2016)["total"]]
    fitting = [memory(name, 20000, *budget)["fitting_context"] for name in models]
    assert fitting == [20000, 2912, 2016]


def test_run_takes_no_more_memory_at_20000_tokens(kbit, models, figure):
    options = ["--raw", "--max-tokens", 2, "--threads", 1]
    short, long = (
        kbit.peak_memory("run", *models["windowed"], "x" * tokens, *options)
        for tokens in (2000, 20000)
    )
    figure(f"run with a window: {short / 1e6:.1f} MB at 2,000 tokens, {long / 1e6:.1f} at 20,000")
    assert long - short < SLACK_BYTES


def test_eval_takes_no_more_memory_with_a_longer_context(kbit, models, tmp_path, figure):
    (tmp_path / "text.txt").write_text("x" * 20000)
    options = ["--text", tmp_path / "text.txt", "--threads", 1]
    short, long = (
        kbit.peak_memory("eval", *models["windowed"], *options, "--context", tokens)
        for tokens in (2000, 20000)
    )
    figure(f"eval with a window: {short / 1e6:.1f} MB at 2,000 tokens, {long / 1e6:.1f} at 20,000")
    assert long - short < SLACK_BYTES


def test_serve_takes_no_more_memory_at_20000_tokens(kbit, models, figure):
    def resident(tokens):
        with serving(kbit, *models["windowed"], "--threads", 1) as server:
            server.complete(ids(tokens, 0), max_tokens=2)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024

    short, long = resident(2000), resident(20000)
    figure(f"serve with a window: {short / 1e6:.1f} MB at 2,000 tokens, {long / 1e6:.1f} at 20,000")
    assert long - short < SLACK_BYTES


def test_a_kv_cache_of_1120_tokens_serves_20000(kbit, models):
    options = ["--max-model-len", 20001, "--kv-cache-memory-bytes", WINDOW_BYTES]
    assert "holds 1120 tokens" in kbit.error("serve", *models["full"], "--port", 0, *options)
    with serving(kbit, *models["windowed"], *options) as server:
        assert server.ready["model"]["context"] == 20001
        assert server.complete(ids(20000, 0), max_tokens=1)["finish_reason"] == "length"
        assert server.metric("num_preemptions_total") == 0


@pytest.mark.parametrize(("name", "ranks"), [("windowed", 1), ("mixed", 1), ("mixed", 2)])
def test_prefixes_hit_and_change_no_answer(kbit, models, name, ranks):
    system = ids(1200, 0)
    first = system + ids(100, 1)
    # The same prompt again, a continuation, and another ending.
    prompts = [first, first, first + ids(50, 2), system + ids(20, 3)]

    def answers(*options):
        with serving(kbit, *models[name], "-tp", ranks, *options) as server:
            body = {"max_tokens": 8, "temperature": 0, "logprobs": 2}
            replies = [server.post(COMPLETIONS, prompt=prompt, **body) for prompt in prompts]
            assert server.is_idle()
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        return [reply["choices"] for reply in replies], cached

    # In one chunk, a prompt is computed before any of its blocks is freed.
    cold, _ = answers("--no-enable-prefix-caching", "--max-num-batched-tokens", 2048)
    assert answers() == (cold, [0, 1280, 1280, 1184])
