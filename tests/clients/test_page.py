"""The page at /, in Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture
def page(program):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-quic"]).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("#send")).to_have_text("Send")


def test_the_plan_and_a_chat_that_outgrows_the_window(serve, page):
    server, asked = serve("--ctx", 128, "--max-tokens", 4, "--ignore-eos"), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(server.url)
    expect(page.locator("#window")).to_contain_text("128 of 4,096 trained tokens")
    expect(page.locator("#devices .legend")).to_contain_text("weights")
    expect(page.locator("#rope")).to_contain_text("no scaling, base 10000")

    say(page, "x" * 50)
    expect(page.locator("#meter .legend span")).to_have_text(["prompt 69", "reply 4", "room left 55"])
    say(page, "y" * 50)
    expect(page.locator("#turns li")).to_have_class(["user dropped", "assistant dropped", "user", "assistant"])
    expect(page.locator("#notice")).to_contain_text("dropped the oldest messages")
    expect(page.locator("#figures")).to_contain_text("Chats trimmed1")

    say(page, "z" * 200)
    expect(page.locator("#notice")).to_contain_text("prompt is too long")
    expect(page.get_by_label("Message")).to_have_value("z" * 200)
    assert all(url.startswith(f"{server.url}/") for url in asked)


def test_markup_stays_text(serve, page):
    markup = "<b>bold</b> &amp;"
    page.goto(serve("--alias", markup).url)
    event = '{"choices": [{"delta": {"content": "<i>a</i>", "reasoning_content": "<u>b</u>"}}]}'
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=f"data: {event}\n\n"))
    say(page, markup)
    expect(page.locator("#turns li")).to_have_text([markup, "<u>b</u><i>a</i>"])
    expect(page.locator("#model")).to_have_text(markup)
    expect(page.locator("b, i, u")).to_have_count(0)


def test_a_key_is_asked_for(serve, page):
    page.goto(serve("--api-key", "the-key").url)
    page.get_by_label("API key").fill("the-key")
    expect(page.locator("main")).to_be_hidden()
    page.get_by_role("button", name="Unlock").click()
    expect(page.locator("#window")).to_contain_text("4,096 of 4,096")
    expect(page.locator("#unlock")).to_be_hidden()
