"""What the faults themselves have destroyed. The checks excuse an event only on this evidence."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime


@dataclass
class Loss:
    began_at: datetime = field(default_factory=lambda: datetime.now(UTC), kw_only=True)
    ended_at: datetime | None = field(default=None, kw_only=True)


@dataclass
class DatabaseLoss(Loss):
    """The database went back to some moment after `began_at`."""

    events: set[str] = field(default_factory=set)  # all whose COMMIT was sent during it, of which some survive


@dataclass
class KafkaLoss(Loss):
    incident: str  # the kind that the consumer must report, for each partition
    known_below: dict[tuple[str, int], int]  # by topic and partition. Lower offsets are kept, or are in `deleted`
    deleted: dict[str, list[str]] = field(default_factory=dict)  # the ids that a topic had just before it was deleted


class Losses:
    def __init__(self):
        self.of_database, self.of_kafka = [], []

    @contextmanager
    def during(self, loss):
        (self.of_database if isinstance(loss, DatabaseLoss) else self.of_kafka).append(loss)
        yield
        loss.ended_at = datetime.now(UTC)

    @contextmanager
    def committing(self, ids):
        """Around a writer's COMMIT. One that fails may still have happened."""
        sent_at = datetime.now(UTC)
        try:
            yield
        finally:
            for loss in self.of_database[-1:]:
                if loss.ended_at is None or loss.ended_at > sent_at:
                    loss.events.update(map(str, ids))
