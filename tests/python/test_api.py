"""The package gives what the command gives."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import kbit
from support.serving import write_adapter

TEXT = "The quick brown fox jumps over the lazy dog. " * 5


def flags(options):
    return [word for name, value in options.items() for word in (f"--{name}", value)]


def same_files(first, second, pattern="*.safetensors"):
    contents = [
        {f.name: f.read_bytes() for f in folder.glob(pattern)} for folder in (first, second)
    ]
    return contents[0] and contents[0] == contents[1]


@pytest.mark.parametrize("loading", [{}, {"quant": "int8"}, {"quant": "fp4", "quant_search": True}])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_p": 0.9, "seed": 3}])
def test_answers(command, tiny, loading, sampling):
    model = kbit.load(tiny, **loading)
    assert model.quant == loading.get("quant", "nf4")
    for answer, mode in ((model.chat, []), (model.generate, ["--raw"])):
        expected = command.json(
            "run", tiny, "Hi", "--max-tokens", 9, *mode, *flags(loading | sampling)
        )
        ours = answer("Hi", max_tokens=9, **sampling)
        for key in ("text", "ids", "prompt_ids", "finish_reason"):
            assert getattr(ours, key) == expected[key]
        stream = answer("Hi", max_new_tokens=9, stream=True, **sampling)
        assert "".join(stream) == ours.text
        assert stream.result == ours
    assert model.memory_bytes == expected["model"]["memory_bytes"]


def test_a_batch_gives_each_prompt_its_own_answer(model):
    prompts = [TEXT[:length] for length in range(1, 200, 9)]
    assert model.generate(prompts, max_tokens=5) == [
        model.generate(p, max_tokens=5) for p in prompts
    ]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts[:3]]
    assert model.chat(chats, max_tokens=5) == [model.chat(chat, max_tokens=5) for chat in chats]
    assert model.generate([]) == []


def test_logits_and_perplexity(command, tiny, model, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    saving = ["--save-logits", tmp_path / "logits", "--against", tiny]
    expected = command.json("eval", tiny, "--text", tmp_path / "text", "--context", 64, *saving)
    ours = model.perplexity(TEXT, context=64, against=tiny)
    assert (ours.perplexity, ours.kl) == pytest.approx((expected["perplexity"], expected["kl"]))
    saved = load_file(tmp_path / "logits")
    np.testing.assert_array_equal(model.logits(saved["input_ids"][0]), saved["logits"][0])
    np.testing.assert_array_equal(model.logits("ab"), model.logits(model.encode("ab")))
    assert model.decode(model.encode("né")) == "né"


def test_adapters_are_chosen_for_each_call(command, tiny, model, tmp_path):
    plain = model.generate("Hi", max_tokens=12)
    for seed, name in enumerate("ab"):
        model.load_adapter(write_adapter(tmp_path / name, tiny, 4, seed), name=name)
    for name in model.adapters:
        expected = command.json("run", tmp_path / name, "Hi", "--raw", "--max-tokens", 12)["ids"]
        assert model.generate("Hi", max_tokens=12, adapter=name).ids == expected != plain.ids
    assert model.generate("Hi", max_tokens=12) == plain
    assert kbit.load(tmp_path / "a").generate("Hi", max_tokens=12, adapter=False) == plain
    model.unload_adapter("a")
    with pytest.raises(kbit.Error, match="loaded: b"):
        model.generate("Hi", adapter="a")


def test_an_adapters_template_variables_stay_its_own(tiny, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ mood }}{% for m in messages %}{{ m.content }}{% endfor %}")
    for mood in ("glad", "sad"):
        recorded = {"version": 1, "quant": "nf4", "chat_template_kwargs": {"mood": mood}}
        folder = write_adapter(tmp_path / mood, tiny, 4, 0)
        (folder / "kbit_adapter.json").write_text(json.dumps(recorded))
    model = kbit.load(tmp_path / "glad", chat_template=template)
    model.load_adapter(tmp_path / "sad", name="sad")
    for adapter, prompt in ((None, "gladHi"), ("sad", "sadHi"), (False, "Hi")):
        assert model.decode(model.chat("Hi", max_tokens=1, adapter=adapter).prompt_ids) == prompt


def test_training_a_loaded_model_leaves_it_as_it_was(
    command, tiny, model, rows, rows_file, tmp_path
):
    options = {"lora_r": 4, "learning_rate": 0.01, "eval_fraction": 0.25, "logging_steps": 1}
    options |= {"per_device_train_batch_size": 3, "lora_modules_to_save": "norm"}
    command("train", tiny, "--data", rows_file, "-o", tmp_path / "theirs", *flags(options))
    before = model.logits(TEXT)
    for number, base in enumerate((model, model, tiny)):
        seen = []
        run = kbit.train(base, rows, tmp_path / str(number), callback=seen.append, **options)
        assert same_files(tmp_path / str(number), tmp_path / "theirs")
        assert seen == run.history
        assert [entry["step"] for entry in seen if "loss" in entry] == list(range(1, run.steps + 1))
    np.testing.assert_array_equal(model.logits(TEXT), before)

    expected = command.json("eval", run.output_dir, "--data", rows_file)
    ours = model.evaluate(rows, adapter=model.load_adapter(run.output_dir))
    assert (ours.loss, ours.base.loss) == pytest.approx(
        (expected["loss"], expected["base"]["loss"])
    )
    assert ours.loss < ours.base.loss
    assert len(model.evaluate(rows, generate=True, max_answers=2).answers) == 2


def test_quantize_merge_and_export(command, tiny, rows, rows_file, tmp_path):
    command("quantize", tiny, "-o", tmp_path / "q1", "--calibration-data", rows_file)
    result = kbit.quantize(tiny, tmp_path / "q2", calibration_data=rows, tensor_parallel_size=2)
    assert same_files(tmp_path / "q1", tmp_path / "q2", "*")
    assert result.kl > 0

    adapter = write_adapter(tmp_path / "adapter", tiny, 4, 0)
    expected = command.json("merge", adapter, "-o", tmp_path / "m1", "--output-dtype", "float16")
    result = kbit.merge(adapter, output_dir=tmp_path / "m2", output_dtype=np.float16)
    assert same_files(tmp_path / "m1", tmp_path / "m2")
    assert result.drift == pytest.approx(expected["drift"])

    command("export", adapter, "-o", tmp_path / "m1/x.gguf", "--type", "q4_0")
    kbit.export(adapter, tmp_path / "m2/x.gguf", type="q4_0")
    assert same_files(tmp_path / "m1", tmp_path / "m2", "x.*")


def test_keywords_as_transformers_has_them(command, tiny):
    import torch
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    for given in (config, config.to_dict(), json.dumps(config.to_dict())):
        info = kbit.load(tiny, quantization_config=given, torch_dtype=torch.float16).info
        assert (info.quant, info.compute_dtype, info.dtype) == ("fp4", "bfloat16", "float16")
    assert kbit.load(tiny, load_in_8bit=True, device_map="cpu").quant == "int8"
    assert kbit.load(tiny, quant="none").quant is None
    assert kbit.__version__ in command("--version").stdout


def test_image_input_is_refused_by_name(tiny):
    chat = [{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}]
    with pytest.raises(kbit.Error, match="is image input, which is not supported"):
        kbit.load(tiny).chat(chat)


def test_a_draft_model_changes_no_answer(deep, tiny):
    plain = kbit.load(deep, speculative=False).generate("Hi", max_tokens=48)
    assert (plain.draft_tokens, plain.accepted_tokens) == (0, 0)
    for options in ({"draft_model": tiny}, {"speculative_config": {"model": str(tiny)}}):
        drafted = kbit.load(deep, num_speculative_tokens=4, **options).generate("Hi", max_tokens=48)
        assert drafted == plain
        assert drafted.accepted_tokens <= drafted.draft_tokens
