"""Find the events that have been set aside, by a consumer or by the relay, as one list."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, TypedDict, get_args
from uuid import UUID

import msgspec

from outbox import wire
from outbox.consumers import decoding
from outbox.consumers.envelope import Envelope, storable, text, unpack
from outbox.consumers.store import Store
from outbox.errors import OutboxError

State = Literal["dead", "retrying", "waiting", "expired", "discarded"]

PAGE_BYTES = 8_000_000


class Selection(TypedDict, total=False):
    """An event must meet every condition that is given."""

    ids: Iterable[str | UUID] | None
    consumer: str | None
    relay: bool
    """Only those that the relay could not publish."""
    topic: str | None
    type: str | None
    error: str | None
    """A part of the error's class or message, in any case."""
    since: datetime | timedelta | None
    """Only those that came into their state after this time, or at most this long ago."""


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
    def payload(self) -> bytes | None:
        return self._envelope.value

    @property
    def data(self) -> Any:
        """As a handler with a plain `Event` would get it, or the bytes if they are not JSON."""
        try:
            return decoding.untyped(self._envelope)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return self.payload


_CONDITIONS = """
(%(topic)s::text IS NULL OR topic = %(topic)s) AND (%(type)s::text IS NULL OR type = %(type)s)
AND (%(error)s::text IS NULL OR strpos(lower(concat(error_class, ': ', error)), lower(%(error)s)) > 0)
AND (%(since)s::timestamptz IS NULL OR changed_at >= %(since)s)"""

# Each is a query, the column that it is paged by, and a value below all of that column's.
_PARKED = (
    f"""
    SELECT * FROM {{schema}}.parked
    WHERE state = %(state)s AND (%(consumer)s::text IS NULL OR consumer = %(consumer)s)
      AND (%(ids)s::text[] IS NULL OR event_id = ANY (%(ids)s::text[])) AND {_CONDITIONS}""",
    "place",
    0,
)
_HELD = (
    f"""
    SELECT * FROM (
        SELECT held.event_id, held.state, held.holds, held.error_class, held.error, held.held_at AS changed_at,
               held.size, held.topic, e.key, e.type, e.deadline, e.content_type, e.headers::text, e.payload
        FROM {{schema}}.held
        LEFT JOIN LATERAL (SELECT * FROM {{schema}}.events WHERE id = event_id OFFSET 0) AS e ON true
    ) AS held
    WHERE state = %(state)s AND (%(uuids)s::uuid[] IS NULL OR event_id = ANY (%(uuids)s::uuid[])) AND {_CONDITIONS}""",
    "event_id",
    UUID(int=0),
)
_PAGE = f"""
SELECT * FROM (
    SELECT *, sum(size) OVER (ORDER BY {{order}}) - size AS before
    FROM (SELECT * FROM ({{query}}) AS found WHERE {{order}} > %(after)s ORDER BY {{order}} LIMIT 500) AS page
) AS measured
WHERE before < {PAGE_BYTES} ORDER BY {{order}}"""


class Search:
    def __init__(self, store: Store, state: State, selection: Selection) -> None:
        if unknown := selection.keys() - Selection.__annotations__:
            raise OutboxError(f"Cannot select by {min(unknown)}. Use {', '.join(Selection.__annotations__)}.")
        if state not in get_args(State):
            raise OutboxError(f"There is no state {state!r}. Use one of {', '.join(get_args(State))}.")
        self._store = store
        self._sources = [_PARKED] * (not selection.get("relay")) + [_HELD] * (selection.get("consumer") is None)
        given = selection.get("ids")
        ids = None if given is None else [str(each) for each in ([given] if isinstance(given, str | UUID) else given)]
        texts: dict[str, Any] = {name: selection.get(name) for name in ("consumer", "topic", "type", "error")}
        self._values = {name: value and store.text(value, 1 << 20) for name, value in texts.items()} | {
            "state": state,
            "since": _instant(selection.get("since")),
            "ids": ids and [*(storable(each.encode(errors="replace")) for each in ids), *filter(_is_digest, ids)],
            "uuids": ids and list(filter(_is_uuid, ids)),
        }

    def count(self) -> int:
        with self._store.transaction() as connection:
            counts = [f"SELECT count(*) FROM ({query}) AS found" for query, _, _ in self._sources]
            return sum(self._store.run(connection, each, **self._values)[0][0] for each in counts)

    def pages(self) -> Iterator[list[DeadLetter]]:
        """Each key's oldest first. An event that fails again meanwhile keeps its place, so it does not come twice."""
        for query, order, after in self._sources:
            statement = _PAGE.replace("{order}", order).replace("{query}", query)
            while True:
                with self._store.transaction() as connection:
                    rows = self._store.run(connection, statement, **self._values, after=str(after))
                if not rows:
                    break
                after = getattr(rows[-1], order)
                yield [_of_consumer(row) if order == "place" else _of_relay(row) for row in rows]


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
    given = {wire.CONTENT_TYPE: row.content_type or "", **msgspec.json.decode(row.headers or "{}")}
    headers: dict[str, bytes | None] = {name: str(value).encode() for name, value in given.items()}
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


def _instant(since: object) -> datetime | None:
    if isinstance(since, timedelta):
        return datetime.now(UTC) - min(since, timedelta(days=36_500))
    if since is None or (isinstance(since, datetime) and since.utcoffset() is not None):
        return since
    raise OutboxError("since must be a timedelta, or a datetime with a time zone.")


def _is_digest(name: str) -> bool:
    return name.startswith("#") and name[1:].isascii() and name[1:].isalnum()


def _is_uuid(name: str) -> bool:
    try:
        return str(UUID(name)) == name.lower()
    except ValueError:
        return False
