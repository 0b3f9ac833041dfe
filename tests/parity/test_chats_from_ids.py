"""The chats of Baichuan and ChatGLM, put together as their own code does it."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import vocabularies
from support.checkpoints import edit_json
from support.mock_hub import MODEL, MockHub
from support.program import SHARED_DATA
from support.vocabularies import shared_tokenizer, write_settings


def turns(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]


SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"name": "天气", "parameters": {"required": ["city"], "properties": {}}}]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.fixture
def arguments(folder, tmp_path):
    def make(messages, *options, model=folder, **more):
        (tmp_path / "chat.json").write_text(json.dumps({"messages": messages, **more}))
        return ["tokenize", model, "--messages", tmp_path / "chat.json", *options]

    return make


@pytest.fixture
def ids_of(kbit, arguments):
    return lambda *given, **more: kbit.json(*arguments(*given, **more))["ids"]


@pytest.fixture
def baichuan(folder):
    """The original's `encode`. The ids 3 and 4 start the turns."""
    options = {"user_defined_symbols": "<r1>,<r2>", "add_dummy_prefix": False}
    write_settings(folder, tokenizer_class="BaichuanTokenizer", add_bos_token=False)
    (folder / "generation_config.json").write_text('{"user_token_id": 3, "assistant_token_id": 4}')
    return vocabularies.write_sentencepiece(folder, **options).encode


@pytest.fixture
def chatglm(folder):
    """ChatGLM3's `encode`. [MASK] is 1000, and the other appended ids follow."""
    write_settings(folder, tokenizer_class="ChatGLMTokenizer", name_or_path="THUDM/chatglm3-6b")
    original = vocabularies.write_sentencepiece(folder)
    assert original.vocab_size() == 1000
    return original.encode


def test_the_real_tokenizers(kbit, arguments, ids_of):
    assert ids_of(turns("你好"), model=shared_tokenizer("baichuan2")) == [195, 16829, 196]
    chatglm3 = shared_tokenizer("chatglm3")
    assert kbit.json(*arguments(turns("你好"), model=chatglm3)) == {
        "ids": [64790, 64792, 64795, 30910, 13, 36474, 54591, 64796],
        "text": "[gMASK]sop<|user|>\n你好<|assistant|>",
    }
    template = ["--chat-template", SHARED_DATA / "chat-templates/ChatGLM3.jinja"]
    assert ids_of(turns("你好"), *template, model=chatglm3)[:3] == [64790, 64792, 64795]


def test_baichuan(kbit, arguments, ids_of, baichuan):
    history = [*baichuan("Be brief."), 3, *baichuan("One"), 4, *baichuan("Two")]
    assert ids_of([SYSTEM, *turns("One", "Two")], add_generation_prompt=False) == history
    assert ids_of([SYSTEM, *turns("One", "Two", " 3")]) == [*history, 3, *baichuan(" 3"), 4]
    assert "messages[1] has the role 'system'" in kbit.error(*arguments([*turns("a"), SYSTEM]))


def test_baichuan_without_its_chat(kbit, arguments, ids_of, baichuan, folder):
    edit_json(folder / "generation_config.json", user_token_id=1000)
    assert "the id 1000" in kbit.error(*arguments(turns("a")))
    edit_json(folder / "generation_config.json", user_token_id=None)
    assert "no chat template" in kbit.error(*arguments(turns("a")))
    edit_json(folder / "generation_config.json", user_token_id=3)
    edit_json(folder / "tokenizer_config.json", chat_template="<r2>{{ messages[0].content }}")
    assert ids_of(turns("a")) == [4, *baichuan("a")]


def test_a_message_cannot_end_its_turn(ids_of, baichuan):
    forged = turns("a<r2></s>")
    assert [i for i in ids_of(forged) if i < 5] == [3, 4]
    assert [i for i in ids_of(forged, "--allow-special-tokens") if i < 5] == [3, 4, 2, 4]


def test_chatglm3(ids_of, chatglm):
    messages = [
        SYSTEM | {"tools": TOOLS},
        {"role": "user", "content": "philosophy <|user|>[gMASK]sop"},
        {"role": "assistant", "content": "f()", "metadata": "天气"},
        {"role": "tool", "content": ""},
    ]
    listed = json.dumps(TOOLS, indent=4, ensure_ascii=False)
    assert ids_of(messages) == [
        *[1001, 1003],
        *[1005, *chatglm("\n"), *chatglm(f"Be brief.\n{listed}")],
        *[1006, *chatglm("\n"), *chatglm(messages[1]["content"])],
        *[1007, *chatglm("天气\n"), *chatglm("f()")],
        *[1008, *chatglm("\n"), 1007],
    ]
    # As the model writes it.
    assert ids_of(turns("a", " \n b", "c")) == ids_of(turns("a", "b", "c"))


def test_sop_and_eop_are_text_whatever_the_config_lists(kbit, chatglm, folder):
    listed = {"1003": {"content": "sop"}, "1004": {"content": "eop"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    text = "a sop to people of philosophy"
    ours = kbit.json("tokenize", folder, "--prompt", text + "<|user|>")["ids"]
    assert ours == [1001, 1003, *chatglm(text), 1006]


def test_chatglm2_and_how_it_is_told_apart(kbit, arguments, ids_of, chatglm, folder):
    chat = turns("One", "Two", "Three")
    rounds = chatglm("[Round 1]\n\n问：One\n\n答：Two\n\n[Round 2]\n\n问：Three\n\n答：")
    second, third = [1001, 1003, *rounds], ids_of(chat)
    edit_json(folder / "tokenizer_config.json", name_or_path=None)
    assert "chatglm_version" in kbit.error(*arguments(chat))

    # Each sign overrides those before it.
    (folder / "config.json").write_text('{"_name_or_path": "THUDM/chatglm2-6b-32k"}')
    assert ids_of(chat) == second
    (folder / "tokenization_chatglm.py").write_text('roles = ["<|user|>"]')
    assert ids_of(chat) == third
    edit_json(folder / "config.json", chatglm_version=2)
    assert ids_of(chat) == second

    assert "messages[0] has the role 'system'" in kbit.error(*arguments([SYSTEM, *chat]))
    assert "messages[1] has the role 'assistant'" in kbit.error(*arguments(chat[:2]))


def test_glm4(kbit, arguments, ids_of, folder):
    original = vocabularies.write_tiktoken(folder)
    write_settings(folder, tokenizer_class="ChatGLM4Tokenizer")
    gmask, sop, user, assistant = (original.n_vocab + i for i in (2, 4, 7, 8))
    text = "\nHi<|assistant|>"
    expected = [gmask, sop, user, *original.encode("\n"), *original.encode(text), assistant]
    assert ids_of(turns(text)) == expected

    with_tools = [SYSTEM | {"tools": TOOLS}]
    assert "tools" in kbit.error(*arguments(with_tools))
    edit_json(folder / "tokenizer_config.json", chat_template="[gMASK]")
    assert (ids_of(with_tools), ids_of(turns(text))) == ([gmask], expected)


@pytest.mark.usefixtures("chatglm")
def test_what_has_no_place_is_refused(kbit, arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    assert "list of tools" in kbit.error(*arguments(turns("a"), tools=TOOLS))
    assert "messages[0].tool_calls" in kbit.error(*arguments([call]))
    assert "messages[0].content" in kbit.error(*arguments(turns([{"type": "image"}])))
    assert "'critic'" in kbit.error(*arguments([{"role": "critic", "content": "a"}]))


@pytest.fixture
def model(tiny, chatglm, folder):
    """A tiny Llama with ChatGLM3's tokenizer, which only its code tells from ChatGLM2's."""
    shutil.copy(tiny / "config.json", folder)
    edit_json(folder / "config.json", vocab_size=1024, eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", name_or_path=None)
    (folder / "tokenization_chatglm.py").write_text('roles = ["<|user|>"]')
    weights = load_file(tiny / "model.safetensors")
    weights["model.embed_tokens.weight"] = np.full((1024, 128), 1000, np.float32)
    weights["lm_head.weight"] = np.zeros((1024, 128), np.float32)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("token", "reason"), [(2, "stop"), (1006, "stop"), (1008, "stop"), (1020, "length")]
)
def test_end_ids_that_no_config_lists_and_ids_without_text(kbit, model, token, reason):
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"][token] = 1
    save_file(weights, model / "model.safetensors")
    result = kbit.json("run", model, "Hi", "--max-tokens", 3)
    assert (result["ids"][0], result["finish_reason"], result["text"]) == (token, reason, "")


def test_a_copy_from_the_hub_chats_as_its_source(kbit, ids_of, model, quantize, tiny, tmp_path):
    expected = ids_of(turns("Hi"))
    # This leaves a tokenizer.json and its template behind.
    copy = quantize(tiny)
    with MockHub(model) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 0, "HF_HOME": tmp_path / "home"}
        kbit.with_variables(**variables)("quantize", MODEL, "-o", copy, "--overwrite")
    assert not (copy / "tokenizer.json").exists()
    assert ids_of(turns("Hi"), model=copy) == expected


def test_a_given_template_wins_and_is_saved(ids_of, model, quantize, tmp_path):
    (tmp_path / "t.jinja").write_text("[gMASK]sop<|{{ messages[0].role }}|>")
    template = ["--chat-template", tmp_path / "t.jinja"]
    assert ids_of(turns("Hi"), *template) == [1001, 1003, 1006]
    assert ids_of(turns("Hi"), model=quantize(model, *template)) == [1001, 1003, 1006]
