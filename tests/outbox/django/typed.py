"""Only mypy reads this. It reports a `type: ignore` that was not needed, so each one marks a mistake that it caught."""

from django.db import connection

import outbox
import outbox.django
from outbox.consumers import Event
from outbox.testing import watch
from tests.outbox.classes.typed import Paid, Placed

billing = outbox.django.Consumer("billing")


@billing.handler(Placed)
def one(event: Event[Placed]) -> None:
    outbox.django.record(Paid(1), using="default")
    outbox.record(connection, "orders", 1, key=1)
    outbox.django.record("orders", 1, kee=1)  # type: ignore[call-overload]


@billing.batch(Paid)
def many(events: list[Event[Paid]]) -> None: ...


@billing.handler(Placed)  # type: ignore[arg-type]
def of_another_class(event: Event[Paid]) -> None: ...


@billing.handler("orders")  # type: ignore[type-var]
def with_a_session(event: Event[Paid], session: object) -> None: ...


with watch(connection) as events:
    events.deliver(billing)
