"""One port for the metrics and health of all the consumers that a process runs together."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from outbox.monitoring.liveness import Liveness
from outbox.settings import Settings

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric


class Member(NamedTuple):
    registry: "CollectorRegistry"
    liveness: Liveness
    unready: Callable[[], list[str]]


class MetricsPort:
    """It listens from when the first of the named consumers joins, until it is closed."""

    def __init__(self, settings: Settings, names: list[str]) -> None:
        self._settings, self._names = settings, names
        self._members: dict[str, Member] = {}
        self._lock, self._server, self._is_listening = threading.Lock(), ExitStack(), False

    @contextmanager
    def joined(self, name: str, member: Member) -> Iterator[None]:
        from outbox.monitoring import server

        try:
            with self._lock:
                self._members[name] = member
                if not self._is_listening:
                    self._server.enter_context(server.serving(self._settings, self, self._stalled, self._unready))
                    self._is_listening = True
            yield
        finally:
            self._members.pop(name, None)

    def close(self) -> None:
        self._server.close()

    def collect(self) -> "list[Metric]":
        """Each family once. Every member has the series of the process and of the database, so one of each is kept."""
        families: dict[str, Metric] = {}
        for member in self._members.copy().values():
            for family in member.registry.collect():
                if (first := families.setdefault(family.name, family)) is family:
                    continue
                if family.name.endswith("_up"):  # their databases may differ, and one that is down must show
                    first.samples = [min(first.samples + family.samples, key=lambda it: it.value)]
                else:
                    known = {(it.name, *it.labels.items()) for it in first.samples}
                    first.samples += [it for it in family.samples if (it.name, *it.labels.items()) not in known]
        return list(families.values())

    def _stalled(self) -> list[str]:
        return self._reasons(lambda member: member.liveness.stalled())

    def _unready(self) -> list[str]:
        absent = [f"consumer {name} is not running" for name in self._names if name not in self._members]
        return absent + self._reasons(lambda member: member.unready())

    def _reasons(self, of: Callable[[Member], list[str]]) -> list[str]:
        return [
            f"{name}: {reason}" if len(self._names) > 1 else reason
            for name, member in self._members.copy().items()
            for reason in of(member)
        ]
