"""An audit from start to end."""

import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from datetime import datetime, timedelta

from rich.markup import escape

from outbox.console import terminal
from outbox.console.audit import incidents, missing, no_state, order, tables
from outbox.console.audit import repair as repairs
from outbox.console.audit.consumer_check import SUBSCRIBERS, ConsumerCheck
from outbox.console.audit.context import AuditContext, AuditTuning, Progress
from outbox.console.audit.kafka_reader import KafkaReader, Unreadable
from outbox.console.audit.report import AuditReport
from outbox.console.audit.scratch import SECOND, Scratch
from outbox.console.audit.topic_log import TopicLog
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
    tuning: AuditTuning | None = None,
) -> AuditReport:
    """Changes nothing, unless `repair` is set. `timeout` is for each answer from Kafka."""
    tuning = tuning or AuditTuning()
    with (
        DatabaseConnection(settings) as connection,
        closing(KafkaReader(settings, timeout, tuning)) as kafka,
        closing(Scratch(tuning.scratch_rows)) as scratch,
    ):
        connection.check_schema()
        began = tables.now(connection)
        start = _start(since, began)
        report = AuditReport(datetime.fromtimestamp(start / SECOND).astimezone() if start else None, limit)
        context = AuditContext(connection, scratch, report, start, began, strict_order, tuning)
        try:
            _examine(context, kafka, bar)
            _repair(context, bar, repair)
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


def _examine(context: AuditContext, kafka: KafkaReader, bar: Bar) -> None:
    with bar("Checking states") as progress:
        no_state.find(context, progress)
    with bar("Reading sent events") as progress:
        tables.copy_sent(context, progress)
    subscribers = context.connection.read(SUBSCRIBERS)
    context.report.consumers = sorted({consumer for _, consumer in subscribers})
    try:
        kafka.reach()
    except Unreadable as error:
        context.report.fail(None, f"{error}. No topic or consumer was checked")
        return
    consumers: dict[str, list[str]] = {topic: [] for (topic,) in context.scratch.run(_TOPICS)}
    for topic, consumer in subscribers:
        consumers.setdefault(topic, []).append(consumer)
    for topic in sorted(consumers):
        try:
            with bar(f"Reading {escape(terminal.plain(topic))}") as progress:
                _examine_topic(context, kafka, topic, consumers[topic], progress)
        except Unreadable as error:
            context.report.fail(topic, error)


def _examine_topic(
    context: AuditContext, kafka: KafkaReader, topic: str, consumers: list[str], progress: Progress
) -> None:
    numbers, checks = kafka.partitions(topic), []
    for consumer in consumers:
        try:
            checks.append(ConsumerCheck(context, kafka, consumer, topic, numbers))
        except Unreadable as error:
            context.report.fail(topic, error, consumer=consumer)
    log = TopicLog(kafka, context.scratch, topic, numbers)
    spans, done = log.unread_since(context.since), 0
    total = sum(map(len, spans.values()))
    for envelopes in log.read(spans):
        for check in checks:
            check.check_messages(envelopes)
        context.report.messages += len(envelopes)
        progress(done := done + len(envelopes), total)
    repairs.note_stamps(context, topic)
    for gone in missing.find(context, log):
        for check in checks:
            check.check_gone(gone)
    for check in checks:
        check.check_gaps(log)
    order.find(context, log)


def _repair(context: AuditContext, bar: Bar, repair: bool) -> None:
    outcome = context.report.repair
    outcome.events, outcome.queued = repairs.plan(context), 0 if repair else None
    if repair and outcome.events:
        with bar("Queueing again") as progress:
            outcome.queued = repairs.queue(context, progress)
    if repair:  # an event that was not queued may have been pruned meanwhile, and then it is still missing
        outcome.incidents_closed = incidents.close(context) if outcome.queued == outcome.events else 0
    if outcome.events:
        repairs.find_unordered_keys(context)
