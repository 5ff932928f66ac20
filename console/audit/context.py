"""What the checks of one audit share."""

from collections.abc import Callable
from dataclasses import dataclass

from outbox.console.audit.report import AuditReport
from outbox.console.audit.scratch import Scratch
from outbox.db.connection import DatabaseConnection

Progress = Callable[[int, int], object]


@dataclass
class AuditContext:
    connection: DatabaseConnection  # each of its calls is one short transaction
    scratch: Scratch
    report: AuditReport
    since: int  # 0 for everything
    began: int  # on the database's clock. What is recorded or sent later is left to the next audit.
    strict_order: bool
