"""Replay a dead letter with another payload, and keep the one that it had."""

from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

import msgspec
from sqlalchemy import Engine

from outbox import wire
from outbox.consumers import dead_letters
from outbox.consumers.dead_letters import DeadLetter, Report
from outbox.consumers.messages.envelope import Envelope, storable
from outbox.consumers.storage import actions, names
from outbox.consumers.storage.operating import opened_store
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import Store
from outbox.db.database import Rows
from outbox.errors import OutboxError

_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)

# The identity and the digest stay, so that a copy of the original in Kafka is still known for a copy.
_REPLACE_PARKED = """
UPDATE {schema}.parked SET message = %(message)s, type = %(type)s, state = 'waiting', holds = true, attempts = 0,
    changed_at = now()
WHERE event_id = %(id)s AND consumer = %(consumer)s AND source = %(source)s AND state || '' = 'dead'
RETURNING lane"""
_REPLACE_HELD = """
WITH replayed AS (
    UPDATE {schema}.held SET state = 'replaying', release_at = now(), held_at = now(), size = size + %(growth)s
    WHERE event_id = %(id)s::uuid AND state = 'dead' RETURNING event_id
)
UPDATE {schema}.events SET payload = %(payload)s WHERE id = (SELECT event_id FROM replayed) RETURNING id"""
_KEEP = """
INSERT INTO {schema}.original_payloads (event_id, consumer, source, topic, key, payload)
VALUES (%(id)s, %(consumer)s, %(source)s, %(topic)s, %(key)s, %(payload)s) ON CONFLICT DO NOTHING"""
_ORIGINALS = """
SELECT payload FROM {schema}.original_payloads
WHERE event_id = ANY (%(ids)s::text[]) AND (%(consumer)s::text IS NULL OR consumer = %(consumer)s)"""


def replay_with(
    id: str | UUID,
    payload: bytes | str,
    *,
    consumer: str | None = None,
    dry_run: bool = False,
    who: str | None = None,
    engine: Engine | None = None,
) -> Report:
    """Replay one dead letter with these bytes as its payload, under its own id and in its place in its key's order.

    Only the consumer that failed gets them. If it was the relay that failed, they are what it publishes.
    """
    if not isinstance(payload, bytes | str):
        raise OutboxError("The payload must be bytes or text, as the handler is to receive it. Encode it first.")
    with opened_store(engine) as store:
        letter = _only_letter(store, id, consumer)
        new = _with_payload(letter._envelope, payload.encode() if isinstance(payload, str) else payload)
        report = Report(selected=1, changed=1)
        if dry_run:
            return report
        if letter.consumer is None:
            with store.statements() as rows:
                growth = len(new.value or b"") - len(letter.payload or b"")
                changed = rows(_REPLACE_HELD, id=letter.id, payload=new.value, growth=growth)
                _keep_original(rows, letter, new, who, is_changed=bool(changed))
            return report
        with ParkedEvents(store, letter.consumer).changing([letter._row.lane]) as connection:
            rows = partial(store.run, connection)
            changed = rows(_REPLACE_PARKED, **_identity(letter), message=new.pack(), type=store.name(new.type))
            _keep_original(rows, letter, new, who, is_changed=bool(changed))
            report.blocked = dead_letters.count_blocked(rows, letter.consumer, [letter._row.lane])
    return report


def original_payload(id: str | UUID, *, consumer: str | None = None, engine: Engine | None = None) -> bytes | None:
    """What an event had before it was first replayed with another payload. None is a tombstone."""
    name = storable(str(id).encode(errors="replace"))
    with opened_store(engine) as store, store.statements() as rows:
        stored = consumer and names.stored_name(rows, store.name(consumer))
        found = rows(_ORIGINALS, ids=[name, store.name(str(id))], consumer=stored)
    payloads = {None if payload is None else bytes(payload) for (payload,) in found}
    if len(payloads) > 1:
        raise OutboxError("Several events with that id have had their payloads replaced. Name the consumer.")
    if not payloads:
        raise OutboxError(f"No original is kept for {str(id)!r}. It was never replaced, or has been pruned or erased.")
    return payloads.pop()


def _only_letter(store: Store, id: str | UUID, consumer: str | None) -> DeadLetter:
    letters = list(dead_letters.find(ids=[id], consumer=consumer, engine=store.engine))
    if not letters:
        raise OutboxError(f"No dead letter matches {str(id)!r}. See `outbox dead list`.")
    if len(letters) > 1:
        whose = sorted({letter.consumer or "the relay" for letter in letters})
        fix = "Name the consumer." if len(whose) > 1 else "Replay or discard the others first."
        raise OutboxError(f"{len(letters)} dead letters have that id, of {' and '.join(whose)}. {fix}")
    return letters[0]


def _with_payload(old: Envelope, payload: bytes) -> Envelope:
    """A structured CloudEvent that could be read has had its attributes made headers, so only its data is replaced."""
    if not payload:
        raise OutboxError("The new payload is empty. To give the event up, discard it.")
    new = Envelope(old.topic, old.partition, old.offset, old.key, old.timestamp, old.headers, payload)
    if new.fault:
        raise OutboxError(f"The event could still not be read. {new.fault}")
    if new.is_json and (new.header(wire.CONTENT_TYPE) or _was_meant_as_json(old)):
        try:
            msgspec.json.decode(new.json())
        except _UNREADABLE as error:
            raise OutboxError(f"The event's payload is JSON, and the new one is not: {error}.") from None
    return new


def _was_meant_as_json(envelope: Envelope) -> bool:
    """For a message that names no content type."""
    with suppress(*_UNREADABLE):
        msgspec.json.decode(envelope.json())
        return True
    return envelope.json().lstrip()[:1] in (b"{", b"[")


def _identity(letter: DeadLetter) -> dict[str, str]:
    source = "" if letter.consumer is None else letter._row.source
    return {"id": str(letter._row.event_id), "consumer": letter.consumer or "", "source": source}


def _keep_original(rows: Rows, letter: DeadLetter, new: Envelope, who: str | None, *, is_changed: bool) -> None:
    if not is_changed:
        raise OutboxError("Somebody has replayed or discarded that letter meanwhile. Its payload has not changed.")
    identity = _identity(letter)
    rows(_KEEP, **identity, topic=letter.topic, key=new.key, payload=letter.payload)
    details: dict[str, Any] = {"letters": 1, "ids": [identity["id"]], "new_payload_bytes": len(new.value or b"")}
    actions.record(rows, "replay", who=who, consumer=letter.consumer, topic=letter.topic, **details)
