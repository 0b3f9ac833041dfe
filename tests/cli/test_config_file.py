"""--config FILE"""

import json

import pytest


@pytest.fixture
def config(tmp_path):
    def write(content, name="options.yaml"):
        (tmp_path / name).write_text(content, "utf-8")
        return ["--config", tmp_path / name]

    return write


def test_yaml_json_and_the_command_line_agree(kbit, tiny, config):
    typed = ["--max-tokens", 20, "--temperature", 0.9, "--seed", 7, "--system", "1.50"]
    expected = kbit.json("run", tiny, "Hi 😀", *typed, "--no-double-quant", "--stop", "aaa", "b,c")
    yaml = f"""
        model_name_or_path: {tiny}
        prompt: Hi 😀
        max-tokens: 20
        temperature: 9e-1
        seed: 7
        system: 1.50
        load_in_4bit: yes
        stop: [aaa, "b,c"]
        adapter: null
    """
    as_json = {
        "model": str(tiny),
        "prompt": "Hi 😀",
        "max_tokens": 20,
        "temperature": 0.9,
        "seed": 7,
        "system": "1.50",
        "double_quant": False,
        "stop": ["aaa", "b,c"],
        "adapter": None,
    }
    for file in (config(yaml), config(json.dumps(as_json), "options.json")):
        result = kbit.json("run", *file)
        # How much is drafted depends on the measured times.
        timed = dict.fromkeys(["seconds", "draft_tokens", "accepted_tokens"])
        assert result | timed == expected | timed


def test_the_command_line_wins_under_any_name(kbit, tiny, config):
    file = config("model: other\nmax_tokens: 9\nload_in_4bit: true\nuse_bnb_nested_quant: true")
    result = kbit.json("run", tiny, "Hi", *file, "--max-tokens", 2, "--quant", "none")
    assert (len(result["ids"]), result["model"]["quant"]) == (2, "none")


@pytest.mark.parametrize(
    ("content", "typed", "quant"),
    [
        ("quant: none", "--quantization bitsandbytes", "nf4"),
        ("quantization: bitsandbytes", "--quant none", "none"),
        ("double_quant: true", "--load-in-8bit", "int8"),
        ("load_in_8bit: true", "--quant fp4", "fp4"),
    ],
)
def test_the_command_line_chooses_the_format(kbit, tiny, config, content, typed, quant):
    assert kbit.json("inspect", tiny, *config(content), *typed.split())["model"]["quant"] == quant


def test_a_quantization_config_is_a_mapping_a_file_or_text(storages, tiny, config, tmp_path):
    settings = {"load_in_8bit": True, "llm_int8_skip_modules": ["lm_head", "mlp"]}
    (tmp_path / "bnb.json").write_text(json.dumps(settings))
    yaml = """
        quantization_config:
          load_in_8bit: true
          llm_int8_skip_modules: [lm_head, mlp]
    """
    expected = storages(tiny, "--quant", "int8", "--skip-modules", "mlp")
    for options in (
        config(yaml),
        config(json.dumps({"quantization_config": settings}), "options.json"),
        ["--quantization-config", tmp_path / "bnb.json"],
        ["--quantization-config", json.dumps(settings)],
    ):
        assert storages(tiny, *options) == expected


def test_a_typed_list_replaces_that_of_the_file(kbit, tiny, config):
    run = ["run", tiny, "Hi", "--max-tokens", 6]
    whole = kbit.json(*run)["text"]
    file = config(f"stop: [{json.dumps(whole[0])}]")
    assert kbit.json(*run, *file)["text"] == ""
    assert kbit.json(*run, *file, "--stop", "é")["text"] == whole


def test_a_mapping_keeps_its_types(kbit, tiny, config, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ [a, b, c, d] | tojson }}")
    (tmp_path / "chat.json").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    file = config("chat_template_kwargs: {a: False, b: 'false', c: 2, d: [x, null]}")
    chat = ["--messages", tmp_path / "chat.json", "--chat-template", tmp_path / "t.jinja"]
    assert kbit.json("tokenize", tiny, *chat, *file)["text"] == '[false, "false", 2, ["x", null]]'


@pytest.mark.parametrize(
    ("content", "status", "expected"),
    [
        ("max_tokns: 3", 2, "did you mean --max-tokens?"),
        ("threads: many", 2, "threads in "),
        ("threads: [1, 2]", 2, "one value"),
        ("quant: none\nload_in_4bit: true", 2, "contradicts"),
        ("quant_search: perhaps", 2, "quant_search in "),
        ("config: options.yaml", 2, "another config file"),
        ("a: b\nc: [", 1, "not valid YAML"),
        ("- threads", 1, "not one mapping"),
        ("chat_template_kwargs: &loop {a: *loop}", 1, "levels"),
    ],
)
def test_mistakes_name_the_file(kbit, config, content, status, expected):
    message = kbit.error("run", "m", "Hi", *config(content), status=status)
    assert expected in message
    assert "options.yaml" in message


def test_all_mistakes_are_listed_at_once(kbit, config):
    file = config("max_tokns: 3\nthreads: many\nstop: a\nquant_search: perhaps")
    first, *lines = kbit.usage_error("run", "m", "Hi", *file).splitlines()
    assert "3 keys" in first
    assert "options.yaml" in first
    for line, key in zip(lines, ["max_tokns", "quant_search", "threads"], strict=True):
        assert key in line


@pytest.mark.parametrize(
    "line",
    ["seed:\xa01", "seed\xa0: 1", "seed: \xa01", "seed: 1\xa0", "\xa0seed: 1", "stop:\xa0\n  - a"],
)
@pytest.mark.parametrize("rest", ["", "\nthreads: 1"])
def test_a_no_break_space_is_named(kbit, config, line, rest):
    message = kbit.error("run", "m", "Hi", *config(f"max_tokens: 1\n{line}{rest}"))
    assert "line 2 " in message
    assert "no-break space" in message


def test_a_no_break_space_in_text_stays(kbit, tiny, config):
    file = config("prompt: |-\n  Question\xa0: 1\xa0€")
    assert kbit.json("tokenize", tiny, *file)["text"].endswith("Question\xa0: 1\xa0€")


def test_a_chat_template_may_be_text(kbit, tiny, config, train, quantize):
    template = (
        "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]\n{% endif %}{# " + "long " * 900 + "#}"
    )
    file = config(f"use_peft: true\nchat_template: {json.dumps(template)}")
    rows = [{"question": "Open?", "answer": "Until six."}]
    for folder in train("out", *file, rows=rows), quantize(tiny, "--chat-template", template):
        assert (folder / "chat_template.jinja").read_text() == template
    chat = ["run", tiny, "Hi", "--max-tokens", 1, "--chat-template"]
    assert len(kbit.json(*chat, template)["prompt_ids"]) == len("[user]\nHi$[assistant]\n")
    assert "--chat-template cannot be used" in kbit.error(*chat, "{% for")


def test_a_missing_file(kbit, tmp_path):
    assert "absent.yaml" in kbit.error("doctor", "--config", tmp_path / "absent.yaml")
