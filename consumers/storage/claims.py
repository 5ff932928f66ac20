"""Ask the database whether events may run, and note that they have. The verdicts are listed with the SQL function."""

from datetime import datetime
from typing import NamedTuple, get_args

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.jobs import Verdict
from outbox.consumers.storage.store import Store, as_json
from outbox.consumers.transactions.interface import HandlerTransaction

Identity = tuple[str, str]  # a source and an id
_VERDICTS: dict[str, Verdict] = {each: each for each in get_args(Verdict)}

# The server also enforces the handler's timeout, but this much later, so that our watchdog sees it first.
SERVER_MARGIN_SECONDS = 1

# After a failover or a restore, no event may run until the consumer has gone back for the effects that were lost.
# CASE makes that check come first, and takes less planning than a FROM clause. The function's void is never null.
_CLAIM = """CASE WHEN {schema}.require_instance(nullif(%(instance)s, '')) IS NOT NULL THEN
{schema}.claim(%(consumer)s, %(events)s::json, %(take)s, %(timeout_ms)s, %(oldest)s, %(any_parked)s)::text END"""
_MARK = """
WITH given AS MATERIALIZED (
    SELECT *, CASE WHEN seconds IS NOT NULL THEN {schema}.next_call_id() END AS call_id
    FROM json_to_recordset(%(events)s::json) AS (
        id text, source text, at timestamptz, alias text, alias_source text, attempts integer, error text,
        cancelled boolean, seconds float8, digest bigint
    )
), timed AS (
    INSERT INTO {schema}.calls (id, started_at, ended_at)
    SELECT call_id, now() - make_interval(secs => seconds), now() FROM given WHERE call_id IS NOT NULL
)
INSERT INTO {schema}.processed_events
    (event_id, consumer, source, event_time, cancelled, attempts, error, call_id, digest)
SELECT name.id, %(consumer)s, name.source, name.at, cancelled IS TRUE,
       coalesce(attempts, 0) + (call_id IS NOT NULL)::integer, error, call_id, name.digest
FROM given, LATERAL (
    VALUES (id, source, at, digest), (CASE WHEN cancelled IS NOT TRUE THEN alias END, alias_source, NULL, NULL)
) AS name (id, source, at, digest)
WHERE name.id IS NOT NULL ORDER BY name.id, name.source
ON CONFLICT DO NOTHING"""


class Candidate(msgspec.Struct, gc=False):
    delivery: Delivery
    business_id: Identity | None = None


class Ended(NamedTuple):
    """An event of an external handler that needs no further attempt."""

    candidate: Candidate
    cancelled: bool
    seconds: float | None  # of its call, if there was one


class _Asked(msgspec.Struct, omit_defaults=True, gc=False):
    """An event as the SQL function takes it. `alias` is that function's name for a business id."""

    n: int
    lane: int
    source: str
    id: str
    parked: bool
    at: datetime
    deadline: datetime | None = None
    digest: int | None = None
    attempts: int = 0
    error: str | None = None
    alias_source: str | None = None
    alias: str | None = None
    cancelled: bool = False
    seconds: float | None = None


def _asked(n: int, candidate: Candidate) -> _Asked:
    each, it = candidate.delivery, candidate.delivery.envelope
    asked = _Asked(n, it.lane, it.source, it.id, each.parked, it.event_time, it.deadline, it.digest)
    asked.attempts, asked.error = each.history.attempts, each.error
    if candidate.business_id:
        asked.alias_source, asked.alias = candidate.business_id
    return asked


class Claims:
    def __init__(self, store: Store, consumer: str) -> None:
        self._store, self._consumer = store, consumer

    def ask(self, connection: Connection, candidates: list[Candidate]) -> list[Verdict]:
        _, values = self._question(candidates, take=False)
        return _verdicts(self._store.run(connection, f"SELECT {_CLAIM}", **values)[0][0])

    def take(self, transaction: HandlerTransaction, candidates: list[Candidate]) -> list[Verdict]:
        """Ask, and claim the events that may run until the transaction ends."""
        asked, values = self._question(candidates, take=True)
        # A business id comes from the payload, and a last error can quote it, so the server must not log either.
        confidential = any(each.alias is not None or each.error for each in asked)
        verdicts = _verdicts(transaction.claim(self._store.qualify(_CLAIM), values, confidential=confidential))
        may_repeat = confidential or len({each.id for each in asked}) < len(asked)
        return _without_repeats(asked, verdicts) if may_repeat else verdicts

    def mark(self, connection: Connection, ended: list[Ended]) -> None:
        rows = [replace(_asked(0, each.candidate), cancelled=each.cancelled, seconds=each.seconds) for each in ended]
        self._store.run(connection, _MARK, consumer=self._consumer, events=as_json(rows))

    def _question(self, candidates: list[Candidate], *, take: bool) -> tuple[list[_Asked], dict[str, object]]:
        asked = [_asked(n, each) for n, each in enumerate(candidates)]
        timeout = candidates[0].delivery.handler.timeout + SERVER_MARGIN_SECONDS
        return asked, {
            "consumer": self._consumer,
            "events": as_json(asked),
            "take": take,
            "timeout_ms": int(timeout * 1000) if self._store.enforces_timeouts else 0,
            "oldest": min([each.at for each in asked]),
            "any_parked": any(each.parked for each in asked),
            # Questions that travel together can be from before and after a restart. The joined text matches neither.
            "instance": ",".join({each.delivery.partition.instance or "" for each in candidates}),
        }


def _verdicts(array: str) -> list[Verdict]:
    """From PostgreSQL's text for an array of plain words, such as {run,done}. Any other word raises."""
    return [_VERDICTS[word] for word in array[1:-1].split(",")]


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
