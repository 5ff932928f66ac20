"""Make the `Event` that a handler is given, and find its business id."""

from typing import Any
from uuid import UUID

import msgspec

from outbox.consumers.event import Event
from outbox.consumers.handlers import Handler
from outbox.consumers.messages.envelope import storable, text
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.storage.claims import Identity
from outbox.consumers.storage.progress import ProgressReporter


def event_of(delivery: Delivery, reporter: ProgressReporter) -> Event[Any]:
    envelope = delivery.envelope
    return Event(  # by position, which takes half as long as by keyword
        envelope.event_id(),
        envelope.topic,
        envelope.key_text(),
        envelope.type,
        envelope.time,
        envelope.other_headers(),
        delivery.handler.decode(envelope),
        delivery.history.attempts + 1,
        envelope.deadline,
        envelope.scheduled_for,
        envelope.partition,
        envelope.offset,
        reporter.scope,
        reporter,
        envelope,
    )


def business_id(handler: Handler, event: Event[Any]) -> Identity | None:
    """What `dedup_by` gives for the event. The event's idempotency key then follows that too."""
    if handler.dedup_by is None or (value := handler.dedup_by(event)) is None:
        return None
    identity = f"#by:{handler.topic}:{storable((handler.type or '').encode())}", storable(_as_bytes(value))
    event._scope = (event._scope[0], *identity)
    return identity


def _as_bytes(value: object) -> bytes:
    """Only types whose text is the same in every process. 7 and "7" are one id."""
    if isinstance(value, tuple | list):
        return msgspec.json.encode([text(_as_bytes(part)) for part in value])
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        return str(value).encode()
    raise TypeError(f"dedup_by must return text, an integer, a UUID or a tuple of them, not {type(value).__name__}.")
