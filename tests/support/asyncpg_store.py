"""A pytest plugin under which the consumers in this process run their own statements on asyncpg.

An async application's consumer does that, and asyncpg is stricter than psycopg about the types of parameters. The
handlers stay as the tests have written them.
"""

import pytest
from sqlalchemy import NullPool, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from outbox.consumers.storage.store import Store


@pytest.fixture(autouse=True)
def asyncpg_store(monkeypatch):
    usual = Store.__init__

    def on_asyncpg(self, engine, settings, loop=None):
        if loop is not None and not engine.dialect.is_async and not engine.url.database:  # the consumer's own engine
            url = make_url(settings.database_url).set(drivername="postgresql+asyncpg")
            engine = create_async_engine(url, poolclass=NullPool).sync_engine
        usual(self, engine, settings, loop)

    monkeypatch.setattr(Store, "__init__", on_asyncpg)
