"""Withdraw an event, or ask its consumers to skip it."""

from uuid import UUID

from outbox.db import statements
from outbox.db.statements import Statement
from outbox.db.transactions import AsyncTarget, SyncTarget
from outbox.message import event_id_of


def cancel(session: SyncTarget, event_id: UUID | str) -> bool:
    """Return True if the event will not be published, once you commit.

    False means that it has been published, or may have been, or that this transaction cannot see it. Consumers on
    this database then skip it at their next attempt, and a running handler sees `event.cancel_requested()`.
    """
    return bool(statements.run(session, [_cancel(event_id)])[0][0])


async def acancel(session: AsyncTarget, event_id: UUID | str) -> bool:
    """`cancel`, for an asynchronous session or connection."""
    return bool((await statements.arun(session, [_cancel(event_id)]))[0][0])


def _cancel(event_id: object) -> Statement:
    return "SELECT {schema}.cancel(%s::uuid)", (event_id_of(event_id),)
