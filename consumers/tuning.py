"""The sizes and times that shape a running consumer. They are not settings: only tests pass other values."""

import time
from dataclasses import dataclass

from outbox.maintenance.thread import PRUNE_EVERY
from outbox.monitoring import liveness
from outbox.pacing import Clock


@dataclass(frozen=True, kw_only=True)
class Tuning:
    clock: Clock = time.monotonic
    livez_patience: float = liveness.STALLED_AFTER
    prune_every: float = PRUNE_EVERY
    buffer_bytes: int = 32_000_000  # of unfinished events from Kafka, over all partitions
    # Of parked events in memory. Each handler has its own room, so a paused one's retries do not keep out another's.
    retry_bytes_per_handler: int = 4_000_000
    longest_probe_seconds: float = 5.0  # between the calls that test whether an open breaker can close
    save_seconds: float = 1.0  # between writes of the positions
    verified_for: float = 1.0  # seconds after a check of a partition's log, in which its messages need no other
    quiet_check_seconds: float = 15.0  # between checks of a partition that sends nothing
    awaiting_seconds: float = 300.0  # the longest that an event waits for a newer process, which handles its type
