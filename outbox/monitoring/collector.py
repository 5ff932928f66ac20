"""Read the snapshot. The cost follows the number of topics and of events set aside, not of events stored."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from outbox.db.connection import DatabaseConnection
from outbox.db.database import Rows
from outbox.monitoring import handlers, heartbeat, incidents, lag, steering
from outbox.monitoring.schedules import ScheduleReader
from outbox.monitoring.snapshot import (
    ConsumerState,
    OldTransaction,
    PartitionWait,
    Position,
    ProcessState,
    Snapshot,
    TopicState,
    UnhandledType,
)
from outbox.settings import Settings

ENDED_PROCESSES = 3  # that are listed, of the relay and of each consumer
LISTED_TRANSACTIONS = 10_000  # a transaction whose age is hidden is listed once this many have begun after it

# The tables swing between empty and huge faster than their statistics, so the planner must keep to the indexes.
_PRELUDE = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL enable_seqscan = off; SET LOCAL jit = off; SET LOCAL statement_timeout = '30s'"""
_NOW = """
SELECT now() AS at, holder, stuck, EXISTS (SELECT FROM {schema}.scheduled) AS has_delayed
FROM (SELECT) AS once LEFT JOIN {schema}.lease ON expires_at > now()"""

# Counting a long backlog would be slow, so only each topic's first events are counted. With `topic = ...` the planner
# could walk the index on the stamp, through other topics' events. Only that on (topic, stamp) serves these comparisons.
# The rest are estimated from the span of their stamps. Stamps jump far ahead when the server restarts or is replaced,
# so the span is added up over stretches of at most a million stamps, each from one pending event to another.
_PENDING = """
WITH topics AS MATERIALIZED (
    SELECT topic, greatest(%(counted)s / count(*) OVER (), 1000) AS most FROM {schema}.pending_topics
)
SELECT topics.topic, counted.events, spans.*, coalesce((
    SELECT date_part('epoch', now() - greatest(recorded_at, due_at)) FROM {schema}.events WHERE id = oldest.event_id
), 0) AS seconds
FROM topics, LATERAL (
    SELECT event_id FROM {schema}.pending WHERE (topic, stamp) > (topics.topic, 0) AND topic <= topics.topic
    ORDER BY topic, stamp LIMIT 1
) AS oldest, LATERAL (
    SELECT count(*) AS events, max(stamp) AS last FROM (
        SELECT stamp FROM {schema}.pending WHERE (topic, stamp) > (topics.topic, 0) AND topic <= topics.topic
        ORDER BY topic, stamp LIMIT most
    ) AS head
) AS counted, LATERAL (
    WITH RECURSIVE stretches (low, high) AS (
        SELECT NULL::bigint, 0::bigint
        UNION ALL
        SELECT first.stamp, (
            SELECT stamp FROM {schema}.pending
            WHERE (topic, stamp) < (topics.topic, first.stamp + 1000000) AND topic >= topics.topic
            ORDER BY topic DESC, stamp DESC LIMIT 1
        )
        FROM stretches, LATERAL (
            SELECT stamp FROM {schema}.pending WHERE (topic, stamp) > (topics.topic, high) AND topic <= topics.topic
            ORDER BY topic, stamp LIMIT 1
        ) AS first
    )
    SELECT sum(high - low + 1)::bigint AS span,
           sum(least(high, counted.last) - low + 1) FILTER (WHERE low <= counted.last)::bigint AS counted_span
    FROM stretches
) AS spans"""
_DUE = """
SELECT topic, count(*) AS events, date_part('epoch', now() - min(due_at)) AS seconds
FROM (SELECT topic, due_at FROM {schema}.scheduled WHERE due_at <= now() ORDER BY due_at LIMIT %(counted)s) AS due
GROUP BY topic"""
_HELD = """
SELECT topic, count(*) FILTER (WHERE state = 'dead') AS dead, count(*) FILTER (WHERE state <> 'dead') AS held,
       coalesce(date_part('epoch', now() - min(held_at) FILTER (WHERE state <> 'dead')), 0) AS seconds
FROM (
    SELECT * FROM {schema}.held WHERE holds AND state IN ('waiting', 'dead', 'replaying')
    UNION ALL
    SELECT * FROM {schema}.held WHERE NOT holds AND state IN ('dead', 'replaying')
) AS open GROUP BY topic"""

_SUBSCRIPTIONS = "SELECT DISTINCT consumer, topic FROM {schema}.subscriptions ORDER BY consumer, topic"
# `seconds` leaves out an event that RetryLater alone has postponed (no attempt used, not yet due): it is not late.
_PARKED = """
SELECT consumer, count(*) FILTER (WHERE state = 'retrying') AS retrying,
       count(*) FILTER (WHERE state = 'waiting') AS waiting, count(*) FILTER (WHERE state = 'dead') AS dead,
       count(*) FILTER (
           WHERE state = 'dead' AND error_class IN ('ConflictingId', 'LostTransaction', 'PossibleDuplicate')
       ) AS untried,
       count(DISTINCT lane) FILTER (WHERE holds AND key IS NOT NULL) AS held_keys,
       count(*) FILTER (WHERE state = 'retrying' AND attempts > 0) AS failed,
       coalesce(date_part('epoch', now() - min(parked_at) FILTER (
           WHERE NOT is_paused AND state = 'retrying' AND attempts > 0
       )), 0) AS failed_seconds,
       coalesce(date_part('epoch', now() - min(parked_at) FILTER (
           WHERE NOT is_paused
             AND (state = 'waiting' OR (state = 'retrying' AND (attempts > 0 OR next_attempt_at <= now())))
       )), 0) AS seconds
FROM {schema}.parked, LATERAL (
    SELECT (consumer, '') IN (SELECT consumer, topic FROM {schema}.pauses WHERE NOT is_for_seek)
        OR (consumer, topic) IN (SELECT consumer, topic FROM {schema}.pauses WHERE NOT is_for_seek) AS is_paused
) AS judged
WHERE state IN ('waiting', 'retrying', 'dead') GROUP BY consumer"""
_FAILED_TYPES = """
SELECT consumer, topic, type, count(*) FILTER (WHERE state = 'retrying') AS retrying
FROM {schema}.parked WHERE state IN ('retrying', 'dead') AND attempts > 0 GROUP BY consumer, topic, type"""
_POSITIONS = """
SELECT consumer, topic, kafka_partition, next_offset, topic_id, generation, stale_offset FROM {schema}.positions
ORDER BY consumer, topic, kafka_partition"""
_PARTITION_WAITS = """
SELECT consumer, topic, kafka_partition, awaited[1] AS awaited_partition, awaited[2] AS awaited_offset,
       greatest(date_part('epoch', now() - waiting_since), 0) AS seconds
FROM {schema}.positions WHERE waiting_seen_at > now() - interval '30 seconds'
ORDER BY waiting_since, topic, kafka_partition"""
_UNHANDLED_TYPES = """
SELECT consumer, topic, type, sum(events)::bigint AS events, max(last_seen_at) AS last_seen_at
FROM {schema}.unhandled_types GROUP BY consumer, topic, type ORDER BY last_seen_at DESC, topic, type"""

# A process is replaced by one of its service that started after it was last seen. In a rolling deploy the new one
# starts first, so the old one's last minute counts too, but not its first seconds, in which its fellow replicas start.
_PROCESSES = """
SELECT * FROM (
    SELECT *, row_number() OVER (PARTITION BY consumer, is_alive ORDER BY seen_at DESC) AS recency,
           max(started_at) OVER (PARTITION BY consumer)
               > least(seen_at, greatest(seen_at - interval '1 minute', started_at + interval '10 seconds'))
               AS has_successor
    FROM {schema}.processes, date_part('epoch', now() - seen_at) AS seconds,
         LATERAL (SELECT seconds < %(silent_after)s AND NOT stopped AS is_alive) AS judged
) AS ranked
WHERE is_alive OR recency <= %(ended)s ORDER BY consumer NULLS FIRST, is_alive DESC, started_at DESC"""

# What keeps vacuum from removing dead rows. A session that only reads (backend_xmin) does so in its own database. One
# that has written (backend_xid), or a standby's feedback, does so in every database of the server.
_OLD_TRANSACTION = """
SELECT * FROM (
    SELECT 'session' AS kind, pid::text AS name, usename::text AS role, application_name AS application,
           date_part('epoch', now() - xact_start) AS seconds, greatest(age(backend_xid), age(backend_xmin)) AS behind
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND usename IS NOT NULL
      AND (backend_xid IS NOT NULL OR (backend_xmin IS NOT NULL AND (datname <> current_database()) IS NOT TRUE))
    UNION ALL
    SELECT 'prepared transaction', gid, owner, NULL, date_part('epoch', now() - prepared), age(transaction)
    FROM pg_prepared_xacts
    UNION ALL
    SELECT 'replication slot', slot_name, NULL, NULL, NULL, age(xmin) FROM pg_replication_slots WHERE xmin IS NOT NULL
) AS holders
WHERE coalesce(seconds > %(seconds)s, behind > %(transactions)s)
ORDER BY behind DESC, seconds DESC LIMIT 1"""


@dataclass(frozen=True)
class SnapshotTuning:
    counted: int = 200_000  # unsent events, over all topics. A longer backlog is estimated from its stamps.
    listed_seconds: float = 5  # an older transaction is listed, long before it is a problem
    kafka_seconds: float = lag.PATIENCE_SECONDS


@contextmanager
def connect(settings: Settings) -> Iterator[DatabaseConnection]:
    """Inside a transaction that suits `read`."""
    with DatabaseConnection.for_tool(settings) as connection, connection.driver.transaction():
        connection.driver.execute(_PRELUDE)
        yield connection


def take_snapshot(settings: Settings, tuning: SnapshotTuning = SnapshotTuning()) -> Snapshot:
    snapshot = read_database(settings, tuning)
    lag.measure(snapshot, settings, tuning.kafka_seconds)
    return snapshot


def read_database(settings: Settings, tuning: SnapshotTuning = SnapshotTuning()) -> Snapshot:
    with connect(settings) as connection:
        return read(connection.rows, tuning)


def read(rows: Rows, tuning: SnapshotTuning = SnapshotTuning()) -> Snapshot:
    """All that the database knows. The consumers' lags are left to `lag.measure`."""
    [now], subscriptions = rows(_NOW), rows(_SUBSCRIPTIONS)
    processes = rows(_PROCESSES, silent_after=heartbeat.SILENT_AFTER, ended=ENDED_PROCESSES)
    old = rows(_OLD_TRANSACTION, seconds=tuning.listed_seconds, transactions=LISTED_TRANSACTIONS)
    named = [row.topic for row in subscriptions] + [name for it in processes for name in it.report.get("topics", ())]
    return Snapshot(
        at=now.at,
        leader=now.holder,
        topics=_topics(rows, named, now.stuck or {}, tuning.counted),
        consumers=_consumers(rows, subscriptions, [process for process in processes if process.is_alive]),
        processes=[_process(row, now.holder) for row in processes],
        schedules=ScheduleReader(rows).states(),
        old_transaction=OldTransaction(*old[0]) if old else None,
        has_delayed_events=now.has_delayed,
    )


def live_processes(rows: Rows) -> list[ProcessState]:
    """Without telling the active relay from the standbys."""
    return [_process(row, None) for row in rows(_PROCESSES, silent_after=heartbeat.SILENT_AFTER, ended=0)]


def _topics(rows: Rows, named: Iterable[str], stuck: dict[str, str], counted: int) -> list[TopicState]:
    pending, due, held = rows(_PENDING, counted=counted), rows(_DUE, counted=counted), rows(_HELD)
    names = {*named, *stuck, *(row.topic for row in (*pending, *due, *held))}
    topics = {name: TopicState(name, stuck=stuck.get(name)) for name in sorted(names)}
    for row in pending:
        topic = topics[row.topic]
        topic.backlog = round(row.events * row.span / row.counted_span)
        topic.backlog_is_estimate, topic.oldest_unsent_seconds = row.span > row.counted_span, max(row.seconds, 0)
    is_cut_short = sum(row.events for row in due) == counted
    for row in due:
        topic = topics[row.topic]
        topic.backlog += row.events
        topic.backlog_is_estimate |= is_cut_short
        topic.oldest_unsent_seconds = max(topic.oldest_unsent_seconds, row.seconds)
    for row in held:
        topic = topics[row.topic]
        topic.held, topic.dead_letters, topic.oldest_held_seconds = row.held, row.dead, max(row.seconds, 0)
    return list(topics.values())


def _consumers(rows: Rows, subscriptions: list[Any], alive: list[Any]) -> list[ConsumerState]:
    # A consumer records a gap no later than it moves its position past it, so read in this order, one of them shows it.
    positions, recorded, parked = rows(_POSITIONS), incidents.read(rows), rows(_PARKED)
    names = {row.consumer for row in (*subscriptions, *parked, *alive, *recorded)} - {None}
    renamed, pauses, seeks = steering.present_names(rows), steering.pauses(rows, alive), steering.seeks(rows)
    consumers = {name: ConsumerState(name, renamed.get(name, name)) for name in sorted(names)}
    for row in subscriptions:
        consumers[row.consumer].topics.append(row.topic)
    for row in parked:
        it = consumers[row.consumer]
        it.retrying, it.waiting, it.dead_letters, it.held_keys = row.retrying, row.waiting, row.dead, row.held_keys
        it.parked_seconds = it.oldest_waiting_seconds = max(row.seconds, 0)
        it.untried_dead_letters, it.failed, it.failed_seconds = row.untried, row.failed, max(row.failed_seconds, 0)
    for incident in recorded:
        consumers[incident.consumer].incidents.append(replace(incident, present_name=renamed.get(incident.consumer)))
    for name, topic, *position in positions:
        if name in consumers and topic in consumers[name].topics:
            consumers[name].positions.append(Position(topic, *position))
    for name, *wait in rows(_PARTITION_WAITS):
        if name in consumers:
            consumers[name].partition_waits.append(PartitionWait(*wait))
    for name, topic, *passed_over in rows(_UNHANDLED_TYPES):
        if name in consumers and topic in consumers[name].topics:
            consumers[name].unhandled_types.append(UnhandledType(topic, *passed_over))
    failed_types = rows(_FAILED_TYPES) if any(row.failed or row.dead for row in parked) else []
    for it in consumers.values():
        reports = [row.report for row in alive if row.consumer == it.name]
        it.processes, it.paused = len(reports), any(report["paused"] for report in reports)
        it.pauses = [pause for pause in pauses if pause.consumer == it.name]
        it.seeks = [seek for seek in seeks if seek.consumer == it.name and seek.topic in it.topics]
        failed = [row for row in failed_types if row.consumer == it.name]
        it.handlers = handlers.summed([each for report in reports for each in report["handlers"]], failed)
    return list(consumers.values())


def _process(row: Any, leader: str | None) -> ProcessState:
    state: Any = "running" if row.consumer else "leading" if row.name == leader else "standby"
    if not row.is_alive:
        state = "stopped" if row.stopped else "replaced" if row.has_successor else "silent"
    report, times = row.report if row.is_alive else {}, (row.started_at, row.seen_at, max(row.seconds, 0))
    return ProcessState(row.name, row.consumer, state, *times, report.get("fault"), report.get("unfenced") or {})
