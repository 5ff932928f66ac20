"""One topic's events in memory, and which of them may be sent now. No I/O and no locks.

Two rules keep a key's order:

- A key has one run of events in flight at a time, and the first run is a single event. A broker checks a producer's
  sequence numbers only once it has accepted something from it on that partition. After that acknowledgement a whole
  run is safe, and may grow while it is in flight: it lands in order or stops at the first gap.
- When an event has to be dropped from memory, so is every unsent event of its topic, and reading starts again below
  it. The pending table is the only queue that retries.
"""

from collections.abc import Callable
from itertools import chain, takewhile
from operator import attrgetter

import msgspec

from outbox.relay.buffer.row import Row

ISOLATED_SECONDS = 5.0
DOUBT_SECONDS = 0.5
LARGE = 10_000
TAKE_ROWS = 250  # of those newly read. Between takes the publisher hears reports, and lets the other threads run
_HOLD = attrgetter("hold")


class KeyQueue(msgspec.Struct, gc=False):
    """A key with more than one event in flight or waiting."""

    flying: int
    waiting: list[Row]
    pipelined: bool = False


class Doubt(msgspec.Struct):
    """Keys that are left in the database for a while, because one of their events is being cancelled."""

    keys: set[bytes]
    stamps: set[int]  # of the events being cancelled
    lowest_stamp: int  # of all that have been passed over
    examine_at: float


class TopicBuffer:
    def __init__(self, name: str, highest: int = 0) -> None:
        self.name = name
        self.highest = highest  # no relay has read a higher stamp of this topic
        self.cursor: int | None = None  # read above this stamp; None while there is nothing known to read
        self.generation = 0  # a page that was asked for in an earlier one is void
        self.loaded: dict[str, Row] = {}  # read, and not yet moved out of the pending table
        self.bytes = 0
        self.flying = 0
        self.paused_until = 0.0
        self.isolated_until = 0.0  # until then, events go one to a request, so that a refusal names its culprit
        self.failures = 0
        self.trouble: str | None = None
        self.warned_at = float("-inf")
        self.stuck: dict[int, list[Row]] = {}  # by partition, the rows whose acknowledgement will show it is back
        self.skipped: dict[str, int] = {}  # stamps of the stuck or doubted keys' rows that the cursor has yet to pass
        self._place: Callable[[bytes], int] = hash
        self._partitions = 0
        self._skipped_from: int | None = None
        self.doubt: Doubt | None = None
        self._inbox: list[Row] = []
        self._lanes: dict[bytes, KeyQueue | None] = {}  # None for a single event in flight
        self._freed: list[KeyQueue] = []

    def admit(self, rows: list[Row], now: float) -> None:
        """Take rows in stamp order."""
        for row in takewhile(lambda row: row.stamp <= self.highest, rows):
            row.overtaken = True
        self.highest = max(self.highest, rows[-1].stamp if rows else 0)
        if self.doubt or any(map(_HOLD, rows)):
            rows = self._without_doubted(rows, now)
        if self.stuck:
            rows = self._without_stuck(rows)
        self.loaded.update([(row.id, row) for row in rows])
        self.bytes += sum([row.size for row in rows])
        self._inbox += rows

    def take(self, now: float) -> list[Row]:
        """The rows to send now, in order. They count as in flight until acknowledged, abandoned or withdrawn."""
        if not (self._inbox or self._freed):
            return []
        isolated, lanes = now < self.isolated_until, self._lanes
        batch: list[Row] = []
        for run in self._freed:
            run.pipelined = run.pipelined and not isolated
            run.flying = len(run.waiting) if run.pipelined else 1
            batch += run.waiting[: run.flying]
            del run.waiting[: run.flying]
        for row in self._inbox[:TAKE_ROWS]:
            key = row.key
            if key is None:
                batch.append(row)
            elif key not in lanes:
                lanes[key] = None
                batch.append(row)
            elif not (lane := lanes[key]):
                lanes[key] = KeyQueue(1, [row])
            elif lane.pipelined and not (lane.waiting or isolated):
                lane.flying += 1
                batch.append(row)
            else:
                lane.waiting.append(row)
        del self._inbox[:TAKE_ROWS]
        self._freed = []
        for row in batch:
            row.sent_at, row.isolated = now, isolated
        self.flying += len(batch)
        return batch

    def untaken(self) -> int:
        return len(self._inbox)

    def acknowledge(self, rows: list[Row]) -> None:
        """Kafka has these. They stay loaded, so that they are not read again, until they are marked."""
        self._land(rows, confirmed=True)
        for row in rows:
            if row.size > LARGE:  # its room need not wait for the mark
                self.bytes -= row.size
                row.size, row.key = 0, None
        self.failures = 0
        if not self.stuck:
            self.trouble = None

    def withdraw(self, rows: list[Row]) -> None:
        """Taken rows that will never be sent. Their keys move on, and they stay loaded until they are held."""
        self._land(rows, confirmed=False)

    def stop_pipelining(self) -> None:
        """The producer is a new one, which no broker has seen: each key starts again with a single event."""
        for lane in filter(None, self._lanes.values()):
            lane.pipelined = False

    def abandon(self, rows: list[Row]) -> None:
        """Drop rows that were in flight, to be read and sent again."""
        self._land(rows, confirmed=False)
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
        self._lanes = {
            key: lane and KeyQueue(lane.flying, []) for key, lane in self._lanes.items() if not lane or lane.flying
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
        # A row that was not overtaken has a higher stamp than all those loaded before it.
        latest = takewhile(lambda row: row.stamp > cursor or row.overtaken, reversed(self.loaded.values()))
        return [*self.skipped, *[row.id for row in latest if row.stamp > cursor]]

    def in_flight(self, *, before: float = float("inf")) -> list[Row]:
        return [row for row in self.loaded.values() if 0 < row.sent_at < before] if self.flying else []

    def set_aside(self, stalled: list[Row], place: Callable[[bytes], int], partitions: int) -> None:
        """Leave the keys of the stalled rows' partitions in the database, so that they cannot crowd out the others."""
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

    def reconsider(self, still_doubtful: set[int], now: float) -> None:
        """Go back for the doubted keys if any cancellation has ended. Going back sooner could starve the other keys."""
        if self.doubt and still_doubtful == self.doubt.stamps:
            self.doubt.examine_at = now + DOUBT_SECONDS
        elif self.doubt:
            self.rewind(self.doubt.lowest_stamp)
            self.doubt = None

    def load(self) -> tuple[int, int]:
        """The rows and bytes that count against the topic's share of the buffer."""
        aside = [row.size for row in chain(*self.stuck.values()) if row.sent_at]
        return len(self.loaded) - len(aside), self.bytes - sum(aside)

    def is_idle(self, now: float) -> bool:
        return self.cursor is None and not (self.loaded or self.stuck or self.doubt) and now >= self.isolated_until

    def _unsent(self) -> list[Row]:
        return list(chain(self._inbox, *(lane.waiting for lane in self._lanes.values() if lane)))

    def _reread_unsent(self) -> None:
        if stamps := [row.stamp for row in self._unsent()]:
            self.rewind(min(stamps))

    def _without_doubted(self, rows: list[Row], now: float) -> list[Row]:
        kept = []
        for row in rows:
            if not (row.hold or (self.doubt and row.key in self.doubt.keys)):
                kept.append(row)
                continue
            doubt = self.doubt = self.doubt or Doubt(set(), set(), row.stamp, now + DOUBT_SECONDS)
            doubt.lowest_stamp = min(doubt.lowest_stamp, row.stamp)
            if row.hold:
                doubt.stamps.add(row.stamp)
            if row.key is not None:
                doubt.keys.add(row.key)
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

    def _land(self, rows: list[Row], *, confirmed: bool) -> None:
        lanes = self._lanes
        self.flying -= len(rows)
        for row in rows:
            row.sent_at = 0
            key = row.key
            if key is None or not (lane := lanes.pop(key)):
                continue
            lane.flying -= 1
            if lane.flying or lane.waiting:
                lanes[key] = lane
            if lane.waiting and not lane.flying:
                lane.pipelined = confirmed and not row.isolated
                self._freed.append(lane)
