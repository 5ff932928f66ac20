"""The application: orders record events, and a handler writes an invoice for each."""

import time
from dataclasses import dataclass

from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import outbox
from outbox.consumers import Consumer, Event

TOPIC = "orders"


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[int]
    total: Mapped[int]


class Invoice(Base):
    __tablename__ = "invoices"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int]  # deliberately not unique: only the outbox stands between an order and a second invoice
    customer: Mapped[int]


@dataclass
class OrderPlaced:
    order_id: int
    customer: int


def place_order(session: Session, customer: int, total: int) -> None:
    order = Order(customer=customer, total=total)
    session.add(order)
    session.flush()
    outbox.record(session, TOPIC, OrderPlaced(order.id, customer), key=customer, type="order.placed")


billing = Consumer("billing")


@billing.handler(TOPIC, type="order.placed")
def invoice(event: Event[OrderPlaced], session: Session) -> None:
    session.add(Invoice(order_id=event.data.order_id, customer=event.data.customer))
    session.flush()
    time.sleep(0.005)  # so that a kill is likely to find an invoice written and not committed
