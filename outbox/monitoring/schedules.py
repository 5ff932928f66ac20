"""How each schedule is doing, from the status of the events that its runs recorded."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any
from uuid import UUID

from outbox import event_status
from outbox.db.database import Rows
from outbox.errors import OutboxError
from outbox.monitoring.subscribers import Subscribers

_SCHEDULES = "SELECT *, overdue_at < now() AS is_late FROM {schema}.schedules ORDER BY name"
_RUNS = "SELECT * FROM {schema}.schedule_runs WHERE name = %(name)s ORDER BY scheduled_for DESC LIMIT %(limit)s"
_LAST_FIRED = """
SELECT * FROM {schema}.schedule_runs WHERE name = %(name)s AND skipped = 0 ORDER BY scheduled_for DESC LIMIT 1"""
_WATCHED = """
SELECT *, overdue_at < now() AS is_late FROM {schema}.watched_runs WHERE name = %(name)s ORDER BY scheduled_for"""
_STATUS = "SELECT {schema}.status(%(id)s::uuid)::text"
_FORGET = "DELETE FROM {schema}.schedules WHERE name = %(name)s RETURNING name"

# A consumer that has no handler for a run, or began after it, is no failure while another has processed it.
_WORST_FIRST = (
    *("dead", "expired", "discarded", "erased", "cancelled", "retrying", "waiting", "not handled yet", "running"),
    *("processed", "skipped", "no record", "no handler"),
)


@dataclass(frozen=True)
class Run:
    scheduled_for: datetime
    fired_at: datetime
    event_id: UUID | None
    outcome: str
    skipped: int


@dataclass(frozen=True)
class ScheduleState:
    name: str
    cron: str
    timezone: str
    last_run: datetime | None
    outcome: str | None
    next_run: datetime | None
    skipped: int
    overdue: bool


class ScheduleReader:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    @cached_property
    def _subscribers(self) -> Subscribers:
        return Subscribers(self._rows)

    def states(self) -> list[ScheduleState]:
        return [self._state(schedule) for schedule in self._rows(_SCHEDULES)]

    def runs(self, name: str, limit: int) -> list[Run]:
        """The latest first."""
        rows = self._rows(_RUNS, name=name, limit=limit)
        if not rows and name not in [row.name for row in self._rows(_SCHEDULES)]:
            raise _unknown(name)
        return [Run(row.scheduled_for, row.fired_at, row.event_id, self._outcome(row), row.skipped) for row in rows]

    def forget(self, name: str) -> None:
        if not self._rows(_FORGET, name=name):
            raise _unknown(name)

    def _state(self, it: Any) -> ScheduleState:
        """It is overdue if no relay fires it, or if a run is past its time and no run has succeeded from it on."""
        runs = self._rows(_WATCHED, name=it.name)
        missed = runs and runs[0].is_late and not any(self._succeeded(run, it.success) for run in runs)
        overdue = bool(it.is_late or missed)
        fired = self._rows(_LAST_FIRED, name=it.name)
        last_run, outcome = (fired[0].scheduled_for, self._outcome(fired[0])) if fired else (None, None)
        return ScheduleState(it.name, it.cron, it.timezone, last_run, outcome, it.next_run_at, it.skipped, overdue)

    def _succeeded(self, run: Any, success: str) -> bool:
        if success == "processed":
            return self._outcome(run) == "processed"
        return (status := self._status(run)) is not None and status.state == "sent"

    def _outcome(self, run: Any) -> str:
        """That of the consumer that has done worst, or the state of publication while none can have seen it."""
        if run.skipped:
            return "skipped"
        subscribers = self._subscribers  # before the status, as it requires
        if (status := self._status(run)) is None:
            return "unknown"
        outcomes: list[str] = [each.outcome for each in status.consumers.values()]
        if outcomes or status.state == "sent":
            outcomes += subscribers.absent(status).values()
        return min(outcomes, key=_WORST_FIRST.index, default=status.state)

    def _status(self, run: Any) -> event_status.Status | None:
        [(answer,)] = self._rows(_STATUS, id=str(run.event_id)) if run.event_id else [(None,)]
        return event_status.decode(answer) if answer else None


def _unknown(name: str) -> OutboxError:
    return OutboxError(f"No relay has loaded a schedule named {name!r}. See `outbox schedules`.")
