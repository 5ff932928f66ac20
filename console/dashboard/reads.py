"""Everything that the pages read. Each method runs on one of the cache's threads, and its answer is shared."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, get_args
from uuid import UUID

import msgspec

import outbox
from outbox.console.dashboard import redaction
from outbox.console.dashboard.filters import Filter
from outbox.consumers.dead_letters import letters
from outbox.consumers.dead_letters.search import Search
from outbox.consumers.storage.store import Store
from outbox.db import database
from outbox.db.connection import DatabaseConnection
from outbox.errors import UnknownEventError
from outbox.monitoring import incidents
from outbox.monitoring.collector import take_snapshot
from outbox.monitoring.history import Point, history
from outbox.monitoring.schedules import Run, ScheduleReader
from outbox.monitoring.snapshot import Snapshot
from outbox.settings import Settings

CAUSES = 20
STATEMENT_SECONDS = 15

_LIMITS = f"SET LOCAL statement_timeout = '{STATEMENT_SECONDS}s'; SET LOCAL jit = off; SET LOCAL timezone = 'UTC'"

# Only the keys on the page are looked up in full.
_HELD_KEYS = """
WITH keys AS (
    SELECT consumer, lane, NULL AS topic, NULL::bytea AS key_hash, count(*) AS events, min(parked_at) AS since
    FROM {schema}.parked
    WHERE holds AND key IS NOT NULL AND NOT %(relay)s AND (%(consumer)s::text IS NULL OR consumer = %(consumer)s)
      AND (%(topic)s::text IS NULL OR topic = %(topic)s) AND (%(key)s::bytea IS NULL OR key = %(key)s)
    GROUP BY lane, consumer HAVING bool_or(state <> 'waiting')
    UNION ALL
    SELECT NULL, NULL, topic, key_hash, count(*), min(held_at)
    FROM {schema}.held
    WHERE holds AND key_hash IS NOT NULL AND %(consumer)s::text IS NULL
      AND (%(topic)s::text IS NULL OR topic = %(topic)s) AND (%(key)s::bytea IS NULL OR key_hash = sha256(%(key)s))
    GROUP BY topic, key_hash HAVING bool_or(state <> 'waiting')
), page AS (
    SELECT *, count(*) OVER () AS total FROM keys
    ORDER BY events DESC, since, lane, consumer, topic, key_hash LIMIT %(limit)s OFFSET %(skip)s
)
SELECT page.consumer, page.events - 1 AS waiting, page.since, page.total, head.* FROM page, LATERAL (
    (SELECT topic, key, event_id, state, attempts, next_attempt_at, error_class, CASE WHEN %(reveal)s THEN error END
     FROM {schema}.parked WHERE lane = page.lane AND consumer = page.consumer AND holds ORDER BY place LIMIT 1)
    UNION ALL
    (SELECT topic, (SELECT key FROM {schema}.events WHERE id = event_id), event_id::text, state, NULL, NULL,
            error_class, CASE WHEN %(reveal)s THEN error END
     FROM {schema}.held WHERE topic = page.topic AND key_hash = page.key_hash AND holds
     ORDER BY state = 'waiting', stamp LIMIT 1)
) AS head (topic, key, id, state, attempts, next_attempt_at, error_class, error)
ORDER BY page.events DESC, page.since, page.lane, page.consumer, page.topic, page.key_hash"""

# Events have no index on the key, because it would slow every record(). So a search reads them in slices along the
# primary key, whose ids rise with time, from the newest back.
_SLICE = """
WITH slice AS MATERIALIZED (
    SELECT id, recorded_at,
           (%(key)s::bytea IS NULL OR key = %(key)s) AND (%(topic)s::text IS NULL OR topic = %(topic)s) AS matches
    FROM {schema}.events WHERE id < %(before)s ORDER BY id DESC LIMIT %(size)s
)
SELECT ARRAY(SELECT id FROM slice WHERE matches ORDER BY id DESC LIMIT %(limit)s) AS ids,
       (SELECT count(*) FROM slice) AS size, last.id AS last_id, last.recorded_at
FROM (SELECT * FROM slice ORDER BY id LIMIT 1) AS last"""

_CONTENT = """
SELECT headers::text, substring(payload FOR %(size)s) AS payload, coalesce(octet_length(payload), 0) AS size
FROM {schema}.events WHERE id = %(id)s"""


@dataclass(frozen=True)
class DashboardTuning:
    page_rows: int = 50
    slice_events: int = 20_000  # that one statement of a search by key or topic reads
    search_seconds: float = 0.7  # after which such a search says how far it came
    fresh_seconds: float = 2.0  # for which all pages share the answer of a read


@dataclass(frozen=True)
class EventPage:
    found: list[outbox.Status]
    before: UUID | None  # where to go on from, if there are older events
    searched: int = 0  # with `back_to`, set if the search ran out of time before it filled a page
    back_to: datetime | None = None


class Reads:
    def __init__(self, settings: Settings, tuning: DashboardTuning) -> None:
        self._tuning, self.page_rows = tuning, tuning.page_rows
        self._settings, self._reveal = settings, bool(settings.dashboard_token)
        self.engine = database.engine(settings, pool_size=1, max_overflow=-1, pool_pre_ping=True)

    def snapshot(self) -> Snapshot:
        return take_snapshot(self._settings)

    def history(self, span: timedelta) -> list[Point]:
        return history(self._settings, span)

    def causes(self, wanted: Filter) -> tuple[list[SimpleNamespace], int]:
        """The commonest, and the number of all the letters."""
        search = self._search(wanted)
        causes = search.causes(CAUSES)
        total = search.count() if len(causes) == CAUSES else sum(cause.count for cause in causes)
        examples = (redaction.letter(cause.example, reveal=self._reveal) for cause in causes)
        return [
            SimpleNamespace(**vars(it) | {"example": shown}) for it, shown in zip(causes, examples, strict=True)
        ], total

    def letters(self, wanted: Filter, after: str | None) -> tuple[list[SimpleNamespace], str | None]:
        """A page, and where the next one starts."""
        size = self.page_rows
        found = list(islice(chain.from_iterable(self._search(wanted).pages(size + 1, after)), size + 1))
        following = letters.bookmark(found[size - 1]) if len(found) > size else None
        return [redaction.letter(it, reveal=self._reveal) for it in found[:size]], following

    def letter(self, wanted: Filter) -> SimpleNamespace | None:
        """The first that matches, whatever its state."""
        for state in get_args(letters.State):
            for page in self._search(replace(wanted, state=state)).pages(1):
                return redaction.letter(page[0], reveal=self._reveal, whole=True)
        return None

    def count(self, filters: tuple[Filter, ...], until: datetime | None) -> tuple[int, datetime]:
        """The letters that were dead at `until`, which is now by default, and that instant."""
        with self._connect() as connection:
            instant = until or connection.rows("SELECT now()")[0].now
        return sum(self._search(each, instant).count() for each in filters), instant

    def held_keys(self, wanted: Filter, page: int) -> list[Any]:
        values: dict[str, object]
        values = {"consumer": wanted.consumer, "relay": wanted.relay, "topic": wanted.topic, "key": wanted.key_bytes}
        values |= {"limit": self.page_rows, "skip": self.page_rows * (page - 1)}
        with self._connect() as connection:
            return connection.rows(_HELD_KEYS, **values, reveal=self._reveal)

    def events(self, key: bytes | None, topic: str | None, before: UUID | None) -> EventPage:
        """The newest first, from slices that are read until there is a page of them, or no more time."""
        ids: list[UUID] = []
        before, searched = before or UUID(int=2**128 - 1), 0
        page, deadline = self.page_rows, time.monotonic() + self._tuning.search_seconds
        size = page + 1 if key is None and topic is None else self._tuning.slice_events
        with self._connect() as connection:
            while rows := connection.rows(_SLICE, key=key, topic=topic, before=before, size=size, limit=page + 1):
                ids, before, searched = ids + rows[0].ids, rows[0].last_id, searched + rows[0].size
                if len(ids) > page:
                    return EventPage(self._statuses(connection, ids[:page]), ids[page - 1])
                if rows[0].size == size and time.monotonic() > deadline:
                    return EventPage(self._statuses(connection, ids), before, searched, rows[0].recorded_at)
            return EventPage(self._statuses(connection, ids), None)

    def event(self, event_id: UUID) -> tuple[outbox.Status, redaction.Content | None] | None:
        with self._connect() as connection:
            found = self._statuses(connection, [event_id])
            rows = connection.rows(_CONTENT, id=event_id, size=redaction.LONGEST_PAYLOAD) if self._reveal else []
        contents = [redaction.content(msgspec.json.decode(it.headers or "{}"), it.payload, it.size) for it in rows]
        return (found[0], contents[0] if contents else None) if found else None

    def runs(self, name: str) -> list[Run]:
        with self._connect() as connection:
            return ScheduleReader(connection.rows).runs(name, self.page_rows)

    def dismiss(self, incident_id: str) -> incidents.Incident:
        """The one method here that writes. It is too quick to need a background action."""
        with self._connect() as connection:
            return incidents.dismiss(connection.rows, incident_id)

    def _statuses(self, connection: DatabaseConnection, ids: list[UUID]) -> list[outbox.Status]:
        found = []
        for each in ids:
            with suppress(UnknownEventError):
                found.append(redaction.status(outbox.status(connection.driver, each), reveal=self._reveal))
        return found

    def _search(self, wanted: Filter, until: datetime | None = None) -> Search:
        store = Store(self.engine, self._settings)
        store.check()
        return Search(store, wanted.state, wanted.selection(self._reveal, until), seconds=STATEMENT_SECONDS)

    @contextmanager
    def _connect(self) -> Iterator[DatabaseConnection]:
        with DatabaseConnection.for_tool(self._settings) as connection, connection.driver.transaction():
            connection.driver.execute(_LIMITS)
            yield connection
