"""An audit from start to end."""

import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from datetime import datetime, timedelta

from rich.markup import escape

from outbox.console import terminal
from outbox.console.audit import copies, incidents, missing, order, stateless
from outbox.console.audit import repair as repairs
from outbox.console.audit.case import AuditContext, Progress
from outbox.console.audit.cluster import KafkaReader, Unreadable
from outbox.console.audit.handling import SUBSCRIBERS, Handling
from outbox.console.audit.log import TopicLog
from outbox.console.audit.report import AuditReport
from outbox.console.audit.scratch import SECOND, Scratch
from outbox.db.connection import DatabaseConnection
from outbox.errors import OutboxError
from outbox.settings import Settings

Bar = Callable[[str], AbstractContextManager[Progress]]

_TOPICS = "SELECT DISTINCT topic FROM sent UNION SELECT topic FROM resend"


def _no_bar(_: str) -> AbstractContextManager[Progress]:
    return nullcontext(lambda done, total: None)


def audit(
    settings: Settings,
    *,
    since: datetime | timedelta | None = None,
    repair: bool = False,
    strict_order: bool = False,
    limit: int = 20,
    timeout: float = 30,
    bar: Bar = _no_bar,
) -> AuditReport:
    """Changes nothing, unless `repair` is set. `timeout` is for each answer from Kafka."""
    with (
        DatabaseConnection(settings) as connection,
        closing(KafkaReader(settings, timeout)) as cluster,
        closing(Scratch()) as scratch,
    ):
        connection.check_schema()
        began = copies.now(connection)
        start = _start(since, began)
        report = AuditReport(datetime.fromtimestamp(start / SECOND).astimezone() if start else None, limit)
        case = AuditContext(connection, scratch, report, start, began, strict_order)
        try:
            _examine(case, cluster, bar)
            _mend(case, bar, repair)
        except sqlite3.OperationalError as error:
            raise OutboxError(f"The audit's temporary file failed: {error}. Set TMPDIR to a disk with room.") from None
    return report


def _start(since: datetime | timedelta | None, now: int) -> int:
    if since is None:
        return 0
    seconds = now / SECOND - since.total_seconds() if isinstance(since, timedelta) else since.timestamp()
    if seconds * SECOND >= now:
        raise OutboxError("--since is not in the past, so nothing would be checked. Give an earlier time.")
    return max(0, int(seconds * SECOND))


def _examine(case: AuditContext, cluster: KafkaReader, bar: Bar) -> None:
    with bar("Checking states") as progress:
        stateless.find(case, progress)
    with bar("Reading sent events") as progress:
        copies.copy_sent(case, progress)
    subscribers = case.connection.read(SUBSCRIBERS)
    case.report.consumers = sorted({consumer for _, consumer in subscribers})
    try:
        cluster.reach()
    except Unreadable as error:
        case.report.fail(None, f"{error}. No topic or consumer was checked")
        return
    consumers: dict[str, list[str]] = {topic: [] for (topic,) in case.scratch.run(_TOPICS)}
    for topic, consumer in subscribers:
        consumers.setdefault(topic, []).append(consumer)
    for topic in sorted(consumers):
        try:
            with bar(f"Reading {escape(terminal.plain(topic))}") as progress:
                _examine_topic(case, cluster, topic, consumers[topic], progress)
        except Unreadable as error:
            case.report.fail(topic, error)


def _examine_topic(
    case: AuditContext, cluster: KafkaReader, topic: str, consumers: list[str], progress: Progress
) -> None:
    numbers, handlings = cluster.partitions(topic), []
    for consumer in consumers:
        try:
            handlings.append(Handling(case, cluster, consumer, topic, numbers))
        except Unreadable as error:
            case.report.fail(topic, error, consumer=consumer)
    log = TopicLog(cluster, case.scratch, topic, numbers)
    spans, done = log.unread_since(case.since), 0
    total = sum(map(len, spans.values()))
    for envelopes in log.read(spans):
        for handling in handlings:
            handling.check_messages(envelopes)
        case.report.messages += len(envelopes)
        progress(done := done + len(envelopes), total)
    repairs.note_stamps(case, topic)
    for gone in missing.find(case, log):
        for handling in handlings:
            handling.check_gone(gone)
    for handling in handlings:
        handling.check_gaps(log)
    order.find(case, log)


def _mend(case: AuditContext, bar: Bar, repair: bool) -> None:
    outcome = case.report.repair
    outcome.events, outcome.queued = repairs.plan(case), 0 if repair else None
    if repair and outcome.events:
        with bar("Queueing again") as progress:
            outcome.queued = repairs.queue(case, progress)
    if repair:  # an event that was not queued may have been pruned meanwhile, and then it is still missing
        outcome.incidents_closed = incidents.close(case, outcome.incidents) if outcome.queued == outcome.events else 0
    if outcome.events:
        repairs.find_unordered_keys(case)
