"""What has become of the letters that a replay has queued. Queueing them is not yet a success."""

from collections import Counter
from dataclasses import dataclass

from outbox.console.dashboard.actions import Action
from outbox.console.dashboard.filters import RELAY
from outbox.db.database import Rows

_AT_CONSUMER = """
SELECT state, count(*) FROM {schema}.parked WHERE event_id = ANY (%(ids)s::text[]) AND consumer = %(owner)s
GROUP BY state"""
_AT_RELAY = """
SELECT replace(state, 'replaying', 'waiting'), count(*) FROM (
    SELECT state FROM {schema}.held WHERE event_id = ANY (%(ids)s::uuid[])
    UNION ALL
    SELECT 'waiting' FROM {schema}.pending WHERE event_id = ANY (%(ids)s::uuid[])
) AS unsent GROUP BY 1"""


@dataclass(frozen=True)
class Fate:
    owner: str  # a consumer, or RELAY
    state: str  # a dead letter's, or else "processed" or "sent"
    events: int


def fates(rows: Rows, action: Action) -> list[Fate]:
    found = []
    for owner, ids in action.ids_by_owner().items():
        counts = Counter(dict(rows(_AT_RELAY if owner == RELAY else _AT_CONSUMER, ids=ids, owner=owner)))
        counts["sent" if owner == RELAY else "processed"] = len(ids) - counts.total()
        found += [Fate(owner, state, events) for state, events in sorted(counts.items()) if events]
    return found
