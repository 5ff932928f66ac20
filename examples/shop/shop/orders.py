"""An order leads to one invoice, and the invoice to a confirmation."""

from dataclasses import dataclass
from uuid import UUID

from sqlalchemy.orm import Session

import outbox
from outbox.consumers import Event
from shop.mail import Mail, send_on_commit
from shop.models import Invoice, Order
from shop.worker import consumer


@dataclass
class OrderPlaced:
    order_id: UUID


def place(session: Session, order: Order) -> Order:
    """Add the order and return it, or return the earlier one that has its id. The caller commits."""
    if earlier := session.get(Order, order.id):  # a dedup_key lasts only a week
        return earlier
    # A second submit waits here until the first has committed, records nothing, and then finds the first's row.
    outbox.record(session, "shop.orders", OrderPlaced(order.id), key=order.id, type="order.placed", dedup_key=order.id)
    if earlier := session.get(Order, order.id):
        return earlier
    session.add(order)
    return order


@consumer.handler("shop.orders", type="order.placed")
def invoice(event: Event[OrderPlaced], session: Session) -> None:
    order = session.get_one(Order, event.data.order_id)
    session.add(Invoice(order_id=order.id, amount=order.amount))
    body = f"Thank you for ordering {order.item}.\nWe have invoiced EUR {order.amount}."
    send_on_commit(session, Mail(order.email, f"Your order {order.number}", body))
