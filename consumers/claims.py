"""Ask the database whether events may run, and note that they have. The verdicts are listed with the SQL function."""

from datetime import datetime
from typing import Literal

import msgspec
from sqlalchemy import Connection

from outbox.consumers.delivery import Delivery
from outbox.consumers.store import Store

Verdict = Literal["run", "done", "parked", "held", "expired"]
Name = tuple[str, str]  # a source and an id
Subject = tuple[Delivery, Name | None]  # an event, and its business id if it has one

SERVER_MARGIN_SECONDS = 1  # so that our own clock, which knows whom to blame, is the first to see a timeout

_CLAIM = "SELECT {schema}.claim(%(consumer)s, %(events)s::json, %(take)s, %(timeout_ms)s)"
_MARK = """
INSERT INTO {schema}.processed_events (event_id, consumer, source)
SELECT id, %(consumer)s, source FROM unnest(%(sources)s::text[], %(ids)s::text[]) AS name (source, id)
ON CONFLICT DO NOTHING"""


class _Asked(msgspec.Struct, omit_defaults=True, gc=False):
    n: int
    lane: int
    source: str
    id: str
    parked: bool
    deadline: datetime | None = None
    alias_source: str | None = None
    alias: str | None = None


class Claims:
    def __init__(self, store: Store, consumer: str) -> None:
        self._store, self._consumer = store, consumer

    def ask(self, connection: Connection, subjects: list[Subject]) -> list[Verdict]:
        """For a transactional handler this also claims the events that may run, until the transaction ends."""
        handler = subjects[0][0].handler
        asked = [
            _Asked(n, (it := each.envelope).lane, it.source, it.id, each.parked, it.deadline, *(alias or ()))
            for n, (each, alias) in enumerate(subjects)
        ]
        verdicts: list[Verdict] = self._store.run(
            connection,
            _CLAIM,
            consumer=self._consumer,
            events=msgspec.json.encode(asked).decode(),
            take=handler.is_transactional,
            timeout_ms=int((handler.timeout + SERVER_MARGIN_SECONDS) * 1000),
        )[0][0]
        return _without_repeats(asked, verdicts) if handler.kind == "batch" else verdicts

    def mark(self, connection: Connection, subjects: list[Subject]) -> None:
        own = [(delivery.envelope.source, delivery.envelope.id) for delivery, _ in subjects]
        names = sorted(own + [alias for _, alias in subjects if alias])
        sources, ids = map(list, zip(*names, strict=True))
        self._store.run(connection, _MARK, consumer=self._consumer, sources=sources, ids=ids)


def _without_repeats(asked: list[_Asked], verdicts: list[Verdict]) -> list[Verdict]:
    """One new row in processed_events answers for every copy in the batch, and only the first may run."""
    seen: set[tuple[str | None, str | None]] = set()
    for each in asked:
        if verdicts[each.n] == "run":
            name, alias = (each.source, each.id), (each.alias_source, each.alias)
            if name in seen or (each.alias is not None and alias in seen):
                verdicts[each.n] = "done"
            seen.update((name, alias))
    return verdicts
