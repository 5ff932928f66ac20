"""Add events to the transaction of `atomic()`. `using` names the entry of DATABASES, as it does there."""

from collections.abc import Iterable
from typing import Unpack, overload
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connections
from msgspec import UNSET

import outbox
from outbox.event_status import Status
from outbox.message import Message, RecordOptions


@overload
def record(topic: str, data: object, *, using: str | None = None, **options: Unpack[RecordOptions]) -> UUID: ...
@overload
def record(event: object, /, *, using: str | None = None, **options: Unpack[RecordOptions]) -> UUID: ...
def record(topic: object, data: object = UNSET, *, using: str | None = None, **options: Unpack[RecordOptions]) -> UUID:
    """Add an event to the current transaction, and return its id. Give a topic and data, or an `outbox.event`.

    The event is published if and only if that transaction commits. The options are those of `outbox.record`.
    """
    return record_many([Message(topic, data, **options)], using=using)[0]


def record_many(messages: Iterable[Message | object], *, using: str | None = None) -> list[UUID]:
    """Record several Messages or instances of event classes, in order. If one is refused, none is recorded."""
    return outbox.record_many(connections[using or DEFAULT_DB_ALIAS], messages)


def cancel(event_id: UUID | str, *, using: str | None = None) -> bool:
    """Return True if the event will not be published, once the current transaction commits. See `outbox.cancel`."""
    return outbox.cancel(connections[using or DEFAULT_DB_ALIAS], event_id)


def status(event_id: UUID | str, *, using: str | None = None) -> Status:
    """Return the event's status, or raise `UnknownEventError`. It needs no transaction."""
    return outbox.status(connections[using or DEFAULT_DB_ALIAS], event_id)
