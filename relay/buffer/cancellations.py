"""The keys of one topic that wait for a cancellation to commit or roll back. No I/O and no locks."""

from dataclasses import dataclass, field

from outbox.relay.buffer.row import Row


@dataclass
class OpenCancellations:
    lowest_stamp: int  # of all the rows that have been skipped
    check_at: float  # when to ask PostgreSQL again
    stamps: set[int] = field(default_factory=set)  # of the events being cancelled
    keys: set[bytes] = field(default_factory=set)

    def add(self, row: Row) -> None:
        """Note a row that is skipped, because it or an earlier event of its key is being cancelled."""
        self.lowest_stamp = min(self.lowest_stamp, row.stamp)
        if row.is_being_cancelled:
            self.stamps.add(row.stamp)
        if row.key is not None:
            self.keys.add(row.key)
