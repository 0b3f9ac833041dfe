"""The built-in page, in headless Chromium."""

import json
import select
import socket
from contextlib import contextmanager
from functools import partial

import jsonschema
import pytest

from support.browser import SCRIPTED_FETCH, ChatPage, chromium, visiting
from support.serving import serving, wait_until, write_reciter

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror='document.title=1'><script>document.title=2</script>"
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
MARKDOWN = """# Title

Some **bold**, *slanted*, ~~old~~ and `a < b &amp;` text: 1 < 2 & "3" &copy; \\*.

3. Three
   - Nested
4. Four

- [x] Done

> Quoted

| Name | Size |
|---|--:|
| `q4` | 4 |

```python
if a < b:
    print("&amp;")
```
"""


@pytest.fixture(scope="module")
def visit():
    with chromium() as browser:
        yield partial(visiting, browser)


@pytest.fixture(scope="module")
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def scripted(server, visit):
    """Opens the page with one model, whose answers the test writes."""

    @contextmanager
    def opened(*scripts, **options):
        with visit(server, SCRIPTED_FETCH, *scripts, **options) as page:
            page.get_by_label("Model to compare with").select_option("")
            yield page

    return opened


def contents(page):
    return [message["content"] for message in page.sent()["messages"]]


def test_base_and_adapter_answer_side_by_side(server, visit):
    with visit(server) as page:
        page.configure(system="Be brief", temperature=0, maxTokens=12)
        page.ask("One")
        page.ask("Two")
        left, right = (page.locator(".answer").nth(i).bounding_box() for i in (2, 3))
        assert left["y"] == right["y"]
        assert left["x"] + left["width"] < right["x"]
        (chat,) = page.stored()
        for side, model in enumerate("ma"):
            messages = [{"role": "system", "content": "Be brief"}]
            for turn in chat["turns"]:
                messages.append({"role": "user", "content": turn["question"]})
                text = server.chat(messages, model=model, max_tokens=12)["message"]["content"]
                assert turn["sides"][side]["versions"][0]["steps"][0]["content"] == text
                messages.append({"role": "assistant", "content": text})

        page.button("New chat").click()
        page.configure(maxTokens=100000)
        page.send("Go on")
        wait_until(lambda: server.metric("num_requests_running") == 2)
        page.button("Stop").click()
        page.wait_for_answers()
        assert page.texts(".status") == ["Stopped"] * 2
        wait_until(server.is_idle)


def test_markup_is_text_and_the_key_is_not_stored(kbit, tmp_path, visit):
    write_reciter(tmp_path, ["<think>", "<b>hm</b>", "</think>", MARKUP])
    options = ["<i>alias</i>", "--reasoning-parser", "qwen3", "--max-model-len", 200]
    with serving(kbit, tmp_path, *options, "--api-key", "secret") as server, visit(server) as page:
        for key, message in [("wrong", "needs its API key"), ("secret", "not this server's")]:
            page.get_by_text(message).wait_for()
            page.fill("#key", key)
            page.press("#key", "Enter")
        page.get_by_label("Model", exact=True).select_option("<i>alias</i>")
        page.ask(MARKUP)
        assert page.texts(".question, .markdown, #chats a") == [MARKUP] * 3
        assert page.text_content(".reasoning div") == "<b>hm</b>"
        assert page.locator("body img, body script, body b, body i").count() == 0
        assert page.title() == f"{MARKUP} · kbit"
        page.ask("x" * 200)
        assert "maximum context length" in page.texts(".answer .error")[-1]
        kept = page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
        assert "alias" in kept
        assert "secret" not in kept + page.url


def test_a_tool_call_takes_a_typed_result(kbit, tmp_path, visit):
    call = '{"name": "weather", "arguments": {"city": "<b>Oslo</b>"}}'
    write_reciter(tmp_path, ["<tool_call>", "\n" + call + "\n", "</tool_call>"])
    with serving(kbit, tmp_path) as server, visit(server) as page:
        page.configure(tools=TOOLS, temperature=0)
        page.ask("Is it cold?")
        assert page.text_content(".call .caption") == "Tool call: weather"
        assert json.loads(page.text_content(".call code")) == {"city": "<b>Oslo</b>"}
        page.get_by_label("Result of weather").fill("-3 degrees")
        with page.expect_request("**/chat/completions") as sent:
            page.button("Send results").click()
        page.wait_for_answers()
        _, called, result = sent.value.post_data_json["messages"]
        call_id = called["tool_calls"][0]["id"]
        assert result == {"role": "tool", "tool_call_id": call_id, "content": "-3 degrees"}
        assert page.get_by_text("-3 degrees").first.is_visible()
        # The chat can also go on without the second call's result.
        page.ask("Never mind")
        assert page.locator(".call").count() == 3
        assert page.texts(".answer .error") == ["", ""]


def test_a_schema_constrains_the_answers(server, visit):
    # JavaScript's numbers would round the constant.
    properties = {"*a*": {"const": 2**53 + 1}, "b": {"type": "boolean"}}
    schema = {"properties": properties, "required": ["*a*", "b"], "additionalProperties": False}
    with visit(server) as page:
        page.configure(schema='{"type": ')
        page.keyboard.press("Escape")
        page.send("Hi")
        assert "not JSON" in page.evaluate("document.activeElement.validationMessage")
        assert page.input_value("#message") == "Hi"
        page.keyboard.press("Escape")
        page.configure(schema=schema | {"type": "object"})
        page.ask("Hi")
        left, right = page.texts(".structured code")
        for text in (left, right):
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("indent", ["", "> ", "   "])
def test_a_code_block_is_shown_as_one_before_it_is_closed(scripted, expect, indent):
    with scripted() as page:
        page.send("Hi")
        page.write(f"1. Run:\n\n{indent}```python\n{indent}# Add\n{indent}def add_")
        expect(page.locator(".markdown pre code")).to_have_text("# Add\ndef add_")
        assert "```" not in page.text_content(".markdown")


def test_markdown_is_the_same_streamed_and_whole(scripted):
    with scripted() as page:
        page.send("Hi")
        for start in range(0, len(MARKDOWN), 9):
            page.write(MARKDOWN[start : start + 9])
            page.wait_for_timeout(60)
        page.finish()
        page.wait_for_answers()
        assert page.texts(".markdown :is(h3, strong, em, del, blockquote, td.right)") == (
            "Title bold slanted old Quoted 4".split()
        )
        assert page.text_content(".markdown > p").endswith('a < b &amp; text: 1 < 2 & "3" © *.')
        assert page.text_content(".markdown ol[start='3'] ul li") == "Nested"
        assert page.is_checked(".markdown li input")
        assert page.text_content(".markdown .caption") == "python"
        streamed = page.inner_html(".markdown")
        page.reload()
        assert page.inner_html(".markdown") == streamed


@pytest.mark.parametrize("script", ["", "delete Navigator.prototype.clipboard"])
def test_copying_gives_the_source_text(scripted, expect, script):
    with scripted(script) as page:
        page.exchange("Hi *there*", MARKDOWN)
        code = 'if a < b:\n    print("&amp;")'
        for name, text in [("code", code), ("answer", MARKDOWN), ("message", "Hi *there*")]:
            page.button(f"Copy {name}").click()
            page.button(f"Copy {name}").locator("[href='#icon-check']").wait_for(state="attached")
            page.fill("#message", "")
            page.press("#message", "Control+v")
            expect(page.locator("#message")).to_have_value(text)


def test_hostile_text_is_harmless_and_makes_no_request(scripted):
    with socket.create_server(("127.0.0.1", 0)) as listener, scripted() as page:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        url, run = f"http://{host}/", "window.ran=1"
        schemes = "javascript JaVaScRiPt java&#115;cript java&Tab;script &#1;javascript vbscript"
        hostile = [
            f"<script>{run}</script>",
            f"<img src={url} onerror={run}>",
            f"<svg onload={run}><image href={url}></svg>",
            f"<iframe src={url}></iframe><link rel=preconnect href={url}><base href={url}>",
            f"<style>@import '{url}';</style><meta http-equiv=refresh content='0;{url}'>",
            f"<form action={url}><input id=key autofocus onfocus={run}></form>",
            f"&lt;img src=x onerror={run}&gt; &#60;/textarea&#62;<b>",
            f"![photo]({url}a.png) ![](/health) ![x][far] ![x](data:image/png;base64,AA==)",
            f"[far]: {url}b.png",
            f"[bad]: javascript:{run}",
            *(f"[x]({scheme}:{run})" for scheme in schemes.split()),
            f"[x][bad] <javascript:{run}> [x](data:text/html,x) [x](/metrics) [x](//{host})",
            f'[ok]({url}?a=1&b=2 "\\" onmouseover=\\"{run}") [x](<{url}" onclick="{run}>)',
            f'```"><img/src=x/onerror={run}>\n</code></pre><script>{run}</script>\n```',
            f"| <img src={url}> |\n|---|\n| <script>{run}</script> |",
        ]
        text = "\n\n".join(hostile)
        loaded = len(page.urls)
        page.send(text)
        call = {"index": 0, "id": "1", "function": {"name": MARKUP, "arguments": text}}
        page.finish(text, reasoning=text, tool_calls=[call])
        page.wait_for_answers()
        page.get_by_role("link", name="Image: photo").hover()
        page.wait_for_timeout(500)

        assert f"<script>{run}</script>" in page.texts(".markdown p")
        elements = page.locator(".markdown :not(button, button *)").evaluate_all(
            "(all) => all.map((e) => [e.localName, e.getAttributeNames()])"
        )
        assert {tag for tag, _ in elements} <= set(
            "a br code div p pre span table tbody td th thead tr".split()
        )
        names = {name for _, names in elements for name in names}
        assert names <= {"class", "dir", "href", "rel", "tabindex", "target", "title"}
        links = page.locator(".markdown a").evaluate_all("(all) => all.map((a) => [a.href, a.rel])")
        assert [f"{url}?a=1&b=2", "noopener noreferrer"] in links
        assert all(href.startswith(url) for href, _ in links)
        assert page.locator("body :is(img, script, iframe, style, link, b)").count() == 0
        assert page.evaluate("window.ran") is None
        assert page.urls[loaded:] == []

        # The policy would also stop a mistake in the page's own code.
        page.evaluate("(url) => { new Image().src = url; return fetch(url).catch(() => {}); }", url)
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")
        page.wait_for_timeout(500)
        assert set(page.violations) == {"img-src", "connect-src", "require-trusted-types-for"}
        assert not select.select([listener], [], [], 0)[0]
        del page.violations[:], page.urls[loaded:]


@pytest.mark.parametrize(
    "text",
    ["*a " * 30_000, "- " * 30_000 + "x", "|a" * 9000 + "\n" + "|-" * 9000 + "\nx" * 9000],
    ids=["emphasis", "nesting", "table"],
)
def test_text_that_defeats_the_parser_is_shown_plain(scripted, text):
    with scripted() as page:
        page.exchange("Hi", text)
        assert page.text_content(".markdown .plain") == text


def test_reasoning_folds_away_when_the_answer_starts(scripted, expect):
    with scripted() as page:
        page.send("Hi")
        page.write(reasoning="Let me see")
        expect(page.get_by_text("Let me see")).to_be_visible()
        page.finish("Hello")
        expect(page.get_by_text("Let me see")).to_be_hidden()
        page.click("summary")
        expect(page.get_by_text("Let me see")).to_be_visible()


def test_regenerating_and_editing_keep_earlier_work(scripted):
    with scripted() as page:
        page.exchange("One", "First")
        page.button("Regenerate").click()
        assert contents(page) == ["One"]
        assert page.sent()["seed"] != page.sent(0)["seed"]
        page.finish("Second")
        page.wait_for_answers()
        assert page.texts(".markdown, .versions") == ["Second", "2 / 2"]
        page.button("Previous version").click()
        page.exchange("Tow", "What?")

        for turn, question, history in [(1, "Two", ["One", "First"]), (0, "Uno", [])]:
            page.button("Edit message").nth(turn).click()
            page.get_by_role("textbox", name="Edited message").fill(question)
            page.keyboard.press("Enter")
            assert contents(page) == [*history, question]
            page.finish("Fine")
            page.wait_for_answers()
        questions = [[turn["question"] for turn in chat["turns"]] for chat in page.stored()]
        assert questions == [["One", "Two"], ["Uno"]]


def test_chats_are_kept_listed_and_deleted(scripted, expect):
    with scripted() as page:
        page.configure(system="Be brief")
        page.send("One")
        page.button("New chat").click()
        page.finish("First")
        page.configure(system="")
        page.send("Two")
        page.write("Half")
        page.get_by_text("Half").wait_for()
        page.evaluate("localStorage['kbit.chat.damaged'] = '{\"updated\": 0, \"turns\": 1}'")
        page.reload()
        assert page.texts("#chats a") == ["Two", "One"]
        assert page.texts(".markdown, .status") == ["Half", "Interrupted"]
        assert page.get_by_text("could not be read: 1").is_visible()

        page.get_by_role("link", name="One").click()
        expect(page.locator(".markdown")).to_have_text("First")
        page.exchange("More", "Yes")
        assert contents(page) == ["Be brief", "One", "First", "More"]
        kept = page.stored()
        page.button("Delete chat: One").click()
        assert page.texts("#chats a, .question") == ["Two"]
        assert page.stored() == kept[:2]
        page.button("Undo").click()
        assert page.stored() == kept


def test_two_tabs_lose_nothing(scripted, expect):
    with scripted() as page:
        page.exchange("One", "First")
        other = ChatPage(page.context, page.url)
        page.send("Here")
        expect(other.locator(".question")).to_have_text(["One", "Here"])
        other.exchange("There", "Theirs")
        expect(page.locator("#chats a")).to_have_count(2)
        page.finish("Ours")
        page.wait_for_answers()
        assert page.texts(".markdown") == ["First", "Ours"]
        assert other.texts(".markdown")[-1] == "Theirs"
        assert sorted(len(chat["turns"]) for chat in page.stored()) == [2, 3]

        # A tab gets no event for its own write, as if it had been suspended during another's.
        key = "kbit.chat." + page.url.split("#")[1]
        page.evaluate("(k) => localStorage[k] = localStorage[k].replace('Ours', 'Missed')", key)
        page.exchange("Later", "Fine")
        assert "Missed" in page.evaluate("(k) => localStorage[k]", key)
        page.reload()
        assert page.texts(".markdown") == ["First", "Ours", "Fine"]


def test_full_storage_is_reported_and_recovers(scripted):
    fill = """() => {
      for (let size = 1 << 22; size > 0; size >>= 1)
        try { localStorage["filler" + size] = "x".repeat(size); } catch {}
    }"""
    with scripted() as page:
        page.exchange("Old", "word " * 500)
        page.evaluate(fill)
        page.button("New chat").click()
        page.exchange("New", "Short")
        assert "storage is full" in page.get_by_role("alert").text_content()
        assert page.texts("#chats li") == ["NewNot saved", "Old"]
        page.button("Delete chat: Old").click()
        assert page.is_hidden("#unsaved")
        page.reload()
        assert page.texts(".markdown") == ["Short"]


def test_disabled_storage_is_reported_and_the_chat_can_be_downloaded(scripted):
    disable = """Object.defineProperty(window, "localStorage", {
      get() { throw new DOMException("", "SecurityError"); },
    });"""
    with scripted(disable) as page:
        page.exchange("Hi", "Hello")
        assert "storage is disabled" in page.get_by_role("alert").text_content()
        with page.expect_download() as download:
            page.button("Download chat").click()
        (turn,) = json.loads(download.value.path().read_text())["turns"]
        assert turn["sides"][0]["versions"][0]["steps"][0]["content"] == "Hello"
        with page.expect_event("dialog") as dialog:
            page.close(run_before_unload=True)
        assert dialog.value.type == "beforeunload"
        dialog.value.accept()


def test_a_lost_connection_keeps_the_text(scripted):
    with scripted() as page:
        page.send("Hi")
        page.write("Half")
        page.evaluate("requests[0].stream.close()")
        page.wait_for_answers()
        assert page.texts(".markdown, .answer .error") == ["Half", "The connection was lost."]


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_the_ends_of_both_answers_stay_in_view(server, visit, expect, device):
    with visit(server, SCRIPTED_FETCH, **device) as page:
        page.send("Hi")
        page.write("Line\n\n" * 90 + f"```\n{'wide ' * 90}\n```\n\nLong end", request=0)
        for end, lines in [("Short end", 0), ("Middle end", 40)]:
            page.write("Line\n\n" * lines + end + "\n\n", request=1)
            expect(page.get_by_text(end)).to_be_in_viewport(ratio=0.9)
            expect(page.get_by_text("Long end")).to_be_in_viewport(ratio=0.9)
        if device:
            for name in page.locator(".answer .model").all():
                expect(name).to_be_in_viewport(ratio=0.9)
        assert page.evaluate("[log, document.body].every((e) => e.scrollWidth <= e.clientWidth)")

        # A reader who has scrolled up is left there.
        first = page.get_by_text("Line").first
        first.scroll_into_view_if_needed()
        page.write("\n\nMore", request=0)
        page.get_by_text("More").wait_for()
        expect(first).to_be_in_viewport()


def test_the_keyboard_reaches_the_chat(scripted, expect):
    with scripted() as page:
        page.focus("#message")
        for key in ("a", "Shift+Enter", "b", "Enter"):
            page.keyboard.press(key)
        assert contents(page) == ["a\nb"]
        page.keyboard.press("Escape")
        expect(page.get_by_role("status")).to_contain_text("Stopped")
        page.keyboard.press("Shift+Tab")
        page.keyboard.press("Enter")
        page.finish("Again")
        page.wait_for_answers()
        expect(page.button("Regenerate")).to_be_focused()
        page.button("Edit message").press("Enter")
        page.keyboard.press("Escape")
        expect(page.button("Edit message")).to_be_focused()


@pytest.mark.parametrize(("scheme", "device"), [("light", {}), ("dark", PHONE)])
def test_axe_finds_no_accessibility_fault(server, visit, scheme, device):
    from axe_playwright_python.sync_playwright import Axe

    with visit(server, SCRIPTED_FETCH, color_scheme=scheme, **device) as page:
        page.configure(tools=TOOLS)
        page.send("Hi")
        page.finish(MARKDOWN, request=0, reasoning="Hm")
        call = {"index": 0, "id": "1", "function": {"name": "weather", "arguments": "{}"}}
        page.finish("Line\n\n" * 20, request=1, tool_calls=[call])
        page.wait_for_answers()
        is_white = page.evaluate("getComputedStyle(document.body).backgroundColor").count("255")
        assert bool(is_white) == (scheme == "light")
        for opener in (None, "Settings", "Chats" if device else None):
            if opener:
                page.button(opener).click()
            results = Axe().run(page.page)
            assert results.violations_count == 0, results.generate_report()
            page.keyboard.press("Escape")
