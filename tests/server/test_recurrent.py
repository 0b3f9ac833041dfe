"""A hybrid model's snapshots spare a chat its history and change no answer, in bounded memory."""

import re
import shutil
from pathlib import Path

import pytest

from support.checkpoints import TEMPLATE, edit_json
from support.serving import CHAT, COMPLETIONS, serving

#: Two heads of 128 x 128, and the convolution's last three inputs, in float32.
SLOT_BYTES = 4 * (2 * 128 * 128 + 3 * 6 * 128)
#: Answers in lower-case letters are tokenized as they were generated.
LETTERS = {str(token): 100 for token in range(64, 90)}


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """A gated DeltaNet layer before an attention layer, and the former alone."""

    def make(*kinds):
        folder = shutil.copytree(tiny, tmp_path_factory.mktemp("recurrent") / "model")
        edit_json(
            folder / "config.json",
            model_type="qwen3_5_text",
            architectures=["Qwen3_5ForCausalLM"],
            num_hidden_layers=len(kinds),
            layer_types=[f"{kind}_attention" for kind in kinds],
            num_key_value_heads=2,
            head_dim=64,
            linear_num_key_heads=2,
            linear_num_value_heads=2,
            max_position_embeddings=4096,
        )
        # Like Qwen3.5's, the template leaves an earlier turn's `<think>` out.
        template = TEMPLATE + "{% if think %}<think>\n{% endif %}"
        edit_json(folder / "tokenizer_config.json", chat_template=template)
        return [folder, "--load-format", "dummy"]

    return {"hybrid": make("linear", "full"), "recurrent": make("linear")}


def chat_turns(server, think):
    """Each turn's log-probabilities, and how many tokens of earlier turns it computed again."""
    messages, known, answers, recomputed = [], 0, [], []
    for turn in range(3):
        messages.append({"role": "user", "content": f"Question {turn}, {think}. " * 5})
        reply = server.post(
            CHAT,
            messages=messages,
            max_tokens=40,
            seed=turn,
            logit_bias=LETTERS,
            logprobs=True,
            chat_template_kwargs={"think": think},
        )
        choice, usage = reply["choices"][0], reply["usage"]
        answers.append(choice["logprobs"])
        recomputed.append(known - usage["prompt_tokens_details"]["cached_tokens"])
        content = "Done." if think else choice["message"]["content"]
        messages.append({"role": "assistant", "content": content})
        known = usage["prompt_tokens" if think else "total_tokens"]
    return answers, recomputed


@pytest.mark.parametrize(("name", "ranks"), [("hybrid", 1), ("hybrid", 2), ("recurrent", 1)])
def test_a_chats_next_turn_skips_its_history_and_changes_no_answer(kbit, models, name, ranks):
    def chats(*options):
        with serving(kbit, *models[name], "-tp", ranks, *options) as server:
            results = [chat_turns(server, think) for think in (False, True)]
            assert server.is_idle()
        return results

    for (warm, recomputed), (cold, _) in zip(
        chats(), chats("--no-enable-prefix-caching"), strict=True
    ):
        assert warm == cold
        assert all(0 <= tokens < 48 for tokens in recomputed)


def test_choices_share_one_prefill_and_salts_share_nothing(kbit, models):
    with serving(kbit, *models["hybrid"]) as server:
        body = {"prompt": "x" * 119, "max_tokens": 3, "temperature": 0, "logprobs": 1}
        choices = server.post(COMPLETIONS, n=3, **body)["choices"]
        assert choices[0]["logprobs"] == choices[1]["logprobs"] == choices[2]["logprobs"]
        assert server.metric("prefix_cache_hits_total") == 2 * 96
        for cached in (0, 96):
            usage = server.post(COMPLETIONS, cache_salt="mine", **body)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == cached


def test_the_plan_counts_the_slots(kbit, models):
    def memory(context):
        return kbit.json("inspect", *models["recurrent"], "--max-model-len", context)["memory"]

    short, long = memory(1), memory(4096)
    assert (short["state_slots"], short["states"], short["cache"]) == (1, SLOT_BYTES, 0)
    assert (long["state_slots"], long["total"] - short["total"]) == (5, 4 * SLOT_BYTES)
    refusal = kbit.error("run", *models["recurrent"], "Hi", "--max-memory", short["total"] - 1)
    assert "140 kB for one sequence's recurrent state" in refusal


def test_the_slots_bound_the_batch(kbit, models):
    options = ["--kv-cache-memory-bytes", 2 * SLOT_BYTES]
    with serving(kbit, *models["recurrent"], *options) as server:
        assert "room for 2 sequences at once" in server.log()
        reply = server.post(COMPLETIONS, prompt="Hi", n=5, max_tokens=4, temperature=0)
        assert [choice["text"] for choice in reply["choices"]] == 5 * [reply["choices"][0]["text"]]
        assert server.metric("num_preemptions_total") == 0


def test_unused_slots_take_no_memory(kbit, models):
    def resident(sequences):
        with serving(kbit, *models["recurrent"], "--max-num-seqs", sequences) as server:
            server.complete(max_tokens=70, ignore_eos=True)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024

    assert resident(256) - resident(1) < 100 * SLOT_BYTES
