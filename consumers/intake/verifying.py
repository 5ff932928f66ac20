"""Check, before messages are handled, that they continue the log that the consumer has been reading."""

import logging
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from outbox.consumers.intake import starting
from outbox.consumers.intake.assignment import Assignment
from outbox.consumers.intake.logs import LogInspector
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.storage import incidents
from outbox.consumers.storage.incidents import Incident
from outbox.consumers.tuning import Tuning
from outbox.incidents import IncidentKind

log = logging.getLogger("outbox.consumers")

# A process that runs the parked events of missing partitions must stop before a new owner of those numbers begins.
ADOPTED_CHECK_SECONDS = 1.0


class Fetched(NamedTuple):
    """What one poll has brought from one partition."""

    assignment: Assignment
    envelopes: list[Envelope]
    end: int  # the offset to read next. It can be further on than the last message's, past transaction markers
    is_cut_short: bool = False

    def up_to_new_leader(self) -> "Fetched":
        """Leave out what a new leader wrote, which must wait for a check of the last message before it.

        A log loses its end only when its leader changes, and the client may hold messages of both with no gap between.
        """
        for number, (before, after) in enumerate(pairwise(self.envelopes), 1):
            if before.leader_epoch != after.leader_epoch:
                return Fetched(self.assignment, self.envelopes[:number], before.offset + 1, is_cut_short=True)
        return self

    def before(self, envelope: Envelope) -> "Fetched":
        earlier = [it for it in self.envelopes if it.offset < envelope.offset]
        return Fetched(self.assignment, earlier, envelope.offset, is_cut_short=True)

    def has_new_leader(self) -> bool:
        return bool(self.envelopes) and self.envelopes[0].leader_epoch != self.assignment.leader_epoch

    def jumps(self) -> list[tuple[int, int]]:
        """Each offset that should have come next and did not, with the one that came."""
        offsets = [self.assignment.read_offset - 1, *[envelope.offset for envelope in self.envelopes], self.end]
        return [(before + 1, after) for before, after in pairwise(offsets) if after != before + 1]


class Verifier:
    def __init__(self, consumer: str, inspector: LogInspector, tuning: Tuning) -> None:
        self._consumer, self._inspector, self._tuning = consumer, inspector, tuning

    def accept(self, fetches: list[Fetched]) -> list[Fetched]:
        """What may be handled. The rest is to be fetched again, unless its log is broken. Reports what is gone.

        A topic cannot be made again and then fetched from in less than `verified_for`, so a check lasts that long.
        """
        fetches = [fetched.up_to_new_leader() for fetched in fetches]
        now, jumps = self._tuning.clock(), {fetched.assignment: fetched.jumps() for fetched in fetches}
        went_back = {it for it, found in jumps.items() if any(came < expected for expected, came in found)}
        unverified = {it for it in jumps if now - it.verified_at > self._tuning.verified_for}
        unverified |= {fetched.assignment for fetched in fetches if fetched.has_new_leader()}
        unverified -= went_back
        unverified -= self._with_newest_sample(unverified)
        refused = went_back | (unverified - self._inspect(went_back | unverified))
        skipping = {it: found for it, found in jumps.items() if found and it not in refused}
        starts = self._inspector.starts([it.name for it in skipping])
        for it, found in skipping.items():
            if it.name in starts:
                self._report_removed(it, found, starts[it.name])
            else:
                refused.add(it)
        return [fetched for fetched in fetches if fetched.assignment not in refused]

    def check_quiet(self, assignments: Collection[Assignment]) -> None:
        """A new log that happens to end at our offset sends nothing, so partitions with no traffic are checked too."""
        now, every = self._tuning.clock(), self._tuning.quiet_check_seconds
        due = {it for it in assignments if now - max(it.verified_at, it.asked_at) > every}
        due |= {it for it in assignments if it.partition.adopted and now - it.asked_at > ADOPTED_CHECK_SECONDS}
        due = {it for it in due if not it.is_broken}
        for it in due:
            it.asked_at = now
        self._inspect(due)

    def _with_newest_sample(self, assignments: set[Assignment]) -> set[Assignment]:
        """Those whose last message Kafka still has, which takes one round trip and settles nearly every case."""
        now, newest = self._tuning.clock(), {it: it.samples()[-1] for it in assignments if it.samples()}
        found = self._inspector.fetch({it.name: sample.offset for it, sample in newest.items()}) if newest else {}
        intact = {it for it, sample in newest.items() if found.get(it.name) == sample}
        for it in intact:
            it.verified_at = now
        return intact

    def _inspect(self, assignments: set[Assignment]) -> set[Assignment]:
        """Returns those that are intact, and flags those that are broken. Kafka may not answer for all."""
        now, logs = self._tuning.clock(), self._inspector.inspect({it.name: it.samples() for it in assignments})
        for it in (it for it in assignments if it.name in logs):
            state, position = logs[it.name], it.stored._replace(next_offset=max(it.read_offset, it.stored.next_offset))
            adopted = it.partition.adopted
            it.verified_at = now
            it.is_broken = (
                starting.is_recreated(position, state)
                or starting.is_truncated(position, state)
                or starting.may_be_truncated(state)
                or bool(adopted and adopted.start != state.partitions)  # those numbers have their own partitions again
            )
            if it.is_broken:
                log.warning("Partition %d of topic %r has changed, and will be loaded again.", it.name[1], it.name[0])
        return {it for it in assignments if it.name in logs and not it.is_broken}

    def _report_removed(self, assignment: Assignment, jumps: list[tuple[int, int]], log_start: int) -> None:
        """Compaction and transaction markers skip offsets too, but only retention leaves them below the log's start."""
        for expected, came in jumps:
            if expected < log_start:
                assignment.report(incident := Incident(IncidentKind.REMOVED, expected, min(came, log_start) - 1))
                incidents.log(self._consumer, assignment.name, [incident])
