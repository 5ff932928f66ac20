"""Dismiss an incident, for `outbox status` and the dashboard."""

from outbox.consumers.storage import actions
from outbox.db.database import Rows
from outbox.monitoring import incidents


def dismiss(rows: Rows, incident_id: str, who: str | None = None) -> incidents.Incident:
    """Call it inside a transaction. The incident is deleted, so the log of actions keeps what it said."""
    it = incidents.dismiss(rows, incident_id)
    actions.record(rows, "dismiss", who=who, consumer=it.consumer, topic=it.topic, incident=it.text)
    return it
