"""An event on its way through this process."""

from typing import TYPE_CHECKING

import msgspec

from outbox.consumers.handlers import Handler
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.retry import History

if TYPE_CHECKING:
    from outbox.consumers.scheduling.partitions import Partition

OVERHEAD = 1400  # about what its objects take in memory, besides the message's own bytes


class Delivery(msgspec.Struct, eq=False, gc=False):
    """Thousands wait in memory, long enough to set off full garbage collections, so the collector does not track it.

    A cycle through it would therefore never be freed: its partition must not refer back to it.
    """

    envelope: Envelope
    handler: Handler
    partition: "Partition"
    weight: int
    crashes: int = 0  # how many calls with it began and never ended
    parked: bool = False  # whether it came from the parked table, not from Kafka
    history: History = History()
    error: str | None = None  # of the last attempt
    last_loaded: bool = False  # of its lane's parked events, so the lane must be looked at again after it
    batch_limit: int = 1 << 30  # halves whenever a batch with it fails

    @classmethod
    def of(cls, envelope: Envelope, handler: Handler, partition: "Partition") -> "Delivery":
        return cls(envelope, handler, partition, OVERHEAD + envelope.size, partition.crashes.get(envelope.offset, 0))
