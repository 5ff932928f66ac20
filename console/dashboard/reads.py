"""Everything that the pages read. Each method runs on one of the cache's threads, and its answer is shared."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, get_args
from uuid import UUID

from outbox import wire
from outbox.console.dashboard import action_log, event_search, redaction
from outbox.console.dashboard.actions import Action
from outbox.console.dashboard.event_search import EventQuery, Found
from outbox.console.dashboard.fates import Fate, fates
from outbox.console.dashboard.filters import Filter
from outbox.console.dashboard.held_keys import held_keys
from outbox.console.dismissing import dismiss
from outbox.consumers import controls
from outbox.consumers.dead_letters import letters
from outbox.consumers.dead_letters.search import Search
from outbox.consumers.storage.store import Store
from outbox.db import database
from outbox.db.connection import DatabaseConnection
from outbox.monitoring import incidents, lag, trace
from outbox.monitoring.collector import read_database
from outbox.monitoring.history import Point, history
from outbox.monitoring.schedules import Run, ScheduleReader
from outbox.monitoring.snapshot import Snapshot
from outbox.monitoring.trace import Blocker, FailedAttempt, Trace, TraceReader
from outbox.settings import Settings

CAUSES, CAUSES_TO_CONFIRM = 20, 5
STATEMENT_SECONDS = 15

_LIMITS = f"""
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL statement_timeout = '{STATEMENT_SECONDS}s'; SET LOCAL jit = off; SET LOCAL timezone = 'UTC'"""

_PARKED_ENDING_IN = "SELECT event_id FROM {schema}.parked WHERE right(event_id, %(length)s) = %(end)s LIMIT 1"
_CONTENT = """
SELECT headers::text, substring(payload FOR %(size)s) AS payload, coalesce(octet_length(payload), 0) AS size
FROM {schema}.events WHERE id = %(id)s"""


@dataclass(frozen=True)
class DashboardTuning:
    page_rows: int = 50
    slice_events: int = 20_000  # that one statement of a search by key or topic reads
    search_seconds: float = 0.7  # after which such a search says how far it came
    fresh_seconds: float = 2.0  # for which all pages share the answer of a read, and after which each asks again
    lags_fresh_seconds: float = 2.0


class Reads:
    def __init__(self, settings: Settings, tuning: DashboardTuning) -> None:
        self._tuning, self.page_rows, self.fresh_seconds = tuning, tuning.page_rows, tuning.fresh_seconds
        self._settings, self._reveal = settings, bool(settings.dashboard_token)
        self.engine = database.engine(settings, pool_size=1, max_overflow=-1, pool_pre_ping=True)

    def snapshot(self) -> Snapshot:
        return read_database(self._settings)

    def lags(self) -> lag.Lags:
        """They are measured from the consumers' positions, which must therefore be fresh."""
        return lag.ask(read_database(self._settings), self._settings)

    def history(self, span: timedelta) -> list[Point]:
        return history(self._settings, span)

    def causes(self, wanted: Filter) -> tuple[list[SimpleNamespace], int]:
        """The commonest, and the number of all the letters."""
        search = self._search(wanted)
        causes = search.causes(CAUSES)
        total = search.count() if len(causes) == CAUSES else sum(cause.count for cause in causes)
        return [redaction.cause(it, reveal=self._reveal) for it in causes], total

    def causes_of_action(self, filters: tuple[Filter, ...], until: datetime) -> list[SimpleNamespace]:
        causes = [cause for each in filters for cause in self._search(each, until).causes(CAUSES_TO_CONFIRM)]
        causes.sort(key=lambda it: -it.count)
        return [redaction.cause(it, reveal=self._reveal) for it in causes[:CAUSES_TO_CONFIRM]]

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

    def letter_named(self, text: str) -> SimpleNamespace | None:
        """By its id, or by the end of it that a list prints. Other producers' events are found only so."""
        end = text.removeprefix("…").removeprefix("...")
        with self._connect() as connection:
            is_short = len(end) == trace.SHORT_ID and end.isascii() and end.isprintable()
            found = connection.rows(_PARKED_ENDING_IN, length=trace.SHORT_ID, end=end) if is_short else []
        return self.letter(Filter(id=(text, *(row.event_id for row in found))))

    def past_of_letter(self, consumer: str | None, event_id: str) -> tuple[list[FailedAttempt], Blocker | None]:
        """Its failed attempts, and what it waits behind."""
        with self._connect() as connection:
            attempts = [it for it in trace.failed_attempts(connection.rows, event_id) if it.consumer == consumer]
            blocker = next((it for it in trace.blockers(connection.rows, event_id) if it.consumer == consumer), None)
        return redaction.attempts(attempts, reveal=self._reveal), blocker

    def fates(self, replays: tuple[Action, ...]) -> dict[str, list[Fate]]:
        with self._connect() as connection:
            return {it.id: fates(connection.rows, it) for it in replays}

    def log(self) -> list[controls.Action]:
        with self._connect() as connection:
            return action_log.latest(connection.rows, self.page_rows)

    def count(self, filters: tuple[Filter, ...], until: datetime | None) -> tuple[int, datetime]:
        """The letters that were dead at `until`, which is now by default, and that instant."""
        with self._connect() as connection:
            instant = until or connection.rows("SELECT now()")[0].now
        return sum(self._search(each, instant).count() for each in filters), instant

    def held_keys(self, wanted: Filter, page: int) -> list[Any]:
        with self._connect() as connection:
            return held_keys(connection.rows, wanted, page, self.page_rows, reveal=self._reveal)

    def events(self, wanted: EventQuery) -> tuple[Found, list[Trace]]:
        page, size, seconds = self.page_rows, self._tuning.slice_events, self._tuning.search_seconds
        with self._connect() as connection:
            found = event_search.search(connection.rows, wanted, page=page, slice_events=size, seconds=seconds)
            return found, self._traces(connection, found.ids)

    def event(self, event_id: UUID) -> tuple[Trace, redaction.Content | None] | None:
        with self._connect() as connection:
            found = self._traces(connection, [event_id])
            rows = connection.rows(_CONTENT, id=event_id, size=redaction.LONGEST_PAYLOAD) if self._reveal else []
        contents = [redaction.content(wire.shown_headers(it.headers), it.payload, it.size) for it in rows]
        return (found[0], contents[0] if contents else None) if found else None

    def runs(self, name: str) -> list[Run]:
        with self._connect() as connection:
            return ScheduleReader(connection.rows).runs(name, self.page_rows)

    def dismiss(self, incident_id: str, who: str) -> incidents.Incident:
        """The one method here that writes. It is too quick to need a background action."""
        with self._connect() as connection:
            return dismiss(connection.rows, incident_id, who)

    def _traces(self, connection: DatabaseConnection, ids: list[UUID]) -> list[Trace]:
        found = map(TraceReader(connection.rows).trace, ids)
        return [redaction.trace(it, reveal=self._reveal) for it in found if it]

    def _search(self, wanted: Filter, until: datetime | None = None) -> Search:
        store = Store(self.engine, self._settings)
        store.check()
        return Search(store, wanted.state, wanted.selection(self._reveal, until), seconds=STATEMENT_SECONDS)

    @contextmanager
    def _connect(self) -> Iterator[DatabaseConnection]:
        with DatabaseConnection.for_tool(self._settings) as connection, connection.driver.transaction():
            connection.driver.execute(_LIMITS)
            yield connection
