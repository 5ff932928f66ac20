"""For a package of many small tests. Its conftest.py imports these fixtures, and so gets a database of its own."""

import pytest

import outbox
from outbox import migrations


@pytest.fixture(scope="package")
def shared_database(services):
    url = services.create_database()
    migrations.migrate(outbox.configure(database_url=url, schema="outbox"))
    return url


@pytest.fixture
def settings(shared_database, no_outside_settings):
    """A test that alters the database asks for `empty_settings` instead."""
    return outbox.configure(database_url=shared_database)
