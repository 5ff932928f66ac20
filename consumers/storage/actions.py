"""The lasting log of who did what. Nothing updates or prunes it, so no entry may hold a payload or a key."""

import getpass
import socket
import uuid
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from outbox.consumers.storage.store import as_json
from outbox.db.database import Rows

LONGEST_WHO = 300
MOST_IDS = 20  # that are shown for an entry. The table has them all

_RECORD = """
INSERT INTO {schema}.actions (id, who, action, consumer, topic, details, continues)
VALUES (%(id)s::uuid, %(who)s, %(action)s, %(consumer)s, %(topic)s, %(details)s::json, %(continues)s::uuid)"""

_READ = """
SELECT done_at, who, database_role, action, consumer, topic, details, (
    SELECT sum((details ->> 'letters')::integer) FROM {schema}.actions WHERE continues = first.id
) AS more_letters
FROM {schema}.actions AS first
WHERE continues IS NULL AND (%(consumer)s::text IS NULL OR consumer = %(consumer)s)
ORDER BY done_at DESC LIMIT %(limit)s"""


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
    continues: str | None = None,
    **details: object,
) -> str:
    """Call it in the transaction that makes the change. Details that are None are left out. Returns its id."""
    told = as_json({name: value for name, value in details.items() if value is not None})
    entry = {"id": str(uuid.uuid4()), "who": author(who), "action": action}
    rows(_RECORD, **entry, consumer=consumer, topic=topic, details=told, continues=continues)
    return entry["id"]


def read(rows: Rows, consumer: str | None, limit: int | None) -> list[Action]:
    """The newest first."""
    entries = []
    for *columns, details, more_letters in rows(_READ, consumer=consumer, limit=limit):
        if "ids" in details and "letters" in details:
            details |= {"letters": details["letters"] + (more_letters or 0), "ids": details["ids"][:MOST_IDS]}
        entries.append(Action(*(*columns, details)))
    return entries


def author(who: str | None) -> str:
    """By default, the operating system's user and host."""
    if not who:
        try:
            user = getpass.getuser()
        except (OSError, KeyError):  # a container's user may have no name
            user = "unknown"
        who = f"{user}@{socket.gethostname()}"
    return who[:LONGEST_WHO].replace("\0", "\\x00").encode(errors="backslashreplace").decode()
