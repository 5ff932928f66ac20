"""The unit in which the relay keeps track of events, so that its bookkeeping costs nothing for each single one."""

import math
from typing import NamedTuple

from outbox.relay.buffer.destination import Destination
from outbox.relay.buffer.row import Row

LARGE = 10_000  # bytes in a row
ISOLATED = 0  # as a route's batch_bytes


class Route(NamedTuple):
    """Which producer sends a chunk. Kafka keeps no order between two producers."""

    is_fenced: bool
    batch_bytes: int

    @property
    def is_isolated(self) -> bool:
        """It puts one event in each request, so that a broker's refusal is known to be about that event."""
        return self.batch_bytes == ISOLATED


def batch_bytes_within(limit: int) -> int:
    """A power of two. Each size of batch takes a producer of its own, so there must be few sizes."""
    return 1 << (max(1, limit).bit_length() - 1)


class Chunk:
    """Rows of one page that go to one partition, in stamp order. They are sent, confirmed and marked together."""

    # These are set when a publisher takes it.
    route: Route
    destination: Destination
    sent_at: float

    def __init__(self, topic: str, partition: int, rows: list[Row]) -> None:
        self.topic, self.partition, self.rows = topic, partition, rows
        self.size = sum([row.size for row in rows])
        self.has_large_rows = self.size > LARGE * len(rows)  # its bytes stop counting before it is marked
        self.expires_at = min([row.expires_at for row in rows if row.expires_at is not None], default=math.inf)

    def part(self, rows: list[Row]) -> "Chunk":
        return Chunk(self.topic, self.partition, rows)
