"""An event that has been set aside, in one form whether a consumer parked it or the relay holds it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict
from uuid import UUID

import msgspec

from outbox import wire
from outbox.consumers.messages import decoding
from outbox.consumers.messages.envelope import Envelope, storable, text, unpack

State = Literal["dead", "retrying", "waiting", "expired", "discarded"]


class Selection(TypedDict, total=False):
    """An event must meet every condition that is given."""

    ids: Iterable[str | UUID] | None
    consumer: str | None
    relay: bool
    """Only those that the relay could not publish."""
    topic: str | None
    type: str | None
    key: str | bytes | None
    key_sha256: bytes | None
    """The key's digest, which can stand for a key of any size."""
    error: str | None
    """A part of the class or message of the error, or of one that led to it, in any case."""
    error_class: str | None
    """A part of the class alone."""
    cause: str | None
    """The id of a `Cause`."""
    since: datetime | timedelta | None
    """Only those that came into their state after this time, or at most this long ago."""
    until: datetime | timedelta | None


@dataclass(frozen=True)
class DeadLetter:
    """`consumer` is None for an event that the relay could not publish."""

    id: str
    consumer: str | None
    topic: str
    key: str | None
    type: str
    state: State
    attempts: int
    error_class: str | None
    error: str | None
    traceback: str | None = field(repr=False)
    changed_at: datetime
    next_attempt_at: datetime | None
    deadline: datetime | None
    holds_key: bool
    partition: int | None
    offset: int | None
    _envelope: Envelope = field(repr=False)
    _row: Any = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return self._envelope.other_headers()

    @property
    def header_bytes(self) -> dict[str, bytes]:
        return self._envelope.header_bytes()

    @property
    def key_bytes(self) -> bytes | None:
        return self._envelope.key

    @property
    def payload(self) -> bytes | None:
        return self._envelope.value

    @property
    def data(self) -> Any:
        """As a handler with a plain `Event` would get it, or the bytes if they are not JSON."""
        try:
            return decoding.untyped(self._envelope)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return self.payload


@dataclass(frozen=True)
class Cause:
    """The letters of one consumer, topic and type whose errors have the same class and the same frames."""

    id: str
    count: int
    first_at: datetime
    last_at: datetime
    example: DeadLetter
    messages: tuple[tuple[str | None, int], ...] = ()  # the commonest few, each with its number of letters
    distinct_messages: int = 1


def bookmark(letter: DeadLetter) -> str:
    return letter.id if letter.consumer is None else str(letter._row.place)


def letter_of(row: Any) -> DeadLetter:
    return _of_relay(row) if row.consumer is None else _of_consumer(row)


def _of_consumer(row: Any) -> DeadLetter:
    packed = row.message or msgspec.msgpack.encode((0, {}, None))
    envelope = unpack(row.topic, row.kafka_partition, row.kafka_offset, row.key, packed)
    told = envelope.event_id()
    return _letter(
        row,
        envelope,
        id=told if storable(told.encode()) == row.event_id else row.event_id,  # whichever will find it again
        consumer=row.consumer,
        attempts=row.attempts,
        traceback=row.traceback,
        next_attempt_at=row.next_attempt_at,
        partition=row.kafka_partition,
        offset=row.kafka_offset,
    )


def _of_relay(row: Any) -> DeadLetter:
    headers: dict[str, bytes | None] = {wire.CONTENT_TYPE: (row.content_type or "").encode()}
    headers |= wire.salvaged_headers(row.headers)
    key, payload = (None if raw is None else bytes(raw) for raw in (row.key, row.payload))
    return _letter(
        row,
        Envelope(row.topic, -1, -1, key, 0, headers, payload),
        id=str(row.event_id),
        attempts=int(row.error is not None),
        **dict.fromkeys(("consumer", "traceback", "next_attempt_at", "partition", "offset")),
    )


def _letter(row: Any, envelope: Envelope, **particular: Any) -> DeadLetter:
    return DeadLetter(
        topic=row.topic,
        key=None if envelope.key is None else text(envelope.key),
        type=row.type or row.topic,
        state=row.state,
        error_class=row.error_class,
        error=row.error,
        changed_at=row.changed_at,
        deadline=row.deadline,
        holds_key=row.holds and envelope.key is not None,
        _envelope=envelope,
        _row=row,
        **particular,
    )
