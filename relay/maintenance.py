"""What a relay does besides publishing: its heartbeat, its metrics and health, and pruning while it is active."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from outbox.db.connection import DatabaseConnection
from outbox.maintenance import retention
from outbox.maintenance.thread import MaintenanceThread
from outbox.monitoring.heartbeat import Heartbeat, Totals
from outbox.relay.state import RelayProgress
from outbox.relay.tuning import Tuning
from outbox.settings import Settings

NO_PROGRESS_SECONDS = 10.0


class RelayMaintenance:
    def __init__(self, settings: Settings, name: str, progress: RelayProgress, tuning: Tuning) -> None:
        self._settings, self._progress, self._tuning = settings, progress, tuning
        self._heartbeat = Heartbeat(name, None, lambda: Totals(sent=progress.sent), self._report)
        self._connection: DatabaseConnection | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._settings.metrics_port:
                from outbox.monitoring import collector, metrics, server

                meter = self._progress.meter = metrics.RelayMeter(lambda: collector.take_snapshot(self._settings))
                stack.enter_context(
                    server.serving(self._settings, meter.registry, self._progress.liveness.stalled, self._unready)
                )
            liveness, prune_every = self._progress.liveness, self._tuning.prune_every
            thread = MaintenanceThread(self._rows, self._heartbeat, liveness, self._tasks, prune_every=prune_every)
            stack.enter_context(thread.working(done=self._disconnect))
            yield

    def _report(self) -> dict[str, object]:
        progress = self._progress
        return {
            "topics": list(progress.topics),
            "fault": progress.fault(),
            "can_lead": progress.can_lead(),
            "unfenced": progress.unfenced(),
        }

    def _tasks(self) -> list[retention.PruneTask]:
        return retention.everything(self._rows, self._settings) if self._progress.leading else []

    def _unready(self) -> list[str]:
        progress = self._progress
        if not (progress.serving and self._heartbeat.is_heard):
            return ["PostgreSQL does not answer, or refuses the relay"]
        if progress.troubles and time.monotonic() - progress.sent_at > NO_PROGRESS_SECONDS:
            return [f"nothing is being published: {why}" for why in sorted(set(progress.troubles.values()))]
        return [fault] if (fault := progress.fault()) else []

    def _rows(self, statement: str, /, **values: object) -> list[Any]:
        try:
            self._connection = self._connection or DatabaseConnection(
                self._settings, timeout=self._tuning.database_patience
            )
            return self._connection.rows(statement, **values)
        except BaseException:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
