"""The lasting log of who did what. Nothing updates or prunes it, so no entry may hold a payload or a key."""

import getpass
import socket
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from outbox.consumers.storage.store import as_json
from outbox.db.database import Rows

LONGEST_WHO = 300

_RECORD = """
INSERT INTO {schema}.actions (who, action, consumer, topic, details)
VALUES (%(who)s, %(action)s, %(consumer)s, %(topic)s, %(details)s::json)"""

_READ = """
SELECT done_at, who, database_role, action, consumer, topic, details FROM {schema}.actions
WHERE (%(consumer)s::text IS NULL OR consumer = %(consumer)s) ORDER BY done_at DESC LIMIT %(limit)s"""


@dataclass(frozen=True)
class Action:
    done_at: datetime
    who: str  # as the caller gave it. Nothing has checked it
    database_role: str  # the login that PostgreSQL saw
    action: str
    consumer: str | None  # its stored name
    topic: str | None
    details: dict[str, Any]


def record(
    rows: Rows,
    action: str,
    *,
    who: str | None,
    consumer: str | None = None,
    topic: str | None = None,
    **details: object,
) -> None:
    """Call it in the transaction that makes the change. Details that are None are left out."""
    told = as_json({name: value for name, value in details.items() if value is not None})
    rows(_RECORD, who=author(who), action=action, consumer=consumer, topic=topic, details=told)


def read(rows: Rows, consumer: str | None, limit: int | None) -> list[Action]:
    """The newest first."""
    return [Action(*row) for row in rows(_READ, consumer=consumer, limit=limit)]


def author(who: str | None) -> str:
    """By default, the operating system's user and host."""
    if not who:
        try:
            user = getpass.getuser()
        except (OSError, KeyError):  # a container's user may have no name
            user = "unknown"
        who = f"{user}@{socket.gethostname()}"
    return who[:LONGEST_WHO].replace("\0", "\\x00").encode(errors="backslashreplace").decode()
