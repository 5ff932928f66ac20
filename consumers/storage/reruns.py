"""Forget that events were processed, just before they are to run again. The claim then takes them for new ones.

Only what was processed before the seek is forgotten. So no copy, rebalance or crash runs an event a third time.
It commits apart from the claim, because an event that fails can be parked only if it does not count as processed.
"""

from collections.abc import Iterable
from datetime import datetime

from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.scheduling.ranges import Rerun
from outbox.consumers.storage.claims import Candidate
from outbox.consumers.storage.store import Store, as_json
from outbox.db.database import Rows

# The row stays under another source, until it is pruned as usual. It shows that the event has been forgotten once,
# and which business id was the event's own. An event that would not run keeps its row.
_FORGET = """
WITH given AS MATERIALIZED (
    SELECT *, EXISTS (
        SELECT FROM {schema}.processed_events
        WHERE event_id = e.id AND consumer = %(consumer)s::text AND source = e.earlier_source OFFSET 0
    ) AS is_forgotten
    FROM json_to_recordset(%(given)s::json) AS e (n bigint, id text, source text, earlier_source text)
), forgotten AS (
    DELETE FROM {schema}.processed_events AS it USING given
    WHERE it.event_id = given.id AND it.consumer = %(consumer)s::text AND it.source = given.source
      AND it.processed_at < %(asked_at)s::timestamptz AND NOT it.cancelled AND NOT is_forgotten AND NOT EXISTS (
        SELECT FROM {schema}.parked WHERE event_id = given.id AND consumer = it.consumer AND source = given.source
        UNION ALL
        SELECT FROM {schema}.cancellations WHERE event_id = given.id
        OFFSET 0
      )
    RETURNING it.*, n, earlier_source
), kept AS (
    INSERT INTO {schema}.processed_events (
        event_id, consumer, source, processed_at, event_time, attempts, call_id, digest
    )
    SELECT event_id, consumer, earlier_source, processed_at, event_time, attempts, call_id, digest FROM forgotten
)
SELECT n FROM forgotten UNION ALL SELECT n FROM given WHERE is_forgotten"""

# An event that was absorbed as another's duplicate must be absorbed again, so it may not forget their business id.
# The event that ran wrote its own row and the id's in one transaction. If its own is pruned, only the times can tell.
_FORGET_BUSINESS_IDS = """
DELETE FROM {schema}.processed_events AS it USING json_to_recordset(%(given)s::json)
    AS given (id text, earlier_source text, at timestamptz, alias text, alias_source text, asked_at timestamptz)
WHERE it.event_id = alias AND it.consumer = %(consumer)s::text AND it.source = alias_source
  AND it.processed_at < asked_at AND coalesce(
    it.processed_at = (
        SELECT processed_at FROM {schema}.processed_events
        WHERE event_id = given.id AND consumer = it.consumer AND source = earlier_source
    ),
    at <= it.processed_at AND at <= (SELECT pruned_up_to FROM {schema}.consumers WHERE name = it.consumer)
  )"""

_ERASED = """
SELECT n FROM json_to_recordset(%(given)s::json) AS e (n bigint, lane bigint, id text, at timestamptz)
WHERE EXISTS (SELECT FROM {schema}.erased_keys WHERE lane = e.lane OFFSET 0) AND {schema}.is_erased(lane, id, at)"""


def erased(rows: Rows, envelopes: Iterable[Envelope]) -> set[int]:
    """The offsets of those that must not run again. Ask before a rerun changes their times, which may be what tells."""
    given = [{"n": it.offset, "lane": it.lane, "id": it.id, "at": it.event_time} for it in envelopes]
    return {offset for (offset,) in rows(_ERASED, given=as_json(given))}


def forget(rows: Rows, consumer: str, rerun: Rerun, envelopes: Iterable[Envelope]) -> set[int]:
    """Returns the offsets of those that had been processed before the seek."""
    given = [
        {"n": it.offset, "id": it.id, "source": it.source, "earlier_source": _earlier_source(it, rerun)}
        for it in envelopes
    ]
    return {offset for (offset,) in rows(_FORGET, consumer=consumer, given=as_json(given), asked_at=rerun.asked_at)}


def forget_business_ids(store: Store, consumer: str, candidates: list[Candidate]) -> None:
    """Only a worker knows these, since they come from the decoded payload. Outside a rerun it asks nothing."""
    given = [
        {
            "id": it.id,
            "earlier_source": _earlier_source(it, rerun),
            "at": it.time,
            "alias_source": each.business_id[0],
            "alias": each.business_id[1],
            "asked_at": rerun.asked_at,
        }
        for each in candidates
        if each.business_id and (rerun := each.delivery.partition.rerun)
        # A skip takes offsets out of the rerun. An event that was parked by then still has the time that it was given.
        if (it := each.delivery.envelope).offset in rerun.offsets or it.event_time == rerun.asked_at
    ]
    if given:
        with store.statements(candidates[0].delivery.partition.instance) as rows:
            rows(_FORGET_BUSINESS_IDS, consumer=consumer, given=as_json(given))


def _earlier_source(envelope: Envelope, rerun: Rerun) -> str:
    return earlier_prefix(rerun.asked_at) + envelope.source


def earlier_prefix(asked_at: datetime) -> str:
    """Of the source under which a rerun keeps the rows that it has forgotten."""
    return f"#again:{asked_at.timestamp():.6f}:"
