"""A server with a draft model."""

from concurrent.futures import ThreadPoolExecutor

from support.serving import serving, write_adapter

SCHEMA = {"type": "array", "items": {"enum": ["left", "right"]}, "minItems": 5, "maxItems": 5}
TOOL = {"type": "function", "function": {"name": "go", "parameters": {"type": "object"}}}
BODIES = [
    {},
    {"model": "a", "temperature": 0.7, "seed": 1},
    {"logprobs": True, "top_logprobs": 2, "frequency_penalty": 0.3, "logit_bias": {"7": 2}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    {"tools": [TOOL], "tool_choice": "required"},
    {"stop": ["a", "b", "c"], "cache_salt": "salt"},
]


def answers_of(server):
    def answer(body):
        choice = server.chat(max_tokens=48, **body)
        for call in choice["message"].get("tool_calls") or []:
            del call["id"]
        return choice

    with ThreadPoolExecutor(2) as pool:
        return [*map(answer, BODIES), *pool.map(answer, BODIES)]


def test_answers_stay_the_same_and_drafts_are_counted(kbit, deep, tiny, tmp_path):
    adapter = write_adapter(tmp_path / "a", deep, 2, 0)
    options = ["--threads", 1, "--lora-modules", f"a={adapter}"]
    with serving(kbit, deep, *options, "--no-speculative") as server:
        expected = answers_of(server)
        assert server.metric("spec_decode_num_draft_tokens_total") == 0
    with serving(kbit, deep, *options, "--draft-model", tiny) as server:
        assert answers_of(server) == expected
        drafts, tokens, accepted = (
            server.metric(f"spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
        first = server.metric("spec_decode_num_accepted_tokens_per_pos_total", position="0")
        assert 0 < first <= drafts <= tokens
        assert first <= accepted <= tokens
