"""The shop's pages in headless Chromium. Each test leaves screenshots in its temporary folder."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.examples.deployment import INVOICES, MIDWAY
from tests.support.waiting import wait_until

TITLE = "Orders <img src=x> & <i>more</i>"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not program:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("needs Chromium on PATH: run scripts/install-system-packages chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, shop):
    complaints = []
    with browser.new_context(base_url=shop.url, viewport={"width": 900, "height": 420}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        yield page
    assert not complaints


def ask_for_report(page, email):
    page.goto("/reports")
    page.get_by_label("Email").fill(email)
    page.get_by_label("Title").fill(TITLE)
    page.get_by_role("button", name="Build report").click()


def download(page):
    with page.expect_download() as started:
        page.get_by_role("link", name="Download").click()
    return started.value.path().read_text(encoding="utf-8")


@pytest.mark.long
def test_the_bar_moves_within_a_chunk_and_a_notice_follows(page, shop, email, tmp_path):
    with shop.gate(MIDWAY):
        ask_for_report(page, email)
        expect(page.get_by_text("8,000 of")).to_be_visible()
        assert page.get_by_role("progressbar").evaluate("bar => bar.position") == pytest.approx(2 / 3, abs=0.01)
        expect(page.get_by_role("heading")).to_have_text(TITLE)
        expect(page.get_by_role("button")).to_have_text(["Cancel"])
        page.screenshot(path=tmp_path / "building.png")

    expect(page.get_by_text("Your report is ready")).to_be_visible()
    expect(page.get_by_role("button")).to_have_count(0)
    page.screenshot(path=tmp_path / "ready.png")
    shop.assert_complete(download(page))
    (mail,) = wait_until(lambda: shop.inbox.of(email))
    assert TITLE in mail.get_content()


def test_cancel_interrupts_the_running_chunk(page, shop, email, tmp_path):
    with shop.gate(9_001):  # a chunk that did not notice would stop here
        with shop.gate(MIDWAY) as chunk_is_running:
            ask_for_report(page, email)
            wait_until(chunk_is_running)
            page.get_by_role("button", name="Cancel").click()
            expect(page.get_by_text("The report was cancelled")).to_be_visible()
        wait_until(lambda: shop.outcome(page.url) == "cancelled", 30)  # sooner than the handler's timeout

    page.screenshot(path=tmp_path / "cancelled.png")
    assert shop.count("report_pages WHERE report_id = %s", page.url.split("/")[-1]) == 5


@pytest.mark.long
def test_retry_finishes_a_failed_report(page, shop, email, tmp_path):
    with shop.failing_midway():
        ask_for_report(page, email)
        expect(page.get_by_text("The report has failed")).to_be_visible()
    expect(page.get_by_text("5,000 of")).to_be_visible()
    page.screenshot(path=tmp_path / "failed.png")

    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_text("Your report is ready")).to_be_visible()
    shop.assert_complete(download(page))


def test_back_and_place_order_bills_once_and_the_invoice_appears_by_itself(page, shop, email, tmp_path):
    def place():
        for label, text in {"Email": email, "Item": email, "Amount in EUR": "5"}.items():
            page.get_by_label(label).fill(text)
        page.get_by_role("button", name="Place order").click()

    page.goto("/")
    with shop.gate(INVOICES):
        place()
        expect(page.get_by_role("status")).to_contain_text("is placed")
        page.go_back()
        place()
        expect(page.get_by_role("status")).to_contain_text("You had already placed this")
        invoice = page.get_by_role("row").filter(has_text=email).get_by_role("cell").last
        expect(invoice).to_have_text("None yet")
    expect(invoice).not_to_have_text("None yet")
    page.screenshot(path=tmp_path / "orders.png")
    assert shop.count("orders WHERE email = %s", email) == 1


@pytest.mark.long
def test_the_list_of_reports_follows_their_states(page, shop, visitor, email, tmp_path):
    with shop.gate(MIDWAY):
        visitor.report(email)
        page.goto("/reports")
        state = page.get_by_role("row").nth(1).get_by_role("cell").last
        expect(state).to_have_text("Building")
    expect(state).to_have_text("Ready")
    page.screenshot(path=tmp_path / "reports.png")
