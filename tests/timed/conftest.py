import pytest

from tests.consumers.rig import Rig
from tests.relay.ledger import Ledger


@pytest.fixture
def ledger(settings):
    return Ledger(settings)


@pytest.fixture
def rig(settings, topics, sql):
    return Rig(settings, topics, sql)
