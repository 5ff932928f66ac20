"""One topic's events in memory, and where reading goes on. No I/O and no locks.

A page's rows are admitted as one chunk for each partition. A chunk waits, is taken by a publisher, is in flight until
Kafka confirms it, and is unloaded once it has been marked as sent.

When a chunk has to be sent again, every waiting row of its topic is dropped with it, and reading starts again below
them. So the pending table is the only queue that retries, and it gives the events back in order.

Two kinds of row are skipped, which leaves them in the database so that they cannot crowd out the others: those of a
partition that is stuck, and those of a key with an event that an open transaction is cancelling.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from operator import attrgetter

from outbox import backoff
from outbox.relay.buffer.cancellations import OpenCancellations
from outbox.relay.buffer.chunk import ISOLATED, Chunk, Route, batch_bytes_within
from outbox.relay.buffer.destination import Destination
from outbox.relay.buffer.partition import PIPELINED_FOR, PartitionQueue
from outbox.relay.buffer.row import Row

UNPLACED = -1  # the partition of every row, until Kafka has said how many partitions there are
ISOLATED_SECONDS = 5.0  # after a failure, for which the topic sends one event to a request


class TopicBuffer:
    def __init__(self, name: str, destination: Destination | None, highest: int) -> None:
        self.name, self.destination = name, destination
        self.highest = highest  # no relay has read a higher stamp of this topic
        self.cursor: int | None = None  # read above this stamp; None while there is nothing known to read
        self.has_backlog = False  # its last page was full
        self.generation = 0  # rises when the cursor moves back, which voids any page that has been asked for already
        self.rows = self.bytes = 0  # read, and not yet moved out of the pending table
        self.skipped: dict[str, int] = {}  # the stamps of skipped rows that the cursor has yet to pass, by id
        self.stuck: dict[int, float] = {}  # by partition, the earliest time to try it again
        self.cancelling: OpenCancellations | None = None
        self.is_suspended = False  # nothing is sent, because the number of partitions is about to change
        self.paused_until = 0.0  # nothing is read, because Kafka has refused the topic
        self.trouble: str | None = None
        self._queues: defaultdict[int, PartitionQueue] = defaultdict(PartitionQueue)
        self._has_waiting: set[int] = set()  # the partitions that may have chunks waiting
        self._out: set[Chunk] = set()  # loaded and no longer waiting: in flight, confirmed, refused or expired
        self._skipped_from = math.inf  # the lowest stamp that was skipped for a stuck partition
        self._next_deadline = math.inf  # no waiting row expires before this
        self._isolated_until = self._confirmed_at = -math.inf
        self._batch_cap = math.inf  # learnt from refusals, where the topic's own limit could not be read
        self._failures = 0

    # Reading

    def admit(self, rows: list[Row], check_cancellations_at: float) -> None:
        """Take a page's rows, in stamp order."""
        for row in takewhile(lambda row: row.stamp <= self.highest, rows):
            row.overtaken = True
        self.highest = max(self.highest, rows[-1].stamp if rows else 0)
        if self.cancelling or any(map(attrgetter("is_being_cancelled"), rows)):
            rows = [row for row in rows if not self._skip_if_cancelling(row, check_cancellations_at)]
        self._place(rows)

    def read_from(self, cursor: int) -> None:
        self.cursor = cursor if self.cursor is None else min(self.cursor, cursor)

    def go_back_to(self, stamp: int) -> None:
        self.generation += 1
        self.read_from(stamp - 1)

    def rewind(self, stamp: int) -> None:
        """Drop every waiting row, and read again from the first of them or from `stamp`, whichever is lower."""
        dropped = self._drop_waiting(self._queues.values())
        self.skipped = {}
        self.go_back_to(min([stamp, *(chunk.rows[0].stamp for chunk in dropped)]))

    def known(self, cursor: int) -> list[str]:
        """The events above the cursor that need not be read again."""
        self.skipped = {event_id: stamp for event_id, stamp in self.skipped.items() if stamp > cursor}
        loaded = [*self._out, *(chunk for number in self._has_waiting for chunk in self._queues[number].waiting)]
        ids = list(self.skipped)
        for chunk in loaded:
            if chunk.rows[-1].stamp > cursor:
                ids += [row.id for row in takewhile(lambda row: row.stamp > cursor, reversed(chunk.rows))]
        return ids

    def load(self) -> tuple[int, int]:
        """The rows and bytes that count against the topic's share of the buffer. A stuck partition's do not."""
        aside = [chunk for number in self.stuck for chunk in self._queues[number].in_flight]
        return self.rows - sum(len(chunk.rows) for chunk in aside), self.bytes - sum(chunk.size for chunk in aside)

    def is_wholly_stuck(self) -> bool:
        return self.destination is not None and len(self.stuck) >= self.destination.partitioning.partitions

    def is_idle(self, now: float) -> bool:
        """Whether nothing would be lost by forgetting this object."""
        has_work = self.cursor is not None or self.rows or self.stuck or self.cancelling or self.is_suspended
        return not has_work and now >= max(self._isolated_until, self._confirmed_at + PIPELINED_FOR)

    # Sending

    def use(self, destination: Destination) -> None:
        """If it has another number of partitions, the topic must be at rest."""
        before = self.destination and self.destination.partitioning.partitions
        self.destination, self.is_suspended = destination, False
        if before is None:
            self.trouble = None
        if before != destination.partitioning.partitions:
            self._resume(list(self.stuck))
            waiting = [row for chunk in self._drop_waiting(self._queues.values()) for row in chunk.rows]
            self._place(sorted(waiting, key=attrgetter("stamp")))

    def take(self, now: float, *, is_fenced: bool) -> list[Chunk]:
        if not (self._has_waiting and self.destination) or self.is_suspended:
            return []
        batch_bytes = int(min(self.destination.batch_bytes, self._batch_cap))
        route = Route(is_fenced, ISOLATED if now < self._isolated_until else batch_bytes)
        taken = [chunk for number in self._has_waiting for chunk in self._queues[number].take(route, now)]
        self._has_waiting = {number for number in self._has_waiting if self._queues[number].waiting}
        for chunk in taken:
            chunk.route, chunk.destination, chunk.sent_at = route, self.destination, now
        self._out.update(taken)
        return taken

    def take_expired(self, now: float) -> list[Chunk]:
        """The waiting rows whose deadline has passed. They stay loaded until they are in the held table."""
        if now < self._next_deadline:
            return []
        expired = [chunk for queue in self._queues.values() for chunk in queue.take_expired(now)]
        left = (chunk.expires_at for queue in self._queues.values() for chunk in queue.waiting)
        self._next_deadline = min(left, default=math.inf)
        self._out.update(expired)
        return expired

    def in_flight(self) -> list[Chunk]:
        return [chunk for queue in self._queues.values() for chunk in queue.in_flight]

    def is_at_rest(self) -> bool:
        """Whether keys can change partitions. A refused event holds its key only by stopping its own partition."""
        return not any(queue.in_flight or queue.refused for queue in self._queues.values())

    def confirm(self, chunk: Chunk, now: float) -> None:
        """Kafka has it. It stays loaded, so that it is not read again, until it is marked."""
        self._queues[chunk.partition].confirm(chunk, now)
        self._confirmed_at, self._failures = now, 0
        self.trouble = self.trouble if self.stuck else None
        if chunk.has_large_rows:  # its room is freed now, or few large events could be in flight
            self.bytes, chunk.size = self.bytes - chunk.size, 0

    def unload(self, chunk: Chunk) -> None:
        """It has left the pending table. If it was refused, its key's later rows are read again, and found held."""
        self._out.remove(chunk)
        self.rows, self.bytes = self.rows - len(chunk.rows), self.bytes - chunk.size
        if chunk in (refused := self._queues[chunk.partition].refused):
            refused.remove(chunk)
            self.rewind(chunk.rows[0].stamp)

    # Failures

    def retry(self, chunk: Chunk) -> None:
        """Drop a chunk that was in flight, to be read and sent again."""
        self._queues[chunk.partition].forget(chunk)
        self.unload(chunk)
        self.rewind(chunk.rows[0].stamp)

    def abandon(self, route: Route) -> None:
        """That route's producer has been discarded, and no broker has seen the next one."""
        for queue in self._queues.values():
            if queue.pipelined_on == route:
                queue.pipelined_on = None
        for chunk in self.in_flight():
            if chunk.route == route:
                self.retry(chunk)

    def refuse(self, chunk: Chunk) -> None:
        """Its one event is to be a dead letter."""
        queue = self._queues[chunk.partition]
        queue.forget(chunk)
        queue.refused.append(chunk)

    def isolate(self, now: float) -> None:
        self._isolated_until = max(now, self.paused_until) + ISOLATED_SECONDS

    def shrink_batches(self, refused: Chunk) -> bool:
        """A batch of this chunk was too large. Returns False if smaller batches would not help."""
        smaller = batch_bytes_within(refused.route.batch_bytes // 3)
        helps = len(refused.rows) > 1 and max(row.size for row in refused.rows) < smaller
        if helps:
            self._batch_cap = min(self._batch_cap, smaller)
        return helps

    def pause(self, trouble: str, now: float) -> None:
        """Kafka has refused the topic. Each time in a row, it waits longer."""
        if now >= self.paused_until:
            self._failures += 1
            self.paused_until, self.trouble = now + backoff.delay(self._failures, 0.25, 4), trouble

    def set_aside(self, partition: int, now: float, *, is_fenced: bool) -> None:
        """Skip a partition's rows, until what it has in flight is confirmed.

        A transaction cannot be kept open for that, so a fenced partition is tried again after a time.
        """
        queue = self._queues[partition]
        queue.stalls += 1
        self.stuck[partition] = now + backoff.delay(queue.stalls, 1, 15) if is_fenced else now
        self.trouble = f"Kafka is not confirming writes to partition {', '.join(map(str, sorted(self.stuck)))}"
        for chunk in self._drop_waiting([queue]):
            self._skip_stuck(chunk.rows)

    def resume_partitions(self, now: float) -> None:
        leaderless = self.destination.leaderless if self.destination else frozenset()
        due = (number for number, at in self.stuck.items() if now >= at and number not in leaderless)
        self._resume([number for number in due if not self._queues[number].in_flight])

    def reconsider(self, still_open: set[int], check_again_at: float) -> None:
        """Go back for the skipped keys if any cancellation has ended. Going back sooner could starve the other keys."""
        if self.cancelling and still_open == self.cancelling.stamps:
            self.cancelling.check_at = check_again_at
        elif self.cancelling:
            self.rewind(self.cancelling.lowest_stamp)
            self.cancelling = None

    def _place(self, rows: list[Row]) -> None:
        for number, placed in self._by_partition(rows).items():
            if number in self.stuck:
                self._skip_stuck(placed)
                continue
            chunk = Chunk(self.name, number, placed)
            self._queues[number].waiting.append(chunk)
            self._has_waiting.add(number)
            self.rows, self.bytes = self.rows + len(placed), self.bytes + chunk.size
            self._next_deadline = min(self._next_deadline, chunk.expires_at)

    def _by_partition(self, rows: list[Row]) -> dict[int, list[Row]]:
        if not (rows and self.destination):
            return {UNPLACED: rows} if rows else {}
        partitioner, count = self.destination.partitioning.partitioner, self.destination.partitioning.partitions
        for_keyless = (self.stuck and [number for number in range(count) if number not in self.stuck]) or range(count)
        found = defaultdict(list)
        for row in rows:
            found[random.choice(for_keyless) if row.key is None else partitioner(row.key, count)].append(row)
        return found

    def _drop_waiting(self, queues: Iterable[PartitionQueue]) -> list[Chunk]:
        dropped: list[Chunk] = []
        for queue in queues:
            dropped += queue.waiting
            queue.waiting.clear()
        self.rows -= sum(len(chunk.rows) for chunk in dropped)
        self.bytes -= sum(chunk.size for chunk in dropped)
        return dropped

    def _skip_stuck(self, rows: list[Row]) -> None:
        self.skipped.update({row.id: row.stamp for row in rows})
        self._skipped_from = min(self._skipped_from, rows[0].stamp)

    def _resume(self, partitions: list[int]) -> None:
        """Go back for the rows that were skipped. Those of partitions that are still stuck will be skipped again."""
        for number in partitions:
            del self.stuck[number]
        if partitions and self._skipped_from < math.inf:
            self.rewind(int(self._skipped_from))
            self._skipped_from = math.inf

    def _skip_if_cancelling(self, row: Row, check_at: float) -> bool:
        if not (row.is_being_cancelled or (self.cancelling and row.key in self.cancelling.keys)):
            return False
        self.cancelling = self.cancelling or OpenCancellations(row.stamp, check_at)
        self.cancelling.add(row)
        self.skipped[row.id] = row.stamp
        return True
