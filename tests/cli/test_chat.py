"""`kbit run` on a terminal. The tiny model has a token for each byte, so counts show its prompt."""

import re
from contextlib import contextmanager

import pytest

from support.terminal import on_terminal

CTRL_A, CTRL_C, CTRL_D, BACKSPACE, UP = "\x01", "\x03", "\x04", "\x7f", "\x1b[A"


@pytest.fixture
def chat(kbit, tiny):
    @contextmanager
    def start(*options):
        with on_terminal(kbit, "run", tiny, *options) as terminal:
            terminal.read_to_prompt()
            yield terminal

    return start


def prompt_tokens(shown):
    return int(re.search(r"prefill: (\d+) tokens", shown)[1])


def tokens_of(*messages):
    """What the tiny model's template makes of messages written as "role:content"."""
    return 1 + sum(len(message.encode()) + 1 for message in messages) + len("assistant:")


def test_it_remembers_until_cleared(chat, kbit, tiny):
    options = ["--max-tokens", 5, "--system", "S"]
    answer = kbit.json("run", tiny, "one", *options)["text"]
    with chat(*options) as terminal:
        assert f"\n{answer}\n" in terminal.say("one")
        history = ["system:S", "user:one", f"assistant:{answer}"]
        assert prompt_tokens(terminal.say("two")) == tokens_of(*history, "user:two")
        terminal.say("/clear")
        assert prompt_tokens(terminal.say("three")) == tokens_of("system:S", "user:three")


@pytest.mark.parametrize("keys", ["/exit\r", CTRL_D])
def test_leaving(chat, keys):
    with chat() as terminal:
        terminal.type(keys)
        assert terminal.exit_status() == 0


def test_commands_and_blank_lines_are_not_sent(chat):
    with chat("--max-tokens", 1) as terminal:
        assert "/clear" in terminal.say("/help")
        assert "unknown command /cleer" in terminal.say("/cleer")
        assert "prompt:" not in terminal.say("  ")
        assert prompt_tokens(terminal.say("/etc is?")) == tokens_of("user:/etc is?")


def test_editing_and_recall(chat, kbit, tiny):
    options = ["--raw", "--max-tokens", 12]
    answer = kbit.json("run", tiny, "café 日本", *options)["text"]
    with chat(*options) as terminal:
        for keys in (f"fé 日本語{BACKSPACE}{CTRL_A}ca", UP):
            shown = terminal.say(keys)
            assert prompt_tokens(shown) == 1 + len("café 日本".encode())
            assert f"\n{answer}\n" in shown


def test_ctrl_c_stops_the_answer_but_not_the_chat(chat):
    with chat() as terminal:
        for _ in range(2):
            terminal.type("go\r")
            terminal.read_until(r"\n[!-~]{20}")
            terminal.type(CTRL_C)
            assert "stopped" in terminal.read_to_prompt()
            assert "forgotten" in terminal.say("/clear")
        terminal.type(CTRL_D)
        assert terminal.exit_status() == 0


def test_ctrl_c_discards_a_half_typed_line(chat):
    with chat("--max-tokens", 1) as terminal:
        for _ in range(2):
            terminal.type("never mind")
            terminal.read_until("mind")
            terminal.wait_until_idle()
            terminal.type(CTRL_C)
            terminal.read_to_prompt()
        assert prompt_tokens(terminal.say("hi")) == tokens_of("user:hi")


def test_sigterm_ends_it_at_the_prompt(chat):
    with chat("--threads", 3) as terminal:
        terminal.wait_until_idle()
        terminal.terminate()
        assert terminal.exit_status() == 143


def test_sigterm_ends_it_during_an_answer(chat):
    with chat() as terminal:
        terminal.type("go\r")
        terminal.read_until(r"\n[!-~]{20}")
        terminal.terminate()
        assert "stopped" not in terminal.read_until("interrupted")
        assert terminal.exit_status() == 143


@pytest.mark.parametrize("line_end", ["\r", "\n"])
def test_a_paste_is_one_message(chat, kbit, tiny, line_end):
    message = "def f():\n\treturn 'é'\n\n/exit\nWhy?"
    options = ["--raw", "--max-tokens", 12]
    answer = kbit.json("run", tiny, message, *options)["text"]
    with chat(*options) as terminal:
        for keys in (message.replace("\n", line_end), UP):
            shown = terminal.say(keys)
            assert prompt_tokens(shown) == 1 + len(message.encode())
            assert f"\n{answer}\n" in shown


def test_a_full_context_does_not_end_it(chat):
    with chat("--max-model-len", 64, "--max-tokens", 1) as terminal:
        shown = terminal.say("x" * 100)
        assert "error:" in shown
        assert "/clear" in shown
        assert prompt_tokens(terminal.say("hi")) == tokens_of("user:hi")


def test_json_cannot_chat(kbit, tiny):
    with on_terminal(kbit, "run", tiny, "--json") as terminal:
        terminal.read_until("--json needs a prompt")
        assert terminal.exit_status() == 2
