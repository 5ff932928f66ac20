"""The cap on the bytes that a consumer keeps in the parked table. No I/O and no locks.

At the cap, only a partition that has parked at least an equal share of it must wait. The others go on, and may each
still park up to that share, so the table stays under about twice the cap.
"""

from collections import Counter

from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.storage.parked import ParkedSize

Bytes = Counter[PartitionName]


class Quota:
    """The table is measured only now and then. What this process has parked since then is added to the measurement."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.measured = 0
        # Whether to go on measuring. An idle process parks nothing, so under the cap it has no use for the size.
        self.is_needed = True
        self._share = float(limit)
        self._estimate = Bytes()  # the measurement, and everything below
        self._reserved = Bytes()  # by jobs that are parking now
        self._added = Bytes()  # by jobs that have ended since the last measurement began
        self._total = 0

    def room(self, partition: PartitionName) -> float:
        return max(self.limit - self._total, self._share - self._estimate[partition])

    @property
    def is_full_by_estimate(self) -> bool:
        """What was added is overestimated, so a measurement may find room."""
        return self.measured < self.limit <= self._total and bool(self._added)

    def reserve(self, sizes: Bytes) -> None:
        self._reserved += sizes
        self._estimate += sizes
        self._total += sizes.total()

    def spend(self, reserved: Bytes) -> None:
        self._reserved -= reserved
        self._added += reserved

    def begin_measuring(self) -> None:
        self._added = Bytes()

    def end_measuring(self, size: ParkedSize) -> None:
        self.measured, self._share = size.bytes.total(), self.limit / max(size.partitions, len(size.bytes), 1)
        self._estimate = size.bytes + self._reserved + self._added
        self._total = self._estimate.total()
        self.is_needed = self._total >= self.limit or self._total > self.measured
