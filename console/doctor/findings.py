"""What a check has to say."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from outbox.db import database
from outbox.errors import OutboxError, sqlstate

Status = Literal["ok", "warning", "failure", "could-not-check"]


@dataclass(frozen=True)
class Finding:
    status: Status
    message: str
    fix: str | None = None
    commands: tuple[str, ...] = ()  # SQL, which ends in a semicolon, or lines for a shell
    check: str = ""


Findings = Iterator[Finding]


class Unchecked(OutboxError):
    """A check lacks something that another check reports on."""


def ok(message: str) -> Finding:
    """What a check says last. It is shown only if the check has found nothing else."""
    return Finding("ok", message)


def warning(message: str, fix: str, *commands: str) -> Finding:
    return Finding("warning", message, fix, commands)


def failure(message: str, fix: str, *commands: str) -> Finding:
    return Finding("failure", message, fix, commands)


def unchecked(error: BaseException, subject: str = "") -> Finding:
    fixes = {
        "42501": "Run the doctor as the operator's role. `outbox grants --operator ROLE` prints what that needs.",
        "42P01": "Mend the schema first.",
        "42883": "Mend the schema first.",
        "3F000": "Mend the schema first.",
        "57014": "Try again, or give a longer --timeout.",
    }
    reason = database.describe(error).rstrip(".")
    return Finding("could-not-check", f"{subject}: {reason}." if subject else f"{reason}.", fixes.get(sqlstate(error)))
