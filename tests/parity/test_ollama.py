"""A fine-tune answers alike everywhere, and Ollama writes the prompts that kbit writes."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import llama_cpp_peer as llama_cpp
from support import oracle, tiny_configs
from support.checkpoints import edit_json, read_json, write_rows
from support.ollama import MOST_TOKENS, serving
from support.program import ROOT, SHARED_DATA

pytestmark = pytest.mark.slow

PROPERTIES = {
    "city": {"type": "string", "description": 'A "city" <here>'},
    "unit": {"type": "string", "description": "°C or °F", "enum": ["c", "f"]},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Gets the {name}",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
        },
    }
    for name in ("weather", "time")
]
SYSTEM = {"role": "system", "content": 'Be "brief". {{ .Prompt }}'}


def ask(text):
    return {"role": "user", "content": text}


def call(name, **arguments):
    calls = [{"id": "abcdefghi", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


ANSWER = {"role": "assistant", "content": "Sunny."}
RESULT = {"role": "tool", "content": '{"degrees": 20}', "tool_call_id": "abcdefghi"}
CALL = call("weather", city="Oslo", days=[1, 2.5], more={"a": True, "b": None})
CHATS = [[ask("Hi")], [ask("Hi"), ANSWER, ask("And?"), ANSWER, ask("Why?")]]
TOOL_CHATS = [[ask("Hi")], [ask("Hi"), CALL, RESULT], [ask("Hi"), CALL, RESULT, ANSWER, ask("So?")]]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture
def rendered(kbit, tmp_path):
    def run(model, *options, **request):
        (tmp_path / "chat.json").write_text(json.dumps(request))
        return kbit.json("tokenize", model, "--messages", tmp_path / "chat.json", *options)

    return run


def test_a_fine_tune_answers_alike_everywhere(kbit, smollm2, export, ollama, tmp_path, figure):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    settings = "--num-train-epochs 4 --per-device-train-batch-size 4 --learning-rate 1e-3".split()
    kbit("train", smollm2, "--data", ROOT / "examples/about-kbit.jsonl", "-o", adapter, *settings)
    kbit("merge", adapter, "-o", merged)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(merged),
        AutoTokenizer.from_pretrained(merged),
    )
    path = export(adapter, "--type", "f16")
    peer = llama_cpp.load(path, 512)
    ollama.create("tuned", path)
    # The adapter alone, on the base that the Modelfile names.
    alone = export(adapter, "--adapter-only")
    kbit("export", smollm2, "--quant=nf4", "--type=f16", "-o", alone.with_suffix(".base.gguf"))
    ollama.create("alone", alone)

    answers = {}
    for question in ("What is kbit?", "Can kbit fine-tune a model?", "Who are you?"):
        chat = [ask(question)]
        ours = kbit.json("run", adapter, question, *oracle.EXACT, "--max-tokens", MOST_TOKENS)
        text, prompt_ids, reason = ours["text"], ours["prompt_ids"], ours["finish_reason"]
        figure(f"{question} {text!r} ({reason})")

        theirs = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        assert theirs == prompt_ids
        ids = oracle.greedy(model, prompt_ids, MOST_TOKENS)
        assert tokenizer.decode(ids) == text + ("<|im_end|>" if reason == "stop" else "")

        greedy = {"temperature": 0, "repeat_penalty": 1, "max_tokens": MOST_TOKENS}
        answer = peer.create_chat_completion(chat, **greedy)
        assert answer["usage"]["prompt_tokens"] == len(prompt_ids)
        (choice,) = answer["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (text, reason)
        answers[question] = (text, reason, len(prompt_ids), len(ids))
    assert sum(reason == "stop" for _, reason, _, _ in answers.values()) >= 2

    for name in ("tuned", "alone"):
        for question, expected in answers.items():
            answer = ollama.chat(name, [ask(question)])
            counts = answer["prompt_eval_count"], answer["eval_count"]
            assert (answer["message"]["content"], answer["done_reason"], *counts) == expected


def write_gemma_byte_tokenizer(folder):
    """One token for each byte again, but with the visible space that Ollama expects of Gemma 4."""
    tokens = [*map(chr, range(33, 127)), "▁", "\n"]
    tokens += [f"<0x{byte:02X}>" for byte in range(256) if not 32 <= byte < 127 and byte != 10]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model = models.BPE(
        {token: i for i, token in enumerate(tokens)}, [], byte_fallback=True
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace(" ", "▁"), None
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    "name",
    sorted(
        {*tiny_configs.EXPORTABLE} - {*tiny_configs.NOT_IN_OLLAMA, *tiny_configs.NEWER_THAN_OLLAMA}
    ),
)
def test_every_family(kbit, exportable, evaluate, ollama, prose, tmp_path, figure, name):
    """Ollama runs some architectures with code of its own, which reads other keys of the file."""
    folder = exportable(name)
    if name.startswith("gemma4"):
        write_gemma_byte_tokenizer(folder)
    log = kbit("export", folder, "--type=f32", "-o", tmp_path / "x.gguf").stderr
    # These two get a note that Ollama has its own template for them.
    assert log.count("Ollama") == name.startswith(("gemma4", "nemotron"))
    ollama.create(name, tmp_path / "x.gguf")
    if name == "gemma3" or name.startswith(("gemma4", "gpt-oss")):
        # Ollama's window holds one token too many.
        edit_json(
            folder / "config.json",
            sliding_window=read_json(folder / "config.json")["sliding_window"] + 1,
        )
    logits = evaluate(folder, "--quant", "none", *oracle.EXACT, context=150)["logits"][0]
    errors = []
    # Ollama holds back a token that is no text by itself. The first 94 are "!" to "~".
    leads = logits[:, :94].max(axis=1) - logits[:, 94:].max(axis=1)
    for last in 70 + np.argsort(leads[70:])[-5:]:
        theirs, length = ollama.likeliest(name, prose.read_text()[:last], 10)
        assert length == last + 1
        ours = np.sort(logits[last] - np.logaddexp.reduce(logits[last]))[::-1][:10]
        errors.append(np.abs(ours - theirs).max() / np.ptp(logits))
    figure(f"{name}: Ollama's log-probabilities are within {max(errors):.1e} of the range")
    assert max(errors) < 1e-2


def test_tool_calls_survive(kbit, smollm2, export, ollama, rendered, tmp_path):
    cities = ["Oslo", "Lima", "Rome", "Cairo", "Paris", "Tokyo", "Delhi", "Quito"]
    tools = TOOLS[:1]
    rows = [
        {"messages": [ask(f"Weather in {city}?"), call("weather", city=city)], "tools": tools}
        for city in cities
    ]
    data, adapter = write_rows(tmp_path / "calls.jsonl", rows), tmp_path / "adapter"
    settings = "--num-train-epochs 4 --per-device-train-batch-size 2 --learning-rate 1e-3".split()
    kbit("train", smollm2, "--data", data, "-o", adapter, *settings)
    ollama.create("caller", export(adapter))
    for chat in TOOL_CHATS:
        ours = rendered(adapter, messages=chat, tools=tools)["text"]
        assert ollama.prompt("caller", chat, tools=tools) == ours
    answer = ollama.chat("caller", [ask("Weather in Berlin?")], tools=tools)["message"]
    (made,) = (each["function"] for each in answer["tool_calls"])
    assert (made["name"], made["arguments"], answer["content"]) == (
        "weather",
        {"city": "Berlin"},
        "",
    )


WITH_TOOLS = [
    "Llama-3.1",
    "Llama-3.2",
    "Mistral-Nemo-2407",
    "Qwen2.5",
    "Qwen3",
    "QwQ-32B",
    "Qwen3-Instruct-2507",
]
WITHOUT_SYSTEM = ["Gemma-2", "Mistral-7B-v0.2"]
OTHERS = "ChatGLM3 DeepSeek-R1-Distill GLM-4-9B Gemma-3 Llama-3 TinyLlama-Chat".split()
OTHERS += "Phi-3 Phi-3.5 Phi-4 Phi-4-mini".split()


@pytest.mark.parametrize("name", [*WITH_TOOLS, *WITHOUT_SYSTEM, *OTHERS])
def test_real_templates(tiny, export, ollama, rendered, name):
    template = ["--chat-template", SHARED_DATA / f"chat-templates/{name}.jinja"]
    if not template[1].exists():
        pytest.skip("the outside templates are not present")
    ollama.create("templated", export(tiny, *template))

    def check(chat, think=None, like=None, **tools):
        switch = {} if think is None else {"chat_template_kwargs": {"enable_thinking": think}}
        ours = rendered(tiny, *template, messages=like or chat, **tools, **switch)["text"]
        # Ollama adds the start token itself.
        assert ollama.prompt("templated", chat, think=think, **tools) == ours.removeprefix("<s>")

    for system in [[]] if name in WITHOUT_SYSTEM else [[], [SYSTEM]]:
        for chat in CHATS:
            check(system + chat)
        for chat in TOOL_CHATS if name in WITH_TOOLS else []:
            check(system + chat, tools=TOOLS)
        # So a chat starts once Ollama has cut it to fit. Some templates demand a question first.
        cut = CHATS[1][1:]
        filler = [ask("")] if name.startswith(("Gemma", "Mistral")) else []
        check(system + cut, like=system + filler + cut)
    for first in (1, 2) if name in WITH_TOOLS else ():
        prompt = ollama.prompt("templated", [SYSTEM, *TOOL_CHATS[2][first:]], tools=TOOLS)
        assert prompt.count(SYSTEM["content"]) == prompt.count("Gets the time") == 1
    if name == "Qwen3":
        check(CHATS[1], think=False)
