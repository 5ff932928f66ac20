"""The pages in headless Chromium, under a prefix. Some tests leave screenshots in their temporary folder."""

import re
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect
from sqlalchemy import make_url

import outbox
from outbox.consumers import PermanentError, dead_letters
from outbox.relay import Relay
from tests.console.dashboard.dashboard import (
    EAGER,
    PAGES,
    TOKEN,
    Failures,
    add_process,
    malformed,
    mounted,
    serving,
    subscribe,
)
from tests.consumers.rig import ONCE, write
from tests.examples.test_browser import browser  # noqa: F401
from tests.support.operating import add_incident, add_unhandled_type
from tests.support.proxy import Proxy
from tests.support.running import running

LEGIBILITY = Path(__file__).with_name("legibility.js").read_text()
MARKUP = "\"'><img src=x id=injected><script>document.title='injected'</script>{{ 7 * 7 }}"


@pytest.fixture
def page(browser):  # noqa: F811
    """The content security policy reports what it blocks to the console."""
    complaints = []
    with browser.new_context(viewport={"width": 1360, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: "Failed to load" in message.text or complaints.append(message.text))
        yield page
    assert not complaints


def sign_in(page, url):
    page.goto(url)
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def test_an_operator_sees_a_poisoned_handler_finds_the_cause_and_replays_it(rig, engine, page, tmp_path):
    broken, consumer = {"a1"}, rig.consumer()

    @consumer.handler(rig.topic, retry=ONCE, breaker=None)
    def invoice(event, session):
        if event.data in broken:
            raise ValueError(f"no price for {event.data}")
        write(session, event.data)

    with serving(mounted(rig.settings, TOKEN, EAGER)) as url:
        sign_in(page, url)
        expect(page.get_by_text("No consumer has run yet")).to_be_visible()
        page.screenshot(path=tmp_path / "empty.png")
        with running(Relay(rig.settings)), running(consumer):
            with engine.begin() as connection:
                for name in ("a1", "a2", "b1"):
                    outbox.record(connection, rig.topic, name, key=name[0])
            expect(page.locator("#problems")).to_contain_text("has 1 dead letter")
            expect(page.locator("#charts polyline")).to_have_count(4)
            page.emulate_media(color_scheme="dark")
            page.screenshot(path=tmp_path / "failing.png")

            page.locator("#menu").get_by_text("Dead letters").click()
            page.locator("#causes").get_by_role("link", name="ValueError").click()
            expect(page.locator("#example .frames")).to_contain_text("invoice")
            broken.clear()
            page.get_by_label("Tick all on this page").check()
            page.get_by_role("button", name="Replay ticked").click()
            page.get_by_role("button", name="Replay 1").click()
            expect(page.locator("#actions")).to_contain_text("1 of 1")
            assert rig.wait_for_effects(3) == ["b1", "a1", "a2"]

            page.locator("#menu").get_by_text("Events").click()
            page.get_by_label("Id or key").fill("a")
            page.keyboard.press("Enter")
            expect(page.locator("#events tbody tr")).to_have_count(2)
            page.locator("#events tbody tr").last.get_by_role("link").first.click()
            expect(page.locator("#timeline")).to_contain_text(f"{rig.name}: processed")
            page.locator("#menu").get_by_text("Processes").click()
            expect(page.locator("#processes")).to_contain_text("leading")


def test_updates_leave_typing_ticks_selections_and_open_details_alone(settings, engine, page):
    failures = Failures(engine, settings)
    failures.add("a", malformed)
    rows = page.locator("#letters tbody tr")
    with serving(mounted(settings, TOKEN, EAGER)) as url:
        sign_in(page, f"{url}/dead")
        page.locator("#causes").get_by_role("link", name="ValueError").click()
        page.get_by_text("Full traceback").click()
        rows.get_by_role("checkbox").check()
        page.get_by_label("Type").press_sequentially("ord")
        failures.add("b", malformed)
        expect(page.locator("#causes h2")).to_have_text("2 dead letters")
        page.keyboard.type("ers")
        expect(page.get_by_label("Type")).to_have_value("orders")
        expect(page.locator("#traceback pre")).to_be_visible()
        expect(rows).to_have_count(2)
        assert [box.is_checked() for box in rows.get_by_role("checkbox").all()] == [True, False]

        page.locator("#causes h2").select_text()
        failures.add("c", malformed)
        expect(rows).to_have_count(3)
        assert page.evaluate("() => getSelection().toString()") == "2 dead letters"
        expect(page.locator("#updates")).to_contain_text("In use, as of")


def test_an_outage_marks_the_data_stale_gives_a_clear_page_and_both_recover(settings, page, tmp_path):
    address = make_url(settings.database_url)
    with Proxy(address.port) as proxy:
        through = address.set(port=proxy.port).render_as_string(hide_password=False)
        with serving(mounted(settings.model_copy(update={"database_url": through}), tuning=EAGER)) as url:
            page.goto(f"{url}/dead")
            proxy.cut()
            expect(page.locator("#stale")).to_contain_text("PostgreSQL is not available")
            page.screenshot(path=tmp_path / "stale.png")
            other = page.context.new_page()
            assert other.goto(url + "/").status == 503
            assert address.password not in other.content()
            proxy.mend()
            expect(other.get_by_role("heading", name="Overview")).to_be_visible()
            expect(page.locator("#updates")).to_have_text("Live")
        expect(page.locator("#stale")).to_contain_text("does not answer")


def test_event_text_stays_text_and_every_page_fits_a_phone(settings, engine, sql, page):
    long = MARKUP + "w" * 300
    with engine.begin() as connection:
        event_id = outbox.record(connection, "orders", {"text": long}, key=long, headers={"note": long})
    failures = Failures(engine, settings)
    failures.add(long, text=long, id=event_id, type=MARKUP)
    failures.add("a\u202eb", id=MARKUP)
    sql("INSERT INTO outbox.subscriptions (consumer, topic, type) VALUES ('billing', 'orders', 'wanted')")
    add_unhandled_type(sql, long, 5)
    incident = add_incident(sql, "type missed", 0, 9, subject=long)
    add_incident(sql, "type read back", 0, 9, subject=long)
    page.set_viewport_size({"width": 375, "height": 700})
    with serving(mounted(settings, TOKEN, EAGER)) as url:
        sign_in(page, url)
        quoting = ["/dead", "/keys", "/events", f"/events/{event_id}", f"/dead/letter?id={event_id}"]
        quoting += [f"/dead?error={MARKUP}", f"/dead/discard?key={long}", "/", f"/incidents/{incident}/dismiss"]
        for path in dict.fromkeys([*PAGES, *quoting]):
            assert page.goto(url + path).ok
            assert page.locator("#injected, main script").count() == 0
            assert (MARKUP[:60] in page.locator("main").text_content()) == (path in quoting), path
            assert "\u202e" not in page.locator("main").text_content()
            assert page.evaluate("() => document.documentElement.scrollWidth") == 375, path


def test_ticks_last_across_pages_and_a_cancel_and_a_double_click_replays_once(settings, failures, page):
    for key in "abcd":
        failures.add(key)
    with serving(mounted(settings, TOKEN, replace(EAGER, page_rows=2))) as url:
        tick_cancel_and_replay(page, url)


def tick_cancel_and_replay(page, url):
    """Of four letters, with two to a page."""
    boxes = page.locator("#letters tbody").get_by_role("checkbox")
    sign_in(page, f"{url}/dead?topic=orders")
    boxes.first.check()
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("#ticked")).to_have_text("1 ticked, 1 not on this page")
    boxes.last.check()
    page.get_by_role("button", name="Discard ticked").click()
    expect(page.get_by_role("heading")).to_have_text("Discard 2 dead letters?")
    page.get_by_role("link", name="Cancel").click()
    expect(page.get_by_label("Topic")).to_have_value("orders")
    expect(boxes.last).to_be_checked()
    page.get_by_role("button", name="Replay ticked").click()
    page.get_by_role("button", name="Replay 2").dblclick()
    expect(page.locator("#actions article")).to_contain_text(["2 of 2 replayed"])
    assert [letter.key for letter in dead_letters.find()] == ["b", "c"]
    page.goto(f"{url}/dead?topic=orders")
    expect(boxes).to_have_count(2)
    expect(page.locator("#ticked")).to_be_empty()


def test_a_reader_keeps_their_place_and_their_focus_and_is_told_how_old_the_page_is(settings, engine, failures, page):
    with serving(mounted(settings, TOKEN, EAGER)) as url:
        sign_in(page, url)
        keep_place_and_focus(page, url, engine, failures)
        page.goto(f"{url}/events?q=late")
        with engine.begin() as connection:
            outbox.record(connection, "orders", {}, key="late")
        expect(page.locator("#events time")).to_have_text(re.compile("now|ago"))
    expect(page.locator("#stale")).to_contain_text("as of")
    expect(page.locator("#events time")).to_have_text(re.compile(r"\d\d:\d\d:\d\d UTC"))


def keep_place_and_focus(page, url, engine, failures):
    def record(count):
        with engine.begin() as connection:
            return str([outbox.record(connection, "orders", {}, key=n) for n in range(count)][-1])

    def focused():
        return page.evaluate("() => document.activeElement.closest('tr')?.id")

    first_row, updates = page.locator("#events tbody tr").first, page.locator("#updates")
    earlier = record(50)
    page.goto(f"{url}/events")
    page.mouse.move(0, 0)
    page.evaluate("() => scrollTo(0, 600)")
    expect(updates).to_contain_text("In use, as of")
    later = record(10)
    expect(first_row.locator("time")).to_contain_text("UTC")  # several updates have gone by
    assert (page.evaluate("() => scrollY"), first_row.get_attribute("id")) == (600, f"event-{earlier}")
    page.evaluate("() => scrollTo(0, 0)")
    expect(first_row).to_have_attribute("id", f"event-{later}")

    ids = [failures.add(key) for key in "abc"]
    page.goto(f"{url}/keys")
    page.locator("#keys tbody tr").last.get_by_role("link").first.focus()
    page.keyboard.press("Tab")
    failures.add("c", None)  # the longest queue goes to the top
    expect(page.locator("#keys tbody tr").first).to_have_attribute("id", f"key-billing-{ids[2]}")
    assert focused() == f"key-billing-{ids[2]}"
    dead_letters.discard(key="c")
    expect(updates).to_contain_text("In use, as of")
    assert focused() == f"key-billing-{ids[2]}"


def test_every_page_has_all_its_cells_in_view_and_its_text_at_a_contrast_of_four_and_a_half(
    settings, engine, sql, failures, page
):
    def refuse(text):
        raise PermanentError(text)

    with engine.begin() as connection:
        ids = [outbox.record(connection, "orders", {}, key=str(uuid.uuid4())) for _ in range(2)]
    for number, (event_id, retry_in) in enumerate(zip(ids, (None, 3600), strict=True)):
        key, text = str(uuid.uuid4()), f"The customer's card number {number} has expired, and no other is on file"
        failures.add(key, refuse, text=text, id=event_id, retry_in=retry_in, type="order.payment.requested")
        failures.add(key, None)
    subscribe(sql, "billing")
    subscribe(sql, "mail")
    sql("INSERT INTO outbox.pauses (consumer, topic, who) VALUES ('billing', '', 'Ada')")
    handler = dict.fromkeys(("calls", "running", "seconds", "longest"), 1) | {"timeout": 60, "breaker_open": False}
    add_process(
        sql, "worker-7d9f8b6c5d-x2x4z:4242:9c1d", "billing", handlers=[handler | {"name": "shop.invoice"}], obeyed=[]
    )
    add_process(sql, "relay-1", seen="1 hour", started="2 hours")
    paths = [*PAGES, f"/events/{ids[0]}", f"/dead/letter?id={ids[0]}", "/dead/discard"]
    with serving(mounted(settings, TOKEN)) as url:
        sign_in(page, url)
        for path in paths:
            page.goto(url + path)
            for width, scheme in ((1280, "light"), (375, "dark")):
                page.set_viewport_size({"width": width, "height": 800})
                page.emulate_media(color_scheme=scheme)
                assert page.evaluate(LEGIBILITY) == [], (path, width)
