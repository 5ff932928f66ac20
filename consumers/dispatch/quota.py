"""The cap on the bytes that a consumer keeps in the parked table. No I/O and no locks."""


class Quota:
    """The table is measured only now and then. What this process has parked since then is added to the measurement."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.measured = 0
        self._reserved = 0  # by jobs that are parking now
        self._added = 0  # by jobs that have ended since the last measurement began
        self._added_earlier = 0  # by jobs that ended before the measurement in progress, which will include it

    @property
    def room(self) -> int:
        return self.limit - self.measured - self._reserved - self._added - self._added_earlier

    @property
    def is_full_by_estimate(self) -> bool:
        """What was added is overestimated, so a measurement may find room."""
        return self.room <= 0 and self._added > 0 and self.measured < self.limit

    def reserve(self, size: int) -> None:
        self._reserved += size

    def spend(self, reserved: int) -> None:
        self._reserved -= reserved
        self._added += reserved

    def begin_measuring(self) -> None:
        self._added_earlier, self._added = self._added_earlier + self._added, 0

    def end_measuring(self, measured: int) -> None:
        self.measured, self._added_earlier = measured, 0
