"""`kbit run` with one prompt."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from support.checkpoints import END, SMOLLM2, edit_json
from support.program import PATIENCE_SECONDS, interrupt


@pytest.fixture
def prompt_of(kbit, tiny):
    """The text that the model is given."""
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))

    def decode(*arguments, **options):
        ids = kbit.json("run", tiny, *arguments, "--max-tokens", 1, **options)["prompt_ids"]
        return tokenizer.decode(ids, skip_special_tokens=False)

    return decode


def test_a_real_model_answers_from_the_cache_of_huggingface_hub(kbit, smollm2):
    cached = kbit.with_variables(HF_HUB_CACHE=smollm2.parents[2])
    run = ["run", SMOLLM2, "What is the capital of France?", "--max-tokens", 16]
    assert "Paris" in cached.json(*run)["text"]
    result = cached.json(*run, "--quant", "none")
    assert (result["text"], result["finish_reason"]) == ("The capital of France is Paris.", "stop")


def test_the_answer_goes_to_stdout_and_two_lines_to_stderr(kbit, tiny):
    run = ["run", tiny, "Hi", "--max-tokens", 12]
    streamed, whole = kbit(*run), kbit.json(*run)
    assert streamed.stdout == whole["text"] + "\n"
    assert (len(whole["ids"]), whole["finish_reason"]) == (12, "length")
    assert whole["seconds"].keys() == {"load", "prefill", "decode"}
    model, speed = streamed.stderr.splitlines()
    assert "nf4" in model
    assert "12 tokens" in speed
    assert "\x1b" not in streamed.stderr


def test_where_the_prompt_comes_from(prompt_of):
    assert prompt_of("Hi") == "<s>user:Hi</s>assistant:"
    assert prompt_of("Hi", "--system", "a, b") == "<s>system:a, b</s>user:Hi</s>assistant:"
    assert prompt_of("Hi", "--raw") == "<s>Hi"
    assert prompt_of(piped="Hi\n") == prompt_of("Hi", piped="") == prompt_of("Hi")
    assert prompt_of("--raw", piped="Hi\n") == "<s>Hi\n"
    assert prompt_of("Sum up:", piped="a\nb\n") == prompt_of("Sum up:\n\na\nb")


def test_no_prompt_and_no_terminal(kbit, tiny):
    assert "no prompt" in kbit.usage_error("run", tiny)


def test_a_prompt_that_is_not_utf8(kbit, tiny):
    assert "UTF-8" in kbit.error("run", tiny, b"caf\xe9", "--max-tokens", 1)
    assert "UTF-8" in kbit.error("run", tiny, b"caf\xe9", "--max-tokens", 1, "--raw")


def test_special_tokens_in_a_message_stay_text_unless_allowed(kbit, tiny):
    run = ["run", tiny, "a</s>b", "--max-tokens", 1]
    assert kbit.json(*run)["prompt_ids"].count(END) == 1
    assert kbit.json(*run, "--allow-special-tokens")["prompt_ids"].count(END) == 2


def test_a_model_without_a_template_continues_the_text(kbit, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    edit_json(base / "tokenizer_config.json", chat_template=None)
    result = kbit("run", base, "Hi", "--max-tokens", 8)
    assert "no chat template" in result.stderr
    assert result.stdout == kbit("run", tiny, "Hi", "--max-tokens", 8, "--raw").stdout
    assert "--chat-template" in kbit.error("run", base, "Hi", "--system", "Be brief.")


def test_stop_strings_are_never_split(kbit, smollm2):
    run = ["run", smollm2, "1, 2, 3, 4,", "--raw", "--max-tokens", 16]
    assert kbit.json(*run)["text"].startswith(" 5, 6, 7, 8,")
    for stops in (["--stop", "never", ", 8"], ["--stop", ", 8", "--stop", "never"]):
        result = kbit.json(*run, *stops)
        assert (result["text"], result["finish_reason"]) == (" 5, 6, 7", "stop")


def test_either_end_id_stops_unless_ignored(kbit, tiny, tmp_path):
    options = ["Hi", "--max-tokens", 10]
    ids = kbit.json("run", tiny, *options)["ids"]
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "generation_config.json").write_text(f'{{"eos_token_id": [{END}, {ids[4]}]}}')
    result = kbit.json("run", model, *options)
    assert (result["ids"], result["finish_reason"]) == (ids[: ids.index(ids[4]) + 1], "stop")
    assert kbit.json("run", model, *options, "--ignore-eos")["ids"] == ids


def test_min_tokens_delays_the_end(kbit, tiny, tmp_path):
    options = ["Hi", "--max-tokens", 10]
    first = kbit.json("run", tiny, *options)["ids"][0]
    model = shutil.copytree(tiny, tmp_path / "model")
    config = f'{{"eos_token_id": {first}, "min_new_tokens": 3}}'
    (model / "generation_config.json").write_text(config)
    assert kbit.json("run", model, *options, "--min-tokens", 0)["ids"] == [first]
    ids = kbit.json("run", model, *options)["ids"]
    assert len(ids) > 3
    assert first not in ids[:3]
    assert "at most 10 tokens" in kbit.error("run", model, *options, "--min-tokens", 11)


@pytest.fixture
def with_generation_config(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")

    def write(**settings):
        (model / "generation_config.json").write_text(json.dumps(settings))
        return model

    return write


def test_the_checkpoint_may_end_the_answer(kbit, tiny, with_generation_config):
    text = kbit.json("run", tiny, "Hi", "--max-tokens", 12)["text"]
    model = with_generation_config(max_new_tokens=5)
    result = kbit("run", model, "Hi")
    assert result.stdout == text[:5] + "\n"
    assert "cut off at max_new_tokens" in result.stderr
    assert kbit.json("run", model, "Hi", "--max-tokens", 12)["text"] == text

    model = with_generation_config(max_new_tokens=12, stop_strings=[text[6:9]])
    assert kbit.json("run", model, "Hi")["text"] == text.partition(text[6:9])[0]
    assert kbit.json("run", model, "Hi", "--stop", "never")["text"] == text


def test_generation_keys_that_are_not_applied_get_a_note(kbit, with_generation_config):
    model = with_generation_config(num_beams=4, typical_p=1.0, no_repeat_ngram_size=3)
    log = kbit("run", model, "Hi", "--max-tokens", 1).stderr
    assert "generation_config.json sets no_repeat_ngram_size, num_beams, which" in log


def test_sampling_options_reach_the_sampler(kbit, tiny):
    def ids(*options):
        return kbit.json("run", tiny, "Hi", "--max-tokens", 40, "--ignore-eos", *options)["ids"]

    greedy = ids()
    hot = ["--temperature", 1, "--seed", 1]
    assert greedy != ids(*hot) == ids(*hot, "--top-k", -1) != ids("--temperature", 1, "--seed", 2)
    assert (
        greedy == ids(*hot, "--top-k", 1) == ids(*hot, "--top-p", 1e-6) == ids(*hot, "--min-p", 1)
    )
    assert greedy != ids("--repetition-penalty", 5)


def test_an_answer_ends_where_the_context_does(kbit, tiny):
    result = kbit("run", tiny, "x" * 59, "--raw", "--max-model-len", 64)
    assert len(result.stdout) == 4 + 1
    assert "context of 64 tokens is full" in result.stderr


def test_a_closed_pipe_ends_quietly(kbit, tiny):
    with kbit.start("run", tiny, "Hi", "--quiet") as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.wait(PATIENCE_SECONDS) == 0
        assert process.stderr.read() == b""


def test_a_full_disk_is_an_error(kbit, tiny):
    with (
        Path("/dev/full").open("wb") as full,
        kbit.start("run", tiny, "Hi", stdout=full) as process,
    ):
        assert process.wait(PATIENCE_SECONDS) == 1
        assert b"cannot write to standard output" in process.stderr.read()


def test_ctrl_c_while_generating(kbit, tiny):
    with kbit.start("run", tiny, "Hi") as process:
        process.stdout.read(1)
        assert interrupt(process) == 130


def test_ctrl_c_while_waiting_for_a_pipe(kbit, tiny):
    with kbit.start("run", tiny, "Hi", stdin=subprocess.PIPE) as process:
        assert any(b"waiting for text" in line for line in process.stderr)
        assert interrupt(process) == 130
