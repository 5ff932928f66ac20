"""The state of the whole outbox at one moment. Ages are in seconds on the database's clock, and 0 with no work."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from outbox.monitoring.incidents import Incident
from outbox.monitoring.schedules import ScheduleState
from outbox.monitoring.steering import Pause, Seek

NOT_ASKED = "bootstrap_servers is not set"


@dataclass
class TopicState:
    name: str
    backlog: int = 0  # committed or due, and not yet confirmed by Kafka
    backlog_is_estimate: bool = False
    oldest_unsent_seconds: float = 0
    held: int = 0  # behind one of the relay's dead letters
    oldest_held_seconds: float = 0
    dead_letters: int = 0
    stuck: str | None = None  # why the active relay cannot publish it


@dataclass
class HandlerState:
    """Over a consumer's live processes, and the last minute."""

    name: str
    calls: int = 0
    running: int = 0
    mean_seconds: float = 0
    longest_seconds: float = 0  # of the calls that have ended and of those still running
    is_slow: bool = False  # the longest took more than half of its timeout
    breaker_open: bool = False
    failures: int = 0  # calls that raised
    failed_in_a_row: int = 0  # since the last success, however long ago, in the process that has the most
    retrying: int = 0  # events that have failed in it, and will be tried again
    is_failing: bool = False  # its last few calls all failed, and some of its events are still retrying or dead

    @property
    def state(self) -> str:
        """The worst that is true of it. With no call in the last minute, nothing shows that it is healthy."""
        states = {
            "breaker open": self.breaker_open,
            "failing": self.is_failing,
            "slow": self.is_slow,
            "some failures": self.failures or self.retrying,
            "healthy": self.calls or self.running,
        }
        return next((state for state, holds in states.items() if holds), "idle")


@dataclass
class Position:
    """Where the database says that a consumer goes on reading a partition."""

    topic: str
    partition: int
    next_offset: int
    topic_id: str | None
    generation: int = 0  # these two tell whether the group's offset is from before the last seek
    stale_offset: int | None = None


@dataclass
class PartitionWait:
    """A partition's next message has a key that has moved, and waits for the key's old partition."""

    topic: str
    partition: int
    awaited_partition: int
    awaited_offset: int  # that its position has to reach
    seconds: float


@dataclass
class UnhandledType:
    """Events that a consumer has passed over, in all of a topic's partitions, because no handler matches their type."""

    topic: str
    type: str  # "(other)" stands for all beyond the first 200 types of a partition
    events: int
    last_seen_at: datetime


@dataclass
class ConsumerState:
    """Its ages leave out the topics that an operator has paused, whose events wait on purpose."""

    name: str  # its first, which the tables, its Kafka group and the metrics go on using after a rename
    present_name: str = ""
    topics: list[str] = field(default_factory=list)
    processes: int = 0  # alive
    lag: int | None = None  # messages that it has yet to read or finish; None if Kafka did not say
    lag_by_topic: dict[str, int] = field(default_factory=dict)
    lag_seconds: float | None = None  # the age of the oldest of them
    lag_error: str | None = None  # why those two are missing, or only lower bounds
    retrying: int = 0
    failed: int = 0  # those of them that have failed. The rest were only postponed by RetryLater
    failed_seconds: float = 0  # since the oldest of those was parked
    waiting: int = 0  # parked behind an earlier event of their key, or replayed and not yet run
    parked_seconds: float = 0  # since the oldest that is retrying or waiting was parked
    oldest_waiting_seconds: float = 0  # the greater of the two ages
    held_keys: int = 0
    dead_letters: int = 0
    untried_dead_letters: int = 0  # those of them that it set aside for a decision, without calling a handler
    paused: bool = False  # some of its partitions wait at max_parked_bytes
    pauses: list[Pause] = field(default_factory=list)  # by operators
    seeks: list[Seek] = field(default_factory=list)
    handlers: list[HandlerState] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    partition_waits: list[PartitionWait] = field(default_factory=list)  # the longest first
    incidents: list[Incident] = field(default_factory=list)
    unhandled_types: list[UnhandledType] = field(default_factory=list)  # the most recently seen first

    def __post_init__(self) -> None:
        self.present_name = self.present_name or self.name

    def is_paused_on(self, topic: str) -> bool:
        return any(it.covers(self.name, topic) for it in self.pauses)

    @property
    def paused_topics(self) -> int:
        return sum(map(self.is_paused_on, self.topics))

    @property
    def state(self) -> str:
        """The worst that is true of it."""
        handlers = {it.state for it in self.handlers}
        states = {
            "not running": not self.processes,
            "pausing": any(it.state == "pausing" for it in self.pauses),
            "paused": any(it.state == "paused" for it in self.pauses) and self.paused_topics == len(self.topics),
            "at its parking limit": self.paused,
            **{state: state in handlers for state in ("breaker open", "failing", "slow")},
            "partly paused": any(it.state == "paused" for it in self.pauses),
            "retrying": self.failed,
        }
        return next((state for state, holds in states.items() if holds), "running")

    @property
    def open_incidents(self) -> int:
        return sum(it.is_problem for it in self.incidents)

    @property
    def notes(self) -> int:
        return len(self.incidents) - self.open_incidents

    @property
    def lag_is_known(self) -> bool:
        return self.lag_error is None


@dataclass
class ProcessState:
    name: str
    consumer: str | None  # None for a relay
    state: Literal["leading", "standby", "running", "stopped", "silent", "replaced"]
    started_at: datetime
    seen_at: datetime
    silent_seconds: float
    fault: str | None = None  # why a live relay can publish nothing
    unfenced: dict[str, str] = field(default_factory=dict)  # the topics that a live relay cannot fence, each with why

    @property
    def is_alive(self) -> bool:
        return self.state in ("leading", "standby", "running")


@dataclass
class OldTransaction:
    """What keeps vacuum from removing dead rows."""

    kind: Literal["session", "prepared transaction", "replication slot"]
    name: str  # a session's pid, or the name of the other two
    role: str | None
    application: str | None
    seconds: float | None  # None for a slot, and for another role's session without pg_read_all_stats
    transactions: int  # that have begun since it did


@dataclass
class Snapshot:
    at: datetime
    leader: str | None  # the relay that has the lease
    topics: list[TopicState]
    consumers: list[ConsumerState]
    processes: list[ProcessState]
    schedules: list[ScheduleState]
    old_transaction: OldTransaction | None
    kafka_error: str | None = None  # why no broker answers
    has_delayed_events: bool = False

    def name_of(self, consumer: str) -> str:
        return next((it.present_name for it in self.consumers if it.name == consumer), consumer)

    def hindrance(self, consumer: str | None, topic: str | None = None) -> str | None:
        """Why the consumer, or for None the relay, does nothing with that topic's events, or with any."""
        if consumer is None:
            return None if self.leader else "not running"
        it = next((it for it in self.consumers if it.name == consumer), None)
        if not it or not it.processes:
            return "not running"
        return "paused" if (it.is_paused_on(topic) if topic else it.pauses) else None

    @property
    def has_seen_relay(self) -> bool:
        return self.leader is not None or any(it.consumer is None for it in self.processes)

    @property
    def expects_relay(self) -> bool:
        """A database that only a consumer uses has nothing to publish, so there a missing relay is no problem."""
        return self.has_seen_relay or self.has_delayed_events or any(it.backlog for it in self.topics)

    @property
    def incidents(self) -> list[Incident]:
        return [incident for consumer in self.consumers for incident in consumer.incidents]

    @property
    def notes(self) -> list[Incident]:
        """The latest first."""
        notes = [it for it in self.incidents if not it.is_problem]
        return sorted(notes, key=lambda it: it.happened_at or self.at, reverse=True)

    @property
    def oldest_work_seconds(self) -> float:
        ages = [max(topic.oldest_unsent_seconds, topic.oldest_held_seconds) for topic in self.topics]
        return max([0, *ages, *(consumer.oldest_waiting_seconds for consumer in self.consumers)])
