"""Whether the topics in use exist, take our events, and keep them as the consumers expect."""

import math
from collections.abc import Callable
from datetime import timedelta

from outbox.console.doctor.findings import Finding, Findings, Unchecked, failure, ok, unchecked, warning
from outbox.console.doctor.installation import Installation, Use
from outbox.errors import ConfigurationError
from outbox.relay.timers import cron

Properties = dict[str, str]

DAY_MS = 86_400_000
LONGEST_DAYS = 36_500  # that keep_processed takes

_REASONS: dict[Use, str] = {
    "named": "it was named with --topic",
    "schedules": "a schedule sends to it",
    "subscriptions": "a consumer reads it",
    "pending": "events are waiting for it",
    "delayed": "delayed events are meant for it",
    "held": "held events are meant for it",
    "sent": "events were lately sent to it",
}
_WINDOWS = """
SELECT DISTINCT name, date_part('epoch', keep_processed), topic
FROM {schema}.consumers JOIN {schema}.subscriptions ON consumer = name
WHERE keep_processed IS NOT NULL ORDER BY name, topic"""


def each_topic(installation: Installation, *checks: Callable[[Installation, str, Properties], Findings]) -> Findings:
    for topic, properties in installation.properties.items():
        if isinstance(properties, Unchecked):
            yield unchecked(properties, topic)
        else:
            for check in checks:
                try:
                    yield from check(installation, topic, properties)
                except Unchecked as missing:
                    yield unchecked(missing, topic)


def schedules(installation: Installation) -> Findings:
    try:
        yield ok(f"The settings have {len(cron.read(installation.settings)) or 'none'}.")
    except ConfigurationError as error:
        yield failure(str(error), "Correct it in outbox.toml or OUTBOX_SCHEDULES. No relay starts until then.")


def existence(installation: Installation) -> Findings:
    existing = installation.cluster.metadata.topics
    missing = [topic for topic in installation.uses if topic not in existing]
    automatic = bool(missing) and installation.cluster.creates_topics()
    yield from (_missing(installation, topic, automatic) for topic in missing)
    if installation.unread:
        yield unchecked(
            next(iter(installation.unread.values())), f"Cannot list the topics of {', '.join(installation.unread)}"
        )
    yield ok(f"Every topic in use exists ({len(installation.uses)})." if installation.uses else "None is in use yet.")


def _missing(installation: Installation, topic: str, automatic: bool | None) -> Finding:
    uses = installation.uses[topic]
    problem = f"{topic} is missing, or hidden from this login, and {' and '.join(_REASONS[use] for use in uses)}."
    create = installation.cluster.create_command(topic)
    fix = "Create it with the partitions that it will need, since adding some later moves keys. Or allow Describe."
    if "sent" in uses:
        return failure(
            problem, f"{fix} If it was deleted, `outbox audit --repair` then sends its events again.", create
        )
    if automatic:
        return warning(f"{problem} The first event will create it, with the broker's defaults.", fix, create)
    if automatic is None and "pending" not in uses:
        return warning(f"{problem} The broker does not say whether the first event will create it.", fix, create)
    return failure(problem, fix, create)


def sizes(installation: Installation) -> Findings:
    yield from each_topic(installation, _size)
    yield ok(f"Every topic that the relay feeds takes events of {installation.settings.max_event_bytes:,} bytes.")


def _size(installation: Installation, topic: str, properties: Properties) -> Findings:
    limit, event = int(properties["max.message.bytes"]), installation.settings.max_event_bytes
    if installation.is_published(topic) and limit < event:
        yield failure(
            f"{topic} takes {limit:,} bytes and record() accepts {event:,}. An event between becomes a dead letter.",
            f"Raise the topic's limit, or lower max_event_bytes to {limit}.",
            installation.cluster.alter_command(topic, "max.message.bytes", event),
        )


def compaction(installation: Installation) -> Findings:
    yield from each_topic(installation, _compaction)
    yield ok("No topic in use is compacted.")


def _compaction(installation: Installation, topic: str, properties: Properties) -> Findings:
    if "compact" in properties["cleanup.policy"]:
        late = " a late copy can become that last event," if installation.settings.fenced_topics == "none" else ""
        yield warning(
            f"{topic} is compacted: a consumer that is behind misses all but a key's last event,{late} and keyless "
            "events are refused.",
            "If every event matters, stop compacting it. Kafka then deletes whatever is older than its retention.",
            installation.cluster.alter_command(topic, "cleanup.policy", "delete"),
        )


def deduplication(installation: Installation) -> Findings:
    for consumer, seconds, topic in installation.database.rows(_WINDOWS):
        window, properties = timedelta(seconds=seconds), installation.properties.get(topic)
        if isinstance(properties, Unchecked):
            yield unchecked(properties, topic)
        elif properties and window / timedelta(days=1) < _days_kept(properties):
            yield _short_window(consumer, window, topic, properties)
    yield ok("No consumer forgets an event before its topic's retention has passed.")


def _days_kept(properties: Properties) -> float:
    retention = int(properties["retention.ms"])
    return retention / DAY_MS if retention >= 0 and "delete" in properties["cleanup.policy"] else math.inf


def _short_window(consumer: str, window: timedelta, topic: str, properties: Properties) -> Finding:
    days = _days_kept(properties)
    at_most = days + int(properties.get("segment.ms", 0)) / DAY_MS  # Kafka deletes only whole segments
    enough = f"{math.ceil(at_most)}d" if at_most <= LONGEST_DAYS else "forever"
    return warning(
        f"{consumer} remembers events for {window / timedelta(days=1):.4g} days, and {topic} keeps them "
        f"{'for ever' if math.isinf(days) else f'for {days:.4g}'}. After a rewind, older ones are parked as "
        "PossibleDuplicate.",
        f'Set keep_processed = "{enough}" for {consumer} and restart it, or shorten the topic\'s retention.',
    )
