"""Undo a rerun's forgetting, for the events that have not run again when another seek comes.

Events are forgotten as they are fetched, far ahead of their calls. Left so, they would look as if they had never been
processed. Any that are still to run after that seek are forgotten once more.
"""

from datetime import datetime

from outbox.consumers.storage.reruns import earlier_prefix
from outbox.db.database import Rows

# No index has the source, so this reads all processed events. A parked event is still to run, and stays forgotten.
_REMEMBER = """
UPDATE {schema}.processed_events AS it SET source = substr(source, length(%(prefix)s::text) + 1)
WHERE consumer = %(consumer)s::text AND starts_with(source, %(prefix)s::text) AND NOT EXISTS (
    SELECT FROM {schema}.processed_events
    WHERE event_id = it.event_id AND consumer = it.consumer AND %(prefix)s::text || source = it.source
    UNION ALL
    SELECT FROM {schema}.parked
    WHERE event_id = it.event_id AND consumer = it.consumer AND %(prefix)s::text || source = it.source
    OFFSET 0
)"""


def remember(rows: Rows, consumer: str, asked_at: datetime) -> None:
    """`asked_at` names the rerun. None of its calls may be running."""
    rows(_REMEMBER, consumer=consumer, prefix=earlier_prefix(asked_at))
