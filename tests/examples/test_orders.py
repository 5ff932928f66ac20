import csv
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from uuid import UUID

import pytest

from tests.examples.deployment import inputs_of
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
    ("mistake", "reason"),
    [
        ({"email": "a@example.com\r\nBcc: b@example.com"}, "one address"),
        ({"email": "a@example.com\n"}, "one address"),
        ({"email": "a@example.com, b@example.com"}, "one address"),
        ({"item": "a\0"}, "control characters"),
        ({"item": "   "}, "Spaces alone"),
        ({"item": "\xa0\u200b"}, "Spaces alone"),
        ({"item": "x" * 201}, "at most 200"),
        ({"amount": "NaN"}, "a number"),
        ({"amount": "19,90"}, "with a point"),
        ({"amount": "-1"}, "above zero"),
        ({"amount": "0.00"}, "above zero"),
        ({"amount": "1000000"}, "at most 999999.99"),
        ({"id": "7"}, "Reload"),
    ],
    ids=lambda it: ascii(it)[:30],
)
def test_a_bad_order_is_refused_with_a_reason(shop, visitor, email, mistake, reason):
    before = shop.count("orders")
    response = visitor.post("/", visitor.form("/", email=email, item="Lamp", amount="5") | mistake)
    assert response.status_code == 422
    assert reason in response.text.partition('role="alert"')[2]
    assert shop.count("orders") == before


FORMS = [("/", "orders", {"item": "Lamp", "amount": "5"}), ("/reports", "reports", {"title": "All orders"})]


@pytest.mark.parametrize(("path", "table", "fields"), FORMS)
def test_changed_input_under_a_used_id_is_not_taken_for_a_repeat(shop, visitor, email, path, table, fields):
    form = visitor.form(path, email=f"wrong.{email}", **fields)
    visitor.submit(path, form)
    first, resent = (visitor.post(path, form | {"email": email}) for _ in range(2))
    assert (first.status_code, shop.count(f"{table} WHERE email = %s", email)) == (409, 0)
    assert "with other details" in first.text
    visitor.submit(path, inputs_of(first))
    assert "You had already" in visitor.get(visitor.submit(path, inputs_of(resent))).text
    assert shop.count(f"{table} WHERE email = %s", email) == 1


def test_a_repeat_after_the_dedup_key_has_lapsed_records_nothing(shop, visitor, email):
    form = visitor.form("/", email=email, item="Lamp", amount="5")
    visitor.submit("/", form)
    shop.sql("DELETE FROM outbox.dedup_keys")
    visitor.submit("/", form | {"amount": "5.00"})
    assert shop.count("outbox.events WHERE key = %s", str(UUID(form["id"])).encode()) == 1


@pytest.mark.parametrize(("path", "table", "fields"), FORMS)
def test_a_stale_form_does_nothing_and_keeps_its_input(shop, visitor, email, path, table, fields):
    form = visitor.form(path, email=email, **fields)
    visitor.cookies.clear()
    response = visitor.post(path, form)
    assert (response.status_code, shop.count(f"{table} WHERE email = %s", email)) == (400, 0)
    assert inputs_of(response) | {"csrf_token": ""} == form | {"csrf_token": ""}
    visitor.submit(path, inputs_of(response))
    assert shop.count(f"{table} WHERE email = %s", email) == 1


@pytest.mark.parametrize("action", ["cancel", "retry"])
def test_a_button_without_the_pages_token_is_refused(visitor, email, action):
    response = visitor.post(f"{visitor.report(email)}/{action}")
    assert response.status_code == 400
    assert "had expired" in response.text


def test_a_request_under_another_sites_name_is_refused(visitor):
    assert visitor.get("/", headers={"Host": "example.com"}).status_code == 400
