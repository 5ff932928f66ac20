"""The relay's clock, and the limits and intervals that its parts share or that tests change. Times are in seconds."""

import time
from dataclasses import dataclass

from outbox.db.connection import DatabaseConnection
from outbox.maintenance.thread import PRUNE_EVERY
from outbox.monitoring import liveness
from outbox.pacing import Clock, Pacer


@dataclass(frozen=True)
class Tuning:
    clock: Clock = time.monotonic  # decides what is due. Threads still wait in real time
    connection_class: type[DatabaseConnection] = DatabaseConnection

    buffer_rows: int = 16_000  # the most in memory, shared equally by the topics that have work
    buffer_bytes: int = 12_000_000
    page_rows: int = 2_000  # the most that one query returns, so that a fresh event never waits long behind it
    page_bytes: int = 3_000_000
    long_page_rows: int = 4_000  # in place of page_rows, where every query is slow however little it returns
    slow_query: float = 0.001  # which is so if even the quickest took this long

    awake_for: float = 0.01  # how long after the last commit the reader polls, before it sleeps until it is notified
    longest_sleep: float = 1.0
    sample_every: float = 0.05  # between reads of pg_locks, which briefly lock every backend's own table of locks
    check_cancellations_every: float = 0.5
    timers_rest: float = 1.0  # the longest between two looks for delayed events that are due
    timers_sample_every: float = 1.0  # while delayed events are falling due, and otherwise a tenth as often
    rescan_every: float = 30.0

    describe_every: float = 5.0  # between questions to Kafka about a topic that has events
    transactions_patience: float = 10.0  # for a first transaction, after which fenced topics are sent without any
    fencing_patience: float = 2.0  # for Kafka to end an earlier relay's transaction
    retry_fencing_every: float = 30.0

    # For so long the active relay must be unable to publish while a standby is able, before it hands over. When Kafka
    # stops or starts for all, the relays notice and report that some seconds apart, and this has to be longer.
    hand_over_after: float = 8.0
    prune_every: float = PRUNE_EVERY

    database_patience: float = 120.0  # for a server that keeps the connection open and never answers
    kafka_patience: float = 300.0  # without a delivery report, after which the producer itself is suspected
    livez_patience: float = liveness.STALLED_AFTER

    def rescans(self) -> Pacer:
        """Says when to read a queue from its start, for rows that have appeared below a watermark, as in a restore.

        While any old snapshot is open such a scan walks every deleted row, so it gets a thousandth of the time at most.
        """
        pacer = Pacer(self.rescan_every, share=0.001, clock=self.clock)
        pacer.ran(self.clock(), 0)  # the first ordinary scan starts from the beginning anyway
        return pacer
