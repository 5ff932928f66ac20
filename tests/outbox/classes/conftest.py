import pytest
from sqlalchemy.orm import Session

from outbox.classes import declarations
from outbox.testing import watch
from tests.outbox.shared_database import settings, shared_database

__all__ = ["settings", "shared_database"]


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
