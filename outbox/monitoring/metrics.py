"""Every Prometheus metric: gauges from the snapshot, which any process can export, and each process's own counts."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from outbox.db import database
from outbox.monitoring.snapshot import Snapshot

log = logging.getLogger("outbox.metrics")

# Each label value is a series in Prometheus, and an application can make topic names from data. Consumers and handlers
# need no such limit, being named in its code.
MOST_TOPICS = 250
OTHER = "(other)"
BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 3600)

# The metric's name: (the attribute that it exports, its help text)
_OF_TOPICS = {
    "backlog_events": ("backlog", "Events that are committed or due, and not confirmed by Kafka."),
    "oldest_unsent_seconds": ("oldest_unsent_seconds", "The age of the oldest of the backlog."),
    "held_events": ("held", "Events that wait behind one of the relay's dead letters."),
    "oldest_held_seconds": ("oldest_held_seconds", "How long the first of the held events has been held."),
    "relay_dead_letters": ("dead_letters", "Events that Kafka has refused for good."),
}
_OF_CONSUMERS = {
    "consumer_processes": ("processes", "Live processes."),
    "consumer_lag_messages": ("lag", "Messages above the lower of the stored position and the group's offset."),
    "consumer_lag_seconds": ("lag_seconds", "The age of the oldest of those messages."),
    "consumer_lag_known": ("lag_is_known", "0 if the lag is missing, or only a lower bound."),
    "consumer_oldest_waiting_seconds": ("oldest_waiting_seconds", "The oldest unfinished work, in Kafka or parked."),
    "consumer_retrying_events": ("retrying", "Events that wait for their next attempt."),
    "consumer_waiting_events": ("waiting", "Events that are parked behind an earlier one of their key."),
    "consumer_held_keys": ("held_keys", "Keys whose new events must wait behind a parked one."),
    "consumer_dead_letters": ("dead_letters", "Events that wait for a replay or a discard."),
    "consumer_paused": ("paused", "1 while some partitions wait at max_parked_bytes."),
    "consumer_paused_topics": ("paused_topics", "Topics that an operator has paused. The ages leave them out."),
    "consumer_incidents": ("open_incidents", "Incidents that wait to be repaired or dismissed."),
    "consumer_notes": ("notes", "Incidents of the last week that the consumer has put right by itself."),
}
_OF_HANDLERS = {
    "handler_running_calls": ("running", "Calls in progress."),
    "handler_longest_seconds": ("longest_seconds", "The longest call that is running or ended in the last minute."),
    "handler_slow": ("is_slow", "1 if the longest call took more than half of the timeout."),
    "handler_failing": ("is_failing", "1 if its last calls all failed, and it has retrying or dead events."),
    "handler_breaker_open": ("breaker_open", "1 while the circuit breaker is open in any process."),
}


class Exporter(Collector):
    """The registry of one relay or consumer."""

    def __init__(self, take_snapshot: Callable[[], Snapshot]) -> None:
        self._take_snapshot = take_snapshot
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        """Without the database there are no gauges at all, rather than stale ones."""
        snapshot = None
        try:
            snapshot = self._take_snapshot()
        except Exception as error:
            log.warning("Cannot read the snapshot: %s.", database.describe(error))
        yield _gauge("database_up", "1 if this process could read the snapshot.", snapshot is not None)
        yield from gauges(snapshot) if snapshot else ()


class RelayMeter(Exporter):
    def __init__(self, take_snapshot: Callable[[], Snapshot]) -> None:
        super().__init__(take_snapshot)
        ours: dict[str, Any] = {"namespace": "outbox", "labelnames": ["topic"], "registry": self.registry}
        self._published = Counter("published_events", "Events that this relay has marked sent.", **ours)
        self._wait = Histogram(
            "publish_wait_seconds", "From recorded, or due, to marked sent.", buckets=BUCKETS, **ours
        )
        self._topics: set[str] = set()

    def published(self, topic: str, waits: Sequence[float]) -> None:
        if len(self._topics) < MOST_TOPICS:
            self._topics.add(topic)
        label = topic if topic in self._topics else OTHER
        self._published.labels(label).inc(len(waits))
        observe = self._wait.labels(label).observe
        for wait in waits:
            observe(max(wait, 0))


class ConsumerMeter(Exporter):
    def __init__(
        self,
        take_snapshot: Callable[[], Snapshot],
        name: str,
        handlers: Sequence[str],
        counts: Callable[[], Mapping[str, int]],
    ) -> None:
        super().__init__(take_snapshot)
        self._name, self._counts = name, counts
        ours: dict[str, Any] = {"labelnames": ["consumer", "handler"], "registry": self.registry, "buckets": BUCKETS}
        wait = Histogram("outbox_handler_wait_seconds", "From recorded, or due, to the call that succeeded.", **ours)
        duration = Histogram("outbox_handler_duration_seconds", "Calls, whether they succeeded or not.", **ours)
        self.wait = {handler: wait.labels(name, handler).observe for handler in handlers}
        self.duration = {handler: duration.labels(name, handler).observe for handler in handlers}

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        what = "What this process did: processed, duplicates, cancelled, unmatched, failures (attempts used) and dead."
        events = CounterMetricFamily("outbox_consumer_events", what, labels=["consumer", "outcome"])
        for outcome, count in self._counts().items():
            events.add_metric([self._name, outcome], count)
        yield events


def gauges(it: Snapshot) -> Iterator[Metric]:
    yield _gauge("kafka_up", "1 if a broker answered this process.", not it.kafka_error)
    if it.expects_relay:
        relays = sum(process.is_alive and process.consumer is None for process in it.processes)
        yield _gauge("relay_processes", "Live relays, active or standing by.", relays)
        yield _gauge("relay_active", "1 if a relay has the lease.", it.leader is not None)
        unfenced = {topic for process in it.processes for topic in process.unfenced}
        yield _gauge("relay_unfenced_topics", "Topics that a relay should fence, and cannot.", len(unfenced))
    yield from _topic_gauges(it)
    yield from _gauges(_OF_CONSUMERS, ["consumer"], {(each.name,): each for each in it.consumers})
    yield _incident_gauge(it)
    yield _partition_wait_gauge(it)
    handlers = {(each.name, handler.name): handler for each in it.consumers for handler in each.handlers}
    yield from _gauges(_OF_HANDLERS, ["consumer", "handler"], handlers)
    overdue = {"schedule_overdue": ("overdue", "1 while the schedule is overdue.")}
    yield from _gauges(overdue, ["schedule"], {(each.name,): each for each in it.schedules})
    seconds, behind = (it.old_transaction.seconds, it.old_transaction.transactions) if it.old_transaction else (0, 0)
    yield _gauge("old_transaction_seconds", "The age of what holds back vacuum, or 0 if it is unknown.", seconds or 0)
    yield _gauge("old_transaction_xids", "Transactions begun since the one that holds back vacuum.", behind)


def _incident_gauge(snapshot: Snapshot) -> Metric:
    """A partition's incidents of one kind share a series, which keeps the number of series bounded."""
    alike = defaultdict(list)
    for it in snapshot.incidents:
        if it.is_problem:
            alike[it.consumer, it.topic, str(it.partition), str(it.kind)].append(it)
    what = "Incidents that wait to be repaired or dismissed. `offsets` spans all that share the other labels."
    family = GaugeMetricFamily("outbox_incidents", what, labels=["consumer", "topic", "partition", "kind", "offsets"])
    for labels, found in alike.items():
        first, last = min(it.first_offset for it in found), max(it.last_offset for it in found)
        family.add_metric([*labels, f"{first}-{last}" if last >= 0 else "none"], len(found))
    return family


def _partition_wait_gauge(snapshot: Snapshot) -> Metric:
    longest: dict[tuple[str, str, str], float] = {}
    for consumer in snapshot.consumers:
        for it in consumer.partition_waits:
            longest.setdefault((consumer.name, it.topic, str(it.awaited_partition)), it.seconds)
    what = "How long keys that added partitions have moved have waited for their old `partition`."
    family = GaugeMetricFamily("outbox_partition_wait_seconds", what, labels=["consumer", "topic", "partition"])
    for labels, seconds in longest.items():
        family.add_metric(labels, seconds)
    return family


def _topic_gauges(snapshot: Snapshot) -> Iterator[Metric]:
    """Past the limit, the topics that are doing best share one label."""
    topics = sorted(snapshot.topics, key=lambda it: (it.oldest_unsent_seconds, it.dead_letters), reverse=True)
    named, rest = topics[:MOST_TOPICS], topics[MOST_TOPICS:]
    families = _gauges(_OF_TOPICS, ["topic"], {(each.name,): each for each in named})
    for family, (attribute, _) in zip(families, _OF_TOPICS.values(), strict=True):
        if values := [getattr(each, attribute) for each in rest]:
            family.add_metric([OTHER], max(values) if attribute.endswith("seconds") else sum(values))
        yield family


def _gauges(
    table: Mapping[str, tuple[str, str]], labels: list[str], subjects: Mapping[Any, object]
) -> Iterator[GaugeMetricFamily]:
    for name, (attribute, what) in table.items():
        family = GaugeMetricFamily(f"outbox_{name}", what, labels=labels)
        for values, subject in subjects.items():
            if (value := getattr(subject, attribute)) is not None:
                family.add_metric(values, value)
        yield family


def _gauge(name: str, what: str, value: float) -> Metric:
    return GaugeMetricFamily(f"outbox_{name}", what, value)
