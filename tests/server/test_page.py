"""The chat page, in headless Chromium. $KVERN_SCREENSHOTS names a folder for pictures of it."""

import html
import json
import os
import re
import shutil

import pytest
from harness import PATIENCE, wait_until
from playwright.sync_api import expect, sync_playwright

CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;</b>"
DESKTOP = {"viewport": {"width": 900, "height": 620}}
PHONE = {
    "viewport": {"width": 340, "height": 640},
    "is_mobile": True,
    "has_touch": True,
}
NESTED = "```python\nprint(1 < 2)\n```\n"
DOCUMENT = f"""## Grains

| Grain | Sacks | Where it is kept over the winter |
|---|--:|---|
| **Rye** | 12 | `the_long_barn_by_the_river` |

1. See [the mill](https://example.com/mill), not [this](javascript:alert(1)).
2. ![A sack](https://example.com/sack.png)

````markdown
{NESTED}````
"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


class Chat:
    def __init__(self, page, server, fields):
        self.page = page
        self.fields = {"temperature": 0, "max_tokens": 8} | fields
        self.sent = []
        self.box = page.get_by_role("textbox", name="Message")
        self.answer = page.get_by_role("article", name="The model").last
        self.text = self.answer.locator(".text")
        self.error = page.get_by_role("alert")
        page.route(CHAT, self.forward)
        page.goto(server.url)

    def forward(self, route):
        """The page has no sampling settings, so a test adds its own on the way to the server."""
        self.sent.append(route.request.post_data_json["messages"])
        route.continue_(post_data=route.request.post_data_json | self.fields)

    def mock(self, *events):
        data = (
            event if isinstance(event, str) else json.dumps(event) for event in events
        )
        body = "".join(f"data: {line}\n\n" for line in data)
        self.page.route(CHAT, lambda route: route.fulfill(body=body))

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text):
        self.send(text)
        expect(self.button("Send")).to_be_visible()

    def copied(self, button):
        button.click()
        return self.page.evaluate("navigator.clipboard.readText()")

    def photograph(self, name):
        if folder := os.environ.get("KVERN_SCREENSHOTS"):
            self.page.screenshot(path=f"{folder}/{name}.png")


@pytest.fixture
def visit(browser, request):
    """Opens a server's page. A test fails if the page throws, breaks its policy or looks elsewhere."""
    screen = getattr(request, "param", DESKTOP)
    page = browser.new_page(permissions=["clipboard-read"], **screen)
    page.set_default_timeout(PATIENCE * 1000)
    faults, requested, origins = [], [], []
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
    page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: requested.append(request.url))

    def visit(server, **fields):
        origins.append(f"{server.url}/")
        return Chat(page, server, fields)

    yield visit
    page.close()
    assert faults == []
    assert requested
    assert [url for url in requested if not url.startswith(tuple(origins))] == []


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def test_an_answer_comes_with_its_figures(visit, smol):
    chat = visit(smol, max_tokens=60)
    page = chat.page
    expect(page.get_by_role("banner")).to_contain_text("SmolLM2")
    chat.photograph("empty")
    chat.ask("What is the capital of France?")
    expect(chat.text).to_contain_text("Paris")

    reply = smol.call("/v1/chat/completions", messages=chat.sent[0], **chat.fields)
    cache = reply["cache"]
    sizes = [
        f"{cache[name] / 2**20:.1f}".removesuffix(".0")
        for name in ["bytes", "f16_bytes"]
    ]
    expect(page.locator("#speed")).to_have_text(
        re.compile(r"^[\d,.]*[1-9][\d,.]* tokens/s$")
    )
    expect(page.locator("#context")).to_have_text(f"{cache['tokens']} of 2,048 tokens")
    expect(page.locator("#cache")).to_have_text(
        f"{sizes[0]} MiB · {sizes[1]} MiB in f16"
    )
    expect(page.get_by_text("Too short to save anything")).to_be_visible()
    chat.photograph("answer")


def test_text_streams_until_it_is_stopped(visit, smol):
    chat = visit(smol, ignore_eos=True, max_tokens=1900)
    cancelled = smol.cancelled()
    chat.send("Tell me a long story.")
    expect(chat.text).not_to_be_empty()
    expect(chat.text).not_to_have_text(chat.text.text_content())
    assert smol.busy()
    chat.button("Stop").click()
    expect(chat.answer).to_contain_text("Stopped.")
    wait_until(lambda: not smol.busy())
    assert smol.cancelled() == cancelled + 1

    kept = chat.copied(chat.button("Copy the answer"))
    chat.fields["max_tokens"] = 1
    chat.ask("Go on.")
    assert chat.sent[1][1] == {"role": "assistant", "content": kept}


def test_a_double_click_counts_once_and_the_figures_are_this_turns(visit, smol):
    chat = visit(smol, max_tokens=2)
    chat.ask("Hello")
    before = chat.page.locator("#prompt").text_content()
    chat.fields |= {"ignore_eos": True, "max_tokens": 1900}
    chat.box.fill("Tell me a long story.")
    chat.button("Send").dblclick()
    expect(chat.text).to_contain_text(re.compile(r"(\w+\W+){5}"))
    assert smol.busy()
    chat.box.fill("A draft")
    chat.button("Stop").dblclick(delay=200)
    expect(chat.answer).to_contain_text("Stopped.")
    expect(chat.box).to_have_value("A draft")
    assert len(chat.sent) == 2
    figures = chat.page.locator("#prompt").text_content()
    assert figures.startswith("Prompt: ") and figures != before
    expect(chat.page.locator("#context")).to_have_text("–")


def test_turns_follow_the_system_prompt_until_a_new_chat(visit, tiny):
    chat = visit(tiny)
    chat.page.get_by_text("System prompt").click()
    chat.page.get_by_role("textbox", name="System prompt").fill("Be brief.")
    chat.ask("One")
    chat.ask("Two")
    chat.button("New chat").click()
    expect(chat.page.get_by_role("article")).to_have_count(0)
    chat.ask("Three")
    assert [turn["role"] for turn in chat.sent[1]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert [turn["content"] for turn in chat.sent[2]] == ["Be brief.", "Three"]


def test_markup_stays_text(visit, tiny):
    # A schema makes the model itself write the markup.
    shape = {"type": "json_schema", "json_schema": {"schema": {"const": MARKUP}}}
    chat = visit(tiny, response_format=shape, max_tokens=200)
    chat.ask(MARKUP)
    expect(chat.page.locator(".text")).to_have_text(
        [MARKUP, f'"{html.unescape(MARKUP)}"']
    )

    code = delta(content=f"```html\n{MARKUP}\n```\n")
    chat.mock(delta(reasoning_content=MARKUP), code, {"error": {"message": MARKUP}})
    chat.ask("Again")
    expect(chat.answer.locator(".reasoning div")).to_have_text(MARKUP)
    expect(chat.text.locator("pre")).to_have_text(MARKUP)
    expect(chat.error).to_have_text(MARKUP)
    expect(chat.page.locator("img, b, #log script")).to_have_count(0)


@pytest.mark.parametrize("visit", [DESKTOP, PHONE], indirect=True)
def test_markdown_is_rendered_as_it_comes_and_can_be_copied(visit, tiny):
    chat = visit(tiny)
    chat.mock(*(delta(content=letter) for letter in DOCUMENT), "[DONE]")
    chat.box.fill("What is in store?")
    chat.button("Send").click()
    assert chat.copied(chat.button("Copy the answer")) == DOCUMENT
    assert chat.copied(chat.button("Copy the code")) == NESTED
    expect(chat.text.get_by_role("heading")).to_have_text("Grains")
    expect(chat.text.get_by_role("cell", name="12")).to_have_css("text-align", "right")
    expect(chat.text.get_by_role("link")).to_have_text(["the mill", "A sack"])
    expect(chat.page.locator("img")).to_have_count(0)
    width = chat.page.viewport_size["width"]
    assert chat.page.locator("main").evaluate("part => part.scrollWidth") <= width
    chat.photograph(f"markdown-{width}")


def test_chats_outlast_a_reload_until_they_are_deleted(visit, tiny):
    chat = visit(tiny, ignore_eos=True)
    page, turns = chat.page, chat.page.get_by_role("article")
    chat.ask(MARKUP)
    chat.button("New chat").click()
    chat.ask("Second")
    shown = turns.all_inner_texts()
    page.reload()
    expect(turns).to_have_text(shown, use_inner_text=True)
    chat.ask("Third")
    assert [turn["content"] for turn in chat.sent[-1][::2]] == ["Second", "Third"]

    chat.button("Chats").click()
    expect(page.locator(".title")).to_have_text(["Second", MARKUP])
    chat.photograph("chats")
    chat.button("Delete").first.dblclick()
    expect(turns).to_have_count(0)
    page.reload()
    chat.button("Chats").click()
    expect(page.locator(".title")).to_have_text([MARKUP])
    page.locator(".title").click()
    expect(turns.first).to_have_text(MARKUP, use_inner_text=True)


def test_a_reload_keeps_what_has_come_of_an_answer(visit, smol):
    chat = visit(smol, ignore_eos=True, max_tokens=1900)
    chat.send("Tell me a long story.")
    expect(chat.text).to_contain_text(re.compile(r"\w"))
    start = chat.text.text_content().strip()
    chat.page.reload()
    expect(chat.text).to_contain_text(start)
    expect(chat.answer).to_contain_text("Stopped.")


def test_full_storage_is_reported(visit, tiny):
    chat = visit(tiny)
    chat.page.evaluate("""() => {
        for (let size = 1 << 22; size; size >>= 1) {
            try { localStorage[size] = "x".repeat(size); } catch {}
        }
    }""")
    chat.ask("Hello")
    expect(chat.error).to_contain_text("storage is full")


def test_a_full_chat_offers_a_new_one(visit, tiny):
    chat = visit(tiny)
    chat.mock(delta(content="word " * 2000), "[DONE]")
    chat.ask("Go on and on.")
    chat.page.route(CHAT, chat.forward)
    chat.ask("hi")
    expect(chat.error).to_contain_text("This chat has no room")
    chat.photograph("full")
    chat.button("Go on in a new chat").click()
    expect(chat.button("Send")).to_be_visible()
    expect(chat.page.get_by_role("article")).to_have_count(2)
    assert chat.sent[-1] == [{"role": "user", "content": "hi"}]


def test_the_view_follows_the_end_until_the_reader_leaves_it(visit, tiny):
    chat = visit(tiny)
    page, end = chat.page, chat.button("Copy the answer")
    chat.mock(delta(content="A line.\n\n" * 100), "[DONE]")
    chat.ask("Go on and on.")
    expect(end).to_be_in_viewport()
    chat.box.fill("A draft\n" * 5)
    page.set_viewport_size({"width": 900, "height": 500})
    expect(end).to_be_in_viewport()
    chat.box.press("PageUp")
    expect(end).not_to_be_in_viewport()
    chat.box.press("PageDown")
    expect(end).to_be_in_viewport()


def test_the_models_name_follows_its_answers(visit, tiny):
    chat = visit(tiny)
    expect(chat.page.locator("#model")).not_to_be_empty()
    chat.mock(delta(content="Hello") | {"model": "another"}, "[DONE]")
    chat.ask("Hello")
    expect(chat.page.locator("#model")).to_have_text("another")


@pytest.mark.parametrize("visit", [PHONE], indirect=True)
def test_enter_starts_a_line_on_a_phone(visit, tiny):
    chat = visit(tiny)
    chat.send("One")
    expect(chat.box).to_have_value("One\n")
    assert chat.sent == []


def test_reasoning_is_folded(visit, tiny):
    chat = visit(tiny)
    chat.mock(delta(reasoning_content="Six sevens."), delta(content="42"), "[DONE]")
    chat.ask("What is 6 times 7?")
    expect(chat.text).to_have_text("42")
    expect(chat.page.get_by_text("Six sevens.")).to_be_hidden()
    chat.answer.get_by_text("Reasoning").click()
    expect(chat.page.get_by_text("Six sevens.")).to_be_visible()


def test_a_refused_message_goes_back_to_its_box(visit, tiny):
    chat = visit(tiny)
    chat.ask("word " * 2000)
    expect(chat.error).to_contain_text("context")
    expect(chat.box).to_have_value("word " * 2000)
    chat.photograph("error")
    chat.ask("Less")
    expect(chat.error).to_be_hidden()
    assert chat.sent[1] == [{"role": "user", "content": "Less"}]


def test_a_broken_stream_is_reported_and_its_text_kept(visit, tiny):
    chat = visit(tiny)
    chat.mock(delta(content="Half an"))
    chat.ask("Hello")
    expect(chat.error).to_contain_text("connection was lost")
    expect(chat.text).to_have_text("Half an")


def test_the_page_asks_for_the_api_key(visit, locked):
    chat = visit(locked, ignore_eos=True)
    key = chat.page.get_by_label("API key")
    chat.ask("Hello")
    expect(chat.error).to_contain_text("needs an API key")
    key.fill("barley")
    key.press("Enter")
    expect(chat.error).to_contain_text("refused that API key")
    expect(key).to_be_empty()
    chat.photograph("key")
    key.fill("sesame")
    key.press("Enter")
    expect(key).to_be_hidden()
    chat.button("Send").click()
    expect(chat.answer).to_contain_text("Cut short")
    assert chat.sent[-1] == [{"role": "user", "content": "Hello"}]


def test_nothing_overflows_a_dark_phone(visit, tiny):
    chat = visit(tiny)
    page = chat.page
    ground = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(ground)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(ground) != light

    page.set_viewport_size({"width": 340, "height": 640})
    chat.ask("long" * 30)
    for part in ["html", "main"]:
        assert page.locator(part).evaluate("part => part.scrollWidth") <= 340
    expect(chat.button("Send")).to_be_in_viewport(ratio=1)
    chat.photograph("phone")
