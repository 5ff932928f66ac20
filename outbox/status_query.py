"""Ask what has become of an event, on the application's own connection."""

from typing import Any
from uuid import UUID

from outbox import event_status
from outbox.db import statements
from outbox.db.statements import Statement
from outbox.db.transactions import AsyncTarget, SyncTarget
from outbox.errors import UnknownEventError
from outbox.event_status import Status
from outbox.message import event_id_of

UNKNOWN = "No event has that id. Its transaction may be open or have rolled back, or it was sent and has been pruned."


def status(session: SyncTarget, event_id: UUID | str) -> Status:
    """Return the event's status. Raises `UnknownEventError` if there is none, which leaves the transaction usable."""
    return _answer(statements.run(session, [_question(event_id)], writes=False))


async def astatus(session: AsyncTarget, event_id: UUID | str) -> Status:
    """`status`, for an asynchronous session or connection."""
    return _answer(await statements.arun(session, [_question(event_id)], writes=False))


def _question(event_id: object) -> Statement:
    return "SELECT {schema}.status(%s::uuid)::text", (event_id_of(event_id),)


def _answer(rows: list[Any]) -> Status:
    if rows[0][0] is None:
        raise UnknownEventError(UNKNOWN)
    return event_status.decode(rows[0][0])
