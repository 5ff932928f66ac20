import pytest
from sqlalchemy.orm import Session

import outbox
from outbox import migrations
from outbox.classes import declarations
from outbox.testing import watch


@pytest.fixture(scope="package")
def shared_database(services):
    url = services.create_database()
    migrations.migrate(outbox.configure(database_url=url, schema="outbox"))
    return url


@pytest.fixture
def settings(shared_database, no_outside_settings):
    return outbox.configure(database_url=shared_database)


@pytest.fixture
def session(engine):
    """Its work is rolled back."""
    with engine.connect() as connection, connection.begin() as transaction:
        with Session(connection, join_transaction_mode="create_savepoint") as session:
            yield session
        transaction.rollback()


@pytest.fixture
def events(session):
    with watch(session) as events:
        yield events


@pytest.fixture(autouse=True)
def own_declarations():
    before = set(declarations)
    yield
    for kind in declarations.keys() - before:
        del declarations[kind]
