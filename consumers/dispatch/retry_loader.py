"""The thread that brings parked events back when they are due, in the process that has their partition.

The statement with which it looks for them also brings the news of pauses and seeks.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Any

from outbox import backoff
from outbox.consumers.dispatch.dispatcher import Dispatcher, LoadedRetries
from outbox.consumers.dispatch.no_handler import UnroutedEvents
from outbox.consumers.handlers import Handler
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.retry import History
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.partitions import Partition
from outbox.consumers.storage.crashes import CrashDetector
from outbox.consumers.storage.due import DueEvents, Wanted, envelope_of, news
from outbox.consumers.storage.names import RemovedConsumer
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import Store, is_outage
from outbox.consumers.tuning import Tuning
from outbox.monitoring.liveness import Liveness
from outbox.pacing import Pacer

log = logging.getLogger("outbox.consumers")

SHORTEST_WAIT, LONGEST_WAIT = 0.01, 1.0  # the longest is how soon a replay is noticed
LOOK_AHEAD = 2 * LONGEST_WAIT  # so that what falls due before the next look is known in time, even if that look is late
TYPES_PER_PAGE = 20


class RetryLoader:
    def __init__(
        self,
        consumer: str,
        routes: Routes,
        dispatcher: Dispatcher,
        store: Store,
        crashes: CrashDetector,
        tuning: Tuning,
    ) -> None:
        self._consumer, self._routes, self._dispatcher, self._store = consumer, routes, dispatcher, store
        self._parked, self._room = ParkedEvents(store, consumer), tuning.retry_bytes_per_handler
        self._unrouted = UnroutedEvents(consumer, routes, store, crashes, tuning)
        self._clock = tuning.clock
        self._looking = Pacer(LONGEST_WAIT, share=0.02, longest=LOOK_AHEAD, clock=tuning.clock)
        self._measuring = Pacer(1, share=0.02, clock=tuning.clock)  # which reads every parked event's size

    def run(self, process: str, liveness: Liveness) -> None:
        dispatcher, wake = self._dispatcher, self._dispatcher.wake_retry_loader

        def turn(expects_work: bool) -> float:
            liveness.beat()
            self.measure_if_due()
            if not expects_work or self._looking.is_due():
                expects_work |= self.look_for_news(process)
            return self.load() if expects_work else LONGEST_WAIT

        retrying = backoff.until_it_works("Cannot look for retries", is_outage, dispatcher.draining)
        expects_work = False
        with suppress(backoff.Interrupted):
            while not dispatcher.draining.wait(SHORTEST_WAIT):
                wake.clear()
                seconds = retrying(turn, expects_work)
                expects_work = wake.wait(seconds) or seconds < LONGEST_WAIT

    def measure_if_due(self) -> None:
        if self._dispatcher.wants_measurement(is_due=self._measuring.is_due()):
            with self._measuring.timing():
                self._dispatcher.measure_parked(self._parked.size)

    def look_for_news(self, process: str) -> bool:
        """Returns whether a parked event is due, or soon will be."""
        asked_at, before = self._clock(), self._unpaused_topics()
        with self._looking.timing():
            found = news(self._store, self._consumer, process, before, LOOK_AHEAD)
        if found.is_removed:
            raise RemovedConsumer(self._consumer)
        self._routes.of_later_processes = found.later_routes
        self._dispatcher.obey(found, asked_at)
        for topic in sorted(set(before).symmetric_difference(self._unpaused_topics())):
            log.info("Consumer %r %s topic %r.", self._consumer, "pauses" if topic in before else "resumes", topic)
        return found.is_any_due

    def _unpaused_topics(self) -> list[str]:
        return [topic for topic, controls in self._dispatcher.controls().items() if not controls.pauses]

    def load(self, skipped_lanes: Iterable[int] = (), accept: Callable[[Any], bool] = lambda row: True) -> float:
        """Give the dispatcher what is due, and return the seconds until more will be.

        The arguments leave out some lanes, and the rest of a lane from its first row that is not accepted.
        """
        loaded = self._dispatcher.loaded_retries()
        full = {handler for handler, weight in loaded.weights.items() if weight > self._room / 2}
        numbers = defaultdict(list)
        for topic, number in loaded.partitions:
            numbers[topic].append(number)
        with self._store.transaction() as connection:
            due = DueEvents(self._store, connection, self._consumer, [*loaded.lanes, *skipped_lanes])
            waits = due.seconds_to_next([Wanted(topic, numbers[topic]) for topic in numbers])
            waits = [wait for wait in waits if self._routes.for_type(wait.topic, wait.type) not in full]
            types = [Wanted(it.topic, numbers[it.topic], it.type) for it in waits[:TYPES_PER_PAGE] if it.seconds <= 0]
            rows = due.page(self._with_room(types, loaded))
        unrouted: list[tuple[Any, Envelope, Partition]] = []
        lanes = {
            lane: self._runnable(takewhile(accept, found), loaded, full, unrouted)
            for lane, found in groupby(rows, attrgetter("lane"))
        }
        self._dispatcher.add_retries(lanes.values())
        if passed_over := self._unrouted.settle(unrouted):
            self._dispatcher.add([], unmatched=passed_over)
        if outdated := [lane for lane, deliveries in lanes.items() if not deliveries]:
            self._parked.reschedule(outdated)
        return max(0, min([LONGEST_WAIT, *(wait.seconds for wait in waits)]))

    def _with_room(self, types: list[Wanted], loaded: LoadedRetries) -> list[Wanted]:
        """The types of one handler share its room equally."""
        handlers = [self._routes.for_type(each.topic, each.type) for each in types]
        return [
            each._replace(room=(self._room - loaded.weights[handler]) // handlers.count(handler))
            for each, handler in zip(types, handlers, strict=True)
        ]

    def _runnable(
        self, rows: Iterable[Any], loaded: LoadedRetries, full: set[Handler | None], unrouted: list[Any]
    ) -> list[Delivery]:
        """A lane's first events, as far as they can run here and now. A head with no handler goes to `unrouted`."""
        deliveries: list[Delivery] = []
        for row in takewhile(lambda row: row.is_due and (row.topic, row.kafka_partition) in loaded.partitions, rows):
            envelope = envelope_of(row)
            handler, partition = self._routes.find(envelope), loaded.partitions[row.topic, row.kafka_partition]
            if handler is None and not deliveries:
                unrouted.append((row, envelope, partition))
            if handler is None or (deliveries and handler in full):
                break
            delivery = Delivery.of(envelope, handler, partition)
            delivery.parked, delivery.history, delivery.error = True, History(row.attempts), row.error
            deliveries.append(delivery)
        if deliveries:
            deliveries[-1].last_loaded = True
        return deliveries
