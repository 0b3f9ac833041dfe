"""The conventions that every command's options follow."""

import json
import re

import pytest

COMMANDS = "run eval inspect quantize train plot merge export serve tokenize bench doctor".split()
NESTED_FP4 = '{"load_in_4bit":true,"bnb_4bit_quant_type":"fp4","bnb_4bit_use_double_quant":true}'


@pytest.fixture
def run(kbit, tiny):
    """The JSON result of a short answer, under some more options."""
    return lambda *options: kbit.json("run", tiny, "Hi", "--max-tokens", 8, *options)


def test_version(kbit):
    assert re.fullmatch(r"kbit \d+\.\d+\.\d+\n", kbit("--version").stdout)


def test_help_lists_the_commands(kbit):
    assert re.findall(r"^  (\w+)", kbit("--help").stdout, re.MULTILINE) == [*COMMANDS, "completion"]


def test_no_command_is_wrong_usage(kbit):
    assert "Usage: kbit COMMAND" in kbit(status=2).stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_of_a_command(kbit, command):
    page = kbit(command, "--help").stdout
    assert f"Usage: kbit {command}" in page
    assert page == kbit("help", command).stdout == kbit(command, "--nonsense", "-h").stdout
    assert max(map(len, page.partition("Examples:")[0].splitlines())) <= 80


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("tokenise", "did you mean tokenize?"),
        ("run m --temprature 1", "did you mean --temperature?"),
        ("run m --temp 1", "did you mean --temperature?"),
        ("run m -n 3", "kbit run --help"),
        ("run m --no_dobule_quant", "did you mean --no-double-quant?"),
        ("run m -threads 2", "did you mean --threads?"),
        ("train m --batch-size 3", "use --per-device-train-batch-size"),
        ("run m --zzzzzzzz", "kbit run --help"),
        ("run m --no-threads", "unknown option --no-threads"),
        ("run", "MODEL is missing"),
        ("run m two words", "unexpected argument 'words'"),
        ("run m --threads", "--threads needs a value"),
        ("run m --system --json", "--system needs a value"),
        ("run m --threads two", "--threads takes a whole number"),
        ("run m --threads 1.5", "not '1.5'"),
        ("run m --threads 99999999999", "not '99999999999'"),
        ("run m --max-tokens -3", "not '-3'"),
        ("run m --top-p 1.5", "from 0 to 1"),
        ("run m --temperature nan", "not 'nan'"),
        ("run m --temperature 1e39", "from 0 to 3.4"),
        ("run m --repetition-penalty 0", "above 0"),
        ("run m --stop=", "--stop is empty"),
        ("run m --bnb_4bit_compute_dtype bfloat16", "use --compute-dtype"),
        ("run m --bnb-4bit-use-double-quant", "use --double-quant"),
        ("run m --llm-int8-skip-modules a b", "use --skip-modules"),
        ("run m --seed -1", "--seed takes"),
        ("run m --raw=maybe", "true or false"),
        ("run m --quant q4", "nf4|fp4|int8|none"),
        ("run m --quant-block-size 48", "32|64|128"),
        ("run m --int8-threshold -1", "at least 0"),
        ("run m --skip-modules ,", "takes names"),
        ("run m --compute-dtype int8", "auto|float32|bfloat16|float16"),
        ("run m --context 64", "unknown option --context"),
        ("quantize m", "-o DIR"),
        ("run m --revision=", "--revision is empty"),
        ("run m --max-memory 4XB", "4GiB"),
        ("run m --max-memory 0", "4GiB"),
        ("run m --max-memory 99999999999TB", "4GiB"),
        ('run m --device-map {"lm_head":"cpu"}', "one device"),
        ("eval m", "--text FILE"),
        ("tokenize m", "--prompt TEXT"),
        ("bench m --prompt-tokens 0 --max-tokens 0", "nothing to time"),
    ],
)
def test_wrong_usage_is_explained(kbit, words, expected):
    assert expected in kbit.usage_error(*words.split())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--quant none", "--load-in-4bit"),
        ("--quant none", "--double-quant"),
        ("--quant none", "--quantization bitsandbytes"),
        ("--quant none", "--load-format bitsandbytes"),
        ("--quant nf4", "--no-load-in-4bit"),
        ("--quant nf4", "--bnb-4bit-quant-type fp4"),
        ("--load-in-4bit", "--load-in-8bit"),
        ("--quant int8", "--double-quant"),
        ("--quant fp4", "--load-in-8bit"),
        ("--quant w4a16", "--double-quant"),
        ("--quant w4a16", "--load-in-4bit"),
        ("--quant w4a16", "--quantization fp8"),
        ("--quant fp8", "--load-in-8bit"),
        ("--quant fp8", "--load-format bitsandbytes"),
        ("--no-double-quant", "--use-bnb-nested-quant"),
        ("--dtype float32", "--torch-dtype bfloat16"),
        ("--device reference", "--device-map cpu"),
        ("--threads 1", "--threads 2"),
        ("--raw", "--no-raw"),
        ("--raw", "--system x"),
        ("--raw", "--chat-template x"),
    ],
)
def test_contradictions_name_both_options(kbit, first, second):
    for options in (f"{first} {second}", f"{second} {first}"):
        message = kbit.usage_error("run", "m", "Hi", *options.split())
        assert "contradicts" in message
        assert first.split()[0] in message
        assert second.split()[0] in message


@pytest.mark.parametrize(
    "words",
    [
        "train m --loss-type dft",
        "train m --label-smoothing-factor 0.1",
    ],
)
def test_what_is_not_built_is_refused_by_name(kbit, words):
    words = words.split()
    message = kbit.usage_error(*words)
    assert "not supported yet" in message
    assert words[2 if len(words) > 1 else 0] in message


def test_asking_for_what_kbit_does_anyway_is_accepted(run):
    options = "--no-speculative -tp 1 --quant-block-size 64 --quantize-head false --device-map auto"
    assert run(*options.split())["ids"] == run()["ids"]


def test_harmless_options_of_other_tools_get_a_note(kbit, tiny):
    options = ["--trust-remote-code", "--enforce-eager", "--max-lora-rank", 64]
    result = kbit("run", tiny, "Hi", "--max-tokens", 1, *options)
    assert re.findall(r"note: (\S+) has no effect", result.stderr) == options[:3]


@pytest.mark.parametrize(
    ("options", "quant", "nested"),
    [
        ("", "nf4", True),
        ("--no-double-quant", "nf4", False),
        ("--no_double_quant", "nf4", False),
        ("--double_quant False", "nf4", False),
        ("--double-quant=false", "nf4", False),
        ("--double-quant true", "nf4", True),
        ("--quant=none --quant none", "none", False),
        ("--load-in-4bit", "nf4", False),
        ("--load_in_4bit --bnb_4bit_quant_type nf4 --use_bnb_nested_quant", "nf4", True),
        ("--load-in-4bit false --bnb-4bit-quant-type nf4", "none", False),
        ("--load-in-8bit false", "nf4", True),
        ("--quantization bitsandbytes --load-format bitsandbytes", "nf4", True),
        ("--quantization bitsandbytes --quant int8", "int8", False),
        ("--quant fp4", "fp4", True),
        ("--bnb-4bit-quant-type fp4 --load-in-4bit", "fp4", False),
        ("--load-in-8bit", "int8", False),
        ("--load-in-8bit --no-load-in-4bit --no-use-bnb-nested-quant", "int8", False),
        # BitsAndBytesConfig has defaults of its own.
        ('--quantization-config {"load_in_4bit":true}', "fp4", False),
        ('--quantization-config {"load_in_8bit":true}', "int8", False),
        # What TRL's switch implies gives way to it.
        (f"--load-in-4bit --quantization-config {NESTED_FP4}", "fp4", True),
        ('--load-in-4bit --quantization-config {"load_in_4bit":true}', "nf4", False),
        ('--no-load-in-4bit --quantization-config {"load_in_8bit":true}', "int8", False),
    ],
)
def test_spellings_of_quantization(run, options, quant, nested):
    model = run(*options.split())["model"]
    assert (model["quant"], model["double_quant"]) == (quant, nested)


@pytest.mark.parametrize(
    ("switch", "config"),
    [("--load-in-4bit", '{"load_in_8bit":true}'), ("--no-load-in-4bit", NESTED_FP4)],
)
def test_a_switch_that_contradicts_a_config_is_named(kbit, tiny, switch, config):
    message = kbit.error("inspect", tiny, switch, "--quantization-config", config)
    assert message.startswith(f"{switch} contradicts --quantization-config")


@pytest.mark.parametrize("switch", ["load_in_4bit", "load_in_8bit"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bnb_4bit_compute_dtype", "int8"),
        ("bnb_4bit_quant_type", "q4"),
        ("bnb_4bit_quant_storage", "bytes"),
        ("bnb_4bit_use_double_quant", "yes"),
        ("llm_int8_threshold", -1),
    ],
)
def test_every_key_of_a_config_is_checked(kbit, tiny, switch, key, value):
    config = json.dumps({switch: True, key: value})
    assert f"'{key}' in --quantization-config" in kbit.error(
        "inspect", tiny, "--quantization-config", config
    )


def test_keys_for_the_other_width_get_a_note(kbit, tiny):
    keys = {"bnb_4bit_quant_type": "nf4", "llm_int8_threshold": 3}
    for switch, unused in zip(["load_in_8bit", "load_in_4bit"], keys, strict=True):
        config = json.dumps({switch: True} | keys)
        log = kbit("inspect", tiny, "--quantization-config", config).stderr
        assert re.findall(r"note: (\S+) has no effect", log) == [unused]


def test_a_four_bit_type_without_four_bits_gets_a_note(kbit, tiny):
    result = kbit("inspect", tiny, "--load-in-8bit", "--bnb-4bit-quant-type", "fp4")
    assert "note: --bnb-4bit-quant-type fp4 has no effect" in result.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["q_proj", "up_proj"],
        ["q_proj,up_proj"],
        ["q_proj,", "up_proj"],
        [" q_proj up_proj "],
        ["q_proj", "--skip_modules=up_proj"],
    ],
)
def test_names_are_separated_by_commas_or_spaces(storages, tiny, words):
    stored = storages(tiny, "--skip-modules", *words)
    skipped = {name.split(".")[-1] for name in stored if "_proj" in name and stored[name] != "nf4"}
    assert skipped == {"q_proj", "up_proj"}


def test_each_compute_type_has_arithmetic_of_its_own(kbit, tiny):
    losses = set()
    for name in ("auto", "float32", "bfloat16", "float16"):
        result = kbit.json("eval", tiny, "--text", tiny / "config.json", "--compute-dtype", name)
        assert result["model"]["compute_dtype"] == name
        losses.add(result["loss"])
    assert len(losses) == 4
    assert max(losses) - min(losses) < 0.01


def test_names_from_trl(kbit, tiny):
    options = ["--model_name_or_path", tiny, "--torch_dtype", "half", "--device_map", '{"": "cpu"}']
    model = kbit.json("run", *options, "Hi", "--max-new-tokens", 1)["model"]
    assert (model["dtype"], model["device"]) == ("float16", "cpu")


def test_sizes_are_decimal_or_binary(kbit, tiny):
    for size, shown in [
        ("1kB", "1 kB"),
        ("1KiB", "1.02 kB"),
        ("0.002 mb", "2 kB"),
        ("3000", "3 kB"),
    ]:
        assert shown in kbit.error("run", tiny, "Hi", "--max-tokens", 1, "--max-memory", size)


@pytest.mark.parametrize("prompt", ["-5", "---", "- a list, of words", "-a sentence", "no"])
def test_text_is_not_taken_for_an_option(kbit, tiny, prompt):
    result = kbit.json("run", tiny, "--max-tokens", 1, "--raw", prompt)
    assert len(result["prompt_ids"]) == 1 + len(prompt)


def test_two_dashes_end_the_options(kbit, tiny):
    result = kbit("run", tiny, "--json", "--raw", "--max-tokens", 1, "--", "--help")
    assert len(json.loads(result.stdout)["prompt_ids"]) == 1 + len("--help")


def test_quiet_leaves_only_the_result(kbit, tiny):
    result = kbit("run", tiny, "Hi", "--max-tokens", 4, "--trust-remote-code", "-q")
    assert (len(result.stdout), result.stderr) == (5, "")
