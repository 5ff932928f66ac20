import pytest

from tests.consumers.rig import Rig


@pytest.fixture
def rig(settings, topics, sql):
    return Rig(settings, topics, sql)
