import csv
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from uuid import UUID, uuid4

import pytest

from tests.support.waiting import wait_until


def test_the_shops_migrations_match_its_models_and_leave_the_outbox_alone(shop):
    assert "No new upgrade operations" in shop.run("alembic", "check")


def test_an_order_gets_one_invoice_and_one_mail_though_kafka_repeats_it(shop, visitor, email, topics):
    order = visitor.order(email)
    wait_until(lambda: shop.inbox.of(email))

    (sent,) = [each for each in topics.read("shop.orders") if each.key().decode() == str(UUID(order))]
    topics.send("shop.orders", [{"key": sent.key(), "value": sent.value(), "headers": sent.headers()}])
    end = max(each.offset() for each in topics.read("shop.orders") if each.key() == sent.key()) + 1
    wait_until(lambda: topics.committed("shop", "shop.orders")[sent.partition()] == end)

    assert shop.sql("SELECT amount FROM invoices WHERE order_id = %s", order) == [(Decimal("19.90"),)]
    (mail,) = shop.inbox.of(email)
    assert "EUR 19.90" in mail.get_content()


@pytest.mark.parametrize(
    ("path", "table", "fields"),
    [("/", "orders", {"item": "Lamp", "amount": "5"}), ("/reports", "reports", {"title": "All orders"})],
)
def test_a_double_submit_creates_one(shop, visitor, email, path, table, fields):
    form = visitor.form(path, email=email, **fields)
    with ThreadPoolExecutor() as pool, shop.holding(f"LOCK {table} IN SHARE MODE"):
        clicks = [pool.submit(visitor.submit, path, form) for _ in range(2)]
        waiting = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        wait_until(lambda: shop.count(waiting) >= 2)
    wait_until(lambda: shop.inbox.of(email))

    assert {click.result() for click in clicks} == {visitor.submit(path, form)}
    assert shop.count(f"{table} WHERE email = %s", email) == 1
    events = shop.sql("SELECT payload FROM outbox.events WHERE key = %s", str(UUID(form["id"])).encode())
    assert len(events) == len(set(events)) > 0


def test_a_users_text_stays_text(shop, visitor, email):
    item = '=?utf-8?q?=0ABcc:_x@example.com?= <b>Größe</b> "2", 大'
    visitor.order(email, item)
    (mail,) = wait_until(lambda: shop.inbox.of(email))
    assert item in mail.get_content()
    assert not any("x@example.com" in value for value in mail.values())

    page = visitor.get("/").text
    assert "&lt;b&gt;Größe" in page
    assert "<b>" not in page

    report = visitor.report(email)
    wait_until(lambda: visitor.progress(report)["state"] == "ready")
    *_, row = csv.DictReader(visitor.get(f"{report}/orders.csv").text.splitlines())
    assert row["item"] == f"'{item}"  # not a formula


@pytest.mark.parametrize(
    "mistake",
    [
        {"email": "a@example.com\r\nBcc: b@example.com"},
        {"email": "a@example.com\n"},
        {"email": "a@example.com, b@example.com"},
        {"item": "\0"},
        {"amount": "NaN"},
        {"amount": "-1"},
        {"id": "7"},
    ],
    ids=repr,
)
def test_a_bad_order_is_refused_with_a_reason(shop, visitor, email, mistake):
    before = shop.count("orders")
    response = visitor.post("/", visitor.form("/", email=email, item="Lamp", amount="5") | mistake)
    assert response.status_code == 422
    assert 'role="alert"' in response.text
    assert shop.count("orders") == before


@pytest.mark.parametrize("path", ["/", "/reports", "/reports/{}/cancel", "/reports/{}/retry"])
def test_a_post_without_the_pages_token_is_refused(visitor, email, path):
    form = visitor.form("/", email=email, item="Lamp", amount="5", title="All orders")
    del form["csrf_token"]
    response = visitor.post(path.format(uuid4()), form)
    assert response.status_code == 400
    assert "CSRF" in response.text


def test_a_request_under_another_sites_name_is_refused(visitor):
    assert visitor.get("/", headers={"Host": "example.com"}).status_code == 400
