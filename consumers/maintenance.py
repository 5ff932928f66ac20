"""What a consumer does besides handling events: its heartbeat, its metrics and health, and pruning its own rows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.processing.watchdog import Watchdog
from outbox.consumers.routes import Routes
from outbox.consumers.storage.parked import LONGEST_NAME
from outbox.consumers.storage.store import Store
from outbox.lifecycle import process_name
from outbox.maintenance import retention
from outbox.maintenance.thread import MaintenanceThread
from outbox.monitoring import collector, lag, subscriptions
from outbox.monitoring.heartbeat import Heartbeat, Totals
from outbox.monitoring.snapshot import Snapshot
from outbox.settings import Settings


class ConsumerMaintenance:
    def __init__(
        self, name: str, routes: Routes, settings: Settings, dispatcher: Dispatcher, store: Store, watchdog: Watchdog
    ) -> None:
        self._name, self._routes, self._settings = name, routes, settings
        self._dispatcher, self._store, self._watchdog = dispatcher, store, watchdog
        counts = dispatcher.counts
        self._heartbeat = Heartbeat(
            process_name(), name, lambda: Totals(0, counts.processed, counts.failures), self._report
        )

    def register(self) -> None:
        routes = [(handler.topic, self._store.text(handler.type or "", LONGEST_NAME)) for handler in self._routes]
        with self._store.transaction() as connection:
            subscriptions.register(partial(self._store.run, connection), self._name, routes, self._settings)

    @contextmanager
    def serving(self) -> Iterator[None]:
        if not self._settings.metrics_port:
            yield
            return
        from outbox.monitoring import metrics, server

        dispatcher, names = self._dispatcher, [handler.name for handler in self._routes]
        dispatcher.meter = metrics.ConsumerMeter(
            self._take_snapshot, self._name, names, lambda: asdict(dispatcher.counts)
        )
        with server.serving(self._settings, dispatcher.meter.registry, dispatcher.liveness, self._unready):
            yield

    @contextmanager
    def running_thread(self) -> Iterator[None]:
        tasks = retention.own(self._name, self._settings)
        with MaintenanceThread(self._store.rows, self._heartbeat, self._dispatcher.liveness, lambda: tasks).working():
            yield

    def _take_snapshot(self) -> Snapshot:
        """Other consumers are left to their own processes and to the relay."""
        with self._store.transaction() as connection:
            snapshot = collector.read(partial(self._store.run, connection))
        snapshot.consumers = [each for each in snapshot.consumers if each.name == self._name]
        lag.measure(snapshot, self._settings)
        return snapshot

    def _unready(self) -> list[str]:
        reasons = {
            "the consumer is stopping": self._dispatcher.draining.is_set(),
            "PostgreSQL does not answer, or refuses the consumer": not self._heartbeat.is_heard,
            "the consumer is paused at max_parked_bytes": not self._dispatcher.scheduler.fresh_allowed,
        }
        return [reason for reason, holds in reasons.items() if holds]

    def _report(self) -> dict[str, object]:
        dispatcher, calls, now = self._dispatcher, self._watchdog.running(), time.monotonic()
        handlers = []
        with dispatcher.lock:
            for handler, queue in dispatcher.scheduler.queues.items():
                ended = dispatcher.timings.total(handler, now)
                running = [now - call.started_at for call in calls if call.job.handler is handler]
                handlers.append(
                    {
                        "name": self._store.text(handler.name, LONGEST_NAME),
                        "timeout": handler.timeout,
                        "breaker_open": queue.breaker.is_open,
                        "calls": ended.calls,
                        "seconds": ended.seconds,
                        "running": len(running),
                        "longest": max([ended.longest, *running]),
                    }
                )
        return {"paused": not dispatcher.scheduler.fresh_allowed, "handlers": handlers}
