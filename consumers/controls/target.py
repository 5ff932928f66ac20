"""The consumer that a control is for, and the checks that every control makes of it."""

from typing import NamedTuple

from outbox.consumers.storage import names
from outbox.db.database import Rows
from outbox.errors import OutboxError
from outbox.message import is_topic
from outbox.monitoring.heartbeat import SILENT_AFTER

# The lock makes controls of one consumer take turns, with each other and with its processes as they register.
_CONSUMER = "SELECT removed_at FROM {schema}.consumers WHERE name = %(consumer)s FOR UPDATE"
_TOPICS = "SELECT DISTINCT topic FROM {schema}.subscriptions WHERE consumer = %(consumer)s ORDER BY topic"
_LIVE = """
SELECT name, report -> 'obeyed' FROM {schema}.processes
WHERE consumer = %(consumer)s AND NOT stopped AND seen_at > now() - %(silence)s * interval '1 second' ORDER BY name"""


class Process(NamedTuple):
    name: str
    obeyed: list[str] | None  # the ids of the pauses for which it has stopped. None in a release that has no controls


class Target(NamedTuple):
    name: str  # as the operator gave it
    stored: str
    topics: list[str]
    processes: list[Process]  # those that are live

    def require_topic(self, topic: str) -> None:
        if topic not in self.topics:
            known = f"It reads {', '.join(self.topics)}." if self.topics else "Start it once, so that it registers."
            raise OutboxError(f"Consumer {self.name!r} does not read the topic {topic!r}. {known}")

    def require_current_release(self) -> None:
        if old := [process.name for process in self.processes if process.obeyed is None]:
            raise OutboxError(
                f"Process {old[0]} of consumer {self.name!r} runs an older release, which would ignore this. "
                "Upgrade it or stop it first."
            )


def find(rows: Rows, name: str) -> Target:
    """No other control changes the consumer, and none of its processes starts, until the transaction ends."""
    stored = names.stored_name(rows, name) if is_topic(name) else ""
    found = rows(_CONSUMER, consumer=stored)
    if not found:
        raise OutboxError(f"No consumer named {name!r} has run on this database. See `outbox status`.")
    if found[0].removed_at:
        raise OutboxError(f"Consumer {name!r} has been removed. See `outbox consumer log`.")
    topics = [topic for (topic,) in rows(_TOPICS, consumer=stored)]
    return Target(name, stored, topics, live_processes(rows, stored))


def live_processes(rows: Rows, consumer: str) -> list[Process]:
    return [Process(*row) for row in rows(_LIVE, consumer=consumer, silence=SILENT_AFTER)]
