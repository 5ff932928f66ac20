import pytest

from outbox.kafka import clients
from tests.support.secured import secured_kafka


@pytest.fixture(scope="package")
def secured(tmp_path_factory):
    with secured_kafka(tmp_path_factory.mktemp("certificates")) as broker:
        yield broker


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(clients.log, "filters", [clients.RepeatFilter()])
