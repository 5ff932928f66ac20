"""What a seek makes of one partition's position. No I/O."""

from datetime import datetime
from typing import NamedTuple

from outbox.consumers.intake.logs import LogState
from outbox.consumers.intake.starting import Start, choose_start
from outbox.consumers.scheduling import ranges
from outbox.consumers.scheduling.ranges import Rerun
from outbox.consumers.storage.positions import Position
from outbox.errors import OutboxError
from outbox.kafka.commits import Commit


class Standing(NamedTuple):
    """Where a consumer stands in a partition."""

    stored: Position | None
    commit: Commit | None
    log: LogState

    @property
    def start(self) -> Start:
        """What it would do if it loaded the partition now. The seek makes the commit stale, so it takes this over."""
        return choose_start(self.stored, self.commit, self.log._replace(has_absent_sample=False))

    @property
    def offset(self) -> int:
        return self.start.position.next_offset


class Move(NamedTuple):
    standing: Standing
    target: int
    again: bool

    @property
    def goes_to(self) -> int:
        """A rerun skips nothing, even if the consumer has yet to reach its first offset."""
        return min(self.target, self.standing.offset) if self.again else self.target

    @property
    def skips(self) -> range:
        return range(self.standing.offset, self.goes_to)

    @property
    def rereads(self) -> range:
        """A rerun reaches to the log's end, because keys run side by side, and some are ahead of the position."""
        return range(self.target, self.standing.log.end if self.again else self.standing.offset)

    @property
    def interrupted(self) -> Rerun | None:
        """An earlier seek's rerun, if it has not finished."""
        rerun = self.standing.start.position.rerun
        reached = self.standing.stored.next_offset if self.standing.stored else 0
        return rerun if rerun and reached < rerun.offsets.stop else None

    def check(self, where: str) -> None:
        start, rerun = self.standing.start, self.standing.start.position.rerun
        if start.has_new_offsets:
            raise OutboxError(
                f"Kafka has lost or replaced messages of {where}, and the consumer has yet to record that. "
                "Let it run first, paused if you like, and then seek."
            )
        left = range(max(rerun.offsets.start, self.goes_to), rerun.offsets.stop) if rerun else None
        if self.again and left and left.start < self.target:
            raise OutboxError(
                f"An earlier seek has yet to run {where} again from offset {left.start}. "
                "Let that finish, or go back at least as far."
            )

    def position(self, now: datetime) -> Position:
        old, commit, offset = self.standing.start.position, self.standing.commit, self.goes_to
        # What lies ahead is read, whatever an earlier seek has said of it.
        skipped = ranges.below(old.skipped, self.target) + (() if self.again else (self.skips,))
        new = old._replace(
            next_offset=offset,
            first_offset=min(old.first_offset, offset),
            samples=() if self.skips else tuple(sample for sample in old.samples if sample.offset < offset),
            # If this is behind the commit's, the next load must still find that, and screen the parked events.
            revision=self.standing.stored.revision if self.standing.stored else 0,
            generation=old.generation + 1,
            sought_offset=self.target,
            sought_at=now,
            stale_offset=commit.offset if commit and commit.first_offset is None else None,
            skipped=ranges.joined(skipped),
        )
        if self.skips and old.rerun:  # or else a plain seek back would repeat what this one has skipped
            new = new._replace(rerun=old.rerun.from_on(offset))
        if not self.again:  # an event that is read again must not run if its record may have been pruned
            return new._replace(reread_until=max(old.reread_until, old.next_offset))
        # The guards against repeating an event stay for the offsets below the rerun.
        reread_until, group_offset = min(old.reread_until, self.target), min(old.group_offset, self.target)
        return new._replace(reread_until=reread_until, group_offset=group_offset, rerun=Rerun(self.rereads, now))

    def commit(self, position: Position) -> Commit:
        """For the new position. It keeps what only the old commit knows."""
        old = self.standing.commit or Commit(0)
        return position.commit(old.name)._replace(revision=max(old.revision, position.revision))
