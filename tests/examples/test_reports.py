from tests.examples.deployment import INVOICES, MIDWAY
from tests.support.waiting import wait_until

UNDER_WAY = "reports WHERE state = 'building' AND event_id::text NOT IN (SELECT event_id FROM outbox.parked)"


def pages_of(shop, report):
    return shop.sql("SELECT id FROM report_pages WHERE report_id = %s ORDER BY id", report.split("/")[-1])


def test_a_killed_consumer_resumes_the_report_at_its_chunk_and_invoices_once(shop, visitor, email):
    wait_until(lambda: not shop.count(UNDER_WAY))  # an earlier test's report could stop at the gate in place of ours
    with shop.gate(MIDWAY) as chunk_is_running, shop.gate(INVOICES) as invoice_is_written:
        order = visitor.order(f"order.{email}")
        report = visitor.report(email)
        wait_until(lambda: chunk_is_running() and invoice_is_written())
        shop.kill("consumer")
    first_chunk = pages_of(shop, report)
    shop.start("consumer")

    wait_until(lambda: shop.inbox.of(email) and shop.inbox.of(f"order.{email}"))
    assert len(first_chunk) == 5
    assert pages_of(shop, report)[:5] == first_chunk
    shop.assert_complete(visitor.get(f"{report}/orders.csv").text)
    assert shop.count("invoices WHERE order_id = %s", order) == 1


def test_a_cancel_during_a_chunks_last_page_still_ends_the_chain(shop, visitor, email):
    """The chunk has polled for the last time, and is about to record its successor."""
    with shop.gate(9_001) as chunk_is_running:
        report = visitor.report(email)
        wait_until(chunk_is_running)
        visitor.submit(f"{report}/cancel", visitor.form(report))

    wait_until(lambda: shop.outcome(report) == "cancelled")
    assert len(pages_of(shop, report)) == 5
    assert visitor.get(f"{report}/orders.csv").status_code == 404


def test_a_late_cancel_or_retry_leaves_a_ready_report_alone(shop, visitor, email):
    report = visitor.report(email)
    wait_until(lambda: visitor.progress(report)["state"] == "ready")
    for action in ("cancel", "retry"):
        visitor.submit(f"{report}/{action}", visitor.form(report))
    shop.assert_complete(visitor.get(f"{report}/orders.csv").text)


def test_a_report_whose_dead_letter_is_discarded_shows_as_cancelled(shop, visitor, email):
    with shop.failing_midway():
        report = visitor.report(email)
        wait_until(lambda: visitor.progress(report)["state"] == "failed")
    shop.run("outbox", "dead", "discard", "--topic", "shop.reports")
    assert visitor.progress(report)["state"] == "cancelled"


def test_a_download_leaves_no_transaction_open(shop, visitor, email):
    report = visitor.report(email)
    wait_until(lambda: visitor.progress(report)["state"] == "ready")
    shop.assert_complete(visitor.get(f"{report}/orders.csv").text)
    shop.sql("SET lock_timeout = '20s'; BEGIN; LOCK report_pages; COMMIT")
