"""The thread that brings parked events back when they are due, in the process that has their partition."""

from collections import Counter, defaultdict
from contextlib import suppress
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Any

import msgspec

from outbox import backoff
from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.dispatch.quota import Quota
from outbox.consumers.handlers import Handler
from outbox.consumers.messages.envelope import unpack
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.delivery import OVERHEAD, Delivery
from outbox.consumers.scheduling.offsets import Partition
from outbox.consumers.storage.failures import Failure, NoHandler
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import Store, is_outage

SHORTEST_WAIT, LONGEST_WAIT = 0.01, 0.5  # the longest is how soon a replay is noticed
BYTES_PER_HANDLER = 4_000_000  # each has its own room, so that a paused one's retries do not keep out another's
TYPES_PER_PAGE, LANES_PER_PAGE, ROWS_PER_LANE = 20, 500, 100

_WAITING = "{schema}.parked_keys WHERE consumer = %(consumer)s AND topic = asked.topic AND due_at IS NOT NULL"
_OURS = f"""{_WAITING} AND type = asked.type
AND kafka_partition = ANY (asked.partitions) AND lane NOT IN (SELECT unnest(%(loaded)s::bigint[]))"""
_ASKED = "json_to_recordset(%(asked)s::json) AS asked (topic text, type text, partitions integer[], room bigint)"

# For each type of event that heads a lane. The recursion takes one step through the index for each.
SECONDS_TO_NEXT = f"""
WITH RECURSIVE types AS (
    SELECT topic, partitions, (SELECT type FROM {_WAITING} ORDER BY type LIMIT 1) FROM {_ASKED}
    UNION ALL
    SELECT topic, partitions, (SELECT type FROM {_WAITING} AND type > asked.type ORDER BY type LIMIT 1)
    FROM types AS asked WHERE type IS NOT NULL
)
SELECT topic, type, date_part('epoch', soonest.due_at - now()) AS seconds
FROM types AS asked, LATERAL (SELECT due_at FROM {_OURS} ORDER BY due_at LIMIT 1) AS soonest
ORDER BY seconds"""

# The running sum bounds the page in bytes. The claim checks the order again, so nothing here has to be fresh.
PAGE = f"""
SELECT page.* FROM {_ASKED}, LATERAL (
    SELECT due.lane, p.*, sum(p.size + {OVERHEAD}) OVER (ROWS UNBOUNDED PRECEDING) - p.size - {OVERHEAD} AS before
    FROM (
        SELECT lane FROM {_OURS} AND due_at <= now() ORDER BY due_at LIMIT {LANES_PER_PAGE}
    ) AS due
    LEFT JOIN LATERAL (
        SELECT place, topic, kafka_partition, kafka_offset, key, message, attempts, size,
               error_class || ': ' || error AS error, {{schema}}.is_due(state, next_attempt_at, deadline)
        FROM {{schema}}.parked WHERE lane = due.lane AND consumer = %(consumer)s AND holds
        ORDER BY place LIMIT {ROWS_PER_LANE}
    ) AS p ON true
    LIMIT asked.room / {OVERHEAD} + 1
) AS page
WHERE coalesce(page.before, 0) < asked.room"""


class RetryLoader:
    def __init__(self, consumer: str, routes: Routes, dispatcher: Dispatcher, store: Store, quota: Quota) -> None:
        self._consumer, self._routes, self._dispatcher, self._store = consumer, routes, dispatcher, store
        self._parked_events, self._quota = ParkedEvents(store, consumer), quota

    def run(self) -> None:
        dispatcher = self._dispatcher
        retrying = backoff.until_it_works("Cannot look for retries", is_outage, dispatcher.draining)
        with suppress(backoff.Interrupted):
            while not dispatcher.draining.wait(SHORTEST_WAIT):
                dispatcher.wake_retries.clear()
                dispatcher.wake_retries.wait(retrying(self._load))

    def _load(self) -> float:
        """Return how long there is nothing to do."""
        self._dispatcher.liveness.beat()
        self._quota.measure_if_due()
        with self._dispatcher.lock:
            partitions = dict(self._dispatcher.partitions)
            loaded = {delivery.envelope.lane for partition in partitions.values() for delivery in partition.retries}
            weights = self._dispatcher.scheduler.retry_weights(loaded)
        full = {handler for handler, weight in weights.items() if weight > BYTES_PER_HANDLER / 2}
        numbers = defaultdict(list)
        for topic, number in partitions:
            numbers[topic].append(number)
        values = {"consumer": self._consumer, "loaded": list(loaded)}
        with self._store.transaction() as connection:
            topics = [{"topic": topic, "partitions": numbers[topic]} for topic in numbers]
            waits = self._store.run(connection, SECONDS_TO_NEXT, asked=_json(topics), **values)
            waits = [wait for wait in waits if self._routes.for_type(wait.topic, wait.type) not in full]
            asked = self._share_room([wait for wait in waits[:TYPES_PER_PAGE] if wait.seconds <= 0], numbers, weights)
            rows = self._store.run(connection, PAGE, asked=_json(asked), **values) if asked else []
        rows.sort(key=lambda row: (row.lane, row.place))
        runs = {lane: self._run_of(list(found), partitions, full) for lane, found in groupby(rows, attrgetter("lane"))}
        with self._dispatcher.lock:
            for run in runs.values():
                if run and not any(delivery.partition.revoked for delivery in run):
                    self._dispatcher.scheduler.add_retries(run)
            self._dispatcher.dispatch()
        if outdated := [lane for lane, run in runs.items() if not run]:
            self._parked_events.park([], lanes=outdated)
        return max(0, min([LONGEST_WAIT, *(wait.seconds for wait in waits)]))

    def _share_room(
        self, due: list[Any], numbers: dict[str, list[int]], weights: Counter[Handler | None]
    ) -> list[dict[str, object]]:
        handlers = [self._routes.for_type(each.topic, each.type) for each in due]
        rooms = [(BYTES_PER_HANDLER - weights[handler]) // handlers.count(handler) for handler in handlers]
        return [
            {"topic": each.topic, "type": each.type, "partitions": numbers[each.topic], "room": room}
            for each, room in zip(due, rooms, strict=True)
        ]

    def _run_of(
        self, rows: list[Any], partitions: dict[tuple[str, int], Partition], full: set[Handler | None]
    ) -> list[Delivery]:
        """The lane's first events, as far as they can run here and now."""
        run: list[Delivery] = []
        for row in takewhile(lambda row: row.is_due and (row.topic, row.kafka_partition) in partitions, rows):
            envelope = unpack(row.topic, row.kafka_partition, row.kafka_offset, row.key, row.message)
            handler = self._routes.find(envelope)
            if handler is None:
                error = NoHandler("This consumer no longer has a handler for the event's type.")
                self._parked_events.fail(envelope, Failure.of(error, row.attempts, None), parked=True)
                break
            if run and handler in full:
                break
            run.append(Delivery.of(envelope, handler, partitions[row.topic, row.kafka_partition]))
            run[-1].parked, run[-1].attempts, run[-1].error = True, row.attempts, row.error
        if run:
            run[-1].ends_run = True
        return run


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
