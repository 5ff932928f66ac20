import pytest

from tests.relay.ledger import Ledger


@pytest.fixture
def ledger(settings):
    return Ledger(settings)
