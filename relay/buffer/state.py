"""What the threads of one term have in common."""

import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from outbox.db.connection import DatabaseConnection
from outbox.lifecycle import ThreadGroup
from outbox.monitoring.liveness import Liveness
from outbox.relay.buffer.buffer import Buffer
from outbox.relay.buffer.row import Row
from outbox.relay.lease import Lease
from outbox.settings import Settings

if TYPE_CHECKING:
    from outbox.monitoring.metrics import RelayMeter

REMEMBERED_TOPICS = 250


@dataclass
class RelayProgress:
    """What a relay has done over all its terms."""

    sent: int = 0
    refused: int = 0
    connected: bool = False  # ever
    serving: bool = False  # now, as the active relay or a standby
    leading: bool = False
    sent_at: float = float("-inf")
    topics: set[str] = field(default_factory=set)
    troubles: dict[str, str] = field(default_factory=dict)
    unmarked: list[Row] = field(default_factory=list)  # in Kafka, but the term ended before they were marked
    liveness: Liveness = field(default_factory=Liveness)
    meter: "RelayMeter | None" = None

    def marked(self, topic: str, rows: list[Row]) -> None:
        self.sent, self.sent_at = self.sent + len(rows), time.monotonic()
        if len(self.topics) < REMEMBERED_TOPICS:
            self.topics.add(topic)
        if self.meter:
            now = time.time()
            self.meter.published(topic, [now - row.ready_at() for row in rows])


@dataclass
class LeaderState:
    settings: Settings
    lease: Lease
    progress: RelayProgress
    threads: ThreadGroup = field(default_factory=ThreadGroup)
    connections: list[DatabaseConnection] = field(default_factory=list)
    draining: threading.Event = field(default_factory=threading.Event)  # read no more; finish what is loaded

    buffer: Buffer = field(default_factory=Buffer)
    first_stamps: dict[str, int] = field(default_factory=dict)  # from the clock's rescan, for the reader
    lock: threading.Lock = field(default_factory=threading.Lock)  # guards those two

    # Each thread clears its own event before it looks at the buffer.
    wake_reader: threading.Event = field(default_factory=threading.Event)
    wake_publisher: threading.Event = field(default_factory=threading.Event)
    wake_timers: threading.Event = field(default_factory=threading.Event)
    wake_marker: threading.Event = field(default_factory=threading.Event)

    def connect(self) -> DatabaseConnection:
        connection = DatabaseConnection(self.settings)
        self.connections.append(connection)
        return connection

    def wake_all(self) -> None:
        for event in (self.wake_reader, self.wake_publisher, self.wake_timers, self.wake_marker):
            event.set()
