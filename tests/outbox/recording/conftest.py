from contextlib import closing

import pytest
from sqlalchemy import event

from tests.outbox.recording.writers import KINDS, Writer
from tests.outbox.shared_database import settings, shared_database

__all__ = ["settings", "shared_database"]


@pytest.fixture
def queued(sql):
    """Start with no events and no orders. Calling it gives a column of the events that await the relay, in order."""
    sql("CREATE TABLE IF NOT EXISTS public.orders (id serial PRIMARY KEY, total integer)")
    sql("DELETE FROM orders; DELETE FROM outbox.pending; DELETE FROM outbox.events")

    def column(name="e.id"):
        query = f"SELECT {name} FROM outbox.pending p FULL JOIN outbox.events e ON e.id = p.event_id"
        rows = sql(query.replace("SELECT", "SELECT p.stamp, e.id,") + " ORDER BY p.stamp")
        assert all(stamp and event_id for stamp, event_id, _ in rows), "events and pending disagree"
        return [row[2] for row in rows]

    return column


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def writer(kind, settings, queued):
    with closing(Writer(kind, settings.database_url)) as writer:
        yield writer


@pytest.fixture
def statements(engine):
    """The SQL that `engine` runs."""
    seen = []
    event.listen(engine, "before_cursor_execute", lambda *call: seen.append(call[2]))
    return seen
