"""Keywords are checked, and the type hints tell the truth."""

import inspect
import typing

import pytest
from safetensors.numpy import load_file

import kbit
from kbit import _native, options
from support.program import ROOT

TYPES = _native.keyword_types()


@pytest.mark.parametrize("name", TYPES)
def test_the_hints_list_the_native_keywords(name):
    hinted = typing.get_type_hints(getattr(options, name)).keys()
    assert {key for key, kind in TYPES[name].items() if kind != "other"} <= hinted
    assert hinted <= TYPES[name].keys()


def test_the_aliases_of_the_command_line_are_keywords(tiny, model, rows, tmp_path):
    with kbit.load(tiny, quantization="bitsandbytes", device_map={"": "cpu"}) as loaded:
        assert (loaded.quant, loaded.info.device) == ("nf4", "cpu")
    aliases = {"overwrite_output_dir": True, "evaluation_strategy": "no", "max_seq_length": 16}
    trl = {"report_to": [], "per_device_eval_batch_size": 4, "loss_type": "nll"}
    assert kbit.train(model, rows[:2], tmp_path, **aliases, **trl).steps == 1


def test_a_field_s_value_for_unset_is_accepted(tiny):
    kbit.load(tiny, max_model_len=0, revision="", quant="", skip_modules=[]).close()
    kbit.load(tiny, skip_modules="").close()


def test_a_size_of_the_wrong_type_is_a_type_error(tiny):
    with pytest.raises(kbit.KeywordError, match="a size such as"):
        kbit.load(tiny, max_memory={0: "4GB"})


def test_a_comma_in_a_regular_expression_does_not_split_it(model, rows, tmp_path):
    kbit.train(
        model,
        rows[:2],
        tmp_path,
        lora_target_modules=[r".*\.[0-9]{1,2}\.mlp\.up_proj"],
        train_untrained_tokens=False,
    )
    names = load_file(tmp_path / "adapter_model.safetensors")
    assert {name.split(".")[-3] for name in names} == {"up_proj"}


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda m, t, p: m.perplexity("a b", context=10**6), "context is 1000000"),
        (lambda m, t, p: kbit.load(t, max_memory="1kB"), "(max_memory=)"),
        (lambda m, t, p: kbit.load(t, quant="none", quantize_head=True), "quantize_head=True appl"),
        (lambda m, t, p: kbit.merge(t, p, into="original"), 'into="original"'),
        (lambda m, t, p: kbit.train(m, [{"text": "ab"}], p, save_steps=1.5), "save_steps is 1.5"),
        (
            lambda m, t, p: kbit.load(t, quant="fp4", quantization_config={"load_in_8bit": True}),
            "quant=fp4 contradicts quantization_config=",
        ),
        (
            lambda m, t, p: kbit.load(t, quant="int8", double_quant=True),
            'double_quant=True contradicts quant="int8"',
        ),
    ],
)
def test_messages_name_options_as_keywords(model, tiny, tmp_path, call, expected):
    with pytest.raises(kbit.Error) as failure:
        call(model, tiny, tmp_path)
    assert expected in str(failure.value)
    assert "--" not in str(failure.value).replace(str(tmp_path), "")


def test_the_user_s_own_text_is_not_respelled(tiny, tmp_path):
    folder = tmp_path / "my --max-tokens"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(kbit.Error, match=r"my --max-tokens.* add overwrite=True"):
        kbit.quantize(tiny, folder)


def test_all_that_is_public_has_a_docstring():
    things = [getattr(kbit, name) for name in kbit.__all__ if name != "LogEntry"]
    things += [value for name, value in vars(kbit.Model).items() if not name.startswith("_")]
    assert [thing for thing in things if not inspect.getdoc(thing)] == []


def test_a_type_checker_sees_mistakes(python, tmp_path):
    (tmp_path / "user.py").write_text(
        "import kbit\n"
        "model = kbit.load('m', quant='nf4')\n"
        "text: str = model.chat('Hi', max_tokens=3).text + model.generate(['a'])[0].text\n"
        "pieces: list[str] = list(model.generate('a', stream=True))\n"
        "kbit.load('m', quant='nf5')\n"
        "kbit.train(model, [], 'out', lora_rank=3)\n"
    )
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nfollow_imports = silent\nmypy_path = {ROOT / 'python'}\ncache_dir = {tmp_path}"
    )
    found = python(
        "-m", "mypy", "--config-file", tmp_path / "mypy.ini", tmp_path / "user.py", status=1
    )
    assert {line.split(":")[1] for line in found.stdout.splitlines() if "error:" in line} == {
        "5",
        "6",
    }


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda m, p: m.generate("a", max_tokns=1), "did you mean max_tokens"),
        (lambda m, p: m.generate("a", max_tokens="many"), "max_tokens takes"),
        (lambda m, p: m.generate("a", stream=True, top_q=1), "top_q"),
        (lambda m, p: m.generate("a", do_sample=False), "set temperature"),
        (lambda m, p: m.evaluate(["word " * 200]), "give texts as rows"),
        (lambda m, p: m.evaluate([]), "no rows"),
        (lambda m, p: m.generate(3), "takes a string"),
        (lambda m, p: m.generate("\ud800"), "not valid Unicode"),
        (lambda m, p: m.generate(["a"], stream=True), "one prompt"),
        (lambda m, p: m.generate("a", max_tokens=1, max_new_tokens=2), "contradicts"),
        (lambda m, p: m.generate("a", top_p=2), "top_p takes a number from 0 to 1"),
        (lambda m, p: m.generate("a", ignore_eos=1), "ignore_eos takes True or False"),
        (lambda m, p: m.generate("a", max_tokens=True), "max_tokens takes a whole number"),
        (lambda m, p: kbit.train(m, [{"text": "ab"}], p, lr=1), "use learning_rate="),
        (lambda m, p: m.chat([{"content": "a"}]), "role"),
        (lambda m, p: kbit.quantize("m", p, max_length=9), "without calibration_data"),
        (lambda m, p: m.logits([258]), "vocabulary"),
        (lambda m, p: m.logits([-1]), "vocabulary"),
        (lambda m, p: m.logits([]), "empty|no "),
        (lambda m, p: m.logits([[1, 2]]), "one sequence"),
        (lambda m, p: m.load_adapter(p / "none"), "none"),
        (lambda m, p: m.evaluate({"train": []}), "one split"),
        (lambda m, p: kbit.load(p / "none"), "none"),
        (lambda m, p: kbit.load(None), "takes a path"),
        (lambda m, p: kbit.train(m, [{"text": "ab"}], p, quant="int8"), "loaded already"),
        (lambda m, p: kbit.train(m, [{"text": object()}], p), "row 1"),
    ],
)
def test_mistakes_raise_an_error_that_names_them(model, tmp_path, call, expected):
    with pytest.raises(kbit.Error, match=expected):
        call(model, tmp_path)
    assert model.generate("a", max_tokens=1).ids


@pytest.mark.parametrize("name", TYPES)
def test_no_number_does_worse_than_raise_an_error(tiny, model, rows, tmp_path, name):
    out = {"overwrite": True}
    calibrating = out | {"calibration_data": rows}
    call = {
        "LoadOptions": lambda **o: kbit.load(tiny, **o).generate("a", max_tokens=2),
        "GenerateOptions": lambda **o: model.generate("a", **{"max_tokens": 2} | o),
        "PerplexityOptions": lambda **o: model.perplexity("some words", **o),
        "EmbedOptions": lambda **o: model.embed("a", **{"pooling": "last"} | o),
        "EvaluateOptions": lambda **o: model.evaluate(rows[:1], **{"generate": True} | o),
        "CompareOptions": lambda **o: kbit.evaluate(tiny, rows[:1], **{"generate": True} | o),
        "TrainOptions": lambda **o: kbit.train(model, rows[:2], tmp_path, **out | o),
        "QuantizeOptions": lambda **o: kbit.quantize(tiny, tmp_path, **calibrating | o),
        "MergeOptions": lambda **o: kbit.merge(tiny, tmp_path, **out | o),
        "ExportOptions": lambda **o: kbit.export(tiny, tmp_path / "x.gguf", **out | o),
    }[name]
    call()
    accepted = []
    inherited = TYPES["LoadOptions"] if name != "LoadOptions" else {}
    for keyword, kind in TYPES[name].items():
        if kind == "other" or keyword in inherited:
            continue
        for value in (-2, float("nan"), 1j, 0):
            try:
                call(**{keyword: value})
                accepted += [(keyword, value)] if value else []
            except kbit.Error as refusal:
                accepted += [(keyword, refusal)] if "bug" in str(refusal) else []
    assert accepted == []
