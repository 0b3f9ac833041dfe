"""Real models behind Anthropic's client."""

import pytest
from huggingface_hub import snapshot_download

from support.serving import serving

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Gives a city's temperature", "input_schema": CITY}
GREEDY = ["--override-generation-config", '{"temperature": 0}']


def ask(server, messages, **request):
    with server.anthropic.messages.stream(model="m", messages=messages, **request) as stream:
        return stream.get_final_message()


def with_result(messages, answer, text):
    result = {"type": "tool_result", "tool_use_id": answer.content[-1].id, "content": text}
    return [
        *messages,
        {"role": "assistant", "content": answer.content},
        {"role": "user", "content": [result]},
    ]


def test_text_prefill_and_a_required_call(kbit, smollm2):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(kbit, smollm2, *GREEDY) as server:
        whole = server.anthropic.messages.create(model="m", messages=question, max_tokens=12)
        assert "Paris" in whole.content[0].text
        assert ask(server, question, max_tokens=12).content[0].text == whole.content[0].text

        prefill = {"role": "assistant", "content": "The capital of France is"}
        continued = ask(server, [*question, prefill], max_tokens=12, stop_sequences=["."])
        assert (continued.content[0].text, continued.stop_sequence) == (" Paris", ".")

        choice = {"type": "tool", "name": "weather"}
        called = ask(server, question, max_tokens=60, tools=[WEATHER], tool_choice=choice)
        assert (called.stop_reason, list(called.content[0].input)) == ("tool_use", ["city"])
        after = ask(server, with_result(question, called, "17"), max_tokens=4, tools=[WEATHER])
        assert after.usage.cache_read_input_tokens > 0


def test_thinking_and_a_tool_round_trip(kbit):
    question = [{"role": "user", "content": "How warm is it in Oslo right now?"}]
    files = ["*.json", "*.jinja", "*.safetensors"]
    model = snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=files)
    with serving(kbit, model, *GREEDY) as server:
        sums = [{"role": "user", "content": "What is 12 + 30?"}]
        thought = ask(server, sums, max_tokens=1500, thinking={"type": "adaptive"})
        assert [block.type for block in thought.content] == ["thinking", "text"]
        assert "42" in thought.content[1].text

        request = {"max_tokens": 200, "tools": [WEATHER], "thinking": {"type": "disabled"}}
        called = ask(server, question, **request)
        assert (called.stop_reason, called.content[-1].input) == ("tool_use", {"city": "Oslo"})
        answer = ask(server, with_result(question, called, "17 degrees"), **request)
        assert answer.stop_reason == "end_turn"
        assert "17" in answer.content[-1].text
