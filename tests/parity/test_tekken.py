"""Mistral's tekken.json as a model's only tokenizer file, and the chat format that it implies.

mistral-common needs an older NumPy than the other oracles, so the tests that call it skip unless it
was installed by hand.
"""

import json
import shutil
from importlib.resources import files

import pytest

from support.vocabularies import awkward_text, write_tekken

FUNCTION = {"name": "f", "arguments": '{"x": "é"}'}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": " Hi </s>"},
        {"role": "assistant", "content": "Hello. "},
        {"role": "user", "content": "Look"},
        {
            "role": "assistant",
            "tool_calls": [{"id": c * 9, "type": "function", "function": FUNCTION} for c in "ab"],
        },
        {"role": "tool", "tool_call_id": "a" * 9, "content": '{"y": 1}'},
        {"role": "tool", "tool_call_id": "b" * 9, "content": "no"},
    ],
    "tools": [{"type": "function", "function": {"parameters": {"type": "object"}, "name": "f"}}],
}

SYSTEM = "[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT]"
GREETING = "[INST] Hi </s>[/INST]Hello.</s>"
TOOLS = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "f", "description": "", '
    '"parameters": {"type": "object"}}}][/AVAILABLE_TOOLS]'
)
CALL_LIST = (
    '[TOOL_CALLS][{"name": "f", "arguments": {"x": "é"}, "id": "aaaaaaaaa"}, '
    '{"name": "f", "arguments": {"x": "é"}, "id": "bbbbbbbbb"}]</s>'
)
RESULTS = (
    '[TOOL_RESULTS]aaaaaaaaa[TOOL_CONTENT]{"y": 1}[/TOOL_RESULTS]'
    "[TOOL_RESULTS]bbbbbbbbb[TOOL_CONTENT]no[/TOOL_RESULTS]"
)
#: What mistral-common 1.13.1 makes of CHAT.
RENDERED = {
    "v3": f"<s>{GREETING}{TOOLS}[INST]Be brief.\n\nLook[/INST]{CALL_LIST}"
    '[TOOL_RESULTS]{"content": {"y": 1}, "call_id": "aaaaaaaaa"}[/TOOL_RESULTS]'
    '[TOOL_RESULTS]{"content": "no", "call_id": "bbbbbbbbb"}[/TOOL_RESULTS]',
    "v7": f"<s>{SYSTEM}{GREETING}{TOOLS}[INST]Look[/INST]{CALL_LIST}{RESULTS}",
    "v11": f"<s>{SYSTEM}{GREETING}{TOOLS}[INST]Look[/INST]"
    '[TOOL_CALLS]f[CALL_ID]aaaaaaaaa[ARGS]{"x": "é"}'
    '[TOOL_CALLS]f[CALL_ID]bbbbbbbbb[ARGS]{"x": "é"}</s>' + RESULTS,
    "v13": f"<s>{SYSTEM}{TOOLS}{GREETING}[INST]Look[/INST]"
    '[TOOL_CALLS]f[ARGS]{"x": "é"}[TOOL_CALLS]f[ARGS]{"x": "é"}</s>'
    '[TOOL_RESULTS]{"y": 1}[/TOOL_RESULTS][TOOL_RESULTS]no[/TOOL_RESULTS]',
}


@pytest.fixture
def render(kbit, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(CHAT))
    return lambda model: kbit.json("tokenize", model, "--messages", tmp_path / "chat.json")


def mistral_common(path):
    module = pytest.importorskip("mistral_common.tokens.tokenizers.mistral")
    return module.MistralTokenizer.from_file(path)


@pytest.mark.parametrize("version", RENDERED)
def test_the_chat_format(render, tmp_path, version):
    write_tekken(tmp_path, version)
    assert render(tmp_path)["text"] == RENDERED[version]


def test_an_unknown_version_has_no_chat_format(kbit, tmp_path):
    write_tekken(tmp_path, "v99")
    (tmp_path / "chat.json").write_text(json.dumps(CHAT))
    assert "template" in kbit.error("tokenize", tmp_path, "--messages", tmp_path / "chat.json")
    kbit("tokenize", tmp_path, "--prompt", "Hi")


def test_quantizing_keeps_the_file(render, quantize, tiny, tmp_path):
    others = shutil.ignore_patterns("tokenizer*", "chat_template*")
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=others)
    write_tekken(folder, "v7")
    assert render(quantize(folder)) == render(folder)


@pytest.mark.slow
@pytest.mark.parametrize("version", RENDERED)
def test_a_chat_has_the_ids_of_mistral_common(render, tmp_path, version):
    original = mistral_common(write_tekken(tmp_path, version))
    requests = pytest.importorskip("mistral_common.protocol.instruct.request")
    expected = original.encode_chat_completion(requests.ChatCompletionRequest.from_openai(**CHAT))
    assert render(tmp_path)["ids"] == expected.tokens


@pytest.mark.slow
def test_a_real_file_has_the_ids_of_mistral_common(kbit, prose, tmp_path):
    data = files(pytest.importorskip("mistral_common")) / "data"
    original = mistral_common(shutil.copy(data / "tekken_240911.json", tmp_path / "tekken.json"))
    # mistral-common never finds a special token in a text.
    text = prose.read_text() + awkward_text(1).replace("s>", "_")
    (tmp_path / "text").write_bytes(text.encode())
    ours = kbit.json("tokenize", tmp_path, "--text", tmp_path / "text")["ids"]
    assert ours == original.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
