"""The sizes and times that shape a running consumer. They are not settings: only tests pass other values."""

import time
from dataclasses import dataclass

from outbox.monitoring import liveness
from outbox.pacing import Clock


@dataclass(frozen=True, kw_only=True)
class Tuning:
    clock: Clock = time.monotonic
    livez_patience: float = liveness.STALLED_AFTER
    buffer_bytes: int = 32_000_000  # of unfinished events from Kafka, over all partitions
    # Of parked events in memory. Each handler has its own room, so a paused one's retries do not keep out another's.
    retry_bytes_per_handler: int = 4_000_000
    longest_probe_seconds: float = 5.0  # between the calls that test whether an open breaker can close
