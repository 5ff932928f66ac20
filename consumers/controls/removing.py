"""Retire a consumer for good."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import Engine

from outbox.consumers.controls import target
from outbox.consumers.storage import actions
from outbox.consumers.storage.operating import opened_store
from outbox.db.database import Rows
from outbox.errors import OutboxError
from outbox.monitoring import subscriptions

_UNFINISHED = """
SELECT count(*) FROM {schema}.parked WHERE state IN ('waiting', 'retrying', 'dead') AND consumer = %(consumer)s"""

# Its positions and processed events stay. An older release does not know that it is removed, and could still start it.
_REMOVE = """
WITH discarded AS (
    UPDATE {schema}.parked SET state = 'discarded', holds = false, next_attempt_at = NULL, changed_at = now()
    WHERE state IN ('waiting', 'retrying', 'dead') AND consumer = %(consumer)s
), keys AS (
    DELETE FROM {schema}.parked_keys WHERE consumer = %(consumer)s
), pauses AS (
    DELETE FROM {schema}.pauses WHERE consumer = %(consumer)s
)
UPDATE {schema}.consumers SET removed_at = now() WHERE name = %(consumer)s"""


@dataclass(frozen=True)
class Removal:
    consumer: str  # its stored name, which is also its Kafka group's
    topics: list[str]
    discarded: int  # its dead letters, and its events that are retrying or waiting


def remove(
    name: str,
    *,
    dry_run: bool = False,
    confirm: Callable[[Removal], object] | None = None,
    who: str | None = None,
    engine: Engine | None = None,
) -> Removal:
    """Stop expecting a consumer that is no longer running, and discard what it has parked. It can never start again.

    `confirm` is shown what will be done, and nothing is unless it returns true.
    """
    with opened_store(engine) as store:
        with store.statements() as rows:
            shown = _removal(rows, name)
        if dry_run:
            return shown
        if confirm and not confirm(shown):
            raise OutboxError("It was not confirmed, so nothing has changed.")
        with store.statements() as rows:
            removal = _removal(rows, name)
            if removal.discarded > shown.discarded:
                raise OutboxError(
                    f"Consumer {name!r} has parked more events meanwhile. Nothing has changed. Try again."
                )
            if removal.topics:
                subscriptions.forget(rows, removal.consumer)
            rows(_REMOVE, consumer=removal.consumer)
            actions.record(rows, "remove", who=who, consumer=removal.consumer, discarded=removal.discarded)
    return removal


def _removal(rows: Rows, name: str) -> Removal:
    it = target.find(rows, name)
    if it.processes:
        raise OutboxError(f"Consumer {name!r} is running, as process {it.processes[0].name}. Stop it first.")
    return Removal(it.stored, it.topics, rows(_UNFINISHED, consumer=it.stored)[0][0])
