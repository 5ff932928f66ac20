"""One partition as this process reads it: how far it has come, and what it has yet to store. No I/O and no locks."""

from collections.abc import Callable
from typing import NamedTuple

from outbox.consumers.intake.logs import sample_of, with_sample
from outbox.consumers.intake.starting import Start
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.scheduling.partitions import Partition
from outbox.consumers.storage.incidents import Incident
from outbox.consumers.storage.positions import DatabaseState, Position, Sample
from outbox.consumers.storage.unhandled import PassedOver
from outbox.incidents import IncidentKind
from outbox.kafka.commits import Commit
from outbox.wire import OldPlace

MOST_UNHANDLED_TYPES = 200  # a producer can make types from data
OTHER_TYPES = "(other)"


class Update(NamedTuple):
    """What one transaction is to store."""

    position: Position
    incidents: list[Incident]
    passed_over: list[PassedOver]  # each counts only the events since the last update
    read_back: list[str]  # the types that are no longer passed over


class ReadBack:
    """Picks the events of some types from below the position, where all other events have been dealt with."""

    def __init__(self, types: list[PassedOver], position: Position, keys_may_have_moved: bool) -> None:
        self._keys_may_have_moved = keys_may_have_moved
        self.types = {it.type: it for it in types}
        # Keys run side by side, so the last owner may have handled any event that it had read, even above its position.
        self.end = max([position.next_offset, *(sample.offset + 1 for sample in position.samples)])
        self._lanes: dict[int, str] = {}  # those with an event that is read back, and its type
        self._overtaken: dict[str, set[int]] = {it.type: set() for it in types}

    def wants(self, envelope: Envelope, stored_type: str, has_handler: bool) -> bool:
        it = self.types.get(stored_type) or self.types.get(OTHER_TYPES)
        if has_handler and it and it.first_offset <= envelope.offset <= it.last_offset:
            self._lanes[envelope.lane] = it.type
            if self._keys_may_have_moved and envelope.key is not None:  # its later events are then out of our sight
                self._overtaken[it.type].add(envelope.lane)
            return True
        if has_handler and envelope.lane in self._lanes:  # it may have been handled before that earlier event
            self._overtaken[self._lanes[envelope.lane]].add(envelope.lane)
        return has_handler and it is not None and envelope.offset >= it.first_offset

    def incidents(self) -> list[Incident]:
        kind = IncidentKind.TYPE_READ_BACK
        return [
            Incident(kind, it.first_offset, it.last_offset, it.type, it.events, len(self._overtaken[it.type]))
            for it in self.types.values()
        ]


class Assignment:
    """One partition that the group has given this process. The dispatcher's side of it is its `partition`.

    `storable` turns an event's type into the text that the tables hold for it.
    """

    def __init__(
        self,
        partition: Partition,
        owner: str,
        start: Start,
        database: DatabaseState,
        storable: Callable[[str], str],
        now: float,
    ) -> None:
        self.partition, self.name, self.owner, self.database = partition, partition.name, owner, database
        self.stored = start.position
        self.committed: Commit | None = None  # what Kafka has confirmed for the group
        self.leader_epoch: int | None = None  # of the last message
        self._first_revision, self._is_precaution = start.position.revision, start.is_precaution
        self.read_offset = min([start.position.next_offset, *(it.first_offset for it in start.read_back)])
        self.verified_at = now  # when Kafka last showed that the log is the one that we have been reading
        self.asked_at = now  # when it was last checked for being quiet, even if Kafka did not answer
        self.is_broken = False  # Kafka has shown that it is another log
        self.read_back = ReadBack(start.read_back, start.position, start.has_grown) if start.read_back else None
        self.awaited: tuple[OldPlace, ...] = ()  # what the message at `read_offset` waits for, since its key has moved
        self._storable = storable
        self._samples = start.position.samples
        self._last_read: Envelope | None = None
        self._incidents: list[Incident] = []
        self._left_out: Incident | None = None
        self._unhandled = {it.type: it._replace(events=0) for it in start.unhandled}

    @property
    def wants_messages(self) -> bool:
        return not (self.partition.paused or self.partition.is_stopped or self.is_broken or self.awaited)

    def samples(self) -> tuple[Sample, ...]:
        if self._last_read:
            self._samples, self._last_read = with_sample(self._samples, sample_of(self._last_read)), None
        return self._samples

    def advance(self, last_read: Envelope | None, read_offset: int) -> None:
        self.read_offset = read_offset
        if last_read:
            self._last_read, self.leader_epoch = last_read, last_read.leader_epoch

    def wants(self, envelope: Envelope, *, has_handler: bool) -> bool:
        """False for a message that was fetched only on the way to the events that are being read back.

        Call it for each message in order, since it also notes which keys were overtaken.
        """
        if self.read_back is None or envelope.offset >= max(self.read_back.end, self.stored.next_offset):
            return True
        is_read_back = self.read_back.wants(envelope, self._storable(envelope.type), has_handler)
        return is_read_back or envelope.offset >= self.stored.next_offset

    def unskipped(self, envelopes: list[Envelope]) -> list[Envelope]:
        """Skipped offsets are met only after the consumer has gone back by itself."""
        skipped = self.stored.skipped
        if not (skipped and envelopes and envelopes[0].offset < skipped[-1].stop):
            return envelopes
        return [it for it in envelopes if not any(it.offset in offsets for offsets in skipped)]

    def pass_over(self, envelope: Envelope) -> None:
        name, offset = self._storable(envelope.type), envelope.offset
        if name not in self._unhandled and len(self._unhandled) >= MOST_UNHANDLED_TYPES:
            name = OTHER_TYPES
        known = self._unhandled.get(name)
        if known is None:
            self._unhandled[name] = PassedOver(name, offset, offset, 1, envelope.event_time)
        elif offset > known.last_offset:  # a message that is read again has been counted
            self._unhandled[name] = PassedOver(name, known.first_offset, offset, known.events + 1, known.first_event_at)

    def report(self, incident: Incident) -> None:
        self._incidents.append(incident)

    def leave_out(self, envelopes: list[Envelope]) -> None:
        """They were met on the way back, and may or may not have been handled. One incident covers them all."""
        if envelopes and not self._is_precaution:
            first = envelopes[0].offset
            known = self._left_out or Incident(IncidentKind.NOT_REREAD, first, first, events=0)
            self._incidents = [each for each in self._incidents if each is not known]
            self._left_out = known._replace(
                last_offset=envelopes[-1].offset, events=(known.events or 0) + len(envelopes)
            )
            self.report(self._left_out)

    def update(self, first_unfinished: int | None) -> Update:
        """It stays to be stored, and is part of each later update, until `confirm`."""
        finished_below = self.read_offset if first_unfinished is None else first_unfinished
        read_back = self.read_back if self.read_back and finished_below >= self.read_back.end else None
        is_seek_committed = self.committed and self.committed.generation >= self.stored.generation
        position = self.stored._replace(
            stale_offset=None if is_seek_committed else self.stored.stale_offset,
            next_offset=max(self.stored.next_offset, finished_below),
            revision=self._first_revision + self.partition.external_retries,
            samples=self.samples(),
            read_back_offset=finished_below if self.read_back and not read_back else None,
            awaited=self.awaited[0] if self.awaited and first_unfinished is None else None,
        )
        return Update(
            position,
            self._incidents + (read_back.incidents() if read_back else []),
            [it for it in self._unhandled.values() if it.events],
            list(read_back.types) if read_back else [],
        )

    def is_news(self, update: Update) -> bool:
        return update != Update(self.stored, [], [], [])

    def confirm(self, update: Update) -> None:
        self.stored = update.position
        self._incidents = [each for each in self._incidents if each not in update.incidents]
        for it in update.passed_over:
            known = self._unhandled[it.type]
            self._unhandled[it.type] = known._replace(events=known.events - it.events)
        if update.read_back:
            self.read_back = None
