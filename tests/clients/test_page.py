"""The page at /, in Chromium."""

import json
import re
import signal
from urllib.parse import parse_qs, urlparse
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)

PHONE = {"width": 320, "height": 640}
SMALL = ("--ctx", 128, "--max-tokens", 4, "--ignore-eos")

# A route can only answer all at once, so the page's `fetch` is given a reply that the test writes piece by piece.
HELD_REPLIES = """
const real = fetch;
window.requests = [];
window.fetch = async (path, options) => {
  if (path !== "v1/chat/completions") return real(path, options);
  requests.push(JSON.parse(options.body));
  const body = new ReadableStream({ start: (controller) => (window.reply = controller) });
  options.signal.onabort = () => reply.error(options.signal.reason);
  return new Response(body);
};
"""


@pytest.fixture(scope="module")
def launch():
    """Starts one browser for all the tests, once the first has found it."""
    with sync_playwright() as playwright:
        started = {}

        def once(path):
            if path not in started:
                started[path] = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
            return started[path]

        yield once


@pytest.fixture
def page(launch, program):
    page, errors = launch(program("chromium")).new_page(), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert not errors


@pytest.fixture
def held(serve, page):
    """The page, with replies that wait for `emit`."""
    page.add_init_script(HELD_REPLIES)
    page.goto(serve().url)
    return page


def emit(page, finish=None, report=None, **delta):
    event = {"choices": [{"delta": delta, "finish_reason": finish}], **(report or {})}
    page.evaluate("(text) => reply.enqueue(new TextEncoder().encode(text))", f"data: {json.dumps(event)}\n\n")


def box(page):
    return page.get_by_label("Message")


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def say(page, text):
    send(page, text)
    expect(page.locator("#send")).to_be_enabled()


def texts(page):
    return page.locator("#turns .text")


def figure(page, name):
    return page.locator("#figures div", has_text=name).locator("dd")


def read(server, path):
    with urlopen(f"{server.url}/{path}") as response:
        return response.read().decode()


def show_plan(page, server, change):
    """Opens the page on the server's plan, with the fields that `change` gives for it."""
    plan = json.loads(read(server, "v1/context"))
    plan |= change(plan)
    page.route("**/v1/context*", lambda route: route.fulfill(json=plan))
    page.goto(server.url)


def test_the_plan_and_a_chat_that_outgrows_the_window(serve, page):
    server, asked = serve(*SMALL, "--kv-type", "q8_0"), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(server.url)
    expect(page.locator("#window")).to_have_text("128 of 4,096 trained tokens, set by --ctx.")
    expect(page.locator("#devices .legend")).to_contain_text("weights")
    expect(page.locator("#kv")).to_contain_text("Cache type q8_0")
    expect(page.locator("#rope")).to_contain_text("layers 0 to 1: no scaling (default); base 10000, dims 64 (file)")
    expect(page.locator("#picker")).to_be_hidden()

    say(page, "x" * 50)
    expect(page.locator("#meter .legend span")).to_have_text(["prompt 69", "reply 4", "room left 55"])
    say(page, "y" * 50)
    expect(figure(page, "Chats trimmed")).to_have_text("1")
    box(page).fill("a draft")
    before = texts(page).all_text_contents()
    for _ in range(2):
        expect(page.locator("#turns li")).to_have_class(["user dropped", "assistant dropped", "user", "assistant"])
        expect(page.locator("#notice")).to_contain_text("dropped the oldest messages")
        expect(box(page)).to_have_value("a draft")
        assert texts(page).all_text_contents() == before
        page.reload()
    assert all(url.startswith(f"{server.url}/") for url in asked)

    page.get_by_role("button", name="Clear").click()
    page.reload()
    expect(page.locator("#meter .legend span")).to_have_text(["prompt 0", "reply 0", "room left 128"])
    expect(texts(page)).to_have_count(0)


def test_markup_stays_text(serve, page):
    markup = "<b>bold</b> &amp;"
    page.add_init_script(HELD_REPLIES)
    page.goto(serve("--alias", markup).url)
    send(page, markup)
    emit(page, "stop", content="<i>a</i>", reasoning_content="<u>b</u>")
    expect(texts(page)).to_have_text([markup, "<i>a</i>"])
    expect(page.locator(".assistant .reasoning")).to_have_text("<u>b</u>")
    expect(page.locator("#model")).to_have_text(markup)
    expect(page.locator("b, i, u")).to_have_count(0)


def test_a_key_is_asked_for_until_it_is_right(serve, page):
    page.set_viewport_size(PHONE)
    page.goto(serve("--api-key", "the-key").url)
    field = page.get_by_label("API key")
    for key, problem in [("wrong", "did not accept that key"), ("ключ", "only ASCII")]:
        field.fill(key)
        field.press("Enter")
        expect(page.locator("#key-problem")).to_contain_text(problem)
        expect(page.locator("main")).to_be_hidden()
    page.reload()
    field.fill("the-key")
    assert field.bounding_box()["width"] > 140
    page.get_by_role("button", name="Unlock").click()
    expect(page.locator("#window")).to_contain_text("4,096 of 4,096")
    expect(page.locator("#unlock")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


@pytest.mark.parametrize("ending", ["stop", "failure", "reload"])
def test_an_unanswered_message_returns_beside_the_next(held, ending):
    send(held, "first")
    box(held).fill("second")
    match ending:
        case "stop":
            held.get_by_role("button", name="Stop").click()
        case "failure":
            emit(held, report={"error": {"message": "out of luck"}})
            expect(held.locator("#notice")).to_contain_text("out of luck")
        case "reload":
            held.reload()
    expect(box(held)).to_have_value("first\n\nsecond")
    expect(held.locator("#notice")).to_contain_text("back in the box")
    expect(texts(held)).to_have_count(0)


def test_an_unfinished_reply_is_kept_and_marked(held):
    endings = {
        "Stopped": lambda: held.get_by_role("button", name="Stop").click(),
        "Cut off at its length limit": lambda: emit(held, "length"),
        "Cut off: the connection was lost": lambda: held.evaluate("reply.close()"),
        "Cut off: the page was reloaded": held.reload,
    }
    for mark, end in endings.items():
        send(held, "go")
        emit(held, content="half")
        expect(texts(held).last).to_have_text("half")
        end()
        expect(held.locator(".mark").last).to_have_text(mark)
    expect(held.locator(".assistant .mark")).to_have_text(list(endings))


def test_a_chat_that_cannot_be_stored_says_so(held):
    held.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full'); }; }")
    send(held, "go")
    expect(held.get_by_text("a reload would lose it")).to_be_visible()


def test_a_double_click_sends_once_and_stops_nothing(held):
    box(held).fill("go")
    held.get_by_role("button", name="Send").dblclick()
    emit(held, "stop", content="whole")
    expect(texts(held)).to_have_text(["go", "whole"])
    assert held.evaluate("requests.length") == 1


def test_the_chat_follows_its_end_unless_it_is_scrolled_up(held):
    turns, lines = held.locator("#turns"), "line\n" * 100

    def below():
        return turns.evaluate("(list) => list.scrollHeight - list.clientHeight - list.scrollTop")

    send(held, lines)
    assert below() < 2
    emit(held, content=f"{lines}one")
    expect(turns).to_contain_text("one")
    assert below() < 2
    turns.evaluate("(list) => (list.scrollTop = 50)")
    emit(held, "stop", content=f"{lines}two")
    expect(turns).to_contain_text("two")
    assert turns.evaluate("(list) => list.scrollTop") == 50
    send(held, "again")
    expect(held.get_by_text("again", exact=True)).to_be_in_viewport()


def test_code_keeps_its_indent_and_its_columns(held):
    code = "    iiii\n    MMMM\n"
    send(held, code)
    assert held.evaluate("requests[0].messages") == [{"role": "user", "content": code}]
    measure = """(text) => [0, 9].map((start) => {
      const line = new Range();
      line.setStart(text.firstChild, start);
      line.setEnd(text.firstChild, start + 8);
      return line.getBoundingClientRect().width;
    })"""
    narrow, wide = texts(held).first.evaluate(measure)
    assert narrow == pytest.approx(wide, abs=0.1)
    assert texts(held).first.inner_text() == code


def test_reasoning_is_apart_from_the_reply(held):
    reasoning = held.locator(".assistant .reasoning")
    send(held, "why")
    emit(held, reasoning_content="Let me ")
    emit(held, reasoning_content="think")
    expect(reasoning).to_have_text("Let me think")
    expect(reasoning).to_be_visible()
    held.locator(".assistant summary").click()
    emit(held, "stop", content="Because")
    expect(texts(held)).to_have_text(["why", "Because"])
    expect(reasoning).to_be_hidden()

    send(held, "and")
    sent = {"role": "assistant", "content": "Because", "reasoning_content": "Let me think"}
    assert held.evaluate("requests[1].messages[1]") == sent
    emit(held, reasoning_content="Well")
    expect(reasoning.last).to_have_text("Well")
    held.get_by_role("button", name="Stop").click()
    expect(held.locator(".mark").last).to_have_text("Stopped")


def test_the_meter_is_the_last_report(held):
    legend = held.locator("#meter .legend span")
    report = {"context": {"window": 100, "prompt_tokens": 20, "truncation": None}, "warnings": []}
    send(held, "go")
    emit(held, report=report, content="several tokens")
    expect(legend).to_have_text(["prompt 20", "reply about 1", "room left about 79"])
    emit(held, "stop", report | {"timings": {"predicted_n": 7}})
    expect(legend).to_have_text(["prompt 20", "reply 7", "room left 73"])
    expect(held.locator("#meter")).to_contain_text("had a window of 100 tokens. The next has 4,096.")
    send(held, "unanswered")
    held.get_by_role("button", name="Stop").click()
    expect(box(held)).to_have_value("unanswered")
    expect(legend).to_have_text(["prompt 20", "reply 7", "room left 73"])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_dropped_turns_can_be_read(serve, page, scheme):
    def luminance(color):
        red, green, blue = (((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in re.findall(r"\d+", color)[:3])
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    page.emulate_media(color_scheme=scheme)
    page.goto(serve(*SMALL).url)
    say(page, "x" * 50)
    say(page, "y" * 50)
    dropped = page.locator(".user.dropped")
    expect(dropped).to_contain_text("Dropped from the prompt")
    expect(dropped).to_have_css("opacity", "1")
    ink = dropped.evaluate("(turn) => getComputedStyle(turn).color")
    ground = page.locator("#chat").evaluate("(card) => getComputedStyle(card).backgroundColor")
    dark, light = sorted(map(luminance, [ink, ground]))
    assert (light + 0.05) / (dark + 0.05) >= 4.5


@pytest.mark.parametrize("message", ["word " * 40, "👍🏽" * 25], ids=["words", "emoji"])
def test_a_message_that_is_too_long_can_be_trimmed_without_loss(serve, page, message):
    notice, trim = page.locator("#notice"), page.get_by_role("button", name="Trim")
    page.goto(serve(*SMALL).url)
    say(page, message)
    expect(notice).to_contain_text("window of 128 tokens (set by --ctx). It makes a prompt of 219 tokens.")
    expect(box(page)).to_have_value(message)
    left, sent = map(int, re.search(r"last (\d+) characters.*first (\d+) characters", notice.text_content()).groups())
    assert sent + left == len(message) and message[sent] == message[0]

    trim.click()
    expect(page.locator(".assistant .mark")).to_contain_text("length limit")
    assert texts(page).first.text_content() == message[:sent]
    expect(box(page)).to_have_value(message[sent:])

    say(page, message)
    expect(notice).to_contain_text("Earlier turns that no longer fit are dropped from the prompt")
    box(page).fill("something else")
    expect(trim).to_have_count(0)


def test_a_beginning_that_is_still_too_long_rejoins_its_message(serve, page):
    # The first characters take three tokens each and the rest one, so an even cut keeps too much.
    message, trim = "語" * 60 + "a" * 300, page.get_by_role("button", name="Trim")
    page.goto(serve(*SMALL).url)
    say(page, message)
    trim.click()
    expect(figure(page, "Overflows")).to_have_text("2")
    expect(box(page)).to_have_value(message)
    trim.click()
    expect(page.locator(".assistant .mark")).to_contain_text("length limit")
    assert texts(page).first.text_content() + box(page).input_value() == message


def test_a_hung_server_has_no_figures(serve, page):
    server = serve()
    page.goto(server.url)
    expect(figure(page, "Running")).to_have_text("0")
    server.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#status")).to_have_text("The server is not answering.")
    expect(figure(page, "Running")).to_have_count(0)
    server.process.send_signal(signal.SIGCONT)
    expect(figure(page, "Running")).to_have_text("0")
    expect(page.locator("#status")).to_be_empty()


def test_an_outage_is_worded_and_ends(serve, page):
    page.goto(serve().url)
    expect(figure(page, "Running")).to_have_text("0")
    page.route("**/v1/**", lambda route: route.abort())
    say(page, "hello")
    expect(page.locator("#notice")).to_have_text("The server cannot be reached. Your message is back in the box.")
    expect(page.locator("#status")).to_contain_text("The server cannot be reached.")
    expect(figure(page, "Running")).to_have_count(0)
    page.unroute("**/v1/**")
    expect(page.locator("#notice")).to_contain_text("The server is answering again.")
    expect(page.locator("#status")).to_be_empty()


def test_a_restart_between_two_polls_brings_its_plan_and_no_negative_speed(serve, page):
    old, new = serve(*SMALL), serve("--ctx", 256)
    page.goto(old.url)
    say(page, "x" * 200)
    say(page, "x" * 50)
    say(page, "y" * 50)
    expect(figure(page, "Chats trimmed")).to_have_text("1")
    page.evaluate("""() => {
      const figures = document.getElementById("figures");
      window.shown = "";
      new MutationObserver(() => (shown += figures.textContent)).observe(figures, { childList: true });
    }""")
    # The listing stays the same, so only the plan and the counters can tell.
    page.route("**/v1/context*", lambda route: route.fulfill(body=read(new, "v1/context")))
    page.route("**/metrics*", lambda route: route.fulfill(body=read(new, "metrics")))
    expect(page.locator("#window")).to_contain_text("256 of 4,096")
    expect(figure(page, "Chats trimmed")).to_have_text("0")
    assert "-" not in page.evaluate("shown")


def test_a_window_that_flags_stretch_is_not_called_trained(serve, page):
    page.goto(serve("--rope-scaling", "yarn", "--rope-scale", 4).url)
    window = page.locator("#window")
    expect(window).to_contain_text("16,384 tokens that the RoPE flags allow. They stretch 4,096 tokens by 4")
    expect(window).not_to_contain_text("trained")
    expect(page.locator("#rope")).to_contain_text("yarn scaling, factor 4 (flag)")


def test_rope_settings_name_their_layers(serve, page):
    groups = [{"layers": [0, 1, 2, 4]}, {"layers": [3], "dims": 0}]
    show_plan(page, serve(), lambda plan: {"rope": [plan["rope"][0] | group for group in groups]})
    expect(page.locator("#rope p")).to_contain_text(["layers 0 to 2, 4: no scaling", "layer 3: no position embedding"])


def test_a_plan_with_several_devices(serve, page):
    gib = 1 << 30
    sizes = {"available_bytes": 8 * gib, "weights_bytes": 3 * gib, "scratch_bytes": gib, "reserve_bytes": gib}
    card = sizes | {"measured_by": "driver", "kv_bytes": 2 * gib, "reserve_is_estimate": True}
    devices = [
        card | {"name": "cuda:0", "layers": [0, 1, 2]},
        card | {"name": "cuda:1", "layers": [3], "state_bytes": gib // 2},
        sizes | {"layers": [], "experts": [0, 1], "measured_by": "system"},
    ]
    show_plan(page, serve(), lambda plan: {"devices": [plan["devices"][0] | device for device in devices]})
    expect(page.locator(".device p")).to_have_text([
        "cuda:0: 8.0 GiB available on the card, for layers 0 to 2",
        "cuda:1: 8.0 GiB available on the card, for layer 3",
        "cpu: 8.0 GiB available on the system, for the experts of layers 0 to 1",
    ])
    shares = ["weights 3.0", "cache 1.5", "scratch 1.0", "estimated reserve 1.0", "state 512.0", "free 1.0"]
    expect(page.locator(".device").nth(1).locator(".legend span")).to_contain_text(shares)


def test_the_terms_are_explained(serve, page):
    page.goto(serve().url)
    for heading, term in [("Window", "token"), ("Memory", "scratch"), ("RoPE", "scaling"), ("Now", "prefill")]:
        meaning = page.locator(f"dt:text-is('{term}') + dd")
        expect(meaning).to_be_hidden()
        page.locator("summary", has_text=heading).click()
        expect(meaning).to_be_visible()


def listed(name, status, capability="completion", **more):
    return {"id": name, "status": {"value": status, **more}, "capabilities": [capability]}


@pytest.fixture
def models(serve, page):
    """Opens the page on a server of several models, and gives their list to change."""
    server = serve()
    plan, metrics = json.loads(read(server, "v1/context")), read(server, "metrics")
    models = [
        listed("vectors", "loaded", "embedding"),
        listed("org/cold:Q4 & <b>", "unloaded"),
        listed("warm", "loaded"),
        listed("broken", "failed", error="the file is cut short"),
    ]
    changes = {"vectors": {"embedder": {"pooling": "mean"}}, models[1]["id"]: {"window": 512}, "warm": {"window": 256}}

    def name(route):
        return parse_qs(urlparse(route.request.url).query)["model"][0]

    def give_metrics(route):
        if any(model["id"] == name(route) and model["status"]["value"] == "loaded" for model in models):
            route.fulfill(body=metrics)
        else:
            route.fulfill(status=409, json={"error": {"code": "model_not_loaded", "message": "not loaded"}})

    page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    page.route(re.compile(r"/v1/context\?"), lambda route: route.fulfill(json=plan | changes[name(route)]))
    page.route(re.compile(r"/metrics\?"), give_metrics)
    page.add_init_script(HELD_REPLIES)
    page.goto(server.url)
    return models


def test_a_model_is_picked_remembered_and_loaded_by_a_message(models, page):
    picker, cold = page.get_by_label("Model"), models[1]
    labels = ["vectors (embedding, loaded)", cold["id"], "warm (loaded)", "broken (failed)"]
    expect(picker.locator("option")).to_have_text(labels)
    expect(picker).to_have_value("warm")
    expect(page.locator("#window")).to_contain_text("256 of")
    picker.select_option(cold["id"])
    expect(page.locator("#window")).to_contain_text("512 of")
    page.reload()
    expect(picker).to_have_value(cold["id"])
    expect(page.locator("#cache")).to_have_text("This model is not loaded. It loads with the first message.")
    expect(page.locator("#status")).to_be_empty()

    send(page, "hello")
    assert page.evaluate("requests[0].model") == cold["id"]
    cold["status"]["value"] = "loading"
    expect(page.locator("#cache")).to_have_text("This model is loading.")
    expect(page.locator(".mark").last).to_have_text("Waiting for the model to load…")
    cold["status"]["value"] = "loaded"
    emit(page, "stop", content="hi")
    expect(figure(page, "Running")).to_have_text("0")
    expect(page.locator(".assistant .label")).to_have_text(cold["id"])

    models.remove(cold)
    expect(picker).to_have_value("warm")


def test_models_that_cannot_chat_say_why(models, page):
    picker = page.get_by_label("Model")
    picker.select_option("vectors")
    expect(page.get_by_text("This model cannot chat")).to_be_visible()
    expect(box(page)).to_be_hidden()
    picker.select_option("broken")
    expect(page.locator("#no-plan")).to_have_text("This model failed to load: the file is cut short")
    expect(page.locator("#window")).to_be_hidden()
    picker.select_option("warm")
    expect(page.locator("#window")).to_be_visible()
    expect(box(page)).to_be_visible()


def test_a_slow_listing_is_awaited_and_an_empty_one_says_what_to_do(serve, page):
    waiting = []
    page.route("**/v1/models", lambda route: waiting.append(route))
    page.goto(serve().url)
    expect(page.locator("#status")).to_have_text("Waiting for the server to list its models…")
    waiting[-1].fulfill(json={"data": []})
    expect(page.get_by_text("candor pull hf:ORG/REPO")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
