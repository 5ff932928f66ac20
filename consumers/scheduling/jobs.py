"""What the dispatcher gives a worker, and what it gets back."""

from typing import Literal

import msgspec

from outbox.consumers.handlers import Handler
from outbox.consumers.retry import History
from outbox.consumers.scheduling.delivery import Delivery

Verdict = Literal["run", "cancelled", "done", "parked", "held", "expired"]  # as the SQL function claim() defines them


class Job(msgspec.Struct, frozen=True, eq=False):
    """One call of a handler."""

    handler: Handler
    deliveries: tuple[Delivery, ...]
    alone: bool = False  # its event may have killed a process, so nothing else runs beside it
    probe: bool = False  # the handler's breaker is open, and this call tests whether it can close
    tracked: bool = False  # the crash detector writes the call down before it is made

    @property
    def instance(self) -> str | None:
        """Of the database, which is the same for all partitions that the dispatcher has at one time."""
        return self.deliveries[0].partition.instance


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    """Unless it says `again`, every event of the job is now processed or parked."""

    verdicts: tuple[Verdict, ...] = ()  # one for each event, if the attempt did not fail
    called: int = 0  # how many events reached the handler
    seconds: float = 0  # in the handler
    transaction_seconds: float | None = None  # from the claim on, if the handler failed in a transaction

    error: BaseException | None = None  # what the application's code raised
    listener_errors: tuple[BaseException, ...] = ()  # what its commit listeners raised, after the events were processed
    lost_database: bool = False  # its connection broke, or its time ran out while the server was not answering
    outage: BaseException | None = None  # what one of our own statements raised, because PostgreSQL is away
    is_another_instance: bool = False  # the database may have gone back, so the job's partitions must be loaded again

    again: bool = False  # the events go back to the head of their lanes in memory, and use no attempt
    split: bool = False  # and come back in batches of half the size
    history: History | None = None  # the first event's, if it has changed

    # The lanes whose parked head has failed or is not due. What was loaded behind it is dropped, to be loaded again.
    stale_lanes: frozenset[int] = frozenset()
    attempts_used: int = 0
    dead_letters: int = 0
