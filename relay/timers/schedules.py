"""Record each schedule's events. The database, not the lease, sees to it that an instant is fired once."""

import logging
from datetime import UTC, datetime

import msgspec
from uuid_utils import uuid7

from outbox import wire
from outbox.db.connection import DatabaseConnection
from outbox.relay.lease import Lease
from outbox.relay.timers.cron import Schedule, ScheduleStep
from outbox.settings import Settings

log = logging.getLogger("outbox.relay")

# `reached` is the last instant that has been fired or skipped. A schedule that is new, or has new times, starts from
# now. `ours` is how far this relay had come, from where it goes on if the row was deleted or given other times.
_LOAD = """
INSERT INTO {schema}.schedules AS known (name, cron, timezone, success, reached)
VALUES (%(name)s, %(cron)s, %(timezone)s, %(success)s,
        coalesce(%(ours)s, now() - make_interval(secs => %(offset)s)))
ON CONFLICT (name) DO UPDATE
SET cron = excluded.cron, timezone = excluded.timezone, success = excluded.success, reached = CASE
    WHEN (known.cron, known.timezone) = (excluded.cron, excluded.timezone) THEN known.reached
    ELSE coalesce(%(ours)s, greatest(known.reached, excluded.reached))
END
RETURNING reached AT TIME ZONE 'UTC'"""

# Fires a step only if `reached` is still what this relay last saw, so of two relays only one does.
_ADVANCE = """
WITH advanced AS (
    UPDATE {schema}.schedules
    SET reached = %(reached)s, next_run_at = %(next_run_at)s, overdue_at = %(overdue_at)s,
        skipped = skipped + %(skipped)s
    WHERE name = %(name)s AND reached = %(before)s
    RETURNING name
), given AS (
    SELECT * FROM json_to_recordset(%(runs)s::json)
        AS (scheduled_for timestamptz, overdue_at timestamptz, event_id uuid, skipped integer, headers json)
), traced AS (
    INSERT INTO {schema}.schedule_runs (name, scheduled_for, overdue_at, event_id, skipped)
    SELECT name, scheduled_for, overdue_at, event_id, coalesce(skipped, 0) FROM advanced, given
    ON CONFLICT DO NOTHING
    RETURNING event_id
), recorded AS (
    INSERT INTO {schema}.events (id, topic, key, type, source, content_type, headers, payload)
    SELECT event_id, %(topic)s, %(key)s, %(type)s, %(source)s, %(content_type)s, headers, %(payload)s
    FROM given WHERE event_id IN (SELECT event_id FROM traced) ORDER BY scheduled_for
)
SELECT true FROM advanced"""


class Firing:
    """One schedule, as far as this relay knows it to have come."""

    def __init__(self, name: str, schedule: Schedule, settings: Settings, lease: Lease | None) -> None:
        self._name, self._schedule, self._event = name, schedule, schedule.event(name, settings)
        self._lease = lease
        self._reached: datetime | None = None
        self._is_stale = False  # somebody else has changed the row since we loaded it
        self.next_at = datetime.min.replace(tzinfo=UTC)

    def advance(self, connection: DatabaseConnection, now: datetime) -> None:
        if self._reached is None or self._is_stale:
            self._reached = self._load(connection)
        step = self._schedule.step(self._reached, now)
        next_at = step.following.scheduled_for + self._schedule.offset
        won = connection.scalar(
            _ADVANCE,
            **self._event._asdict(),
            name=self._name,
            before=self._reached,
            reached=step.reached,
            next_run_at=next_at,
            overdue_at=step.following.overdue_at,
            skipped=len(step.skipped),
            runs=_runs(step),
        )
        self._is_stale = not won
        if won:
            self._reached, self.next_at = step.reached, next_at
            if step.skipped:
                log.warning("Schedule %r skips %d runs that were missed.", self._name, len(step.skipped))

    def _load(self, connection: DatabaseConnection) -> datetime:
        if self._lease:  # a deposed relay may have old settings, and must not put their times back
            self._lease.confirm(connection)
        it = self._schedule
        given = {"cron": it.cron, "timezone": it.timezone.key, "success": it.success, "ours": self._reached}
        reached: datetime = connection.scalar(_LOAD, name=self._name, offset=it.offset.total_seconds(), **given)
        return reached.replace(tzinfo=UTC)


def _runs(step: ScheduleStep) -> str:
    runs: list[dict[str, object]] = [
        run._asdict() | {"event_id": str(uuid7()), "headers": {wire.SCHEDULED_FOR: run.scheduled_for}}
        for run in step.runs
    ]
    if step.skipped:
        runs.append(step.skipped[0]._asdict() | {"skipped": len(step.skipped)})
    return msgspec.json.encode(runs).decode()
