"""Find events for the list, by state, key, topic or short id.

Events have no index on the key, because it would slow every record(). So a search reads them in slices, in the order
of an index that they do have, until it has a page or no more time.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from outbox.db.database import Rows
from outbox.errors import OutboxError
from outbox.monitoring.trace import SHORT_ID, as_short_id


class Listing(NamedTuple):
    order: str  # in words
    events: str  # a query for the `size` events that follow a place, each with its own place as text
    start: str  # the place before the first
    parsers: tuple[Callable[[str], object], ...]  # one for each part of a place


_LAST_ID = str(UUID(int=2**128 - 1))
_EVENT = "LATERAL (SELECT id, recorded_at, topic, key FROM {schema}.events WHERE id = wanted OFFSET 0) AS event"

LISTINGS = {
    "all": Listing(
        "Newest first",
        """SELECT id, recorded_at, topic, key, id::text AS place FROM {schema}.events
           WHERE id < %(part0)s ORDER BY id DESC LIMIT %(size)s""",
        _LAST_ID,
        (UUID,),
    ),
    "unsent": Listing(
        "Committed or due, and not yet in Kafka. Oldest first",
        f"""SELECT event.*, stamp::text AS place FROM (
                (SELECT event_id, stamp FROM {{schema}}.pending WHERE stamp > %(part0)s ORDER BY stamp LIMIT %(size)s)
                UNION ALL
                SELECT event_id, stamp FROM {{schema}}.scheduled WHERE due_at <= now() AND stamp > %(part0)s
                ORDER BY stamp LIMIT %(size)s
            ) AS unsent (wanted, stamp), {_EVENT} ORDER BY stamp""",
        "0",
        (int,),
    ),
    "delayed": Listing(
        "The soonest due first",
        f"""SELECT event.*, btrim(to_json(due_at)::text, '"') || '_' || stamp AS place FROM (
                SELECT event_id AS wanted, due_at, stamp FROM {{schema}}.scheduled
                WHERE (due_at, stamp) > (%(part0)s, %(part1)s) ORDER BY due_at, stamp LIMIT %(size)s
            ) AS delayed, {_EVENT} ORDER BY due_at, stamp""",
        "1970-01-01T00:00:00+00:00_0",
        (datetime.fromisoformat, int),
    ),
    "cancelled": Listing(
        "Newest first. One that was sent before it was cancelled shows what each consumer did",
        f"""SELECT event.*, event_id AS place FROM (
                SELECT event_id, event_id::uuid AS wanted FROM {{schema}}.cancellations
                WHERE event_id < %(part0)s::text AND erased_at IS NULL
            ) AS cancelled, {_EVENT} ORDER BY event_id DESC LIMIT %(size)s""",
        _LAST_ID,
        (UUID,),
    ),
}

# The matches, and the slice's last event, from which the next slice goes on.
_SLICE = """
SELECT * FROM (
    SELECT id, recorded_at, place, row_number() OVER () AS number, lead(false, 1, true) OVER () AS is_last,
           (%(topic)s::text IS NULL OR topic = %(topic)s)
           AND (%(digest)s::bytea IS NULL OR sha256(key) = %(digest)s)
           AND (%(keys)s::bytea[] IS NULL OR key = ANY (%(keys)s::bytea[])
                OR right(id::text, %(length)s) = %(short_id)s::text) AS matches
    FROM slice
) AS judged
WHERE matches OR is_last LIMIT %(limit)s"""


@dataclass(frozen=True)
class EventQuery:
    state: str = "all"
    text: str | None = None  # a key or a short id
    key_digest: bytes | None = None
    topic: str | None = None
    start: str | None = None  # the `following` of the page before

    @property
    def is_search(self) -> bool:
        return bool(self.text or self.key_digest or self.topic)


@dataclass(frozen=True)
class Found:
    ids: list[UUID]
    following: str | None  # where to go on from, if there are more events
    searched: int = 0  # with `reached`, set if the search ran out of time before it filled a page
    reached: datetime | None = None  # when the last of those was recorded


def search(rows: Rows, wanted: EventQuery, *, page: int, slice_events: int, seconds: float) -> Found:
    listing, text = LISTINGS[wanted.state], wanted.text
    statement = f"WITH slice AS ({listing.events}) {_SLICE}"
    # Pasted text often has a space at an end, but so may a key.
    keys = [each.encode(errors="replace") for each in (text, text.strip())] if text else None
    values = {"topic": wanted.topic, "digest": wanted.key_digest, "keys": keys, "short_id": as_short_id(text or "")}
    size, deadline = slice_events if wanted.is_search else page + 1, time.monotonic() + seconds
    matches, place, searched = [], wanted.start or listing.start, 0
    while found := rows(statement, **values, **_parts(listing, place), size=size, limit=page + 1, length=SHORT_ID):
        matches += [row for row in found if row.matches]
        if len(matches) > page:
            return Found([row.id for row in matches[:page]], matches[page - 1].place)
        place, searched = found[-1].place, searched + found[-1].number
        if found[-1].number < size:
            break
        if time.monotonic() > deadline:
            return Found([row.id for row in matches], place, searched, found[-1].recorded_at)
    return Found([row.id for row in matches], None)


def _parts(listing: Listing, place: str) -> dict[str, object]:
    try:
        pairs = zip(listing.parsers, place.split("_"), strict=True)
        return {f"part{n}": parse(part) for n, (parse, part) in enumerate(pairs)}
    except ValueError:
        raise OutboxError("That is not a place in the list. Start again from its first page.") from None
