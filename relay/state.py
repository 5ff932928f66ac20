"""What the threads of one leadership share, and what outlasts it."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from outbox.db.connection import DatabaseConnection
from outbox.lifecycle import ThreadGroup
from outbox.monitoring.liveness import Liveness
from outbox.relay.buffer.buffer import Buffer
from outbox.relay.buffer.chunk import Chunk
from outbox.relay.lease import Lease
from outbox.relay.tuning import Tuning
from outbox.settings import Settings

if TYPE_CHECKING:
    from outbox.monitoring.metrics import RelayMeter

REMEMBERED_TOPICS = 250


@dataclass
class RelayProgress:
    """What a relay has done over all its leaderships, and how it is doing now."""

    sent: int = 0
    refused: int = 0
    connected: bool = False  # to PostgreSQL, at any time
    serving: bool = False  # connected now, as the active relay or a standby
    leading: bool = False
    sent_at: float = float("-inf")
    topics: set[str] = field(default_factory=set)
    troubles: dict[str, str] = field(default_factory=dict)  # why each topic that is waiting cannot be published
    has_reached_kafka: bool = False  # at any time
    unreachable: str | None = None  # why it cannot reach Kafka now
    refusal: str | None = None  # why Kafka does not accept its producer
    refusals: int = 0  # of producers, in a row
    fenced_topics: set[str] = field(default_factory=set)  # those that it should fence
    no_transactions: str | None = None  # why it cannot
    unreadable_topics: dict[str, str] = field(default_factory=dict)  # why it cannot tell whether to fence each
    unmarked: list[Chunk] = field(default_factory=list)  # in Kafka, but the leadership ended before they were marked
    liveness: Liveness = field(default_factory=Liveness)
    meter: "RelayMeter | None" = None

    def fault(self) -> str | None:
        """Why this relay can publish nothing at all, whether it is active or stands by."""
        return self.unreachable or self.refusal

    def can_lead(self) -> bool:
        return self.serving and self.has_reached_kafka and not self.fault()

    def unfenced(self) -> dict[str, str]:
        """Why each topic that may need fencing is being published without it."""
        reason, reasons = self.no_transactions, self.unreadable_topics.copy()
        reasons |= dict.fromkeys(self.fenced_topics.copy(), reason) if reason else {}
        return dict(islice(reasons.items(), REMEMBERED_TOPICS))

    def marked(self, chunk: Chunk) -> None:
        self.sent, self.sent_at = self.sent + len(chunk.rows), time.monotonic()
        if len(self.topics) < REMEMBERED_TOPICS:
            self.topics.add(chunk.topic)
        if self.meter:
            now = time.time()
            self.meter.published(chunk.topic, [now - row.ready_at() for row in chunk.rows])

    def leadership_ended(self) -> None:
        self.serving = self.leading = False
        self.troubles, self.fenced_topics, self.no_transactions, self.unreadable_topics = {}, set(), None, {}


@dataclass
class LeadershipState:
    settings: Settings
    lease: Lease
    progress: RelayProgress
    tuning: Tuning
    threads: ThreadGroup = field(default_factory=ThreadGroup)
    connections: list[DatabaseConnection] = field(default_factory=list)
    draining: threading.Event = field(default_factory=threading.Event)  # read no more; finish what is loaded

    wake_timers: threading.Event = field(default_factory=threading.Event)
    buffer: Buffer = field(init=False)

    def __post_init__(self) -> None:
        self.buffer = Buffer(self.tuning)

    def connect(self) -> DatabaseConnection:
        """A connection that the supervising thread watches, and cuts if it hangs."""
        connection = self.tuning.connection_class(self.settings)
        self.connections.append(connection)
        return connection

    def waiting_for(self, seconds: float) -> Callable[[], bool]:
        """A function that says whether to go on waiting: for so long, unless the leadership ends."""
        deadline = self.tuning.clock() + seconds

        def keep_waiting() -> bool:
            self.progress.liveness.beat()
            return self.tuning.clock() < deadline and not self.threads.ended.is_set()

        return keep_waiting

    def wake_all(self) -> None:
        self.wake_timers.set()
        self.buffer.wake_all()
