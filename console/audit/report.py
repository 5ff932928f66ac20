"""What an audit found, and what it could not check. Everything is counted, and only the first few are listed."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, get_args

from outbox.monitoring.incidents import Incident

Kind = Literal["missing", "no_state", "passed", "removed_unhandled", "out_of_order"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Discrepancy:
    kind: Kind
    topic: str
    detail: str
    id: str | None = None
    key: str | None = None
    partition: int | None = None
    offset: int | None = None
    consumer: str | None = None


@dataclass
class SkippedCheck:
    """`failed` means that something could not be read. Otherwise the evidence no longer exists, or never did."""

    topic: str | None
    consumer: str | None
    reason: str
    count: int | None
    failed: bool


@dataclass
class Rewind:
    """The offset from which a consumer must read again to meet every event that it passed."""

    consumer: str
    topic: str
    partition: int
    offset: int


@dataclass
class Repair:
    events: int = 0  # that a repair would send again
    queued: int | None = None  # by this one; None if none was asked for
    unordered_keys: int = 0  # have a later event that Kafka gets, or got, first
    keys: list[dict[str, str | None]] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)  # that sending those events again would put right
    incidents_closed: int | None = None  # by this repair; None if none was asked for


@dataclass
class AuditReport:
    since: datetime | None
    limit: int
    sent_events: int = 0
    messages: int = 0
    consumers: list[str] = field(default_factory=list)  # that have run on this database
    counts: dict[Kind, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    findings: list[Discrepancy] = field(default_factory=list)
    removed: dict[str, int] = field(default_factory=lambda: {"retention": 0, "compaction": 0})  # and so not lost
    erased: int = 0  # sent events that Kafka no longer has, and that must not be sent again
    unchecked: list[SkippedCheck] = field(default_factory=list)
    rewinds: list[Rewind] = field(default_factory=list)
    repair: Repair = field(default_factory=Repair)

    def __post_init__(self) -> None:
        self._listed = Counter[Kind]()
        self._unchecked: dict[tuple[str | None, ...], SkippedCheck] = {}

    @property
    def verdict(self) -> Literal["findings", "incomplete", "clean"]:
        if any(self.counts.values()):
            return "findings"
        return "incomplete" if any(each.failed for each in self.unchecked) else "clean"

    def add(self, finding: Discrepancy, count: int = 1) -> None:
        self.counts[finding.kind] += count
        if self._listed[finding.kind] < self.limit:
            self._listed[finding.kind] += 1
            self.findings.append(finding)

    def cannot_check(self, topic: str | None, reason: str, count: int = 1, *, consumer: str | None = None) -> None:
        if not count:
            return
        if (topic, consumer, reason) not in self._unchecked:
            self.unchecked.append(SkippedCheck(topic, consumer, reason, 0, failed=False))
            self._unchecked[topic, consumer, reason] = self.unchecked[-1]
        entry = self._unchecked[topic, consumer, reason]
        entry.count = (entry.count or 0) + count

    def fail(self, topic: str | None, reason: object, *, consumer: str | None = None) -> None:
        self.unchecked.append(SkippedCheck(topic, consumer, str(reason), None, failed=True))
