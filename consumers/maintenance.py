"""What a consumer does besides handling events: its heartbeat, its metrics and health, and pruning its own rows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from outbox.consumers.counts import Counts
from outbox.consumers.definition import Start
from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.metrics_port import Member, MetricsPort
from outbox.consumers.processing.watchdog import Watchdog
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.jobs import Job, Outcome
from outbox.consumers.storage import names, starts
from outbox.consumers.storage.store import Store
from outbox.consumers.tuning import Tuning
from outbox.maintenance import retention
from outbox.maintenance.thread import MaintenanceThread
from outbox.monitoring import collector, lag, subscriptions
from outbox.monitoring.heartbeat import Heartbeat, Totals
from outbox.monitoring.liveness import Liveness
from outbox.monitoring.snapshot import Snapshot
from outbox.settings import Settings

if TYPE_CHECKING:
    from outbox.monitoring.metrics import ConsumerMeter


class ConsumerMaintenance:
    def __init__(
        self,
        name: str,
        process: str,
        routes: Routes,
        settings: Settings,
        store: Store,
        dispatcher: Dispatcher,
        counts: Counts,
        watchdog: Watchdog,
        liveness: Liveness,
    ) -> None:
        self._name, self._routes, self._settings, self._store = name, routes, settings, store
        self._dispatcher, self._counts, self._watchdog, self._liveness = dispatcher, counts, watchdog, liveness
        self._meter: ConsumerMeter | None = None
        self._process = process
        self._heartbeat = self._new_heartbeat()

    def register(self, stored_name: str, start: Start) -> None:
        """The first heartbeat commits with it. So a control either waits for this process, or is in its first news."""
        self._name = stored_name
        self._heartbeat = self._new_heartbeat()
        with self._store.statements() as rows:
            starts.register(rows, self._name, self._routes.topics, start)
            subscriptions.register(rows, self._name, self._subscriptions(), self._settings)
            names.refuse_if_removed(rows, self._name)  # only now, when this transaction has the consumer's row locked
            self._heartbeat.beat(rows)

    @contextmanager
    def serving(self, port: MetricsPort) -> Iterator[None]:
        if not self._settings.metrics_port:
            yield
            return
        from outbox.monitoring import metrics

        handlers = [handler.name for handler in self._routes]
        self._meter = metrics.ConsumerMeter(self._take_snapshot, self._name, handlers, lambda: asdict(self._counts))
        with port.joined(self._name, Member(self._meter.registry, self._liveness, self._unready)):
            yield

    def observe(self, job: Job, outcome: Outcome) -> None:
        if not (self._meter and outcome.called):
            return
        self._meter.duration[job.handler.name](outcome.seconds)
        observe_wait, began_at = self._meter.wait[job.handler.name], time.time() - outcome.seconds
        for delivery, verdict in zip(job.deliveries, outcome.verdicts, strict=False):  # a failed call has no verdicts
            if verdict == "run":
                observe_wait(max(began_at - delivery.envelope.event_time.timestamp(), 0))

    @contextmanager
    def running(self, tuning: Tuning) -> Iterator[None]:
        def beat_rows(statement: str, /, **values: object) -> list[Any]:
            sent_at = tuning.clock()
            found = self._store.poll(statement, **values)
            self._dispatcher.heartbeat_was_heard(sent_at)
            return found

        rows, tasks = self._store.rows, retention.own(self._name, self._settings)
        thread = MaintenanceThread(
            rows, self._heartbeat, self._liveness, lambda: tasks, prune_every=tuning.prune_every, beat_rows=beat_rows
        )
        with thread.working():
            yield

    def _new_heartbeat(self) -> Heartbeat:
        counts = self._counts
        return Heartbeat(self._process, self._name, lambda: Totals(0, counts.processed, counts.failures), self._report)

    def _subscriptions(self) -> list[tuple[str, str]]:
        return [(handler.topic, self._store.name(handler.type or "")) for handler in self._routes]

    def _take_snapshot(self) -> Snapshot:
        """Other consumers are left to their own processes and to the relay."""
        with self._store.statements() as rows:
            snapshot = collector.read(rows)
        snapshot.consumers = [each for each in snapshot.consumers if each.name == self._name]
        lag.measure(snapshot, self._settings)
        return snapshot

    def _unready(self) -> list[str]:
        reasons = {
            "the consumer is stopping": self._dispatcher.draining.is_set(),
            "PostgreSQL does not answer, or refuses the consumer": not self._heartbeat.is_heard,
            "some partitions are paused at max_parked_bytes": self._dispatcher.snapshot().is_at_cap,
        }
        return [reason for reason, holds in reasons.items() if holds]

    def _report(self) -> dict[str, object]:
        state, calls, now = self._dispatcher.snapshot(), self._watchdog.running(), time.monotonic()
        handlers = []
        for handler, ended in state.timings.items():
            running = [now - call.started_at for call in calls if call.job.handler is handler]
            handlers.append(
                {
                    "name": self._store.name(handler.name),
                    "timeout": handler.timeout,
                    "breaker_open": handler in state.open_breakers,
                    "route": (handler.topic, self._store.name(handler.type or "")),
                    "calls": ended.calls,
                    "failures": ended.failures,
                    "failed_in_a_row": ended.failed_in_a_row,
                    "seconds": ended.seconds,
                    "running": len(running),
                    "longest": max([ended.longest, *running]),
                }
            )
        return {
            "paused": state.is_at_cap,
            "handlers": handlers,
            "routes": self._subscriptions(),
            "obeyed": state.obeyed,
            "external": [
                (it.topic, self._store.name(it.type or ""), self._store.name(it.name))
                for it in self._routes
                if not it.is_transactional
            ],
        }
