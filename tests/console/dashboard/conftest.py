import pytest

from tests.console.dashboard.dashboard import Failures


@pytest.fixture
def failures(engine, settings):
    return Failures(engine, settings)
