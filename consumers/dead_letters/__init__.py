"""List, replay and discard dead letters: the relay's and every consumer's.

Each function takes a `Selection` as keywords, and works on the settings' database unless it is given an `engine`.
It uses connections of its own, and commits as it goes. `who` goes into the log of actions.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, Unpack

from sqlalchemy import Engine

from outbox.consumers.dead_letters.letters import Cause, DeadLetter, Selection, State
from outbox.consumers.dead_letters.search import Search
from outbox.consumers.storage import actions, names
from outbox.consumers.storage.operating import opened_store
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import Store
from outbox.db.database import Rows
from outbox.errors import OutboxError

__all__ = ["Cause", "DeadLetter", "Observer", "Report", "Selection", "causes", "discard", "find", "replay"]

PAGE_LETTERS = 500
STEPS_PER_SECOND = 20  # under a rate

_CHANGE_PARKED = """
UPDATE {schema}.parked
SET state = CASE WHEN %(replay)s THEN 'waiting' ELSE 'discarded' END, holds = %(replay)s, changed_at = now(),
    attempts = CASE WHEN %(replay)s THEN 0 ELSE attempts END
WHERE state = 'dead' AND place = ANY (%(places)s::bigint[])
RETURNING lane, event_id"""

_BEHIND_ANOTHER = """
SELECT count(*) FROM unnest(%(lanes)s::bigint[]) AS replayed (lane), LATERAL (
    SELECT state FROM {schema}.parked WHERE lane = replayed.lane AND consumer = %(consumer)s AND holds
    ORDER BY place LIMIT 1
) AS head
WHERE head.state = 'dead'"""

_CHANGE_HELD = """
UPDATE {schema}.held
SET state = CASE WHEN %(replay)s THEN 'replaying' ELSE 'discarded' END, release_at = now(), held_at = now()
WHERE state = 'dead' AND event_id = ANY (%(ids)s::uuid[])
RETURNING event_id"""


@dataclass
class Report:
    selected: int = 0
    changed: int = 0  # in a dry run, those that would be
    rejected: int = 0  # by `validate`
    blocked: int = 0  # replayed, but waiting behind an earlier dead letter of their key that was not


@dataclass
class Observer:
    """Lets another thread follow a replay or a discard, and end it. Once `stop` is set, no further step is written."""

    stop: threading.Event = field(default_factory=threading.Event)
    changed: list[tuple[str | None, str]] = field(default_factory=list)  # each one's consumer and stored id, so far


def find(
    *, state: State = "dead", engine: Engine | None = None, **selection: Unpack[Selection]
) -> Iterator[DeadLetter]:
    """The dead letters, or the events in another state such as "retrying". Each key's come in order."""
    with opened_store(engine) as store:
        for page in _search(store, state, selection).pages():
            yield from page


def causes(
    *, state: State = "dead", limit: int = 100, engine: Engine | None = None, **selection: Unpack[Selection]
) -> list[Cause]:
    """The same letters in groups, the largest first. Select one group with `cause=` and its id."""
    with opened_store(engine) as store:
        return _search(store, state, selection).causes(limit)


def replay(
    *,
    all: bool = False,
    validate: Callable[[DeadLetter], object] | None = None,
    rate: float | None = None,
    dry_run: bool = False,
    progress: Callable[[int, int], object] | None = None,
    who: str | None = None,
    observer: Observer | None = None,
    engine: Engine | None = None,
    **selection: Unpack[Selection],
) -> Report:
    """Give dead letters fresh attempts, under their own ids and in their own places in their keys' order.

    Only the consumer that failed, or the relay, gets them; what waited behind them follows. Those that `validate`
    returns false for stay dead. `rate` is in events a second, and `progress` is given the number done and the total.
    """
    if rate is not None and not 0 < rate < float("inf"):
        raise OutboxError("The rate must be a number of events a second, above 0.")
    return _Change(True, validate, rate, dry_run, progress, who, observer or Observer()).apply(engine, all, selection)


def discard(
    *,
    all: bool = False,
    validate: Callable[[DeadLetter], object] | None = None,
    dry_run: bool = False,
    progress: Callable[[int, int], object] | None = None,
    who: str | None = None,
    observer: Observer | None = None,
    engine: Engine | None = None,
    **selection: Unpack[Selection],
) -> Report:
    """Give up on dead letters, and let their keys go on. `find(state="discarded")` still shows them."""
    return _Change(False, validate, None, dry_run, progress, who, observer or Observer()).apply(engine, all, selection)


def count_blocked(rows: Rows, consumer: str, lanes: list[int]) -> int:
    """How many of the letters that were just replayed in these lanes wait behind an earlier dead one."""
    return int(rows(_BEHIND_ANOTHER, consumer=consumer, lanes=lanes)[0][0])


def _search(store: Store, state: State, selection: Selection) -> Search:
    if name := selection.get("consumer"):
        selection = selection | {"consumer": names.stored_name(store.rows, store.name(name))}
    return Search(store, state, selection)


@dataclass
class _Change:
    replay: bool
    validate: Callable[[DeadLetter], object] | None
    rate: float | None
    dry_run: bool
    progress: Callable[[int, int], object] | None
    who: str | None
    observer: Observer
    entries: dict[str | None, str] = field(default_factory=dict)  # the id of each consumer's entry in the log

    def apply(self, engine: Engine | None, everything: bool, selection: Selection) -> Report:
        # An empty list of ids selects nothing. Any other empty value would select everything by accident.
        if not (everything or selection.get("ids") is not None or any(selection.values())):
            raise OutboxError("Nothing is selected. Give ids or a filter, or choose all.")
        report = Report()
        with opened_store(engine) as store:
            search = _search(store, "dead", selection)
            total = search.count()
            for letters in self._steps(search, total):
                accepted = [letter for letter in letters if self.validate is None or self.validate(letter)]
                report.selected += len(letters)
                report.rejected += len(letters) - len(accepted)
                if self.dry_run:
                    report.changed += len(accepted)
                else:
                    self._write(store, accepted, report)
                if self.progress:
                    self.progress(report.selected, total)
        return report

    def _steps(self, search: Search, total: int) -> Iterator[list[DeadLetter]]:
        """At most `total` in all, or events that die as fast as they are replayed could keep this going for ever."""
        rate = None if self.dry_run else self.rate
        next_at = 0.0
        # Under a rate a page is a second's worth, so that no time goes on letters that others have changed since.
        for page in search.pages(min(PAGE_LETTERS, math.ceil(rate)) if rate else PAGE_LETTERS):
            page, total = page[:total], total - len(page)
            size = max(1, int(rate / STEPS_PER_SECOND) if rate else len(page))
            for start in range(0, len(page), size):
                if self.observer.stop.wait(max(0, next_at - time.monotonic())):
                    return
                step = page[start : start + size]
                next_at = time.monotonic() + len(step) / rate if rate else 0
                yield step
            if total <= 0:
                return

    def _write(self, store: Store, letters: list[DeadLetter], report: Report) -> None:
        letters.sort(key=lambda letter: letter.consumer or "")
        for consumer, group in groupby(letters, attrgetter("consumer")):
            rows = [letter._row for letter in group]
            if consumer is None:
                with store.transaction() as connection:
                    ids = [str(row.event_id) for row in rows]
                    changed = store.run(connection, _CHANGE_HELD, replay=self.replay, ids=ids)
                    self._log(partial(store.run, connection), None, changed)
                self._count(report, None, changed)
                continue
            with ParkedEvents(store, consumer).changing(row.lane for row in rows) as connection:
                changed = store.run(connection, _CHANGE_PARKED, replay=self.replay, places=[row.place for row in rows])
                self._log(partial(store.run, connection), consumer, changed)
                if self.replay and changed:
                    lanes = [row.lane for row in changed]
                    report.blocked += count_blocked(partial(store.run, connection), consumer, lanes)
            self._count(report, consumer, changed)

    def _count(self, report: Report, consumer: str | None, committed: list[Any]) -> None:
        report.changed += len(committed)
        self.observer.changed.extend((consumer, str(row.event_id)) for row in committed)

    def _log(self, rows: Rows, consumer: str | None, changed: list[Any]) -> None:
        if changed:
            action, ids = "replay" if self.replay else "discard", [str(row.event_id) for row in changed]
            first = self.entries.get(consumer)
            entry = actions.record(
                rows, action, who=self.who, consumer=consumer, continues=first, letters=len(ids), ids=ids
            )
            self.entries.setdefault(consumer, entry)
