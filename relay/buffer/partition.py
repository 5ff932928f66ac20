"""One partition's chunks, and which of them may be sent now. This is what keeps each key's order. No I/O and no locks.

A broker writes a producer's messages in order, or stops at the first gap. But it checks for gaps only once it has
accepted something from that producer on that partition. So a partition first sends a single event. After Kafka has
confirmed that one, the partition is pipelined: any number of its events may be in flight.

A partition changes to another producer only when it has nothing in flight.
"""

import math
from collections import deque

from outbox.relay.buffer.chunk import Chunk, Route

PIPELINED_FOR = 1.0  # seconds with nothing in flight, after which we allow for the broker having forgotten the producer


class PartitionQueue:
    def __init__(self) -> None:
        self.waiting: deque[Chunk] = deque()
        self.in_flight: list[Chunk] = []
        self.refused: list[Chunk] = []  # not yet in the held table, where they will hold their keys. So all keys wait
        self.stalls = 0  # how often in a row it has been stuck
        self.pipelined_on: Route | None = None
        self._confirmed_at = -math.inf

    def take(self, route: Route, now: float) -> list[Chunk]:
        """The chunks to send now, in order. They are in flight until `confirm` or `forget`."""
        if self.refused or not self.waiting:
            return []
        if route == self.pipelined_on and (self.in_flight or now < self._confirmed_at + PIPELINED_FOR):
            taken = list(self.waiting)
            self.waiting.clear()
        elif self.in_flight:
            return []
        else:
            self.pipelined_on = None
            taken = self._take_singly(self._distinct_keys() if route.is_isolated else 1)
        self.in_flight += taken
        return taken

    def confirm(self, chunk: Chunk, now: float) -> None:
        self.in_flight.remove(chunk)
        self.pipelined_on = None if chunk.route.is_isolated else chunk.route
        self._confirmed_at, self.stalls = now, 0

    def forget(self, chunk: Chunk) -> None:
        """It may or may not have reached Kafka, and no report of it will come."""
        self.in_flight.remove(chunk)
        self.pipelined_on = None

    def take_expired(self, now: float) -> list[Chunk]:
        """Take out the waiting rows whose deadline has passed."""
        expired, kept = [], deque[Chunk]()
        for chunk in self.waiting:
            if chunk.expires_at > now:
                kept.append(chunk)
                continue
            expired.append(chunk.part([row for row in chunk.rows if row.has_expired(now)]))
            if rest := [row for row in chunk.rows if not row.has_expired(now)]:
                kept.append(chunk.part(rest))
        self.waiting = kept
        return expired

    def _distinct_keys(self) -> int:
        """How many rows come before any key repeats. An isolated producer keeps no order, so it gets only those."""
        keys, rows = set(), self.waiting[0].rows
        for count, row in enumerate(rows):
            if row.key is not None and row.key in keys:
                return count
            keys.add(row.key)
        return len(rows)

    def _take_singly(self, count: int) -> list[Chunk]:
        first = self.waiting.popleft()
        if rest := first.rows[count:]:
            self.waiting.appendleft(first.part(rest))
        return [first.part([row]) for row in first.rows[:count]]
