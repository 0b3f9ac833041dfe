"""Drives the chat page in Chromium."""

import json
import shutil
from contextlib import contextmanager

# Replaces the chat route with streams that the test writes.
SCRIPTED_FETCH = """
const realFetch = fetch;
window.requests = [];
window.fetch = async (path, options) => {
  if (options?.method !== "POST") return realFetch(path, options);
  const start = (stream) => {
    requests.push({ body: options.body, stream });
    options.signal.onabort = () => stream.error(options.signal.reason);
  };
  return new Response(new ReadableStream({ start }).pipeThrough(new TextEncoderStream()));
};
"""
REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (event) => reportViolation(event.violatedDirective));
"""


class ChatPage:
    """A tab with the page. Attributes that it lacks are those of Playwright's Page."""

    def __init__(self, context, url):
        self.page = context.new_page()
        self.urls, self.violations, self.failures = [], [], []
        self.page.expose_function("reportViolation", lambda name: self.violations.append(name))
        self.page.on("request", lambda request: self.urls.append(request.url))
        self.page.on("pageerror", lambda failure: self.failures.append(failure))
        self.page.goto(url)

    def __getattr__(self, name):
        return getattr(self.page, name)

    def button(self, name):
        return self.get_by_role("button", name=name, exact=True)

    def texts(self, selector):
        return self.locator(selector).all_text_contents()

    def configure(self, **settings):
        self.button("Settings").click()
        for name, value in settings.items():
            self.fill(f"[name={name}]", value if isinstance(value, str) else json.dumps(value))
        self.button("Done").click()

    def send(self, question):
        self.wait_for_selector("#send:enabled")
        self.fill("#message", question)
        self.button("Send").click()

    def wait_for_answers(self):
        self.wait_for_selector("#stop", state="hidden")

    def ask(self, question):
        self.send(question)
        self.wait_for_answers()

    def stored(self):
        """The chats in the browser's storage, oldest first."""
        items = self.evaluate("Object.entries(localStorage)")
        chats = [json.loads(text) for key, text in items if key.startswith("kbit.chat.")]
        return sorted(chats, key=lambda chat: chat["updated"])

    # The methods below need SCRIPTED_FETCH. `request` indexes the page's requests.

    def sent(self, request=-1):
        return json.loads(self.evaluate("(i) => requests.at(i).body", request))

    def write(self, content="", request=-1, **delta):
        chunk = json.dumps({"choices": [{"delta": {"content": content, **delta}}]})
        self._enqueue(request, chunk)

    def finish(self, content="", request=-1, **delta):
        self.write(content, request, **delta)
        self._enqueue(request, "[DONE]")

    def exchange(self, question, answer):
        self.send(question)
        self.finish(answer)
        self.wait_for_answers()

    def _enqueue(self, request, data):
        self.evaluate(
            "([i, text]) => requests.at(i).stream.enqueue(text)", [request, f"data: {data}\n\n"]
        )


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


@contextmanager
def visiting(browser, server, *scripts, **options):
    """Opens the page, which may load nothing from elsewhere, break no policy and throw nothing."""
    with browser.new_context(**options) as context:
        for script in (REPORT_VIOLATIONS, *scripts):
            context.add_init_script(script)
        page = ChatPage(context, server.url)
        yield page
        assert all(url.startswith(server.url + "/") for url in page.urls)
        assert not page.violations
        assert not page.failures
