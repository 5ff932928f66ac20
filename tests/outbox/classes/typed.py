"""Only mypy reads this. It reports a `type: ignore` that was not needed, so each one marks a mistake that it caught."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar, assert_type
from uuid import UUID

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import outbox
from outbox.consumers import Consumer, Event
from outbox.testing import Events

P = ParamSpec("P")
R = TypeVar("R")
billing = Consumer("billing")


@outbox.event("orders", type="order.placed", key="order_id")
@dataclass
class Placed:
    order_id: int


@outbox.event("orders", type="order.paid", key=lambda event: event.order_id)
@dataclass
class Paid:
    order_id: int


class Numbered(Protocol):
    order_id: int


class OwnSession(Session): ...


class OwnAsyncSession(AsyncSession): ...


def logged(function: Callable[P, R]) -> Callable[P, R]:
    return function


def recording(session: Session, later: AsyncSession, events: Events) -> None:
    assert_type(Placed(1), Placed)
    assert_type(outbox.record(session, Placed(1), headers={"a": b"\xff"}, subject="1"), UUID)
    outbox.record(session, "orders", {"a": 1}, key=1, type="order.placed")
    outbox.record(session=session, topic="orders", data=None)
    outbox.record_many(session, [Placed(1), outbox.Message(Paid(1)), outbox.Message("t", {}, key=1)])
    outbox.configure(headers=lambda: {"tenant": None})
    events.assert_recorded(Placed, key=1)
    outbox.record(session, Placed(1), dely=1)  # type: ignore[call-overload]
    outbox.record(session, 7, {})  # type: ignore[call-overload]
    outbox.record(later, Placed(1))  # type: ignore[call-overload]


# Correct, with a topic.


@billing.handler("orders", type="order.placed", decode=lambda raw: raw.decode())
def plain(event: Event, session: Session, verbose: bool = False) -> int:
    return 1


@billing.handler("orders", decode=lambda raw, context: context.topic)
@billing.handler("refunds", decode=bytes.decode)
@logged
def stacked(event: Event[Placed | None], session: OwnSession) -> None: ...


@billing.handler("orders")
async def awaited(event: Event[dict[str, int]], session: OwnAsyncSession) -> None: ...


@billing.batch("orders", size=10)
def listed(events: list[Event[Placed]], session: Session) -> None: ...


@billing.batch("orders")
async def sequenced(events: Sequence[Event], session: AsyncSession) -> None: ...


@billing.external("orders")
async def outside(event: Event[bytes]) -> None: ...


class Callee:
    calls = 0

    def __call__(self, event: Event, session: Session) -> None: ...


def direct(event: Event[Any], session: OwnSession) -> None:
    assert_type(plain(event=event, session=session, verbose=True), int)
    stacked(event=event, session=session)
    assert_type(billing.handler("orders")(Callee()).calls, int)
    billing.handler("orders")(partial(plain, verbose=True))
    billing.handler("orders")(lambda event, session: session.add(event.data))
    billing.external("orders")(print)


# Correct, with a class.


@billing.handler(Placed)
def exact(event: Event[Placed], session: Session) -> None:
    assert_type(event.data, Placed)


@billing.handler(Placed)
async def exact_async(event: Event[Placed | None], session: AsyncSession) -> None: ...


@billing.handler(Placed)
@billing.handler(Paid)
@logged
def either(event: Event[Placed | Paid], session: OwnSession) -> None: ...


@billing.handler(Placed)
@billing.handler(Paid)
async def by_protocol(event: Event[Numbered], session: OwnAsyncSession) -> None: ...


@billing.batch(Placed)
@billing.batch(Paid)
def many(events: list[Event[Placed | Paid]], session: Session) -> None: ...


@billing.batch(Placed)
async def many_async(events: Iterable[Event[Placed]], session: AsyncSession) -> None: ...


@billing.external(Placed)
@billing.external(Paid)
def untyped(event: Event) -> None: ...


@billing.external(Placed)
async def outside_exact(event: Event[Placed]) -> None: ...


# Wrong.


def of_paid(event: Event[Paid], session: Session) -> None: ...
async def of_paid_async(event: Event[Paid], session: AsyncSession) -> None: ...
def of_many_paid(events: list[Event[Paid]], session: Session) -> None: ...
async def of_many_paid_async(events: list[Event[Paid]], session: AsyncSession) -> None: ...
def of_paid_alone(event: Event[Paid]) -> None: ...
def of_payload(event: Paid, session: Session) -> None: ...
def swapped(session: Session, event: Event[Paid]) -> None: ...
def sync_with_async(event: Event[Paid], session: AsyncSession) -> None: ...
async def async_with_sync(event: Event[Paid], session: Session) -> None: ...
def not_a_session(event: Event[Paid], session: int) -> None: ...


billing.handler(Placed)(of_paid)  # type: ignore
billing.handler(Placed)(of_paid_async)  # type: ignore
billing.handler(Placed)(billing.handler(Paid)(of_paid))  # type: ignore
billing.batch(Placed)(of_many_paid)  # type: ignore
billing.batch(Placed)(of_many_paid_async)  # type: ignore
billing.external(Placed)(of_paid_alone)  # type: ignore

billing.handler(Paid)(of_paid_alone)  # type: ignore
billing.handler(Paid)(of_many_paid)  # type: ignore
billing.handler(Paid)(of_payload)  # type: ignore
billing.handler(Paid)(swapped)  # type: ignore
billing.handler(Paid)(sync_with_async)  # type: ignore
billing.handler(Paid)(async_with_sync)  # type: ignore
billing.handler(Paid)(not_a_session)  # type: ignore
billing.batch(Paid)(of_paid)  # type: ignore
billing.external(Paid)(of_paid)  # type: ignore

billing.handler("orders")(of_paid_alone)  # type: ignore
billing.handler("orders")(of_many_paid)  # type: ignore
billing.handler("orders")(of_payload)  # type: ignore
billing.handler("orders")(swapped)  # type: ignore
billing.batch("orders")(of_paid)  # type: ignore
billing.external("orders")(of_paid)  # type: ignore
