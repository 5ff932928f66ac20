"""What the checks of one audit share."""

from collections.abc import Callable
from dataclasses import dataclass

from outbox.console.audit.report import AuditReport
from outbox.console.audit.scratch import Scratch
from outbox.db.connection import DatabaseConnection

Progress = Callable[[int, int], object]


@dataclass(frozen=True)
class AuditTuning:
    """How much is read at a time, which bounds the memory and the length of each transaction."""

    table_rows: int = 20_000  # from PostgreSQL
    scratch_rows: int = 5000  # from the scratch file, and so for each query that confirms or repairs them
    page_messages: int = 5000  # from Kafka. Each page costs a query for each consumer.
    page_bytes: int = 4_000_000
    poll_messages: int = 500  # few enough to be opened while they are in the processor's cache


@dataclass
class AuditContext:
    connection: DatabaseConnection  # each of its calls is one short transaction
    scratch: Scratch
    report: AuditReport
    since: int  # in microseconds since 1970, as `began` is. 0 for everything.
    began: int  # on the database's clock. What is recorded or sent later is left to the next audit.
    strict_order: bool
    tuning: AuditTuning
