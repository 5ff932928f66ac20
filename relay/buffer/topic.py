"""One topic's events in memory, and which of them may be sent now. No I/O and no locks.

An event is admitted from a page, taken by the publisher, in flight until Kafka acknowledges it, and unloaded once it
has been marked as sent. Two rules keep a key's order:

- A key first sends a single event, because a broker checks a producer's sequence numbers only once it has accepted
  something from it on that partition. After that acknowledgement the key is pipelined: any number of its events may be
  in flight, since the broker writes them in order or stops at the first gap.
- When an event has to be dropped from memory, so is every unsent event of its topic, and reading starts again below
  it. The pending table is the only queue that retries.

Two kinds of key are skipped, which leaves their events in the database so that they cannot crowd out the others: those
of a partition that is stuck, and those with an event that an open transaction is cancelling.
"""

from collections.abc import Callable
from itertools import chain, takewhile
from operator import attrgetter

import msgspec

from outbox.relay.buffer.row import Row

LARGE = 10_000  # bytes
TAKE_ROWS = 250  # of those newly read. Between takes the publisher hears reports, and lets the other threads queue
_IS_BEING_CANCELLED = attrgetter("is_being_cancelled")


class KeyQueue(msgspec.Struct, gc=False):
    """A key with more than one event in flight or waiting."""

    unconfirmed: int  # how many are in flight
    waiting: list[Row]
    pipelined: bool = False


class OpenCancellations(msgspec.Struct):
    """Keys that are skipped, because a transaction that may still roll back is cancelling one of their events."""

    keys: set[bytes]
    stamps: set[int]  # of the events being cancelled
    lowest_stamp: int  # of all that have been skipped
    check_at: float


class TopicBuffer:
    def __init__(self, name: str, highest: int = 0, check_cancellations_every: float = 0) -> None:
        self.name, self._check_every = name, check_cancellations_every
        self.highest = highest  # no relay has read a higher stamp of this topic
        self.cursor: int | None = None  # read above this stamp; None while there is nothing known to read
        self.generation = 0  # rises with each rewind, which voids any page that has been asked for already
        self.loaded: dict[str, Row] = {}  # read, and not yet moved out of the pending table
        self.bytes = 0
        self.unconfirmed = 0  # how many rows are in flight
        self.paused_until = 0.0
        self.isolated_until = 0.0  # until then, events go one to a request, so that a refusal names its culprit
        self.failures = 0
        self.trouble: str | None = None
        self.stuck: dict[int, list[Row]] = {}  # by partition, the rows whose acknowledgement will show it is back
        self.skipped: dict[str, int] = {}  # the stamps of skipped rows that the cursor has yet to pass, by id
        self._place: Callable[[bytes], int] = hash
        self._partitions = 0
        self._skipped_from: int | None = None
        self.cancelling: OpenCancellations | None = None
        self._inbox: list[Row] = []  # admitted, and not yet looked at by `take`
        self._keys: dict[bytes, KeyQueue | None] = {}  # those that are busy. None for a single event in flight
        self._freed: list[KeyQueue] = []  # keys that have events waiting and no longer any in flight

    def admit(self, rows: list[Row], now: float) -> None:
        """Take rows in stamp order."""
        for row in takewhile(lambda row: row.stamp <= self.highest, rows):
            row.overtaken = True
        self.highest = max(self.highest, rows[-1].stamp if rows else 0)
        if self.cancelling or any(map(_IS_BEING_CANCELLED, rows)):
            rows = self._without_cancelling(rows, now)
        if self.stuck:
            rows = self._without_stuck(rows)
        self.loaded.update([(row.id, row) for row in rows])
        self.bytes += sum([row.size for row in rows])
        self._inbox += rows

    def take(self, now: float) -> list[Row]:
        """The rows to send now, in order. They count as in flight until acknowledged, abandoned or withdrawn."""
        if not (self._inbox or self._freed):
            return []
        isolated, keys = now < self.isolated_until, self._keys
        batch: list[Row] = []
        for freed in self._freed:
            freed.pipelined = freed.pipelined and not isolated
            freed.unconfirmed = len(freed.waiting) if freed.pipelined else 1
            batch += freed.waiting[: freed.unconfirmed]
            del freed.waiting[: freed.unconfirmed]
        for row in self._inbox[:TAKE_ROWS]:
            key = row.key
            if key is None:
                batch.append(row)
            elif key not in keys:
                keys[key] = None
                batch.append(row)
            elif not (queue := keys[key]):
                keys[key] = KeyQueue(1, [row])
            elif queue.pipelined and not (queue.waiting or isolated):
                queue.unconfirmed += 1
                batch.append(row)
            else:
                queue.waiting.append(row)
        del self._inbox[:TAKE_ROWS]
        self._freed = []
        for row in batch:
            row.sent_at, row.isolated = now, isolated
        self.unconfirmed += len(batch)
        return batch

    def untaken(self) -> int:
        return len(self._inbox)

    def acknowledge(self, rows: list[Row]) -> None:
        """Kafka has these. They stay loaded, so that they are not read again, until they are marked."""
        self._end_flight(rows, confirmed=True)
        for row in rows:
            if row.size > LARGE:  # its room is freed now, or few large events could be in flight
                self.bytes -= row.size
                row.size, row.key = 0, None
        self.failures = 0
        if not self.stuck:
            self.trouble = None

    def withdraw(self, rows: list[Row]) -> None:
        """Taken rows that will never be sent. Their keys move on, and they stay loaded until they are stored."""
        self._end_flight(rows, confirmed=False)

    def stop_pipelining(self) -> None:
        """The producer is a new one, which no broker has seen: each key starts again with a single event."""
        for queue in filter(None, self._keys.values()):
            queue.pipelined = False

    def abandon(self, rows: list[Row]) -> None:
        """Drop rows that were in flight, to be read and sent again."""
        self._end_flight(rows, confirmed=False)
        self.unload(rows)
        self.rewind(min(row.stamp for row in rows))

    def unload(self, rows: list[Row]) -> None:
        loaded = self.loaded
        for row in rows:
            del loaded[row.id]
        self.bytes -= sum([row.size for row in rows])

    def rewind(self, stamp: int) -> None:
        """Drop everything unsent, and read again from it or from `stamp`, whichever is lower."""
        dropped = self._unsent()
        self._keys = {
            key: queue and KeyQueue(queue.unconfirmed, [])
            for key, queue in self._keys.items()
            if not queue or queue.unconfirmed
        }
        self._inbox, self._freed, self.skipped = [], [], {}
        self.unload(dropped)
        self.generation += 1
        self.read_from(min([stamp, *(row.stamp for row in dropped)]) - 1)

    def read_from(self, cursor: int) -> None:
        self.cursor = cursor if self.cursor is None else min(self.cursor, cursor)

    def known(self, cursor: int) -> list[str]:
        """The events above the cursor that need not be read again."""
        self.skipped = {event_id: stamp for event_id, stamp in self.skipped.items() if stamp > cursor}
        # A row that was not overtaken has a higher stamp than all those loaded before it, so the search can end there.
        latest = takewhile(lambda row: row.stamp > cursor or row.overtaken, reversed(self.loaded.values()))
        return [*self.skipped, *[row.id for row in latest if row.stamp > cursor]]

    def in_flight(self, *, before: float = float("inf")) -> list[Row]:
        return [row for row in self.loaded.values() if 0 < row.sent_at < before] if self.unconfirmed else []

    def set_aside(self, stalled: list[Row], place: Callable[[bytes], int], partitions: int) -> None:
        """Skip the keys of the stalled rows' partitions from now on. `place` gives a key's partition."""
        if not self.stuck:
            self._place, self._partitions = place, partitions  # they must not change while keys are being skipped
        found = {self._place(row.key) for row in stalled if row.key is not None} - self.stuck.keys()
        if not found:
            return
        self.stuck.update({partition: [] for partition in found})
        for row in self.in_flight():
            if row.key is not None and (partition := self._place(row.key)) in found:
                self.stuck[partition].append(row)
        self._reread_unsent()

    def is_aside(self, rows: list[Row]) -> bool:
        aside = {row.id for row in chain(*self.stuck.values())}
        return bool(aside) and all(row.id in aside or row.key is None for row in rows)

    def is_wholly_stuck(self) -> bool:
        return 0 < self._partitions == len(self.stuck)

    def resume_partitions(self) -> None:
        """Go back for the skipped keys of each partition that has answered."""
        answered = [partition for partition, rows in self.stuck.items() if not any(row.sent_at for row in rows)]
        for partition in answered:
            del self.stuck[partition]
            self.trouble = self.trouble if self.stuck else None
        if answered and self._skipped_from is not None:
            self.rewind(self._skipped_from)
            self._skipped_from = None

    def reconsider(self, still_open: set[int], now: float) -> None:
        """Go back for the skipped keys if any cancellation has ended. Going back sooner could starve the other keys."""
        if self.cancelling and still_open == self.cancelling.stamps:
            self.cancelling.check_at = now + self._check_every
        elif self.cancelling:
            self.rewind(self.cancelling.lowest_stamp)
            self.cancelling = None

    def load(self) -> tuple[int, int]:
        """The rows and bytes that count against the topic's share of the buffer."""
        aside = [row.size for row in chain(*self.stuck.values()) if row.sent_at]
        return len(self.loaded) - len(aside), self.bytes - sum(aside)

    def is_idle(self, now: float) -> bool:
        return self.cursor is None and not (self.loaded or self.stuck or self.cancelling) and now >= self.isolated_until

    def _unsent(self) -> list[Row]:
        return list(chain(self._inbox, *(queue.waiting for queue in self._keys.values() if queue)))

    def _reread_unsent(self) -> None:
        if stamps := [row.stamp for row in self._unsent()]:
            self.rewind(min(stamps))

    def _without_cancelling(self, rows: list[Row], now: float) -> list[Row]:
        kept = []
        for row in rows:
            if not (row.is_being_cancelled or (self.cancelling and row.key in self.cancelling.keys)):
                kept.append(row)
                continue
            cancelling = self.cancelling or OpenCancellations(set(), set(), row.stamp, now + self._check_every)
            self.cancelling = cancelling
            cancelling.lowest_stamp = min(cancelling.lowest_stamp, row.stamp)
            if row.is_being_cancelled:
                cancelling.stamps.add(row.stamp)
            if row.key is not None:
                cancelling.keys.add(row.key)
            self.skipped[row.id] = row.stamp
        return kept

    def _without_stuck(self, rows: list[Row]) -> list[Row]:
        kept = []
        for row in rows:
            if row.key is None or self._place(row.key) not in self.stuck:
                kept.append(row)
                continue
            self.skipped[row.id] = row.stamp
            if self._skipped_from is None or row.stamp < self._skipped_from:
                self._skipped_from = row.stamp
        return kept

    def _end_flight(self, rows: list[Row], *, confirmed: bool) -> None:
        keys = self._keys
        self.unconfirmed -= len(rows)
        for row in rows:
            row.sent_at = 0
            key = row.key
            if key is None or not (queue := keys.pop(key)):
                continue
            queue.unconfirmed -= 1
            if queue.unconfirmed or queue.waiting:
                keys[key] = queue
            if queue.waiting and not queue.unconfirmed:
                queue.pipelined = confirmed and not row.isolated
                self._freed.append(queue)
