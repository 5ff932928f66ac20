"""The database as an operator's functions reach it."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Engine

from outbox.consumers.storage.store import Store
from outbox.db import database
from outbox.settings import current


@contextmanager
def opened_store(given: Engine | None) -> Iterator[Store]:
    """On the given engine, or else on the settings' database."""
    store = Store(given or database.engine(current()), current())
    try:
        store.check()
        yield store
    finally:
        if given is None:
            store.engine.dispose()
