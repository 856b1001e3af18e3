"""The status page, and what other pages can do to the server, in a real Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

import msgspec
import pytest
from playwright.sync_api import expect, sync_playwright

from bulkhead.messages.stats import TiersReport
from tests.server import tiny
from tests.server.streams import PATIENCE_S

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
REBOUND = "rebound.example"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    expect.set_options(timeout=PATIENCE_S * 1000)
    # One name leads to loopback, as after DNS rebinding. No other is looked up at all.
    names = f"MAP {REBOUND} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = ["--disable-gpu", "--no-proxy-server", f"--host-resolver-rules={names}"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@contextmanager
def visiting(browser, url):
    """Fails on any exception in a script, any breach of the policy, and any outside request."""
    complaints, urls = [], []
    with browser.new_page() as page:
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]
        yield page
    assert [each for each in complaints if "Failed to load resource" not in str(each)] == []
    assert all(each.startswith(url) for each in urls)


def test_ranks_replicas_speculation_and_a_pause_are_shown(browser, server):
    status, dots = server.status(), "#replicas .ranks .dot"
    shared = [actor for actor in status["actors"] if actor["replica"] is None]
    executor = next(actor for actor in status["actors"] if actor["role"] == "executor")
    executor["restarts_left"] = 7
    ranks = [executor | {"rank": rank, "node": rank // 8} for rank in range(16)]
    lost = status["replicas"][0] | {"state": "lost", "reason": MARKUP}
    speculation = {"algorithm": "DFLASH", "block": 16, "rounds": 9, "accept_length": 3.456}
    status |= {"actors": shared + ranks, "replicas": [*status["replicas"], lost], "nodes": 4}
    status |= {"ranks": 16, "speculation": speculation | {"active": False}}
    status["weights"]["paused"] = True
    with visiting(browser, server.url) as page:
        page.route("**/status", lambda route: route.fulfill(json=status))
        expect(page.locator(dots)).to_have_count(16)
        expect(page.locator(dots).last).to_have_attribute("title", re.compile("rank 15, node 1"))
        expect(page.locator("#replicas .card")).to_contain_text("7 restarts left")
        expect(page.locator(".replica.lost")).to_contain_text(MARKUP)
        expect(page.locator("#speculation")).to_contain_text(re.compile("backed off.*length 3.46"))
        expect(page.locator("#notice")).to_contain_text("Generation is paused")
        page.set_viewport_size({"width": 320, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_takeover_is_shown_and_users_text_stays_text(browser, server):
    with visiting(browser, server.url) as page, server.stream(**tiny.request(1, rid=MARKUP)) as own:
        expect(page.locator("#state")).to_have_text("ready")
        names = [actor["name"] for actor in server.status()["actors"]]
        expect(page.locator("#actors strong")).to_have_text(names)
        expect(page.locator("figure", has_text="Requests")).to_contain_text("running 1")
        expect(page.locator("#charts")).to_contain_text(re.compile("generated [1-9]"))

        with server.recording() as incidents:
            own.reach(2)
            server.inject("kill")
        newest = page.locator("#incidents > li", has_text=incidents[0]["id"])
        expect(newest).to_contain_text("resumed after")
        expect(newest).to_contain_text("the standby takes over")
        newest.locator("summary").click()
        expect(newest.get_by_text(MARKUP)).to_be_visible()
        expect(page.locator("main img, #incidents b")).to_have_count(0)
        expect(page.locator("figure svg .mark").first).to_be_attached()

        for width in (320, 768, 1600):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


def test_the_cache_tiers_are_shown_only_if_there_are_any(browser, server):
    storage = {"backend": MARKUP, "available": False, "fetched_pages": 3, "stored_pages": 2000}
    storage["page_bytes"] = 10**7
    tiers = {
        "page_bytes": 10**7,
        "prompt_tokens": 2000,
        "cached_tokens": {"device": 1000, "host": 500, "storage": 10},
        "host": {"total_pages": 7000, "used_pages": 70},
        "storage": storage | {"failures": {"timeout": 2}},
    }
    status = server.status() | {"tiers": msgspec.to_builtins(msgspec.convert(tiers, TiersReport))}
    with visiting(browser, server.url) as page:
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator("#tiers")).to_be_hidden()
        page.route("**/status", lambda route: route.fulfill(json=status))
        page.reload()
        figures = ["50%", "25%", "0.5%", "700 MB", "70 GB", "1%", "30 MB", "20 GB", "2"]
        expect(page.locator("#tiers dd")).to_have_text(figures)
        expect(page.locator("#tiers .badge")).to_have_text(["available", "unavailable"])
        expect(page.locator("#tiers h2").last).to_have_text(f"Storage: {MARKUP}")
        page.set_viewport_size({"width": 320, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_prompt_can_be_tried_stopped_and_refused(browser, server):
    def force_markup(route):
        route.continue_(post_data={**route.request.post_data_json, "regex": "<b>bold</b>"})

    with visiting(browser, server.url) as page:
        page.fill("#max-tokens", "5")
        page.click("#send")
        expect(page.locator("#outcome")).to_contain_text("5 tokens")

        page.select_option("#mode", "completion")
        page.fill("#max-tokens", str(tiny.CONTEXT - 100))
        page.click("#send")
        server.wait_for_requests(running=1)
        page.click("#send")
        expect(page.locator("#outcome")).to_have_text("stopped")
        server.wait_for_idle()

        page.route("**/v1/completions", force_markup)
        page.click("#send")
        expect(page.locator("#text")).to_have_text("<b>bold</b>")
        expect(page.locator("#send")).to_have_text("Send")

        page.fill("#max-tokens", str(tiny.CONTEXT))
        page.click("#send")
        expect(page.locator("#outcome.bad")).to_contain_text("max_tokens")


def test_a_burst_of_tokens_is_drawn_whole_and_not_one_by_one(browser, server):
    words = [f"{number} " for number in range(2000)]
    events = "".join(f'data: {{"choices": [{{"text": "{word}"}}]}}\n\n' for word in words)
    with visiting(browser, server.url) as page:
        page.route("**/completions", lambda route: route.fulfill(body=events + "data: [DONE]\n\n"))
        page.click("#send")
        expect(page.locator("#outcome")).to_contain_text("longest gap")
        assert page.text_content("#text") == "".join(words)
        assert page.evaluate("document.getElementById('text').childNodes.length") < len(words) / 10


def test_the_page_asks_for_the_key_and_says_when_the_server_is_gone(browser, launch, dummy):
    flags = ["--standby", 0, "--api-key", "secret", "--served-model-name", MARKUP]
    server = launch(*dummy, *flags, key="secret")
    with visiting(browser, server.url) as page:
        page.fill("#key", "guess")
        page.keyboard.press("Enter")
        expect(page.locator("#key-hint")).to_have_text("That key was refused.")
        expect(page.locator("main")).to_be_hidden()
        page.fill("#key", "secret")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text(MARKUP)

        page.reload()
        expect(page.locator("#state")).to_have_text("ready")
        server.process.terminate()
        expect(page.locator("#state")).to_have_text("unreachable")


def test_a_rerankers_page_has_its_own_charts_and_form(browser, server):
    def as_reranker(route):
        route.fulfill(json=route.fetch().json() | {"task": "score"})

    def reverse(route):
        documents = route.request.post_data_json["documents"][::-1]
        route.fulfill(json=[{"score": 0.5, "document": each} for each in documents])

    with visiting(browser, server.url) as page:
        page.route("**/status", as_reranker)
        page.route("**/v1/rerank", reverse)
        page.reload()
        expect(page.locator("#charts")).to_contain_text("Input tokens/s")
        page.fill("#prompt", "query\nfirst\nsecond")
        page.click("#send")
        expect(page.locator("#text")).to_have_text("0.5000 second 0.5000 first")
        page.unroute_all(behavior="ignoreErrors")


def test_a_page_cannot_change_or_read_a_keyless_server(browser, server):
    server.complete(**tiny.request(1, 1))
    cached = server.wait_for_status(lambda status: status["pages"]["cached"], "the cache")["pages"]
    attempts = """async (target) => {
        const quietly = {mode: "no-cors", referrerPolicy: "no-referrer"};
        await fetch(`${target}/flush_cache`, quietly).catch(() => {});
        await fetch(`${target}/flush_cache`, {...quietly, method: "POST"}).catch(() => {});
        return fetch(`${target}/status`).then((answer) => answer.status, () => "unreadable");
    }"""
    rebound = f"http://{REBOUND}:{server.port}"
    with browser.new_page() as page:
        page.goto(f"{rebound}/metrics")  # any document under the stranger's name
        assert page.evaluate(attempts, rebound) == 403
        assert page.evaluate(attempts, server.url) == "unreadable"
        assert page.goto(f"{server.url}/flush_cache").status == 403
    assert server.status()["pages"]["cached"] >= cached["cached"]
