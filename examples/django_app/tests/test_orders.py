from decimal import Decimal

import pytest
from django.db import transaction

import outbox.django
from shop.billing import billing
from shop.events import OrderPlaced
from shop.models import Invoice, Order

# Each test runs twice: in a transaction that is rolled back, and with real commits.
pytestmark = pytest.mark.parametrize(
    "kind",
    [
        pytest.param("rolled back", marks=pytest.mark.django_db),
        pytest.param("committed", marks=pytest.mark.django_db(transaction=True)),
    ],
)


def test_an_order_is_invoiced_once_and_mailed(kind, client, outbox_events, mailoutbox):
    order_id = client.post("/orders", {"email": "ada@example.com", "total": "42.00"}).json()["id"]
    outbox_events.assert_recorded(OrderPlaced, key=order_id)

    outbox_events.deliver(billing, twice=True)

    assert [(each.order_id, each.total) for each in Invoice.objects.all()] == [(order_id, 42)]
    assert [mail.to for mail in mailoutbox] == [["ada@example.com"]]


def test_a_refused_order_records_nothing(kind, client, outbox_events):
    assert client.post("/orders", {"email": "ada"}).status_code == 400
    outbox_events.assert_not_recorded()


def test_an_event_for_a_missing_order_leaves_no_invoice(kind, outbox_events):
    with transaction.atomic():
        outbox.django.record(OrderPlaced(0, Decimal(1)))
    with pytest.raises(Order.DoesNotExist):
        outbox_events.deliver(billing)
    assert not Invoice.objects.exists()
